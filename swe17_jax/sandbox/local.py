"""Sandboxes on this machine: a temporary folder, and commands that run in it with or without bubblewrap."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from swe17_jax.errors import SandboxError, require
from swe17_jax.protocols import Outcome, Sandbox
from swe17_jax.records import Task
from swe17_jax.sandbox import bubblewrap, folder, interpreter, process
from swe17_jax.sandbox.config import SandboxConfig

_MIN_FREE_BYTES = 1 << 20


class LocalSandbox:
    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        self._toolchains = _toolchains(config)
        self._libraries = interpreter.libraries(config.packages and _existing(config.packages, "packages"))
        try:
            self._root = tempfile.mkdtemp(prefix="swe17-sandbox-")
            self._workspace, self._tmp = f"{self._root}/workspace", f"{self._root}/tmp"
            self._tools = bubblewrap.TOOLS if config.kind == "bubblewrap" else self._root
            os.mkdir(self._workspace)
            os.mkdir(self._tmp)
            interpreter.create(self._root, seen_at=self._tools)
            if config.kind != "bubblewrap":
                os.mkdir(f"{self._root}/pytest")
                for name, path in self._libraries.items():
                    os.symlink(path, f"{self._root}/{name}")
        except OSError as error:
            raise SandboxError(f"cannot make a workspace: {error}") from error
        self.python = f"{self._tools}/python/bin/python"

    def run(self, argv: Sequence[str], *, stdin: str = "") -> Outcome:
        require(argv and not any("\0" in arg for arg in argv), "a command is empty or holds a NUL")
        isolated = self._config.kind == "bubblewrap"
        tools = {"python": f"{self._root}/python", **self._libraries}
        wrapper = bubblewrap.command(self._workspace, self._tmp, tools, self._toolchains) if isolated else []
        tmp = "/tmp" if isolated else self._tmp
        prefixes = [*self._toolchains, f"{self._tools}/python", "/usr", ""]
        env = {
            "PATH": ":".join(f"{prefix}/bin" for prefix in prefixes),
            "HOME": tmp,
            "TMPDIR": tmp,
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "PYTHONHASHSEED": "0",
            # Bytecode is trusted for as long as its source has the same size and second.
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUTF8": "1",
            # The JVM sizes its first heap by the machine's memory, which on a large one passes the limit.
            "JAVA_TOOL_OPTIONS": f"-XX:MaxRAM={self._config.memory_mb}m",
        }
        if self._config.packages:  # for `python -S`
            env["PYTHONPATH"] = f"{self._tools}/packages"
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


def _existing(name: str, flag: str) -> str:
    path = os.path.abspath(os.path.expanduser(name))
    if not os.path.isdir(path):
        raise SandboxError(f"--sandbox.{flag} names {name!r}, which is not a folder")
    return path


def _toolchains(config: SandboxConfig) -> tuple[str, ...]:
    paths = tuple(_existing(name, "toolchains") for name in config.toolchains.split(":") if name)
    for path in paths:
        if not os.path.isdir(f"{path}/bin"):
            raise SandboxError(f"--sandbox.toolchains names {path!r}, which has no bin/ in it")
        real = Path(path).resolve()
        taken = str(real) in ("/", "/tmp") or real.is_relative_to(bubblewrap.WORKSPACE)
        if taken and config.kind == "bubblewrap":
            raise SandboxError(f"--sandbox.toolchains names {path!r}, where the sandbox has its own folder")
    return paths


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
