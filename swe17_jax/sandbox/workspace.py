"""A task's files in a sandbox, and what has been done to them."""

import contextlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from swe17_jax.errors import BrokenTask, InputError, SandboxError, require
from swe17_jax.protocols import Outcome, Sandbox
from swe17_jax.records import Kind, Node, Submission, Task, TextChanges, as_text
from swe17_jax.sandbox import stopwatch
from swe17_jax.sandbox.backends import open_sandbox
from swe17_jax.sandbox.config import SandboxConfig
from swe17_jax.sandbox.folder import check_files, folders_above

MAX_CHANGED_MB = 256
NOT_FOUND = 127  # a shell's status for a program that is not there
_LITTER = (".git", "__pycache__", ".pytest_cache")

Work = Submission | Sandbox  # the changed files, or for an `in_place` task the sandbox as the agent left it


class Workspace:
    """An episode's files, as its tools see them.

    The sandbox is opened when it is first needed, so an episode that only rewrites files has none.
    """

    def __init__(self, task: Task, open_sandbox: Callable[[Task], Sandbox]) -> None:
        self._task, self._open_sandbox = task, open_sandbox
        self._written: dict[str, str] = {}
        self._sandbox: Sandbox | None = None
        self._start: Mapping[str, Hashable] = {}  # a digest of what was at each path at the start
        self.commands: list[str] = []

    def run(self, argv: Sequence[str], *, stdin: str = "") -> Outcome:
        """Runs a command in the sandbox, and adds it to `commands`."""
        self.commands.append(" ".join(argv))
        return self.sandbox().run(argv, stdin=stdin)

    def read(self, path: str) -> str:
        """The text of a file."""
        return self.sandbox().read(path)

    def files(self) -> Sequence[str]:
        """The paths of the regular files, in order."""
        return self.sandbox().files()

    def write(self, path: str, text: str) -> None:
        """Writes a whole file."""
        if self._sandbox or path not in self._task.files or self._task.files_patch:
            self.sandbox().write(path, text)
        else:
            check_files({path: text})
            self._written[path] = text

    def patch(self, diff: str) -> None:
        """Applies a unified diff."""
        apply_patch(self.sandbox(), diff)

    def changes(self) -> TextChanges:
        """The text files that have changed. None stands for one that is gone."""
        return as_text(self.submission())

    def submission(self) -> Submission:
        """All that has changed. Binary files, mostly a build's, get the room that the rest leave."""
        if self._sandbox is None:
            return self._written
        now = self._digests(self._sandbox)
        changes: dict[str, Node | None] = {path: None for path in self._start if path not in now}
        room = MAX_CHANGED_MB << 20
        binaries = []
        for path, node in self._sandbox.nodes(path for path in now if now[path] != self._start.get(path)):
            if node.is_binary:
                binaries.append((len(node.data), path))
            else:
                changes[path] = node
                room -= len(node.data)
                require(room >= 0, f"the changed text files pass {MAX_CHANGED_MB} MB")
        binaries.sort()
        totals = itertools.accumulate(size for size, _ in binaries)
        fitting = [path for (_, path), total in zip(binaries, totals, strict=True) if total <= room]
        return changes | dict(self._sandbox.nodes(fitting))

    def work(self) -> Work:
        """What the task's verifier grades. It is empty if nothing has been done."""
        return self._sandbox if self._task.in_place and self._sandbox else self.submission()

    def close(self) -> None:
        """Removes the sandbox, if one was opened."""
        if self._sandbox:
            self._sandbox.close()

    def sandbox(self) -> Sandbox:
        """The sandbox itself, which is opened and set up on the first call."""
        if self._sandbox is None:
            task = self._task
            # Pulling an image or waiting for a pod is not the agent's time.
            with stopwatch.paused(), contextlib.ExitStack() as on_failure:
                sandbox = on_failure.enter_context(contextlib.closing(self._open_sandbox(task)))
                set_up(sandbox, task)
                self._start = self._digests(sandbox)
                sandbox.put(self._written)
                on_failure.pop_all()
            self._sandbox = sandbox
        return self._sandbox

    def _digests(self, sandbox: Sandbox) -> Mapping[str, Hashable]:
        """Everything in the sandbox, except caches and virtual environments that the task does not want."""
        task = self._task
        wanted = {folder for path in (*task.files, *task.solution) for folder in folders_above(path)}
        asks_for_one = re.search("venv|virtual ?env", task.prompt + task.command + task.solution_command)
        marks = ["CACHEDIR.TAG"] if asks_for_one else ["CACHEDIR.TAG", "pyvenv.cfg"]

        def is_litter(folder: str, names: list[str]) -> bool:
            if folder in wanted or folder in self._start:
                return False
            return folder.rpartition("/")[2] in _LITTER or any(mark in names for mark in marks)

        return sandbox.digests(sandbox.walk(is_litter))


def set_up(sandbox: Sandbox, task: Task, for_verifier: bool = False) -> None:
    """Puts a task's starting files in a fresh sandbox."""
    try:
        sandbox.put(task.files)
    except InputError as error:
        raise BrokenTask(f"its files cannot be written: {error}") from None
    if task.files_patch:
        apply_patch(sandbox, task.files_patch)
    if not for_verifier:
        sandbox.put(dict.fromkeys(task.withheld))
    sandbox.settle()


@contextlib.contextmanager
def at_start(config: SandboxConfig, task: Task, *, for_verifier: bool = False) -> Iterator[Sandbox]:
    """A fresh sandbox that is set up for the task."""
    with contextlib.closing(open_sandbox(config, task, for_verifier=for_verifier)) as sandbox:
        set_up(sandbox, task, for_verifier)
        yield sandbox


def originals(sandbox: Sandbox, paths: Iterable[str]) -> dict[str, str]:
    """The text at each of these paths. A path that is not a text file is left out."""
    texts = ((path, node.text) for path, node in sandbox.nodes(paths))
    return {path: text for path, text in texts if text is not None}


def without_ignored(sandbox: Sandbox, changes: Submission) -> Submission:
    """The changes that `git add -A` would take. The sandbox holds the task's start."""
    script = """
    if [ ! -e .git ]; then
        export GIT_DIR="$TMPDIR/ignoring" GIT_WORK_TREE=.
        git init -q && git add -A -f || exit
    fi
    git check-ignore -z --stdin
    """
    outcome = sandbox.run(["sh", "-c", script], stdin="".join(f"./{path}\0" for path in changes))
    ignored = {path.removeprefix("./") for path in outcome.stdout.split("\0")}
    return {path: new for path, new in changes.items() if path not in ignored}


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
