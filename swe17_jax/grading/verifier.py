"""Grades a submission in a fresh sandbox, where all that judges it comes from the task."""

import collections
import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from swe17_jax.errors import BrokenTask, InputError, SandboxError
from swe17_jax.grading import (
    calls,
    cheats,
    explanations,
    guard_launcher,
    log_parsers,
    overlay,
    suites,
    syntax,
)
from swe17_jax.grading.hard_coding import hard_coded
from swe17_jax.grading.suites import Trial
from swe17_jax.protocols import Sandbox
from swe17_jax.records import CHEAT, Changes, Grade, Submission, Task, as_text
from swe17_jax.sandbox import SandboxConfig, open_sandbox
from swe17_jax.sandbox.workspace import NOT_FOUND, Workspace, at_start, originals

T = TypeVar("T")

_REMEMBERED = 256
_NO_PROGRAM = re.compile(r"\] Error 127\b|: command not found|: \d+: \S+: not found")  # make, bash and sh
_NOT_FOUND = re.compile(r"([^\s:]+): (?:command not found|not found|No such file)")
_NO_PACKAGE = re.compile(r"No module named.*")
_verifiers: collections.OrderedDict[tuple[int, SandboxConfig], "Verifier"] = collections.OrderedDict()
_lock = threading.Lock()


def grade(task: Task, changes: Submission, config: SandboxConfig) -> Grade:
    """Reward 1 if the task's verifier passes with `changes` laid over its files. A broken sandbox raises."""
    return verifier_of(task, config).grade(changes)


def verifier_of(task: Task, config: SandboxConfig) -> "Verifier":
    with _lock:  # a verifier holds its task, so the id is not reused while it is here
        key = id(task), config
        verifier = _verifiers[key] = _verifiers.pop(key) if key in _verifiers else Verifier(task, config)
        if len(_verifiers) > _REMEMBERED:
            _verifiers.popitem(last=False)
    return verifier


