"""The test commands and log parsers of the `swebench` and `swesmith` packages.

They run in a process of their own (`official_worker`). Importing them takes seconds and reads .env files, and
their parsers can print, raise, or take hours over a log that an answer has written.
"""

import functools
import importlib.util
import json
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swe17_jax.errors import BrokenTask, Error
from swe17_jax.progress import say
from swe17_jax.records import Task

START, END = ">>>>> Start Test Output", ">>>>> End Test Output"  # around the tests, in an official log
_PASSES = ("PASSED", "XFAIL")

_lock = threading.Lock()


class Refusal(Exception):
    """The packages do not know a repository or a parser. The message begins with a word for the cause."""


def ask(function: str, *args: object) -> Any:
    """Calls a function of `official_worker`."""
    with _lock:
        worker = _worker()
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps([function, *args]), file=worker.stdin, flush=True)
            reply = json.loads(worker.stdout.readline())
        except (BrokenPipeError, ValueError):
            _worker.cache_clear()
            raise Error(f"the swebench and swesmith packages failed, with status {worker.wait()}") from None
    if "refusal" in reply:
        raise Refusal(reply["refusal"])
    return reply["result"]


def results(task: Task, log: str, from_pytest: Mapping[str, bool]) -> tuple[dict[str, bool], frozenset[str]]:
    """Whether each test passed, and the tests that did not although the official grader would accept them.

    Those are the skipped ones, and those that the log shows as passed when pytest itself told the guard
    otherwise.
    """
    tests = log.partition(START)[2].partition(END)[0] if START in log else log
    try:
        statuses: dict[str, str] = ask("parse", task.report, task.id, tests)
    except Refusal as refusal:
        raise BrokenTask(str(refusal)) from None
    # Newer rows hold whole ids, where these parsers cut them at a space.
    cut = {test: test.partition(" ")[0] for test in task.expected if "::" in test and test not in statuses}
    statuses |= {test: statuses[start] for test, start in cut.items() if start in statuses}
    found = {test: status in _PASSES for test, status in statuses.items()}
    skipped = {test for test, status in statuses.items() if status == "SKIPPED"}.difference(task.never_skip)
    doubted = {test for test, passed in from_pytest.items() if found.get(test) and not passed}
    return found | dict.fromkeys(doubted, False), frozenset(skipped | doubted)


def require_packages() -> None:
    """Raises unless the extra is installed."""
    if not all(map(importlib.util.find_spec, ("swebench", "swesmith"))):
        raise Error("SWE-bench's and SWE-smith's own commands need `pip install 'swe17_jax[swebench]'`")


@functools.cache
def _worker() -> subprocess.Popen[str]:
    require_packages()
    say("Loading the official harnesses")
    argv = [sys.executable, "-P", str(Path(__file__).with_name("official_worker.py"))]
    return subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
