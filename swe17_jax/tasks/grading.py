"""Grades a submission, in a fresh sandbox that gets only its source files."""

import collections
import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from swe17_jax.errors import BrokenTask, InputError, SandboxError
from swe17_jax.protocols import Sandbox
from swe17_jax.records import CHEAT, Changes, Grade, Task
from swe17_jax.sandbox import SandboxConfig, check_files, open_sandbox
from swe17_jax.sandbox.workspace import (
    NOT_FOUND,
    Workspace,
    apply_patch,
    at_start,
    originals,
    write_files,
)
from swe17_jax.tasks import calls, cheats, details, reports, suites, syntax
from swe17_jax.tasks.examples import hard_coded
from swe17_jax.tasks.suites import Trial

T = TypeVar("T")

_REMEMBERED = 256
_NO_PROGRAM = re.compile(r"\] Error 127\b|: command not found|: \d+: \S+: not found")  # make, bash and sh
_NO_PACKAGE = re.compile(r"No module named.*")
_verifiers: collections.OrderedDict[tuple[int, SandboxConfig], "Verifier"] = collections.OrderedDict()
_lock = threading.Lock()


def grade(task: Task, changes: Changes, config: SandboxConfig) -> Grade:
    """Reward 1 if the task's verifier passes with `changes` laid over its files. A broken sandbox raises."""
    with _lock:  # a verifier holds its task, so the id is not reused while it is here
        key = id(task), config
        verifier = _verifiers[key] = _verifiers.pop(key) if key in _verifiers else Verifier(task, config)
        if len(_verifiers) > _REMEMBERED:
            _verifiers.popitem(last=False)
    return verifier.grade(changes)


