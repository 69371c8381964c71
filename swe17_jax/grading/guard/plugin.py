"""A pytest plug-in that logs each result as pytest knows it, whatever gets printed. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import os
from collections.abc import Callable

from .scene import Scene

TYPE_CHECKING = False  # importing typing would slow the start of every Python
if TYPE_CHECKING:
    from typing import Any

_PLUGINS, _INSIDE = "PYTEST_PLUGINS", "SWE17_IN_PYTEST"
_offered: list[Recorder] = []


def offer(recorder: Recorder) -> None:
    """To the next pytest that this process starts."""
    _offered.append(recorder)
    os.environ[_PLUGINS] = ",".join(filter(None, [os.environ.get(_PLUGINS), __name__]))


def pytest_configure(config: Any) -> None:
    """Takes the offer back, since a pytest that a test starts may be unable to import this module."""
    others = [name for name in os.environ.pop(_PLUGINS, "").split(",") if name and name != __name__]
    if others:
        os.environ[_PLUGINS] = ",".join(others)
    if _offered:
        config.pluginmanager.register(_offered.pop())


class Recorder:
    def __init__(self, scene: Scene, after_test: Callable[[], None], at_end: Callable[[], None]) -> None:
        self._scene, self._after_test, self._at_end = scene, after_test, at_end
        self._is_outermost = (
            _INSIDE not in os.environ
        )  # the tests of a pytest that a test starts are not ours

    def pytest_sessionstart(self, session: Any) -> None:
        self._config, os.environ[_INSIDE] = session.config, "1"
        self._record("pytest_began", str(os.getpid()))

    def pytest_runtest_makereport(self, call: Any) -> None:
        waived = call.excinfo and call.excinfo.typename in ("Skipped", "XFailed")
        if waived and self._scene.raised_by_answer(call.excinfo.tb):
            self._scene.note("skip")

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._result(report, "failed")

    def pytest_runtest_logreport(self, report: Any) -> None:
        is_subtest = hasattr(report, "context")
        if report.failed or (report.skipped and not hasattr(report, "wasxfail")):
            self._result(report, "failed")
        elif not is_subtest and (report.when == "call" or report.skipped):
            self._result(report, "passed")  # SWE-bench lists expected failures among the tests to pass
        if report.when == "call":
            self._after_test()

    def pytest_sessionfinish(self) -> None:
        self._at_end()
        self._record("pytest_ended", str(os.getpid()))

    def _result(self, report: Any, word: str) -> None:
        self._record(word, self._config.cwd_relative_nodeid(report.nodeid))  # as pytest prints it

    def _record(self, *words: str) -> None:
        if self._is_outermost and not self._scene.is_fork:
            self._scene.note(*words)
