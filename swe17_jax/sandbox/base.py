"""What every sandbox has on this machine: a temporary folder that holds its workspace and its /tmp."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence

from swe17_jax.errors import SandboxError, require
from swe17_jax.protocols import Outcome
from swe17_jax.records import Kind, Node, Submission
from swe17_jax.sandbox import folder
from swe17_jax.sandbox.config import SandboxConfig

WORKSPACE = "/workspace"  # where commands see it, unless an image has its own
_MIN_FREE_BYTES = 1 << 20


class FolderSandbox:
    """Implements `protocols.Sandbox`. A subclass says how to fill the folder and how to run a command."""

    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        try:
            with contextlib.ExitStack() as undo:
                self._root = tempfile.mkdtemp(prefix="swe17-sandbox-")
                # For a sandbox that is still open when the process exits, as under a plug-in that hangs.
                self._cleanup = weakref.finalize(self, _remove, self._root)
                undo.callback(self.close)
                self._workspace, self._tmp = f"{self._root}/workspace", f"{self._root}/tmp"
                os.mkdir(self._workspace)
                os.mkdir(self._tmp)
                self._furnish()
                undo.pop_all()
        except OSError as error:
            raise SandboxError(f"cannot make a workspace: {error}") from error

    def run(self, argv: Sequence[str], *, stdin: str = "") -> Outcome:
        """Runs a command in the workspace, under the limits."""
        require(argv and not any("\0" in arg for arg in argv), "a command is empty or holds a NUL")
        try:
            with contextlib.suppress(PermissionError):  # a container's root may have taken it
                os.chmod(self._workspace, 0o755)  # the last command may have locked us out
            outcome = self._run(argv, stdin.encode(errors="replace"))
            free = shutil.disk_usage(self._root).free
        except OSError as error:
            raise SandboxError(f"cannot run a command in the sandbox: {error}") from error
        if free < _MIN_FREE_BYTES:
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

    def walk(self, skips: Callable[[str, list[str]], bool]) -> Mapping[str, Kind]:
        """Every file, link and folder, except the folders that `skips` chooses."""
        return folder.walk(self._workspace, skips)

    def get(self, path: str) -> Node:
        """The file, link or folder at a path."""
        return folder.get(self._workspace, path)

    def put(self, changes: Submission) -> None:
        """Replaces whatever is at each path."""
        folder.put(self._workspace, changes)

    def close(self) -> None:
        """Removes the workspace."""
        self._cleanup.detach()
        _remove(self._root)

    def _furnish(self) -> None:
        raise NotImplementedError

    def _run(self, argv: Sequence[str], stdin: bytes) -> Outcome:
        raise NotImplementedError


def _remove(root: str) -> None:
    with contextlib.suppress(RecursionError):
        shutil.rmtree(root, ignore_errors=True)
    if os.path.exists(root):  # folders without permissions, or too deep for rmtree
        script = 'chmod -R u+rwx "$0"; rm -rf "$0"'
        subprocess.run(["/bin/sh", "-c", script, root], stderr=subprocess.DEVNULL)
