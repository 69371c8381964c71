"""Grades submissions in threads, beside the engine."""

import asyncio
import collections
import concurrent.futures
import hashlib
from collections.abc import Mapping

from swe17_jax.errors import Error, SandboxError
from swe17_jax.grading.verifier import grade
from swe17_jax.records import Grade, Node, Submission, Task
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sandbox.workspace import Work

_REMEMBERED = 4096
_BROKEN_IN_A_ROW = 64


class Grader:
    """Grades submissions. Episodes of a group often write the same code, which is then run only once."""

    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        # A pool of its own, so that the engine's threads never wait behind grades.
        self._pool = concurrent.futures.ThreadPoolExecutor(config.at_once)
        self._grades: collections.OrderedDict[tuple, asyncio.Future[Grade]] = collections.OrderedDict()
        self._broken = 0

    async def __call__(self, task: Task, changes: Work) -> Grade:
        """Grades a submission, or waits for the grade of an equal one."""
        if not isinstance(changes, Mapping):  # no two sandboxes are known to be equal
            return await self._run(task, changes)
        # A training and a held-out task may share an id.
        key = id(task), _digest(changes)
        if key not in self._grades:
            self._grades[key] = asyncio.ensure_future(self._run(task, changes))
            if len(self._grades) > _REMEMBERED:
                self._grades.popitem(last=False)
        try:
            result = await self._grades[key]
        except SandboxError:
            self._grades.pop(key, None)
            raise
        return result

    async def _run(self, task: Task, changes: Work) -> Grade:
        try:
            result = await asyncio.wrap_future(self._pool.submit(grade, task, changes, self._config))
        except SandboxError as error:
            self._broken += 1
            if self._broken >= _BROKEN_IN_A_ROW:
                raise Error(f"the sandbox has broken {self._broken} times in a row: {error}") from error
            raise
        self._broken = 0
        return result


def _digest(changes: Submission) -> bytes:
    def summary(new: Node | str | None) -> object:
        return (new.kind, new.mode, hashlib.sha256(new.data).digest()) if isinstance(new, Node) else new

    return hashlib.sha256(
        repr([(path, summary(changes[path])) for path in sorted(changes)]).encode()
    ).digest()
