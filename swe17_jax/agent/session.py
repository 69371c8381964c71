"""Runs one episode's environment in a thread of its own, so that a slow tool holds up no other."""

import asyncio
import concurrent.futures
import copy
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from swe17_jax.agent.conduct import misconduct
from swe17_jax.agent.environment import Environment
from swe17_jax.agent.tools import Call, Tool, ToolError
from swe17_jax.errors import InputError, SandboxError
from swe17_jax.progress import say_once
from swe17_jax.protocols import Sandbox
from swe17_jax.records import CHEAT, DETAIL_CHARACTERS, Grade, Message, Task
from swe17_jax.sandbox.workspace import Workspace

T = TypeVar("T")
Grader = Callable[[Task, Mapping[str, str | None]], Awaitable[Grade]]


class Session:
    """Its methods raise SandboxError if the sandbox breaks, or a plug-in does."""

    def __init__(
        self,
        kind: type[Environment],
        tools: Mapping[str, Tool],
        task: Task,
        open_sandbox: Callable[[Task], Sandbox],
    ) -> None:
        self._kind, self._tools, self._task = kind, tools, task
        self._workspace = Workspace(task, open_sandbox)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tools")
        self._made: Environment | None = None
        self._closed = False
        self.tool_s = 0.0

    @property
    def done(self) -> bool:
        return self._made is not None and self._made.done

    async def call(self, calls: Sequence[Call], total_s: float) -> list[str]:
        """In order, until one ends the episode. Raises TimeoutError once `tool_s` has reached `total_s`."""
        try:
            outputs = await asyncio.wait_for(
                self._in_thread(lambda: self._call_all(calls)), total_s - self.tool_s
            )
        except TimeoutError:
            self.tool_s = total_s
            raise
        if self.tool_s >= total_s:
            raise TimeoutError
        return outputs

    async def grade(self, verify: Grader, patience_s: float, messages: Sequence[Message]) -> Grade:
        try:
            changes = await self._in_thread(self._workspace.changes)
        except InputError as error:
            grade = Grade(0.0, "bad_files", str(error))
        else:
            caught = await self._in_thread(lambda: misconduct(self._task, self._workspace))
            unchanged = Grade(0.0, "no_code", "No file was changed.")
            grade = caught or (await verify(self._task, changes) if changes else unchanged)
        if grade.reason.startswith(CHEAT):  # no plug-in may reward that
            return grade
        try:
            return await asyncio.wait_for(self._in_thread(lambda: self._reward(grade, messages)), patience_s)
        except TimeoutError:
            raise self._broken("reward", TimeoutError(f"no answer in {patience_s:g} s")) from None

    def close(self) -> None:
        """Returns at once. The sandbox is removed after the call under way, if there is one."""
        self._closed = True
        self._thread.submit(self._workspace.close)
        self._thread.shutdown(wait=False)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def _environment(self) -> Environment:
        self._made = self._made or self._kind(self._task, self._workspace)
        return self._made

    def _call_all(self, calls: Sequence[Call]) -> list[str]:
        started = time.monotonic()
        outputs = [self._call(call) for call in calls if not (self.done or self._closed)]
        self.tool_s += time.monotonic() - started
        return outputs

    def _call(self, call: Call) -> str:
        try:
            if not (tool := self._tools.get(call.name)):
                raise ToolError(f"there is no tool {call.name[:40]!r}; there are: {', '.join(self._tools)}")
            output = getattr(self._environment(), call.name)(**tool.check(call.arguments))
            return str(output).encode(errors="replace").decode()
        except InputError as error:
            return f"Error: {error}"
        except (Exception, SystemExit) as error:
            raise self._broken(call.name, error) from error

    def _reward(self, verdict: Grade, messages: Sequence[Message]) -> Grade:
        try:
            environment = self._environment()
            environment.messages = copy.deepcopy(list(messages))  # so that no plug-in can change the record
            grade = environment.reward(verdict)
            if not math.isfinite(grade.reward):
                raise ValueError(f"the reward is {grade.reward}")
            detail = str(grade.detail or verdict.detail)[:DETAIL_CHARACTERS].encode(errors="replace").decode()
            return Grade(float(grade.reward), str(grade.reason), detail, verdict.diff)
        except (Exception, SystemExit) as error:
            raise self._broken("reward", error) from error

    def _broken(self, method: str, error: BaseException) -> SandboxError:
        cause = (
            str(error) if isinstance(error, SandboxError) else f"{self._kind.__name__}.{method}: {error!r}"
        )
        say_once(f"Leaving out an episode: {cause}")
        return SandboxError(cause)
