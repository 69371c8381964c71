"""A pytest plug-in that logs each result as pytest knows it, whatever gets printed. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import os
from collections.abc import Callable

from .state import State

TYPE_CHECKING = False  # importing typing would slow the start of every Python
if TYPE_CHECKING:
    from typing import Any

_PLUGINS, _INSIDE = "PYTEST_PLUGINS", "SWE17_IN_PYTEST"
_offered: list[Recorder] = []


def offer(recorder: Recorder) -> None:
    """Makes the next pytest that this process starts load the recorder."""
    _offered.append(recorder)
    os.environ[_PLUGINS] = ",".join(filter(None, [os.environ.get(_PLUGINS), __name__]))


def pytest_configure(config: Any) -> None:
    """Registers the recorder, and withdraws the offer: a nested pytest may be unable to import it."""
    others = [name for name in os.environ.pop(_PLUGINS, "").split(",") if name and name != __name__]
    if others:
        os.environ[_PLUGINS] = ",".join(others)
    if _offered:
        config.pluginmanager.register(_offered.pop())


class Recorder:
    """Logs each test's result, and calls the guard's checks after each test and at the end."""

    def __init__(self, state: State, after_test: Callable[[], None], at_end: Callable[[], None]) -> None:
        self._state, self._after_test, self._at_end = state, after_test, at_end
        # A test may start a pytest of its own, whose results are not the task's.
        self._is_outermost = _INSIDE not in os.environ

    def pytest_sessionstart(self, session: Any) -> None:
        """Logs that pytest has begun."""
        self._config, os.environ[_INSIDE] = session.config, "1"
        self._record("pytest_began", str(os.getpid()))

    def pytest_runtest_makereport(self, call: Any) -> None:
        """Logs a skip or an expected failure that the answer raised."""
        waived = call.excinfo and call.excinfo.typename in ("Skipped", "XFailed")
        if waived and self._state.raised_by_answer(call.excinfo.tb):
            self._state.note("skip")

    def pytest_collectreport(self, report: Any) -> None:
        """Logs a file that cannot be imported as a failure."""
        if report.failed:
            self._result(report, "failed")

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Logs a test's result. A skip counts as a failure."""
        is_subtest = hasattr(report, "context")
        if report.failed or (report.skipped and not hasattr(report, "wasxfail")):
            self._result(report, "failed")
        elif not is_subtest and (report.when == "call" or report.skipped):
            self._result(report, "passed")  # SWE-bench lists expected failures among the tests to pass
        if report.when == "call":
            self._after_test()

    def pytest_sessionfinish(self) -> None:
        """Runs the last checks, and logs that pytest has ended."""
        self._at_end()
        self._record("pytest_ended", str(os.getpid()))

    def _result(self, report: Any, word: str) -> None:
        self._record(word, self._config.cwd_relative_nodeid(report.nodeid))  # as pytest prints it

    def _record(self, *words: str) -> None:
        if self._is_outermost and not self._state.is_fork:
            self._state.note(*words)
