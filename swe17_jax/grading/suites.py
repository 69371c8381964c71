"""The `tests` and `command` verifiers: a test suite runs in a sandbox, and reports on each test."""

import fnmatch
import functools
import posixpath
import secrets
from collections.abc import Sequence
from importlib import resources

import msgspec

from swe17_jax.errors import InputError
from swe17_jax.grading import official
from swe17_jax.grading.guard_launcher import Log, run_guarded
from swe17_jax.grading.guard_settings import Scope
from swe17_jax.grading.log_parsers import FORMATS
from swe17_jax.grading.trial import Trial, runner_output
from swe17_jax.protocols import Outcome, Sandbox
from swe17_jax.records import CHEAT, Task
from swe17_jax.tasks.files import OFFICIAL_REPORTS

OUTPUT_KB = 32 << 10  # a log that is cut loses results
_RUNNER = (resources.files("swe17_jax.grading") / "pytest_runner.py").read_text(encoding="utf-8")


class _Record(msgspec.Struct):
    """What `pytest_runner` prints."""

    results: dict[str, bool]
    errors: dict[str, str]
    canary_passed: bool
    finished: bool


def run_pytest(sandbox: Sandbox, task: Task, scope: Scope) -> Trial:
    """Runs the task's `tests` with `pytest_runner`, whose report starts with a secret token."""
    token = secrets.token_hex(16)
    paths = [f"./{path}" for path in sorted(task.tests) if _is_collected(path, task.expected)]
    argv, request = [sandbox.python, "-P", "-B", "-c", _RUNNER], msgspec.json.encode([token, paths])
    outcome, log = run_guarded(sandbox, task, scope, argv, stdin=request.decode())
    printed, output = runner_output(outcome, "pytest"), _tail(outcome.stderr)
    if stopped := _stopped(outcome):
        return Trial(stopped, output=output)
    try:
        record = msgspec.json.decode(printed.removeprefix(token), type=_Record)
    except (msgspec.DecodeError, RecursionError):
        record = None
    if record is None or not printed.startswith(token):
        return Trial("exited" if outcome.exit_code else f"{CHEAT}exit", output=output)
    failure = "" if record.finished else "exited"
    if record.canary_passed:
        failure = f"{CHEAT}framework"
    return Trial(failure, record.results, record.errors, output, findings=log.findings)


def run_command(sandbox: Sandbox, task: Task, scope: Scope) -> Trial:
    """Runs the task's `command`, and reads the results from its report or else from its exit status."""
    argv = ["bash", "-c", f"exec 2>&1 </dev/null; {task.command}"]
    # The guard tells the answer from the tests by their files, and an answer in place may be anywhere.
    outcome, log = (sandbox.run(argv), Log()) if task.in_place else run_guarded(sandbox, task, scope, argv)
    output = _tail(outcome.stdout + outcome.stderr)
    if stopped := _stopped(outcome):
        return Trial(stopped, output=output)
    excused: frozenset[str] = frozenset()
    if task.report.startswith(OFFICIAL_REPORTS):
        results, excused = official.results(task, outcome.stdout, log.results or {})
    elif task.report == "pytest" and log.results is not None:
        results = dict(log.results)
    elif task.report:
        results = _read_report(sandbox, task, outcome)
    else:
        results = {"command": outcome.exit_code == 0}
    return Trial(
        "", results, output=output, exit_code=outcome.exit_code, findings=log.findings, excused=excused
    )


def _stopped(outcome: Outcome) -> str:
    """The reason to give if the sandbox stopped the command at a limit, or else an empty string."""
    if outcome.timed_out:
        return "timeout"
    return "exited" if outcome.over else ""


def is_report(task: Task, path: str) -> bool:
    """Whether the task's command writes its test results to this path."""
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
    return path.endswith(".py") and posixpath.basename(path) not in ("conftest.py", "__init__.py")


def _tail(text: str) -> str:
    return text.strip()[-400:]
