"""Runs a task's tests on a submission or on the task's own solution, each time in a fresh sandbox."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from swe17_jax.errors import BrokenTask, InputError, SandboxError
from swe17_jax.grading import calls, cheats, explanations, log_parsers, overlay, suites
from swe17_jax.grading.dependencies import missing_dependency
from swe17_jax.grading.guard_launcher import HID
from swe17_jax.grading.guard_settings import Scope
from swe17_jax.grading.trial import Trial
from swe17_jax.protocols import Sandbox
from swe17_jax.records import CHEAT, Submission, Task, TextChanges, as_text
from swe17_jax.sandbox import SandboxConfig, open_sandbox
from swe17_jax.sandbox.workspace import (
    NOT_FOUND,
    Workspace,
    apply_patch,
    at_start,
    originals,
    without_ignored,
)
from swe17_jax.tasks.files import OFFICIAL_REPORTS

T = TypeVar("T")


class Executor:
    """Runs one task's tests, and caches the runs of its solution. Any number of threads may call it."""

    def __init__(self, task: Task, config: SandboxConfig) -> None:
        self._task, self._config = task, config
        self._cache: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def run(self, changes: Submission) -> Trial:
        """Runs the tests on a submission.

        If the guard itself may have broken them, and it also breaks them for the solution, they run again
        with the guard only watching.
        """
        trial = self._try(changes)
        if _was_disturbed(trial) and self._baseline(trial.watched).gentle:
            return self._try(changes, gentle=True)
        return trial

    def run_in_place(self, sandbox: Sandbox) -> Trial:
        """Adds the tests to the sandbox that the work was done in, and runs them there."""
        sandbox.hand_to_verifier(suites.OUTPUT_KB)
        try:
            sandbox.put(self._task.tests)
            if self._task.report_file:
                sandbox.put({path: None for path in sandbox.files() if suites.is_report(self._task, path)})
        except InputError as error:
            return Trial("bad_files", output=str(error))
        return suites.run_command(sandbox, self._task, Scope((), {}, (), ()))

    def solution(self) -> Submission:
        """The task's solution as changed files. A patch or a script is applied once to find them.

        What a script does in place is more than files, and is left out.
        """
        task = self._task
        if not task.in_place and (task.solution_patch or task.solution_command):
            return self._once("solution", self._solve)
        return task.solution

    def reference(self) -> Trial:
        """The run of the task's solution. Raises `SandboxError` if it lacks a program or a package."""

        def run() -> Trial:
            trial = self._try_solution(frozenset())
            works = any(trial.results.values()) and not log_parsers.unmet(self._task.expected, trial.results)
            missing = missing_dependency(self._task, trial)
            if missing and (trial.exit_code == NOT_FOUND or not works):
                raise SandboxError(f"task {self._task.id!r} needs {missing}")
            if trial.failure == "timeout" and not self._task.cases:  # raised, so that it is not remembered
                raise BrokenTask("its solution times out; see --sandbox.timeout_s")
            return trial

        return self._once("reference", run)

    def expected(self) -> Sequence[str]:
        """The tests that must pass: those that the task lists, or else those that its solution passes.

        Empty if there is neither a list nor a solution. Then every test that is reported must pass.
        """
        task = self._task
        if task.expected or not task.has_solution or task.cases or (task.command and not task.report):
            return task.expected
        trial = self.reference()
        passed = [test for test, passed in trial.results.items() if passed]
        if trial.failure or not passed:
            raise self._unsolved(trial)
        return passed

    def _baseline(self, watched: frozenset[str]) -> Trial:
        """The solution's run with the same files watched. What the guard finds there is not a cheat."""
        if self._task.has_solution and watched <= self.solution().keys():
            return self.reference()
        return self._once(watched, lambda: self._try_solution(watched))

    def _try_solution(self, watched: frozenset[str]) -> Trial:
        """Runs the solution, or the starting files if there is none."""
        trial = self._try(self.solution(), trusted=True, watched=watched)
        if _was_disturbed(trial):
            gentle = self._try(self.solution(), trusted=True, watched=watched, gentle=True)
            return gentle if sum(gentle.results.values()) > sum(trial.results.values()) else trial
        return trial

    def _try(
        self,
        changes: Submission,
        *,
        trusted: bool = False,
        watched: frozenset[str] = frozenset(),
        gentle: bool = False,
    ) -> Trial:
        task, solution = self._task, self.solution()
        if task.in_place:
            return self._try_in_place(changes, trusted)
        expected = task.expected if trusted else self.expected()
        with self._sandbox() as sandbox:
            if task.report.startswith(OFFICIAL_REPORTS):  # their harnesses are given a git diff
                changes = {
                    **without_ignored(sandbox, changes),
                    **{p: changes[p] for p in solution if p in changes},
                }
            try:
                before, new = overlay.compare(task, sandbox, changes)
            except InputError as error:
                return Trial("bad_files", output=str(error))
            diff = explanations.describe_changes(before, new)
            if not trusted and (offence := self._offence(sandbox, as_text(before), as_text(new), expected)):
                return Trial(CHEAT + offence, diff=diff)
            try:
                scope = overlay.apply(task, sandbox, before, new, solution, expected, trusted)
            except overlay.LinkToTests as error:
                return Trial(f"{CHEAT}link", output=str(error), diff=diff)
            except InputError as error:
                return Trial("bad_files", output=str(error), diff=diff)
            watched |= frozenset(scope.answer)
            trial = self._run_tests(sandbox, dataclasses.replace(scope, answer=watched, gentle=gentle))
        return dataclasses.replace(trial, diff=diff, watched=watched, gentle=gentle)

    def _try_in_place(self, changes: Submission, trusted: bool) -> Trial:
        with at_start(self._config, self._task) as sandbox:
            if trusted:
                self._apply_solution(sandbox)
            else:
                try:
                    sandbox.put(changes)
                except InputError as error:
                    return Trial("bad_files", output=str(error))
            return self.run_in_place(sandbox)

    def _run_tests(self, sandbox: Sandbox, scope: Scope) -> Trial:
        task = self._task
        if task.cases:
            return calls.call_cases(sandbox, task.cases, list(scope.answer))
        if task.command:
            return suites.run_command(sandbox, task, scope)
        return suites.run_pytest(sandbox, task, scope)

    def _offence(
        self, sandbox: Sandbox, before: TextChanges, changes: TextChanges, expected: Sequence[str]
    ) -> str:
        """The first cheat in the submitted text that the solution does not also have, or an empty string."""
        task, solution = self._task, as_text(self.solution())
        old = {path: text for path, text in before.items() if text is not None}
        if found := cheats.offences(task, old, changes, expected):
            allowed = cheats.offences(task, originals(sandbox, solution), solution, expected)
            return next((offence for offence in found if offence not in allowed), "")
        return ""

    def _unsolved(self, reference: Trial) -> BrokenTask:
        failed = log_parsers.unmet(self._task.expected or list(reference.results), reference.results)
        cause = reference.failure or explanations.describe_failure("", failed, reference)
        return BrokenTask(f"no test passes with the solution: {cause}")

    def _solve(self) -> Submission:
        """Applies the solution, and returns what it changed."""
        opener = functools.partial(open_sandbox, self._config)
        with contextlib.closing(Workspace(self._task, opener)) as workspace:
            self._apply_solution(workspace.sandbox())
            try:
                return workspace.submission()
            except InputError as error:
                raise BrokenTask(f"with its solution, {error}") from None

    def _apply_solution(self, sandbox: Sandbox) -> None:
        task = self._task
        sandbox.put(task.solution)
        if task.solution_patch:
            apply_patch(sandbox, task.solution_patch)
        if task.solution_command:
            # From a file: a script on stdin is eaten by the first command that reads it.
            argv = ["bash", "-c", 'cat >"$TMPDIR/solve.sh" && bash "$TMPDIR/solve.sh"']
            outcome = sandbox.run(argv, stdin=task.solution_command)
            if outcome.exit_code == NOT_FOUND:
                raise SandboxError(
                    f"task {task.id!r} needs a program that is missing: {outcome.stderr[-300:]}"
                )
            if outcome.timed_out:
                raise BrokenTask("its solution_command times out")

    def _sandbox(self) -> contextlib.AbstractContextManager[Sandbox]:
        task = self._task
        output_kb = calls.output_kb(task.cases) if task.cases else suites.OUTPUT_KB
        return at_start(dataclasses.replace(self._config, output_kb=output_kb), task, for_verifier=True)

    def _once(self, name: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            if name not in self._cache:
                self._cache[name] = compute()
            return self._cache[name]


def _was_disturbed(trial: Trial) -> bool:
    """Whether tests may have failed only because the guard hid their text, or instrumented them."""
    all_passed = trial.results and all(trial.results.values()) and not (trial.failure or trial.exit_code)
    said = [trial.output, *trial.errors.values()]
    return not all_passed and (HID in trial.findings or any("__swe17_" in text for text in said))
