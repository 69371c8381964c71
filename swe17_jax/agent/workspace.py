"""The files that an episode works on, in a sandbox that lasts as long as it does."""

from collections.abc import Callable, Mapping, Sequence

from swe17_jax.errors import InputError, require
from swe17_jax.protocols import Outcome, Sandbox
from swe17_jax.sandbox import check_files

MAX_CHANGED_MB = 64


class Workspace:
    """The sandbox is opened when it is first needed: an episode that only writes files needs none."""

    def __init__(self, files: Mapping[str, str], open_sandbox: Callable[[], Sandbox]) -> None:
        self._files, self._open_sandbox = files, open_sandbox
        self._written: dict[str, str] = {}
        self._sandbox: Sandbox | None = None

    def run(self, argv: Sequence[str], *, stdin: str = "") -> Outcome:
        return self._opened().run(argv, stdin=stdin)

    def read(self, path: str) -> str:
        return self._opened().read(path)

    def write(self, path: str, text: str) -> None:
        if self._sandbox or path not in self._files:
            self._opened().write(path, text)
        else:
            check_files({path: text})
            self._written[path] = text

    def changes(self) -> Mapping[str, str | None]:
        """Path to new text, or to None if it is no longer a regular file."""
        if self._sandbox is None:
            return self._written
        changes: dict[str, str | None] = dict.fromkeys(self._files)
        size = 0
        for path in self._sandbox.files():
            try:
                changes[path] = text = self._sandbox.read(path)
            except InputError:  # unreadable, or with a name that no task could have
                continue
            if text == self._files.get(path) or ("\0" in text and path not in self._files):  # or a new binary
                del changes[path]
            else:
                size += len(text)
                require(size <= MAX_CHANGED_MB << 20, f"the changed files pass {MAX_CHANGED_MB} MB")
        return changes

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()

    def _opened(self) -> Sandbox:
        if self._sandbox is None:
            self._sandbox = self._open_sandbox()
            for path, text in {**self._files, **self._written}.items():
                self._sandbox.write(path, text)
        return self._sandbox