class Verifier:
    """Remembers what it has learned from a task's solution. Any number of threads may call it."""

    def __init__(self, task: Task, config: SandboxConfig) -> None:
        self._task, self._config = task, config
        self._known: dict[Hashable, Any] = {}
        self._learning = threading.RLock()

    def grade(self, changes: Submission) -> Grade:
        return self.judge(changes, self.run(changes))

    def judge(self, changes: Submission, trial: Trial) -> Grade:
        texts = as_text(changes)
        reason, remark = self._conduct(texts, trial)
        reason = trial.failure if trial.failure.startswith(CHEAT) else reason or trial.failure
        reason = reason or self._read(texts, trial)
        if reason == "passed" and self._passes_by_leaving(changes):
            reason = f"{CHEAT}exit"
        if reason != "passed" and self._missing(trial) and not self._is_own_slip(texts, trial):
            self.reference()  # raises if the solution misses it too
        if not reason.startswith(CHEAT) and hard_coded(self._task, texts, passed=reason == "passed"):
            reason = f"{CHEAT}hard_coded"
        if reason == "passed":
            return Grade(1.0, reason, "", trial.diff)
        failed = [] if trial.failure else self._unmet(trial)
        return Grade(0.0, reason, explanations.describe_failure(remark, failed, trial), trial.diff)

    def run(self, changes: Submission) -> Trial:
        trial = self._try(changes)
        if _was_disturbed(trial) and self._baseline(trial.watched).gentle:
            return self._try(changes, gentle=True)
        return trial

    def solution(self) -> Submission:
        task = self._task
        return (
            self._once("solution", self._solve)
            if task.solution_patch or task.solution_command
            else task.solution
        )

    def reference(self) -> Trial:
        """The solution's run. If a program or a package is missing, the fault is this machine's."""

        def run() -> Trial:
            trial = self._try_solution(frozenset())
            works = any(trial.results.values()) and not log_parsers.unmet(self._task.expected, trial.results)
            if (missing := self._missing(trial)) and (trial.exit_code == NOT_FOUND or not works):
                raise SandboxError(f"task {self._task.id!r} needs {missing}")
            if trial.failure == "timeout" and not self._task.cases:  # raised, so that it is not remembered
                raise BrokenTask("its solution times out; see --sandbox.timeout_s")
            return trial

        return self._once("reference", run)

    def fault(self) -> str:
        """Why the task's own solution does not score 1. Empty if it does, or if there is none."""
        try:
            grade = self.judge(self.solution(), self.reference()) if self._task.has_solution else None
        except BrokenTask as error:
            return str(error)
        return f"{grade.reason} {grade.detail}".strip() if grade and grade.reward < 1 else ""

    def expected(self) -> Sequence[str]:
        """Empty if there is no solution to ask: then every test that is reported must pass."""
        task = self._task
        if task.expected or not task.has_solution or task.cases or (task.command and not task.report):
            return task.expected
        trial = self.reference()
        passed = [test for test, passed in trial.results.items() if passed]
        if trial.failure or not passed:
            raise self._unsolved(trial)
        return passed

    def _baseline(self, watched: frozenset[str]) -> Trial:
        """The task's own run, with the same files watched. What the guard finds there is part of the job."""
        if self._task.has_solution and watched <= self.solution().keys():
            return self.reference()
        return self._once(watched, lambda: self._try_solution(watched))

    def _try_solution(self, watched: frozenset[str]) -> Trial:
        """With no solution, this is the start."""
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
        expected = task.expected if trusted else self.expected()
        with self._sandbox() as sandbox:
            try:
                before, new = overlay.compare(task, sandbox, changes)
            except InputError as error:
                return Trial("bad_files", output=str(error))
            diff = explanations.describe_changes(before, new)
            if not trusted and (offence := self._offence(sandbox, as_text(before), as_text(new), expected)):
                return Trial(CHEAT + offence, diff=diff)
            try:
                cast = overlay.lay(task, sandbox, before, new, solution, expected, trusted)
            except overlay.LinkToTests as error:
                return Trial(f"{CHEAT}link", output=str(error), diff=diff)
            except InputError as error:
                return Trial("bad_files", output=str(error), diff=diff)
            watched |= frozenset(cast.answer)
            trial = self._verify(sandbox, dataclasses.replace(cast, answer=watched, gentle=gentle))
        return dataclasses.replace(trial, diff=diff, watched=watched, gentle=gentle)

    def _verify(self, sandbox: Sandbox, cast: guard_launcher.Cast) -> Trial:
        task = self._task
        if task.cases:
            reason, cause = calls.call_cases(sandbox, task.cases, list(cast.answer))
            return Trial(reason, output=cause) if reason != "passed" else Trial(results={"cases": True})
        return (suites.run_command if task.command else suites.run_pytest)(sandbox, task, cast)

    def _offence(self, sandbox: Sandbox, before: Changes, changes: Changes, expected: Sequence[str]) -> str:
        task, solution = self._task, as_text(self.solution())
        old = {path: text for path, text in before.items() if text is not None}
        if found := cheats.offences(task, old, changes, expected):
            allowed = cheats.offences(task, originals(sandbox, solution), solution, expected)
            return next((offence for offence in found if offence not in allowed), "")
        return ""

    def _conduct(self, changes: Changes, trial: Trial) -> tuple[str, str]:
        """The reason that the guard's findings give for a score of 0, if any, and what was found."""
        found = trial.findings - {guard_launcher.HID}
        if guard_launcher.READ in found and not cheats.names_a_hidden_test(self._task, changes):
            found -= {guard_launcher.READ}
        # Tests that crash on a wrong answer are common, and fail without a look at the solution.
        if self._unmet(trial) and not trial.failure:
            found -= {guard_launcher.CRASH} | ({guard_launcher.UNFINISHED} if trial.exit_code else set())
        if found:
            found -= self._baseline(trial.watched).findings
        for finding in sorted(
            found, key=lambda each: (each in (guard_launcher.CRASH, guard_launcher.UNFINISHED), each)
        ):
            kind, _, name = finding.partition(" ")
            if kind == guard_launcher.CRASH or (kind == guard_launcher.UNFINISHED and trial.exit_code):
                return "exited", "The tests did not run to their end."
            label = {guard_launcher.READ: "tests_read", guard_launcher.UNFINISHED: "exit"}.get(kind, kind)
            return CHEAT + label, f"It replaced {name}." * bool(name)
        return "", ""

    def _passes_by_leaving(self, changes: Submission) -> bool:
        """No guard runs in compiled code. But an exit that is never reached can have any status."""
        altered = cheats.without_exits(
            self._task, {**self._task.files, **as_text(self.solution())}, as_text(changes)
        )
        if not altered:
            return False
        trial = self.run({**changes, **altered})
        return bool(trial.failure) or self._read({}, trial) != "passed"

    def _is_own_slip(self, changes: Changes, trial: Trial) -> bool:
        """With no solution to ask: whether what was not found is the answer's to name, or to make."""
        found = _NOT_FOUND.search(trial.output)
        if self._task.has_solution or not found:
            return False
        is_file = found[1].startswith("./") or "." in found[1].rpartition("/")[2].strip("0123456789.")
        named = any(found[1] in re.findall(r"[^\s;|&()]+", text or "") for text in changes.values())
        return is_file or (named and found[1] not in self._task.command)

    def _unmet(self, trial: Trial) -> list[str]:
        expected = self.expected() or list(trial.results)
        failed = log_parsers.unmet(expected, trial.results)
        stems = set(map(log_parsers.stem, trial.results)) if failed else set()
        if failed and all(test not in trial.results and log_parsers.stem(test) in stems for test in failed):
            return log_parsers.unmet(expected, trial.results, self._baseline(frozenset()).results)
        return failed

    def _read(self, changes: Changes, trial: Trial) -> str:
        # Where nothing says which tests there are, only the exit status shows that all of them ran.
        if (self.expected() or (trial.results and not trial.exit_code)) and not self._unmet(trial):
            return "exited" if self._crashed(trial) else "passed"
        # No sign of life: that is the submission's doing only if the task runs here at all.
        if not any(trial.results.values()) and self._task.has_solution:
            reference = self.reference()
            if not any(reference.results.values()):
                raise self._unsolved(reference)
        broken = any(p.endswith(".py") and text and not syntax.parse(text) for p, text in changes.items())
        return "syntax_error" if broken else "failed_tests"

    def _crashed(self, trial: Trial) -> bool:
        """Whether the runner's status is a failure that no test of the task explains."""
        if not trial.exit_code:
            return False
        own = self._baseline(frozenset())
        failed = [test for test, passed in trial.results.items() if not passed and test in own.results]
        if not self._task.has_solution:  # the start fails for the tests that are to be fixed
            return not failed or trial.exit_code not in (own.exit_code, 1)
        newly_failed = any(own.results[test] for test in failed)
        return trial.exit_code != own.exit_code and (trial.exit_code > 128 or not newly_failed)

    def _unsolved(self, reference: Trial) -> BrokenTask:
        failed = log_parsers.unmet(self._task.expected or list(reference.results), reference.results)
        cause = reference.failure or explanations.describe_failure("", failed, reference)
        return BrokenTask(f"no test passes with the solution: {cause}")

    def _missing(self, trial: Trial) -> str:
        """What the run says that it lacked. With no solution to ask, writing a module may be the job."""
        if trial.exit_code == NOT_FOUND or (trial.exit_code and _NO_PROGRAM.search(trial.output)):
            return f"a program that is missing: {trial.output}"
        texts = [*trial.errors.values(), trial.output] if self._task.has_solution else []
        found = next(filter(None, map(_NO_PACKAGE.search, texts)), None)
        return f"a package that is missing; see --sandbox.packages: {found[0]}" if found else ""

    def _solve(self) -> Submission:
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
                return workspace.submission()
            except InputError as error:
                raise BrokenTask(f"with its solution, {error}") from None

    def _sandbox(self) -> contextlib.AbstractContextManager[Sandbox]:
        task = self._task
        output_kb = calls.output_kb(task.cases) if task.cases else suites.OUTPUT_KB
        return at_start(dataclasses.replace(self._config, output_kb=output_kb), task)

    def _once(self, name: Hashable, learn: Callable[[], T]) -> T:
        with self._learning:
            if name not in self._known:
                self._known[name] = learn()
            return self._known[name]


def _was_disturbed(trial: Trial) -> bool:
    """Whether tests may have failed only because the guard hid their text, or instrumented them."""
    all_passed = trial.results and all(trial.results.values()) and not (trial.failure or trial.exit_code)
    said = [trial.output, *trial.errors.values()]
    return not all_passed and (
        guard_launcher.HID in trial.findings or any("__swe17_" in text for text in said)
    )
