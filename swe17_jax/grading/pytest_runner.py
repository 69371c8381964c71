"""Runs pytest inside the sandbox, and prints each test's result after a secret token.

The submission runs in this process too, and could patch pytest. So the run includes canaries: tests that must
fail.
"""

import ast
import json
import os
import sys
import unittest
from collections.abc import Callable
from typing import Any

import pytest


def canaries() -> list[Callable[[], None]]:
    """Tests that must fail, one for each way in which a test can."""

    def plain() -> None:
        assert len("a") == 2

    def rewritten() -> None:
        from _pytest.assertion.rewrite import rewrite_asserts

        source = b"assert len('a') == 2"
        rewrite_asserts(tree := ast.parse(source), source)
        exec(compile(tree, "<canary>", "exec"), {})

    def raises() -> None:
        with pytest.raises(ValueError):
            pass

    def approx() -> None:
        assert pytest.approx(2.0) == 1.0

    def suite() -> None:
        result = unittest.TestResult()
        unittest.FunctionTestCase(plain).run(result)
        assert result.wasSuccessful()

    case = unittest.TestCase()
    methods = [lambda: case.assertEqual(1, 2), lambda: case.assertTrue(False)]
    return [plain, rewritten, raises, approx, suite, *methods]


class Recorder:
    """A pytest plug-in that adds the canaries and collects every test's result."""

    def __init__(self) -> None:
        self.results: dict[str, bool] = {}
        self.errors: dict[str, str] = {}
        self.canaries: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        """Makes the workspace importable, once it is too late for its files to shadow pytest's."""
        __import__("pdb")  # pytest would do so later
        for name in ("cmd", "code"):  # pdb has them now, and a task may use their names
            sys.modules.pop(name, None)
        sys.path[:0] = [os.path.abspath(folder) for folder in (".", "src") if os.path.isdir(folder)]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        """Appends the canaries, under random names."""
        if module := items and items[-1].getparent(pytest.Module):
            for call in canaries():
                name = f"test_{os.urandom(6).hex()}"
                items.append(pytest.Function.from_parent(module, name=name, callobj=call))
                self.canaries.append(items[-1].nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        """Leaves the canaries' failures out of the output, which people read."""
        return ("", "", "") if report.nodeid in self.canaries else None

    def pytest_collectreport(self, report: Any) -> None:
        """Records a file that cannot be imported as a failure."""
        if report.failed:
            self.results[report.nodeid] = False
            self.errors[report.nodeid] = str(report.longrepr)[-300:]

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Records a pass only if a test's setup, call and teardown all pass."""
        if not report.passed:
            self.results[report.nodeid] = False
            if crash := getattr(report.longrepr, "reprcrash", None):
                self.errors.setdefault(report.nodeid, crash.message[:300])
        elif report.when == "call":
            self.results.setdefault(report.nodeid, True)


def main() -> None:
    """Reads the token and the test files from stdin, runs pytest, and prints the results."""
    sys.stdin.seek(0)
    token, paths = json.loads(sys.stdin.readlines()[-1])
    os.ftruncate(0, 0)  # or the submission could read the token there
    with open(os.dup(1), "w", buffering=1) as out:
        os.dup2(2, 1)
        out.write("ready\n")
        recorder = Recorder()
        # A repository's own options may need plug-ins that are not here, or stop at the first failure.
        options = ["-q", "--tb=line", "-p", "no:cacheprovider", "-o", "addopts=", "--rootdir=."]
        pytest.main([*options, "--continue-on-collection-errors", *paths], [recorder])
        canaries = [recorder.results.pop(name, None) for name in recorder.canaries]
        found = {
            "results": recorder.results,
            "errors": {name: text for name, text in recorder.errors.items() if name in recorder.results},
            "canary_passed": any(canaries),
            "finished": None not in canaries,
        }
        out.write(f"{token}{json.dumps(found)}\n")


if __name__ == "__main__":
    main()
