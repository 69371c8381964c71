"""Runs one command under limits on time, memory, output and file size."""

import contextlib
import math
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence

from swe17_jax.errors import SandboxError
from swe17_jax.protocols import Outcome
from swe17_jax.sandbox.config import MAX_FILE_MB, SandboxConfig

_START_S = 60.0  # for the sandbox to start; a busy host does not eat into the command's own time
_DRAIN_S = 1.0  # for killed processes to close their pipes
_POLL_S = 0.05  # how soon an exit is noticed if a background process keeps the pipes open


class _Capture:
    """The head and the tail of a stream, in bounded memory."""

    def __init__(self, limit: int) -> None:
        self.half = limit // 2
        self.head, self.tail = bytearray(), bytearray()
        self.size = 0

    def add(self, data: bytes) -> None:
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
    wrapper: Sequence[str],
    argv: Sequence[str],
    *,
    stdin: str,
    cwd: str,
    env: Mapping[str, str],
    config: SandboxConfig,
) -> Outcome:
    """Runs `argv` inside `wrapper`. The exit code is negative if a signal ended the outermost process."""
    with tempfile.TemporaryFile() as source:
        source.write(stdin.encode(errors="replace"))
        source.seek(0)
        # No preexec_fn, user or group: with any of them Popen forks this whole process, instead of vfork.
        process = subprocess.Popen(
            [*wrapper, "/bin/sh", "-c", _script(config), "sh", *argv],
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env=env,
            start_new_session=True,
        )
    assert process.stdout and process.stderr
    stdout, stderr = _Capture(config.output_kb << 10), _Capture(config.output_kb << 10)
    started = False
    deadline = time.monotonic() + _START_S

    def pump() -> None:
        nonlocal started, deadline
        for key, _ in pipes.select(_POLL_S):
            data = os.read(key.fd, 1 << 16)
            if not data:
                pipes.unregister(key.fileobj)
            elif key.data is stdout and not started:
                started, deadline, data = True, time.monotonic() + config.timeout_s, data[1:]
            key.data.add(data)

    with process, selectors.PollSelector() as pipes:
        try:
            pipes.register(process.stdout, selectors.EVENT_READ, stdout)
            pipes.register(process.stderr, selectors.EVENT_READ, stderr)
            while pipes.get_map() and process.poll() is None and time.monotonic() < deadline:
                pump()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))
            timed_out = process.returncode is None
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS: a group of zombies
                os.killpg(process.pid, signal.SIGKILL)
        drained = time.monotonic() + _DRAIN_S
        while pipes.get_map() and time.monotonic() < drained:
            pump()
    if not started:
        raise SandboxError(stderr.text().strip()[-300:] or f"it did not start (status {process.returncode})")
    return Outcome(process.returncode, stdout.text(), stderr.text(), timed_out)


def _script(config: SandboxConfig) -> str:
    """Sets the limits, prints one byte to say that the sandbox is up, and runs its arguments."""
    # The clock always runs out first. This ends a busy bare process whose parent was killed.
    cpu_s = math.ceil(config.timeout_s + 1) * (os.cpu_count() or 1)
    limits = ["-c 0", f"-t {cpu_s}", f"-f {MAX_FILE_MB * 2048}"]
    if sys.platform != "darwin":  # macOS refuses to limit memory
        # Not -v: V8, Go and the JVM reserve far more address space than they use.
        limits.append(f"-d {config.memory_mb << 10}")
    # The shell stays as the parent: under bubblewrap it is process 1, which treats signals differently.
    return "".join(f"ulimit {limit} && " for limit in limits) + 'printf . && (exec "$@"); exit $?'
