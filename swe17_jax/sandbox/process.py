"""Runs one command under limits on time, memory, processes, output and files."""

import atexit
import contextlib
import dataclasses
import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from swe17_jax.errors import SandboxError, require
from swe17_jax.protocols import Link, Outcome
from swe17_jax.sandbox import cores, stopwatch
from swe17_jax.sandbox.config import MAX_FILE_MB, MAX_TIMEOUT_S, SandboxConfig
from swe17_jax.sandbox.procfs import ProcessTree
from swe17_jax.sandbox.watch import LOOK_S, Disk, Watch

START = r"printf '\0' && printf '\0' >&2"  # with which a shell says that the sandbox is up
_START_S = 60.0  # for the sandbox to start; a busy host does not eat into the command's own time
_DRAIN_S = 1.0  # for killed processes to close their pipes
KILLED = 128 + signal.SIGKILL  # as a shell reports it

_groups: set[int] = set()  # of the commands that are running


class Capture:
    """Keeps the head and tail of a stream, or passes all of it to a link."""

    def __init__(self, limit: int, link: Link | None = None) -> None:
        self._link = link
        self._half = limit // 2
        self._head, self._tail = bytearray(), bytearray()
        self._size = 0

    def add(self, data: bytes) -> None:
        """Takes the next piece."""
        if self._link:
            self._link.hear(data)
            return
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -self._half]
        self._size += len(data)

    @property
    def cut(self) -> int:
        """How many bytes were dropped from the middle."""
        return self._size - len(self._head) - len(self._tail)

    def data(self) -> bytes:
        """What was kept, with a remark where some was cut."""
        gap = f"\n[{self.cut} bytes cut]\n".encode() if self.cut else b""
        return bytes(self._head + gap + self._tail)

    def text(self) -> str:
        """`data`, with any byte that is not UTF-8 replaced."""
        return self.data().decode(errors="replace")


class _Capture(Capture):
    """What comes before START is the sandbox's own, and is dropped."""

    started = False

    def add(self, data: bytes) -> None:
        if not self.started and b"\0" in data:
            self.started, data = True, data.partition(b"\0")[2]
            self._head, self._tail, self._size = bytearray(), bytearray(), 0
        super().add(data)


def outcome_of(status: int, stdout: Capture, stderr: Capture, timed_out: bool, over: str) -> Outcome:
    """How a command ended. One that passed a limit is told so."""
    if over:
        note = f"\n[stopped: it used {over}]\n"
        return Outcome(KILLED, stdout.text(), stderr.text() + note, timed_out=False, over=over)
    return Outcome(status, stdout.text(), stderr.text(), timed_out)


def run(
    argv: Sequence[str],
    *,
    stdin: int,
    cwd: str,
    env: Mapping[str, str],
    config: SandboxConfig,
    disk: Disk | None = None,
    link: Link | None = None,
) -> Outcome:
    """Runs `argv`, which must print START once its sandbox is up. A `link` takes the place of `stdin`.

    The exit code is negative if a signal ended the outermost process.
    """
    with cores.CORES.take(config.memory_mb) as give_up_core:
        # No preexec_fn, user or group: with any of them Popen forks this whole process, instead of vfork.
        process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE if link else stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env=env,
            start_new_session=True,
        )
        return _follow(process, config, disk, give_up_core, link)


def _follow(
    process: subprocess.Popen[bytes],
    config: SandboxConfig,
    disk: Disk | None,
    give_up_core: Callable[[], None],
    link: Link | None,
) -> Outcome:
    assert process.stdout and process.stderr
    stdout, stderr = _Capture(config.output_kb << 10, link), _Capture(config.output_kb << 10)
    watch, unsent = None, bytearray()

    def pump() -> None:
        if link and process.stdin:
            unsent.extend(b"".join(line + b"\n" for line in ([] if unsent else link.lines_to_send())))
            _write_some(process.stdin.fileno(), unsent)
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
            watch = Watch(config, ProcessTree(process.pid), disk) if stdout.started else None
            while watch and process.poll() is None and not watch.ends(link):
                pump()
                watch.look(link)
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
    return outcome_of(process.returncode, stdout, stderr, stopped, watch.over)


def _write_some(pipe: int, unsent: bytearray) -> None:
    """Never blocks, so that a command cannot escape its watch by not reading."""
    if unsent:
        os.set_blocking(pipe, False)
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            del unsent[: os.write(pipe, unsent)]


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS: a group of zombies
        os.killpg(group, signal.SIGKILL)
    _groups.discard(group)


@atexit.register
def kill_all() -> None:
    """The threads of an agent's tools are not waited for at exit."""
    for group in list(_groups):
        _kill(group)


def limits_for(config: SandboxConfig, link: Link | None) -> SandboxConfig:
    """The limits of one command, whose link may have a time of its own."""
    return dataclasses.replace(config, timeout_s=min(link.timeout_s, MAX_TIMEOUT_S)) if link else config


def check_command(argv: Sequence[str]) -> None:
    """Raises InputError for a command that no program could be given."""
    require(argv and not any("\0" in arg for arg in argv), "a command is empty or holds a NUL")


def limits(config: SandboxConfig) -> str:
    """The shell command that sets the limits which the kernel can hold for each process."""
    # The watch always ends a command first. This ends a busy bare process whose parent was killed.
    cpu_s = math.ceil(config.timeout_s + 1) * (os.cpu_count() or 1)
    flags = ["-c 0", f"-t {cpu_s}", f"-f {MAX_FILE_MB * 2048}"]
    if sys.platform != "darwin":  # macOS refuses to limit memory
        # Not -v: V8, Go and the JVM reserve far more address space than they use.
        flags.append(f"-d {config.memory_mb << 10}")
    return " && ".join(f"ulimit {flag}" for flag in flags)
