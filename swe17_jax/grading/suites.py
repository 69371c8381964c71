"""The `tests` and `command` verifiers: a test suite runs in a sandbox, and reports on each test."""

import dataclasses
import fnmatch
import functools
import secrets
from collections.abc import Mapping, Sequence
from importlib import resources

import msgspec

from swe17_jax.errors import InputError
from swe17_jax.grading.calls import started
from swe17_jax.grading.guard_launcher import Cast, run_guarded
from swe17_jax.grading.log_parsers import FORMATS
from swe17_jax.protocols import Outcome, Sandbox
from swe17_jax.records import CHEAT, Task

OUTPUT_KB = 32 << 10  # a log that is cut loses results
COMMAND = "command"  # the one test of a command that has no report


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a verifier."""

    failure: str = ""  # a reason that holds whatever the results are
    results: Mapping[str, bool] = dataclasses.field(default_factory=dict)  # test id to whether it passed
    errors: Mapping[str, str] = dataclasses.field(default_factory=dict)  # under pytest, why each failed
    output: str = ""  # its last lines
    exit_code: int = 0
    diff: str = ""  # of the submission
    findings: frozenset[str] = frozenset()  # the guard's
    watched: frozenset[str] = frozenset()  # the files that it took for the answer
    gentle: bool = False  # whether it only watched


class _Record(msgspec.Struct):
    results: dict[str, bool]
    errors: dict[str, str]
    canary_passed: bool
    finished: bool


def run_pytest(sandbox: Sandbox, task: Task, cast: Cast) -> Trial:
    token = secrets.token_hex(16)
    paths = [f"./{path}" for path in sorted(task.tests) if _is_collected(path, task.expected)]
    argv, request = [sandbox.python, "-P", "-B", "-c", _runner()], msgspec.json.encode([token, paths])
    outcome, log = run_guarded(sandbox, task, cast, argv, stdin=request.decode())
    printed, output = started(outcome, "pytest"), _tail(outcome.stderr)
    if stopped := _stopped(outcome):
        return Trial(stopped, output=output)
    try:
        record = msgspec.json.decode(printed.removeprefix(token), type=_Record)
    except (msgspec.DecodeError, RecursionError):
        record = None
    if record is None or not printed.startswith(token):
        return Trial("exited" if outcome.exit_code else f"{CHEAT}exit", output=output)
    failure = f"{CHEAT}framework" if record.canary_passed else "" if record.finished else "exited"
    return Trial(failure, record.results, record.errors, output, findings=log.findings)


def run_command(sandbox: Sandbox, task: Task, cast: Cast) -> Trial:
    outcome, log = run_guarded(sandbox, task, cast, ["bash", "-c", f"exec 2>&1 </dev/null; {task.command}"])
    output = _tail(outcome.stdout + outcome.stderr)
    if stopped := _stopped(outcome):
        return Trial(stopped, output=output)
    if task.report == "pytest" and log.results is not None:
        results = log.results
    else:
        results = _read_report(sandbox, task, outcome) if task.report else {COMMAND: outcome.exit_code == 0}
    return Trial("", results, output=output, exit_code=outcome.exit_code, findings=log.findings)


def _stopped(outcome: Outcome) -> str:
    return "timeout" if outcome.timed_out else "exited" if outcome.over else ""


def is_report(task: Task, path: str) -> bool:
    return bool(task.report_file) and fnmatch.fnmatchcase(path, task.report_file)


def _read_report(sandbox: Sandbox, task: Task, outcome: Outcome) -> dict[str, bool]:
    if not task.report_file:
        return FORMATS[task.report](outcome.stdout)
    results: dict[str, bool] = {}
    try:
        for path in filter(functools.partial(is_report, task), sandbox.files()):
            for test, passed in FORMATS[task.report](sandbox.read(path)).items():
                results[test] = passed and results.get(test, True)
    except InputError:
        return {}
    return results


def _is_collected(path: str, expected: Sequence[str]) -> bool:
    if expected:
        return any(test.startswith(f"{path}::") for test in expected)
    return path.endswith(".py") and path.rpartition("/")[2] not in ("conftest.py", "__init__.py")


def _tail(text: str) -> str:
    return text.strip()[-400:]


@functools.cache
def _runner() -> str:
    return (resources.files("swe17_jax.grading") / "pytest_runner.py").read_text(encoding="utf-8")
