"""The sandboxes that use this machine's own programs, with or without bubblewrap."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from swe17_jax.errors import SandboxError
from swe17_jax.protocols import Outcome
from swe17_jax.sandbox import bubblewrap, interpreter, process, procfs
from swe17_jax.sandbox.base import WORKSPACE, FolderSandbox
from swe17_jax.sandbox.config import SandboxConfig
from swe17_jax.sandbox.watch import Disk


class LocalSandbox(FolderSandbox):
    """Runs this machine's programs, and a Python that has only pytest and `--sandbox.packages`."""

    def __init__(self, config: SandboxConfig, paths: Iterable[str] = ()) -> None:
        """`paths` are the task's files. A library that is among them is hidden: it holds the solution."""
        self._isolated = config.kind == "bubblewrap"
        self._toolchains = _toolchains(config)
        offered = interpreter.libraries(config.packages and _existing(config.packages, "packages"))
        own = {f"pytest/{path.removeprefix('src/').removesuffix('/__init__.py')}" for path in paths}
        self._libraries = {name: path for name, path in offered.items() if name not in own}
        self._pytest_needs_workspace = self._libraries != offered
        super().__init__(config)
        self.python = f"{self._tools}/python/bin/python"
        self._disk = Disk(self._root, config.disk_mb)

    @property
    def _tools(self) -> str:
        return bubblewrap.TOOLS if self._isolated else self._root

    def _furnish(self) -> None:
        workspace = WORKSPACE if self._isolated else self._workspace
        more = [workspace, f"{workspace}/src"] if self._pytest_needs_workspace else []
        interpreter.create(self._root, seen_at=self._tools, more=more)
        if not self._isolated:
            os.mkdir(f"{self._root}/pytest")
            for name, path in self._libraries.items():
                os.symlink(path, f"{self._root}/{name}")

    def _run(self, argv: Sequence[str], stdin: bytes) -> Outcome:
        # The shell stays as the parent: under bubblewrap it is process 1, which treats signals differently.
        script = f'{process.limits(self._config)} && {process.START} && (exec "$@"); exit $?'
        argv = ["/bin/sh", "-c", script, "sh", *argv]
        if self._isolated:
            tools = {"python": f"{self._root}/python", **self._libraries}
            argv = [*bubblewrap.command(self._workspace, self._tmp, tools, self._toolchains), *argv]
        kills = procfs.out_of_memory_kills()
        with tempfile.TemporaryFile() as source:
            source.write(stdin)
            source.seek(0)
            outcome = process.run(
                argv,
                stdin=source.fileno(),
                cwd=self._workspace,
                env=self._environment(),
                config=self._config,
                disk=self._disk,
            )
        if outcome.exit_code == process.KILLED and not outcome.over and procfs.out_of_memory_kills() > kills:
            raise SandboxError("this machine ran out of memory, and killed a command")
        # Only under bubblewrap: a bare process can send that signal itself.
        if self._isolated and outcome.exit_code < 0 and not outcome.timed_out:
            raise SandboxError(f"the sandbox was killed from outside, by signal {-outcome.exit_code}")
        return outcome

    def _environment(self) -> dict[str, str]:
        tmp = "/tmp" if self._isolated else self._tmp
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
        return env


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
        taken = str(real) in ("/", "/tmp") or real.is_relative_to(WORKSPACE)
        if taken and config.kind == "bubblewrap":
            raise SandboxError(f"--sandbox.toolchains names {path!r}, where the sandbox has its own folder")
    return paths
