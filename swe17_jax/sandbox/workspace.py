"""A task's files in a sandbox, and what has been done to them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import xxhash

from swe17_jax.errors import BrokenTask, InputError, SandboxError, require
from swe17_jax.protocols import Outcome, Sandbox
from swe17_jax.records import Changes, Task
from swe17_jax.sandbox.config import SandboxConfig
from swe17_jax.sandbox.folder import check_files
from swe17_jax.sandbox.opening import open_sandbox

MAX_CHANGED_MB = 64
NOT_FOUND = 127  # a shell's status for a program that is not there
_LITTER = frozenset((".git", "__pycache__", ".pytest_cache"))


class Workspace:
    """The sandbox is opened when it is first needed: an episode that only writes files needs none."""

    def __init__(self, task: Task, open_sandbox: Callable[[Task], Sandbox]) -> None:
        self._task, self._open_sandbox = task, open_sandbox
        self._written: dict[str, str] = {}
        self._sandbox: Sandbox | None = None
        self._start: dict[str, bytes] = {}  # the hash of each file, before any was changed
        self._gone: list[str] = []
        self.commands: list[str] = []

    def run(self, argv: Sequence[str], *, stdin: str = "") -> Outcome:
        self.commands.append(" ".join(argv))
        return self._opened().run(argv, stdin=stdin)

    def read(self, path: str) -> str:
        return self._opened().read(path)

    def files(self) -> Sequence[str]:
        return self._opened().files()

    def write(self, path: str, text: str) -> None:
        if self._sandbox or path not in self._task.files or self._task.files_patch:
            self._opened().write(path, text)
        else:
            check_files({path: text})
            self._written[path] = text

    def patch(self, diff: str) -> None:
        apply_patch(self._opened(), diff)

    def changes(self) -> Changes:
        if self._sandbox is None:
            return self._written
        changes: dict[str, str | None] = dict.fromkeys(self._start)
        size = 0
        for path, text in self._texts(self._sandbox):
            if _hash(text) == self._start.get(path):
                del changes[path]
            else:
                changes[path] = text
                size += len(text)
                require(size <= MAX_CHANGED_MB << 20, f"the changed files pass {MAX_CHANGED_MB} MB")
        self._gone = [path for path, text in changes.items() if text is None]
        return changes

    def linked_out(self) -> bool:
        """Whether a file that `changes` found gone is now a link to something outside the workspace."""
        if not (self._sandbox and self._gone):
            return False
        paths = "\0".join([".", *self._gone[:20]])  # more might overflow the output
        root, *targets = self._sandbox.run(
            ["xargs", "-0", "realpath", "-mz", "--"], stdin=paths
        ).stdout.split("\0")
        return any(target.startswith("/") and not target.startswith(f"{root}/") for target in targets)

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()

    def _opened(self) -> Sandbox:
        if self._sandbox is None:
            task = self._task
            with contextlib.ExitStack() as on_failure:
                sandbox = on_failure.enter_context(contextlib.closing(self._open_sandbox(task)))
                set_up(sandbox, task)
                texts = self._texts(sandbox) if task.image or task.files_patch else task.files.items()
                self._start = {path: _hash(text) for path, text in texts}
                write_files(sandbox, self._written)
                on_failure.pop_all()
            self._sandbox = sandbox
        return self._sandbox

    def _texts(self, sandbox: Sandbox) -> Iterator[tuple[str, str]]:
        for path in sandbox.files():
            given = path in self._task.files
            try:
                if given or _LITTER.isdisjoint(path.split("/")):
                    text = sandbox.read(path)
                    if given or "\0" not in text:
                        yield path, text
            except InputError:  # unreadable, or with a name that no task could have
                continue


def set_up(sandbox: Sandbox, task: Task) -> None:
    """Makes a fresh sandbox what the agent starts with."""
    try:
        write_files(sandbox, task.files)
    except InputError as error:  # the image has a folder or a link there
        raise BrokenTask(f"its files cannot be written: {error}") from None
    if task.files_patch:
        apply_patch(sandbox, task.files_patch)


@contextlib.contextmanager
def at_start(config: SandboxConfig, task: Task) -> Iterator[Sandbox]:
    """A fresh sandbox that is set up for the task."""
    with contextlib.closing(open_sandbox(config, task)) as sandbox:
        set_up(sandbox, task)
        yield sandbox


def originals(sandbox: Sandbox, paths: Iterable[str]) -> dict[str, str]:
    found = {}
    for path in paths:
        with contextlib.suppress(InputError):
            found[path] = sandbox.read(path)
    return found


def write_files(sandbox: Sandbox, changes: Mapping[str, str | None]) -> None:
    if gone := [path for path, text in changes.items() if text is None]:
        outcome = sandbox.run(["xargs", "-0", "rm", "-rf", "--"], stdin="\0".join(gone))
        if outcome.exit_code:
            raise SandboxError(f"cannot delete files in the sandbox: {outcome.stderr.strip()[-300:]}")
    for path, text in changes.items():
        if text is not None:
            sandbox.write(path, text)


def apply_patch(sandbox: Sandbox, diff: str) -> list[str]:
    """Applies all of a unified diff, or none of it. Returns the paths that it names."""
    # With no repository to find, git takes the paths from the current folder.
    argv = ["env", "GIT_DIR=/dev/null", "git", "apply", "--whitespace=nowarn", "--numstat", "-z", "--apply"]
    outcome = sandbox.run(argv, stdin=diff if diff.endswith("\n") else diff + "\n")
    if outcome.exit_code == NOT_FOUND or outcome.timed_out:
        raise SandboxError("a task's patch needs git, which is missing from the sandbox or timed out")
    if outcome.exit_code:
        raise BrokenTask(f"its patch does not apply: {outcome.stderr.strip()[-300:]}")
    return [line.split("\t", 2)[-1] for line in outcome.stdout.split("\0") if line]


def _hash(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode())
