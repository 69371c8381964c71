"""The record of one run of a task's tests, before it is turned into a grade."""

import dataclasses
from collections.abc import Mapping

from swe17_jax.errors import SandboxError
from swe17_jax.protocols import Outcome


@dataclasses.dataclass(frozen=True)
class Trial:
    """What happened when a task's tests ran once on one submission."""

    failure: str = ""  # a reason to score 0 whatever the results are, such as "timeout"
    results: Mapping[str, bool] = dataclasses.field(default_factory=dict)  # test id to whether it passed
    errors: Mapping[str, str] = dataclasses.field(default_factory=dict)  # under pytest, why each test failed
    output: str = ""  # the last lines that the tests printed
    exit_code: int = 0
    diff: str = ""  # what the submission changed
    findings: frozenset[str] = frozenset()  # what the guard reported
    watched: frozenset[str] = frozenset()  # the files that the guard treated as the answer
    gentle: bool = False  # whether the guard only watched, and neither hid nor instrumented the tests
    # Tests that did not pass, but that an official grader accepts. They count if the solution's are the same.
    excused: frozenset[str] = frozenset()


def runner_output(outcome: Outcome, runner: str) -> str:
    """What a runner script printed after its line "ready".

    That line comes before any submitted code runs, so if it is missing the sandbox is at fault.
    """
    if not outcome.stdout.startswith("ready\n"):
        raise SandboxError(f"{runner} did not start in the sandbox: {failure_cause(outcome)}")
    return outcome.stdout.removeprefix("ready\n")


def failure_cause(outcome: Outcome) -> str:
    """A few words on why a command failed, for an error message."""
    if outcome.timed_out:
        return "timed out"
    return outcome.stderr[-300:] or f"status {outcome.exit_code}"
