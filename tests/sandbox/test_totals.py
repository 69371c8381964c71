"""Limits on all of a command's processes together, and on time that is the command's own."""

import contextlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from swe17_jax.errors import SandboxError
from swe17_jax.parallel import usable_cores
from swe17_jax.sandbox import watch
from swe17_jax.sandbox.cores import CoreQueue
from swe17_jax.sandbox.stopwatch import Stopwatch
from tests.sandbox.test_contract import LOCAL, host, kind, make, only_local, python, sh  # noqa: F401
from tests.support.containers import container, image, podman  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
# ruff: noqa: F811

# A pod's totals are the cluster's to hold.
watched = pytest.mark.parametrize("kind", [*LOCAL, "container"], indirect=True)

FORKS = """
import os, time
for _ in range(4):
    if not os.fork():
        os.setsid()
        held = b"x" * (60 << 20)
        break
time.sleep(999)
"""
MAPS = "import mmap, time; m = mmap.mmap(-1, 200 << 20); m[::4096] = b'x' * (50 << 10); time.sleep(999)"


@pytest.mark.parametrize("code", [FORKS, MAPS], ids=["processes", "a shared mapping"])
@watched
def test_memory(make, request, code):
    if "container" in request.node.name and code is MAPS:
        pytest.skip("the image has no mmap")
    # A bare process that leaves its session would outlive the command.
    code = code.replace("os.setsid()", "pass") if "unisolated" in request.node.name else code
    outcome = python(make(memory_mb=128, timeout_s=3), code)
    # Where there are control groups, the kernel ends a container's largest processes first.
    assert "128 MB of memory" in outcome.over or "container" in request.node.name
    assert outcome.exit_code


@watched
def test_shared_pages_count_once(make):
    code = "import os, time\nheld = b'x' * (60 << 20)\nos.fork(); os.fork(); time.sleep(0.3)"
    assert python(make(memory_mb=128), code).exit_code == 0


@watched
def test_processes(make, monkeypatch):
    monkeypatch.setattr(watch, "MAX_PROCESSES", 10)
    outcome = sh(make(), "for n in 1 2 3 4 5 6 7 8 9 10 11; do sleep 999 & done; wait")
    assert "10 processes" in outcome.over and "10 processes" in outcome.stderr and not outcome.timed_out


@only_local
def test_files_count_over_all_commands_and_can_be_deleted(make):
    sandbox = make(disk_mb=5)
    fill = "head -c 3000000 /dev/zero >{}"
    assert [sh(sandbox, fill.format(path)).over for path in ("a", "$TMPDIR/b")] == [
        "",
        "more than 5 MB of files",
    ]
    assert sh(sandbox, "sleep 0.2; rm a").exit_code == 0
    deleted = "exec 3>c; rm c; head -c 3000000 /dev/zero >&3; sleep 999"
    assert "files" in sh(sandbox, deleted).over


@contextlib.contextmanager
def crowded_core():
    """This thread and what it starts share one core with four busy loops."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True) for _ in range(4)]
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        for loop in loops:
            loop.kill()
            loop.wait()


WORK = "import time\nwhile time.process_time() < {}: pass"


@pytest.mark.slow
@watched
def test_waiting_for_a_core_is_not_counted_but_work_and_sleep_are(make):
    sandbox = make(timeout_s=0.6)
    with crowded_core():
        assert python(sandbox, WORK.format(0.3)).exit_code == 0
    assert python(sandbox, WORK.format(999)).timed_out
    assert sh(sandbox, "while :; do sleep 0.01; done").timed_out


@watched
def test_a_starved_command_is_an_error_and_no_score(make, monkeypatch):
    sandbox = make()
    monkeypatch.setattr(watch, "_STARVED_S", 0)
    monkeypatch.setattr(watch, "_STARVED_FACTOR", 0)
    with pytest.raises(SandboxError, match="too busy"):
        python(sandbox, WORK.format(999))


def test_one_command_for_each_core_and_one_that_sleeps_gives_its_core_up():
    machine, cores, started = CoreQueue(), usable_cores(), threading.Event()

    def one_more():
        with Stopwatch().running(), machine.take(64):
            started.set()

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as running:
        give_up = [running.enter_context(machine.take(64)) for _ in range(cores)]
        pool.submit(one_more)
        assert not started.wait(0.3)
        give_up[0]()
        assert started.wait(60)
