"""Sandboxes on this machine: a temporary folder, and commands that run in it with or without bubblewrap."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence

from swe17_jax.errors import SandboxError, require
from swe17_jax.protocols import Outcome, Sandbox
from swe17_jax.records import Task
from swe17_jax.sandbox import bubblewrap, folder, process
from swe17_jax.sandbox.config import SandboxConfig

_MIN_FREE_BYTES = 1 << 20


class LocalSandbox:
    python = bubblewrap.PYTHON

    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        try:
            self._root = tempfile.mkdtemp(prefix="swe17-sandbox-")
            self._workspace, self._tmp = f"{self._root}/workspace", f"{self._root}/tmp"
            os.mkdir(self._workspace)
            os.mkdir(self._tmp)
            if config.kind != "bubblewrap":
                os.mkdir(f"{self._root}/bin")
                for name in bubblewrap.PYTHON_NAMES:
                    os.symlink(self.python, f"{self._root}/bin/{name}")
        except OSError as error:
            raise SandboxError(f"cannot make a workspace: {error}") from error

    def run(self, argv: Sequence[str], *, stdin: str = "") -> Outcome:
        require(argv and not any("\0" in arg for arg in argv), "a command is empty or holds a NUL")
        isolated = self._config.kind == "bubblewrap"
        wrapper = bubblewrap.command(self._workspace, self._tmp) if isolated else []
        tmp = "/tmp" if isolated else self._tmp
        env = {
            "PATH": f"{bubblewrap.LINKS if isolated else self._root + '/bin'}:/usr/bin:/bin",
            "HOME": tmp,
            "TMPDIR": tmp,
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "PYTHONHASHSEED": "0",
            # Bytecode is trusted for as long as its source has the same size and second.
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUTF8": "1",
        }
        try:
            os.chmod(self._workspace, 0o700)  # the last command may have locked us out
            outcome = process.run(
                wrapper, argv, stdin=stdin, cwd=self._workspace, env=env, config=self._config
            )
            free = shutil.disk_usage(self._root).free
        except OSError as error:
            raise SandboxError(f"cannot run a command in the sandbox: {error}") from error
        if free < _MIN_FREE_BYTES:
            raise SandboxError(f"the disk that holds {self._root} is full; TMPDIR chooses another")
        # Only under bubblewrap: a bare process can send that signal itself.
        if isolated and outcome.exit_code < 0 and not outcome.timed_out:
            raise SandboxError(f"the sandbox was killed from outside, by signal {-outcome.exit_code}")
        return outcome

    def read(self, path: str) -> str:
        return folder.read(self._workspace, path)

    def write(self, path: str, text: str) -> None:
        folder.write(self._workspace, path, text)

    def files(self) -> list[str]:
        return folder.files(self._workspace)

    def close(self) -> None:
        with contextlib.suppress(RecursionError):
            shutil.rmtree(self._root, ignore_errors=True)
        if os.path.exists(self._root):  # folders without permissions, or too deep for rmtree
            script = 'chmod -R u+rwx "$0"; rm -rf "$0"'
            subprocess.run(["/bin/sh", "-c", script, self._root], stderr=subprocess.DEVNULL)


def open_sandbox(config: SandboxConfig, task: Task | None = None) -> Sandbox:
    """A fresh workspace with the task's limits, which the caller closes. It has none of `task.files` yet."""
    if task:
        config = dataclasses.replace(
            config,
            timeout_s=max(config.timeout_s, task.timeout_s),
            memory_mb=max(config.memory_mb, task.memory_mb),
        )
    return LocalSandbox(config)


def check_sandbox(config: SandboxConfig) -> None:
    """Starts Python in a sandbox, so that a machine which cannot fails before any long work."""
    with contextlib.closing(open_sandbox(config)) as sandbox:
        try:
            outcome = sandbox.run([sandbox.python, "-S", "-B", "-c", "import math"])
        except SandboxError as error:
            reason = str(error)
        else:
            require(not outcome.timed_out, f"--sandbox.timeout_s={config.timeout_s} is too short for Python")
            if outcome.exit_code == 0:
                return
            reason = outcome.stderr.strip()[-300:] or f"Python exited with status {outcome.exit_code}"
    message = f"the {config.kind} sandbox cannot start: {reason}"
    if config.kind == "bubblewrap":
        message += (
            "\nOn a disposable machine, --sandbox.kind=unisolated runs the model's code as a bare process: "
            "the same limits, but with access to your files and the network."
        )
    raise SandboxError(message)
