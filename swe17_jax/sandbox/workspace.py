"""A task's files in a sandbox, and what has been done to them."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import xxhash

from swe17_jax.errors import BrokenTask, InputError, SandboxError, require
from swe17_jax.protocols import Outcome, Sandbox
from swe17_jax.records import Kind, Node, Submission, Task, TextChanges, as_text
from swe17_jax.sandbox.backends import open_sandbox
from swe17_jax.sandbox.config import SandboxConfig
from swe17_jax.sandbox.folder import check_files

MAX_CHANGED_MB = 256
NOT_FOUND = 127  # a shell's status for a program that is not there
_LITTER = (".git", "__pycache__", ".pytest_cache")


class Workspace:
    """An episode's files, as its tools see them.

    The sandbox is opened when it is first needed, so an episode that only rewrites files has none.
    """

    def __init__(self, task: Task, open_sandbox: Callable[[Task], Sandbox]) -> None:
        self._task, self._open_sandbox = task, open_sandbox
        self._written: dict[str, str] = {}
        self._sandbox: Sandbox | None = None
        self._start: dict[str, bytes] = {}  # a hash of what was at each path, before any was changed
        self.commands: list[str] = []

    def run(self, argv: Sequence[str], *, stdin: str = "") -> Outcome:
        """Runs a command in the sandbox, and adds it to `commands`."""
        self.commands.append(" ".join(argv))
        return self._opened().run(argv, stdin=stdin)

    def read(self, path: str) -> str:
        """The text of a file."""
        return self._opened().read(path)

    def files(self) -> Sequence[str]:
        """The paths of the regular files, in order."""
        return self._opened().files()

    def write(self, path: str, text: str) -> None:
        """Writes a whole file."""
        if self._sandbox or path not in self._task.files or self._task.files_patch:
            self._opened().write(path, text)
        else:
            check_files({path: text})
            self._written[path] = text

    def patch(self, diff: str) -> None:
        """Applies a unified diff."""
        apply_patch(self._opened(), diff)

    def changes(self) -> TextChanges:
        """The text files that have changed. None stands for one that is gone."""
        return as_text(self.submission())

    def submission(self) -> Submission:
        """All that has changed. Binary files, mostly a build's, get the room that the rest leave."""
        if self._sandbox is None:
            return self._written
        changes: dict[str, Node | None] = dict.fromkeys(self._start)
        room = MAX_CHANGED_MB << 20
        binaries = []
        for path, node in self._nodes(self._sandbox):
            if _hash(node) == self._start.get(path):
                del changes[path]
            elif node.is_binary:
                changes.pop(path, None)
                binaries.append((len(node.data), path))
            else:
                changes[path] = node
                room -= len(node.data)
                require(room >= 0, f"the changed text files pass {MAX_CHANGED_MB} MB")
        for size, path in sorted(binaries):
            room -= size
            if room >= 0:
                changes[path] = self._sandbox.get(path)
        return changes

    def close(self) -> None:
        """Removes the sandbox, if one was opened."""
        if self._sandbox:
            self._sandbox.close()

    def _opened(self) -> Sandbox:
        if self._sandbox is None:
            task = self._task
            with contextlib.ExitStack() as on_failure:
                sandbox = on_failure.enter_context(contextlib.closing(self._open_sandbox(task)))
                set_up(sandbox, task)
                self._start = {path: _hash(node) for path, node in self._nodes(sandbox)}
                sandbox.put(self._written)
                on_failure.pop_all()
            self._sandbox = sandbox
        return self._sandbox

    def _nodes(self, sandbox: Sandbox) -> Iterator[tuple[str, Node]]:
        """Everything in the sandbox, except caches and virtual environments that the task does not want."""
        task = self._task
        wanted = {folder for path in (*task.files, *task.solution) for folder in folders_above(path)}
        asks_for_one = re.search("venv|virtual ?env", task.prompt + task.command + task.solution_command)
        marks = ["CACHEDIR.TAG"] if asks_for_one else ["CACHEDIR.TAG", "pyvenv.cfg"]

        def is_litter(folder: str, names: list[str]) -> bool:
            if folder in wanted or folder in self._start:
                return False
            return folder.rpartition("/")[2] in _LITTER or any(mark in names for mark in marks)

        for path in sandbox.walk(is_litter):
            with contextlib.suppress(InputError):  # unreadable, or too large
                yield path, sandbox.get(path)


def folders_above(path: str) -> list[str]:
    """The folders that hold a path, the nearest first, without the workspace itself."""
    return [path[:end] for end in reversed(range(len(path))) if path[end] == "/"]


def set_up(sandbox: Sandbox, task: Task) -> None:
    """Puts a task's starting files in a fresh sandbox."""
    try:
        for path, text in task.files.items():
            sandbox.write(path, text)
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


def nodes_at(sandbox: Sandbox, paths: Iterable[str]) -> dict[str, Node]:
    """What is at each of these paths. A path with nothing there is left out."""
    found = {}
    for path in paths:
        with contextlib.suppress(InputError):
            found[path] = sandbox.get(path)
    return found


def originals(sandbox: Sandbox, paths: Iterable[str]) -> dict[str, str]:
    """The text at each of these paths. A path that is not a text file is left out."""
    texts = ((path, node.text) for path in paths for node in nodes_at(sandbox, [path]).values())
    return {path: text for path, text in texts if text is not None}


def as_node(new: Node | str | None, old: Node | None) -> Node | None:
    """What a submission's entry puts in place of `old`."""
    if not isinstance(new, str):
        return new
    data = new.encode(errors="surrogateescape")
    return Node(Kind.FILE, data, old.mode) if old and old.kind == Kind.FILE else Node(Kind.FILE, data)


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


def _hash(node: Node) -> bytes:
    return xxhash.xxh3_128_digest(node.data, seed=node.mode << 8 | node.kind.value)
