"""Runs one episode's environment in a thread of its own, so that a slow tool holds up no other."""

import asyncio
import concurrent.futures
import copy
import math
import queue
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from swe17_jax.agent.cheating import git_history_cheat
from swe17_jax.agent.environment import Environment
from swe17_jax.agent.tools import Call, Tool, ToolError
from swe17_jax.errors import InputError, SandboxError
from swe17_jax.progress import say_once
from swe17_jax.protocols import Sandbox
from swe17_jax.records import CHEAT, DETAIL_CHARACTERS, Grade, Message, Task
from swe17_jax.sandbox.stopwatch import Stopwatch
from swe17_jax.sandbox.workspace import Work, Workspace

T = TypeVar("T")
Grader = Callable[[Task, Work], Awaitable[Grade]]


class _Thread:
    """A one-thread executor. Its thread is a daemon, so a plug-in that hangs cannot block the exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable, concurrent.futures.Future] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="tools", daemon=True).start()

    def run(self, work: Callable[[], T]) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._jobs.put((work, future))
        return future

    def end(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            work, future = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)


class EnvironmentRunner:
    """Calls an episode's tools and its reward. Raises SandboxError if the sandbox or a plug-in breaks."""

    def __init__(
        self,
        kind: type[Environment],
        tools: Mapping[str, Tool],
        task: Task,
        open_sandbox: Callable[[Task], Sandbox],
    ) -> None:
        self._kind = kind
        self._tools = tools
        self._task = task
        self._workspace = Workspace(task, open_sandbox)
        self._thread = _Thread()
        self._made: Environment | None = None
        self._closed = False
        self._in_tools = Stopwatch()
        self._verdict = ""  # the verifier's reason, before a plug-in can change it
        self._has_called = False  # whether any tool but submit was called with valid arguments
        self._idle_reason = "no_code"  # of an episode that changes no file
        self.tool_s = 0.0

    @property
    def done(self) -> bool:
        """Whether a tool has ended the episode."""
        return self._made is not None and self._made.done

    @property
    def was_unparseable(self) -> bool:
        """Whether the graded episode wrote invalid code, or neither changed a file nor called a tool."""
        return self._verdict == "syntax_error" or (self._verdict == "no_code" and not self._has_called)

    async def call(self, calls: Sequence[Call], total_s: float) -> list[str]:
        """Runs calls in order until one ends the episode. Raises TimeoutError at `total_s` in tools."""
        try:
            outputs = await self._within(total_s, self._in_tools, lambda: self._call_all(calls))
        finally:
            self.tool_s = min(self._in_tools.seconds, total_s)
        if self.tool_s >= total_s:
            raise TimeoutError
        return outputs

    async def in_sandbox(self, work: Callable[[Sandbox], T]) -> T:
        """Opens the sandbox, and does some work in it. The caller keeps the time."""
        return await asyncio.wrap_future(self._thread.run(lambda: work(self._workspace.sandbox())))

    def note(self, calls: Sequence[Call], had_tools: bool) -> None:
        """Takes the calls that a harness is given to run, so that they are judged as our own agent's are."""
        if calls or not had_tools:  # without tools, only the harness knows what it can parse
            self._idle_reason = "no_change"
        commands = (call.arguments.get("command") for call in calls)
        self._workspace.commands += [command for command in commands if isinstance(command, str)]

    async def grade(self, verify: Grader, patience_s: float, messages: Sequence[Message]) -> Grade:
        """Verifies the changed files, then gives the environment `patience_s` to choose the reward."""
        try:
            changes = await asyncio.wrap_future(self._thread.run(self._workspace.work))
        except InputError as error:
            grade = Grade(0.0, "bad_files", str(error))
        else:
            if caught := git_history_cheat(self._task, self._workspace):
                grade = caught
            elif changes:
                grade = await verify(self._task, changes)
            else:
                grade = Grade(0.0, self._idle_reason, "No file was changed.")
        self._verdict = grade.reason
        if grade.reason.startswith(CHEAT):  # no plug-in may reward that
            return grade
        try:
            return await self._within(patience_s, Stopwatch(), lambda: self._reward(grade, messages))
        except TimeoutError:
            raise self._broken("reward", TimeoutError(f"no answer in {patience_s:g} s")) from None

    def close(self) -> None:
        """Returns at once. The sandbox is removed after the call under way, if there is one."""
        self._closed = True
        self._thread.run(self._workspace.close)
        self._thread.end()

    async def _within(self, limit_s: float, stopwatch: Stopwatch, work: Callable[[], T]) -> T:
        """Raises TimeoutError once the stopwatch, which runs during the work, has reached the limit."""

        def timed() -> T:
            with stopwatch.running():
                return work()

        future = asyncio.wrap_future(self._thread.run(timed))
        try:
            while not future.done():
                if (left_s := limit_s - stopwatch.seconds) <= 0:
                    raise TimeoutError
                await asyncio.wait([future], timeout=left_s)
            return future.result()
        finally:
            future.cancel()

    def _environment(self) -> Environment:
        self._made = self._made or self._kind(self._task, self._workspace)
        return self._made

    def _call_all(self, calls: Sequence[Call]) -> list[str]:
        return [self._call(call) for call in calls if not (self.done or self._closed)]

    def _call(self, call: Call) -> str:
        try:
            if not (tool := self._tools.get(call.name)):
                raise ToolError(f"there is no tool {call.name[:40]!r}; there are: {', '.join(self._tools)}")
            arguments = tool.check(call.arguments)
            self._has_called |= call.name != "submit"
            output = getattr(self._environment(), call.name)(**arguments)
            return str(output).encode(errors="replace").decode()
        except InputError as error:
            return f"Error: {error}".encode(errors="replace").decode()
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
