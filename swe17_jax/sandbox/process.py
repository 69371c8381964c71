"""Runs one command under limits on time, memory, processes, output and files."""

import atexit
import contextlib
import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from swe17_jax.errors import SandboxError
from swe17_jax.protocols import Outcome
from swe17_jax.sandbox import cores, stopwatch
from swe17_jax.sandbox.config import MAX_FILE_MB, SandboxConfig
from swe17_jax.sandbox.procfs import ProcessTree
from swe17_jax.sandbox.watch import LOOK_S, Disk, Watch

START = r"printf '\0' && printf '\0' >&2"  # with which a shell says that the sandbox is up
_START_S = 60.0  # for the sandbox to start; a busy host does not eat into the command's own time
_DRAIN_S = 1.0  # for killed processes to close their pipes
KILLED = 128 + signal.SIGKILL  # as a shell reports it

_groups: set[int] = set()  # of the commands that are running


class _Capture:
    """Keeps the head and tail of a stream. What comes before START is the sandbox's own, and is dropped."""

    def __init__(self, limit: int) -> None:
        self.half = limit // 2
        self.head, self.tail = bytearray(), bytearray()
        self.size = 0
        self.started = False

    def add(self, data: bytes) -> None:
        if not self.started and b"\0" in data:
            self.started, data = True, data.partition(b"\0")[2]
            self.head, self.tail, self.size = bytearray(), bytearray(), 0
        room = self.half - len(self.head)
        self.head += data[:room]
        self.tail += data[room:]
        del self.tail[: -self.half]
        self.size += len(data)

    def text(self) -> str:
        cut = self.size - len(self.head) - len(self.tail)
        gap = f"\n[{cut} bytes cut]\n".encode() if cut else b""
        return (self.head + gap + self.tail).decode(errors="replace")


def run(
    argv: Sequence[str],
    *,
    stdin: int,
    cwd: str,
    env: Mapping[str, str],
    config: SandboxConfig,
    disk: Disk | None = None,
    marker: str = "",
) -> Outcome:
    """Runs `argv`, which must print START once its sandbox is up.

    The exit code is negative if a signal ended the outermost process. `marker` finds the first process of a
    container; see `procfs.ProcessTree`.
    """
    with cores.CORES.take(config.memory_mb) as give_up_core:
        # No preexec_fn, user or group: with any of them Popen forks this whole process, instead of vfork.
        process = subprocess.Popen(
            argv,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env=env,
            start_new_session=True,
        )
        return _follow(
            process, config, lambda: Watch(config, ProcessTree(process.pid, marker), disk), give_up_core
        )


def _follow(
    process: subprocess.Popen[bytes],
    config: SandboxConfig,
    begin_watch: Callable[[], Watch],
    give_up_core: Callable[[], None],
) -> Outcome:
    assert process.stdout and process.stderr
    stdout, stderr = _Capture(config.output_kb << 10), _Capture(config.output_kb << 10)
    watch = None

    def pump() -> None:
        if not pipes.get_map():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(LOOK_S)
            return
        for key, _ in pipes.select(LOOK_S):
            data = os.read(key.fd, 1 << 16)
            if not data:
                pipes.unregister(key.fileobj)
            key.data.add(data)

    with process, selectors.PollSelector() as pipes:
        try:
            _groups.add(process.pid)
            pipes.register(process.stdout, selectors.EVENT_READ, stdout)
            pipes.register(process.stderr, selectors.EVENT_READ, stderr)
            started = time.monotonic()
            while not stdout.started and pipes.get_map() and time.monotonic() < started + _START_S:
                pump()
            stopwatch.excuse(time.monotonic() - started)
            watch = begin_watch() if stdout.started else None
            while watch and process.poll() is None and not (watch.timed_out or watch.over):
                pump()
                watch.look()
                if watch.asleep:
                    give_up_core()
            stopped = process.poll() is None
        finally:
            _kill(process.pid)
        drained = time.monotonic() + _DRAIN_S
        while pipes.get_map() and time.monotonic() < drained:
            pump()
    if not watch:
        raise SandboxError(stderr.text().strip()[-300:] or f"it did not start (status {process.returncode})")
    watch.finish()
    if watch.over:
        note = f"\n[stopped: it used {watch.over}]\n"
        return Outcome(KILLED, stdout.text(), stderr.text() + note, timed_out=False, over=watch.over)
    return Outcome(process.returncode, stdout.text(), stderr.text(), timed_out=stopped)


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS: a group of zombies
        os.killpg(group, signal.SIGKILL)
    _groups.discard(group)


@atexit.register
def _kill_all() -> None:
    """The threads of an agent's tools are not waited for at exit."""
    for group in list(_groups):
        _kill(group)


def limits(config: SandboxConfig, file_mb: int = MAX_FILE_MB) -> str:
    """The shell command that sets the limits which the kernel can hold for each process."""
    # The watch always ends a command first. This ends a busy bare process whose parent was killed.
    cpu_s = math.ceil(config.timeout_s + 1) * (os.cpu_count() or 1)
    flags = ["-c 0", f"-t {cpu_s}", f"-f {file_mb * 2048}"]
    if sys.platform != "darwin":  # macOS refuses to limit memory
        # Not -v: V8, Go and the JVM reserve far more address space than they use.
        flags.append(f"-d {config.memory_mb << 10}")
    return " && ".join(f"ulimit {flag}" for flag in flags)