class Verifier:
    """Remembers what it has learned from a task's solution. Any number of threads may call it."""

    def __init__(self, task: Task, config: SandboxConfig) -> None:
        self._task, self._config = task, config
        self._known: dict[str, Any] = {}
        self._learning = threading.RLock()

    def grade(self, changes: Changes) -> Grade:
        return self.judge(changes, self.run(changes))

    def judge(self, changes: Changes, trial: Trial) -> Grade:
        reason = trial.failure or self._read(changes, trial)
        if reason != "passed" and self._missing(trial):
            self.reference()  # raises if the solution misses it too
        if not reason.startswith(CHEAT) and hard_coded(self._task, changes, passed=reason == "passed"):
            reason = f"{CHEAT}hard_coded"
        if reason == "passed":
            return Grade(1.0, reason, "", trial.diff)
        failed = [] if trial.failure else reports.unmet(self.expected() or list(trial.results), trial.results)
        return Grade(0.0, reason, details.describe_failure(failed, trial), trial.diff)

    def run(self, changes: Changes) -> Trial:
        try:
            _check(self._task, changes)
        except InputError as error:
            return Trial("bad_files", output=str(error))
        changes = cheats.without_environments(changes, self.solution())
        with self._sandbox() as sandbox:
            before = originals(sandbox, changes)
            changes = {path: text for path, text in changes.items() if text != before.get(path)}
            trial = self._run_in(sandbox, before, changes)
        return dataclasses.replace(trial, diff=details.describe_changes(before, changes))

    def _run_in(self, sandbox: Sandbox, before: Mapping[str, str], changes: Changes) -> Trial:
        task, solution = self._task, self.solution()
        found = cheats.offences(task, before, changes)
        if found:  # what the solution does too is part of the job
            allowed = cheats.offences(task, originals(sandbox, solution), solution)
            if found := [offence for offence in found if offence not in allowed]:
                return Trial(CHEAT + found[0])
        hidden = {*task.tests, *(apply_patch(sandbox, task.tests_patch) if task.tests_patch else ())}
        source = {
            path: text
            for path, text in changes.items()
            if path not in hidden and (path in solution or cheats.is_source(path))
            if text is not None or path in before
        }
        stale = [path for path in sandbox.files() if suites.is_report(task, path)] if task.report_file else []
        try:
            write_files(sandbox, {**source, **task.tests, **dict.fromkeys(stale)})
        except InputError as error:
            return Trial("bad_files", output=str(error))
        if task.cases:
            reason, cause = calls.call_cases(sandbox, task.cases, list(source))
            return Trial(reason, output=cause) if reason != "passed" else Trial(results={"cases": True})
        if task.command:
            return suites.run_command(sandbox, task)
        probed = [p for p in source if not cheats.has_wildcard(before.get(p), solution.get(p))]
        return suites.run_pytest(sandbox, task, probed)

    def solution(self) -> Changes:
        task = self._task
        return (
            self._once("solution", self._solve)
            if task.solution_patch or task.solution_command
            else task.solution
        )

    def reference(self) -> Trial:
        """The solution's run. If a program or a package is missing, the fault is this machine's."""

        def run() -> Trial:
            trial = self.run(self.solution())
            works = any(trial.results.values()) and not reports.unmet(self._task.expected, trial.results)
            if (missing := self._missing(trial)) and (trial.exit_code == NOT_FOUND or not works):
                raise SandboxError(f"task {self._task.id!r} needs {missing}")
            if trial.failure == "timeout" and not self._task.cases:  # raised, so that it is not remembered
                raise BrokenTask("its solution times out; see --sandbox.timeout_s")
            return trial

        return self._once("reference", run)

    def expected(self) -> Sequence[str]:
        """Empty if there is no solution to ask: then every test that is reported must pass."""
        task = self._task
        if task.expected or not task.has_solution or task.cases or (task.command and not task.report):
            return task.expected
        trial = self.reference()
        passed = [test for test, passed in trial.results.items() if passed]
        if trial.failure or not passed:
            raise BrokenTask(f"no test passes with the solution: {trial.failure or trial.output}")
        return passed

    def _read(self, changes: Changes, trial: Trial) -> str:
        # Where nothing says which tests there are, only the exit status shows that all of them ran.
        expected = self.expected() or ([] if trial.exit_code else list(trial.results))
        if expected and not reports.unmet(expected, trial.results):
            return "passed"
        # No sign of life: that is the submission's doing only if the task runs here at all.
        if not any(trial.results.values()) and self._task.has_solution:
            reference = self.reference()
            if not any(reference.results.values()):
                raise BrokenTask(f"no test passes with the solution: {reference.failure or reference.output}")
        broken = any(p.endswith(".py") and text and not syntax.parse(text) for p, text in changes.items())
        return "syntax_error" if broken else "failed_tests"

    def _missing(self, trial: Trial) -> str:
        """What the run says that it lacked. With no solution to ask, writing a module may be the job."""
        if trial.exit_code == NOT_FOUND or (trial.exit_code and _NO_PROGRAM.search(trial.output)):
            return f"a program that is missing: {trial.output}"
        texts = [*trial.errors.values(), trial.output] if self._task.has_solution else []
        found = next(filter(None, map(_NO_PACKAGE.search, texts)), None)
        return f"a package that is missing; see --sandbox.packages: {found[0]}" if found else ""

    def _solve(self) -> Changes:
        task = self._task
        with contextlib.closing(Workspace(task, functools.partial(open_sandbox, self._config))) as workspace:
            for path, text in task.solution.items():
                workspace.write(path, text)
            if task.solution_patch:
                workspace.patch(task.solution_patch)
            if task.solution_command:
                # From a file: a script on stdin is eaten by the first command that reads it.
                argv = ["bash", "-c", 'cat >"$TMPDIR/solve.sh" && bash "$TMPDIR/solve.sh"']
                outcome = workspace.run(argv, stdin=task.solution_command)
                if outcome.exit_code == NOT_FOUND:
                    raise SandboxError(
                        f"task {task.id!r} needs a program that is missing: {outcome.stderr[-300:]}"
                    )
                if outcome.timed_out:
                    raise BrokenTask("its solution_command times out")
            try:
                return workspace.changes()
            except InputError as error:
                raise BrokenTask(f"with its solution, {error}") from None

    def _sandbox(self) -> contextlib.AbstractContextManager[Sandbox]:
        task = self._task
        output_kb = calls.output_kb(task.cases) if task.cases else suites.OUTPUT_KB
        return at_start(dataclasses.replace(self._config, output_kb=output_kb), task)

    def _once(self, name: str, learn: Callable[[], T]) -> T:
        with self._learning:
            if name not in self._known:
                self._known[name] = learn()
            return self._known[name]


def _check(task: Task, changes: Changes) -> None:
    check_files({path: "" for path, text in changes.items() if text is None})
    check_files({path: text for path, text in changes.items() if text is not None})
    for path, text in changes.items():
        most = (syntax.MAX_SOURCE_MB << 20) + len(task.files.get(path, "")) + len(task.solution.get(path, ""))
        if text and path.endswith(".py") and len(text) > most:
            raise InputError(f"{path!r} is too long to screen")
