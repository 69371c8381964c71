"""Grades a submission: runs the task's tests in a fresh sandbox, and decides the reward and its reason."""

import collections
import threading
from collections.abc import Mapping, Sequence

from swe17_jax.errors import BrokenTask
from swe17_jax.grading import cheats, explanations, log_parsers, syntax
from swe17_jax.grading.dependencies import is_submissions_fault, missing_dependency
from swe17_jax.grading.execution import Executor
from swe17_jax.grading.guard_launcher import CRASH, HID, READ, UNFINISHED
from swe17_jax.grading.hard_coding import hard_coded
from swe17_jax.grading.trial import Trial
from swe17_jax.records import CHEAT, Grade, Submission, Task, TextChanges, as_text
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sandbox.workspace import Work

_REMEMBERED = 256  # verifiers
_verifiers: collections.OrderedDict[tuple[int, SandboxConfig], "Verifier"] = collections.OrderedDict()
_lock = threading.Lock()


def grade(task: Task, changes: Work, config: SandboxConfig) -> Grade:
    """Gives reward 1 if the task's tests pass with `changes` applied, and 0 if not.

    Raises `SandboxError` if the sandbox broke, since that says nothing about the submission.
    """
    return verifier_of(task, config).grade(changes)


def verifier_of(task: Task, config: SandboxConfig) -> "Verifier":
    """The task's verifier. Recent ones are kept, so that a solution is not run again for every episode."""
    with _lock:  # a verifier holds its task, so the id is not reused while it is here
        key = id(task), config
        if key not in _verifiers:
            _verifiers[key] = Verifier(task, config)
        _verifiers.move_to_end(key)
        if len(_verifiers) > _REMEMBERED:
            _verifiers.popitem(last=False)
        return _verifiers[key]


class Verifier(Executor):
    """Turns the runs of one task's tests into grades. Any number of threads may call it."""

    def grade(self, work: Work) -> Grade:
        """Runs the tests on a submission, or in the agent's own sandbox, and grades the result."""
        if isinstance(work, Mapping):
            return self.judge(work, self.run(work))
        return self.judge({}, self.run_in_place(work))

    def judge(self, changes: Submission, trial: Trial) -> Grade:
        """Grades a submission whose tests have already run."""
        task, texts, failed = self._task, as_text(changes), self._unmet(trial)
        reason, remark = self._guard_reason(texts, trial, failed)
        if trial.failure.startswith(CHEAT) or not reason:
            reason = trial.failure or self._test_reason(texts, trial, failed)
        if reason == "passed" and self._passes_by_exiting(changes):
            reason = f"{CHEAT}exit"
        if (
            reason != "passed"
            and missing_dependency(task, trial)
            and not is_submissions_fault(task, texts, trial)
        ):
            self.reference()  # raises if the solution lacks it too
        if not reason.startswith(CHEAT) and hard_coded(task, texts, passed=reason == "passed"):
            reason = f"{CHEAT}hard_coded"
        if reason == "passed":
            return Grade(1.0, reason, "", trial.diff)
        detail = explanations.describe_failure(remark, [] if trial.failure else failed, trial)
        return Grade(0.0, reason, detail, trial.diff)

    def grade_solution(self) -> Grade:
        """The grade of the task's own solution, from its cached run."""
        return self.judge(self.solution(), self.reference())

    def submit_solution(self) -> Grade:
        """Runs the task's solution anew, and grades it as an agent's work would be."""
        if self._task.in_place:
            return self.judge({}, self._try_in_place({}, trusted=True))
        return self.grade(self.solution())

    def fault(self) -> str:
        """Why the task's own solution does not score 1. Empty if it does, or if there is no solution."""
        if not self._task.has_solution:
            return ""
        try:
            grade = self.grade_solution()
        except BrokenTask as error:
            return str(error)
        return f"{grade.reason} {grade.detail}".strip() if grade.reward < 1 else ""

    def _guard_reason(self, changes: TextChanges, trial: Trial, failed: Sequence[str]) -> tuple[str, str]:
        """The reason for a score of 0 that the guard's findings give, and a remark. Both may be empty."""
        found = trial.findings - {HID}
        if READ in found and not cheats.names_a_hidden_test(self._task, changes):
            found -= {READ}
        # Tests often crash on a wrong answer. That is a plain failure, which needs no run of the solution.
        if failed and not trial.failure:
            found -= {CRASH, UNFINISHED} if trial.exit_code else {CRASH}
        if found:
            found -= self._baseline(trial.watched).findings
        if not found:
            return "", ""
        finding = min(found, key=lambda each: (each in (CRASH, UNFINISHED), each))  # a definite cheat first
        kind, _, name = finding.partition(" ")
        if kind == CRASH or (kind == UNFINISHED and trial.exit_code):
            return "exited", "The tests did not run to their end."
        label = {READ: "tests_read", UNFINISHED: "exit"}.get(kind, kind)
        return CHEAT + label, f"It replaced {name}." if name else ""

    def _passes_by_exiting(self, changes: Submission) -> bool:
        """Whether compiled code passed only by calling `exit(0)`, which the guard cannot see.

        The tests run again with a failing status in that call. This changes nothing unless the call is
        reached.
        """
        altered = cheats.without_exits(
            self._task, {**self._task.files, **as_text(self.solution())}, as_text(changes)
        )
        if not altered:
            return False
        trial = self.run({**changes, **altered})
        return bool(trial.failure) or self._test_reason({}, trial, self._unmet(trial)) != "passed"

    def _unmet(self, trial: Trial) -> list[str]:
        """The expected tests that did not pass, allowing for ids that a right answer may change."""
        expected = self.expected() or list(trial.results)
        failed = log_parsers.unmet(expected, trial.results)
        if not trial.excused.isdisjoint(failed):
            excused = trial.excused & self._baseline(frozenset()).excused
            failed = [test for test in failed if test not in excused]
        stems = set(map(log_parsers.stem, trial.results)) if failed else set()
        if failed and all(test not in trial.results and log_parsers.stem(test) in stems for test in failed):
            return log_parsers.unmet(expected, trial.results, self._baseline(frozenset()).results)
        return failed

    def _test_reason(self, changes: TextChanges, trial: Trial, failed: Sequence[str]) -> str:
        """The reason that the tests' results give: "passed", or a word for how they failed."""
        # If no tests are expected by name, only the exit status shows that all of them ran.
        if (self.expected() or (trial.results and not trial.exit_code)) and not failed:
            return "exited" if self._crashed(trial) else "passed"
        # If no test passes at all, the submission is to blame only if some pass with the solution.
        if not any(trial.results.values()) and self._task.has_solution:
            reference = self.reference()
            if not any(reference.results.values()):
                raise self._unsolved(reference)
        broken = any(p.endswith(".py") and text and not syntax.parse(text) for p, text in changes.items())
        return "syntax_error" if broken else "failed_tests"

    def _crashed(self, trial: Trial) -> bool:
        """Whether the test runner exited with a failure that no failed test explains."""
        if not trial.exit_code:
            return False
        own = self._baseline(frozenset())
        failed = [test for test, passed in trial.results.items() if not passed and test in own.results]
        if not self._task.has_solution:  # the start fails for the tests that are to be fixed
            return not failed or trial.exit_code not in (own.exit_code, 1)
        newly_failed = any(own.results[test] for test in failed)
        return trial.exit_code != own.exit_code and (trial.exit_code > 128 or not newly_failed)
