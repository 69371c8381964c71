"""Notices that tests failed for lack of a program or a package, which may be no fault of the submission."""

import posixpath
import re

from swe17_jax.grading.trial import Trial
from swe17_jax.records import Task, TextChanges
from swe17_jax.sandbox.workspace import NOT_FOUND

_NO_PROGRAM = re.compile(r"\] Error 127\b|: command not found|: \d+: \S+: not found")  # make, bash and sh
_NO_PACKAGE = re.compile(r"No module named.*")
_MISSING_NAME = re.compile(r"([^\s:]+): (?:command not found|not found|No such file)")


def missing_dependency(task: Task, trial: Trial) -> str:
    """Describes the program or package that the run lacked. Empty if it lacked none."""
    if trial.exit_code == NOT_FOUND or (trial.exit_code and _NO_PROGRAM.search(trial.output)):
        return f"a program that is missing: {trial.output}"
    if task.has_solution:  # without one to compare with, the task may be to write that module
        for text in (*trial.errors.values(), trial.output):
            if found := _NO_PACKAGE.search(text):
                return f"a package that is missing; see --sandbox.packages: {found[0]}"
    return ""


def is_submissions_fault(task: Task, changes: TextChanges, trial: Trial) -> bool:
    """For a task with no solution: whether the submission should have made what is missing, or called it."""
    found = _MISSING_NAME.search(trial.output)
    if task.has_solution or not found:
        return False
    name = found[1]
    is_file = name.startswith("./") or "." in posixpath.basename(name).strip("0123456789.")
    is_called = any(name in re.findall(r"[^\s;|&()]+", text or "") for text in changes.values())
    return is_file or (is_called and name not in task.command)
