"""The sandboxes that use this machine's own programs, with or without bubblewrap."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import xxhash

from swe17_jax.errors import InputError, SandboxError
from swe17_jax.protocols import Link, Outcome
from swe17_jax.records import Kind, Node, Submission
from swe17_jax.sandbox import bubblewrap, folder, interpreter, process, procfs
from swe17_jax.sandbox.config import WORKSPACE, SandboxConfig
from swe17_jax.sandbox.watch import MIN_FREE_BYTES, Disk

_open: "weakref.WeakSet[LocalSandbox]" = weakref.WeakSet()


class LocalSandbox:
    """Runs this machine's programs, and a Python that has only pytest and `--sandbox.packages`.

    Its workspace and its /tmp are in a temporary folder.
    """

    def __init__(self, config: SandboxConfig, paths: Iterable[str] = ()) -> None:
        """`paths` are the task's files. A library that is among them is hidden: it holds the solution."""
        self._config = config
        self._isolated = config.kind == "bubblewrap"
        self._toolchains = toolchains(config)
        offered = interpreter.libraries(config.packages and _existing(config.packages, "packages"))
        own = {f"pytest/{path.removeprefix('src/').removesuffix('/__init__.py')}" for path in paths}
        self._libraries = {name: path for name, path in offered.items() if name not in own}
        self._pytest_needs_workspace = self._libraries != offered
        try:
            with contextlib.ExitStack() as undo:
                self._root = tempfile.mkdtemp(prefix="swe17-sandbox-")
                # For a sandbox that is still open when the process exits, as under a plug-in that hangs.
                self._cleanup = weakref.finalize(self, _remove, self._root)
                _open.add(self)
                undo.callback(self.close)
                self._workspace, self._tmp = f"{self._root}/workspace", f"{self._root}/tmp"
                os.mkdir(self._workspace)
                os.mkdir(self._tmp)
                self._furnish()
                undo.pop_all()
        except OSError as error:
            raise SandboxError(f"cannot make a workspace: {error}") from error
        self.python = f"{self._tools}/python/bin/python"
        self._disk = Disk(self._root, config.disk_mb)

    def run(self, argv: Sequence[str], *, stdin: str = "", link: Link | None = None) -> Outcome:
        """Runs a command in the workspace, under the limits."""
        process.check_command(argv)
        try:
            os.chmod(self._workspace, 0o755)  # the last command may have locked us out
            outcome = self._run(argv, stdin.encode(errors="replace"), link)
            free = shutil.disk_usage(self._root).free
        except OSError as error:
            raise SandboxError(f"cannot run a command in the sandbox: {error}") from error
        if free < MIN_FREE_BYTES:
            raise SandboxError(f"the disk that holds {self._root} is full; TMPDIR chooses another")
        return outcome

    def read(self, path: str) -> str:
        """The text of a regular file."""
        return folder.read(self._workspace, path)

    def write(self, path: str, text: str) -> None:
        """Writes a file, and the folders above it."""
        folder.write(self._workspace, path, text)

    def files(self) -> list[str]:
        """The paths of the regular files, in order."""
        return [path for path, kind in folder.walk(self._workspace).items() if kind == Kind.FILE]

    def walk(self, skips: folder.Skips) -> Mapping[str, Kind]:
        """Every file, link and folder, except the folders that `skips` chooses."""
        return folder.walk(self._workspace, skips)

    def nodes(self, paths: Iterable[str]) -> Iterator[tuple[str, Node]]:
        """The file, link or folder at each path, where one can be read."""
        for path in paths:
            with contextlib.suppress(InputError):
                yield path, folder.get(self._workspace, path)

    def digests(self, paths: Iterable[str]) -> Mapping[str, Hashable]:
        """For each path, a value that changes when its node does."""
        return {path: (n.kind, n.mode, xxhash.xxh3_128_digest(n.data)) for path, n in self.nodes(paths)}

    def put(self, changes: Submission) -> None:
        """Replaces whatever is at each path."""
        folder.put(self._workspace, changes)

    def settle(self) -> None:
        """Nothing is left to set up."""

    def hand_to_verifier(self, output_kb: int) -> None:
        """Gives later commands that much room for their output."""
        self._config = dataclasses.replace(self._config, output_kb=output_kb)

    def close(self) -> None:
        """Removes the workspace."""
        self._cleanup.detach()
        _remove(self._root)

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

    def _run(self, argv: Sequence[str], stdin: bytes, link: Link | None) -> Outcome:
        config = process.limits_for(self._config, link)
        # The shell stays as the parent: under bubblewrap it is process 1, which treats signals differently.
        script = f'{process.limits(config)} && {process.START} && (exec "$@"); exit $?'
        argv = ["/bin/sh", "-c", script, "sh", *argv]
        if self._isolated:
            tools = {"python": f"{self._root}/python", **self._libraries}
            online = self._config.network == "all"
            argv = [*bubblewrap.command(self._workspace, self._tmp, tools, self._toolchains, online), *argv]
        kills = procfs.out_of_memory_kills()
        with tempfile.TemporaryFile() as source:
            source.write(stdin)
            source.seek(0)
            outcome = process.run(
                argv,
                stdin=source.fileno(),
                cwd=self._workspace,
                env=self._environment(),
                config=config,
                disk=self._disk,
                link=link,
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


def close_all() -> None:
    """For a process that is about to exit without waiting for its threads."""
    process.kill_all()
    for sandbox in list(_open):
        sandbox.close()


def _remove(root: str) -> None:
    with contextlib.suppress(RecursionError):
        shutil.rmtree(root, ignore_errors=True)
    if os.path.exists(root):  # folders without permissions, or too deep for rmtree
        script = 'chmod -R u+rwx "$0"; rm -rf "$0"'
        subprocess.run(["/bin/sh", "-c", script, root], stderr=subprocess.DEVNULL)


def _existing(name: str, flag: str) -> str:
    path = os.path.abspath(os.path.expanduser(name))
    if not os.path.isdir(path):
        raise SandboxError(f"--sandbox.{flag} names {name!r}, which is not a folder")
    return path


def toolchains(config: SandboxConfig) -> tuple[str, ...]:
    """The absolute paths of the folders that --sandbox.toolchains names."""
    paths = tuple(_existing(name, "toolchains") for name in config.toolchains.split(":") if name)
    for path in paths:
        if not os.path.isdir(f"{path}/bin"):
            raise SandboxError(f"--sandbox.toolchains names {path!r}, which has no bin/ in it")
        real = Path(path).resolve()
        taken = str(real) in ("/", "/tmp") or real.is_relative_to(WORKSPACE)
        if taken and config.kind == "bubblewrap":
            raise SandboxError(f"--sandbox.toolchains names {path!r}, where the sandbox has its own folder")
    return paths
