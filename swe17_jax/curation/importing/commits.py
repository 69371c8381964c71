"""Tasks from a git repository's history: to make a commit's change, given its message."""

import functools
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from swe17_jax.curation.importing.config import ImportConfig
from swe17_jax.curation.importing.rows import Row, Unsupported
from swe17_jax.curation.repo_files import MAX_FILES, is_shareable
from swe17_jax.errors import InputError, require
from swe17_jax.grading import file_roles
from swe17_jax.grading.predictions import diff_of
from swe17_jax.progress import bar
from swe17_jax.records import Kind, Node, Repo
from swe17_jax.sandbox.folder import folders_above
from swe17_jax.tasks.files import make_repo

MAX_COMMITS = 5_000
_MAX_TREE_MB, _MAX_FILE_MB = 20, 2  # a larger file is left out, as data
_TIMEOUT_S = 120
_TRAILER = re.compile(r"(?im)^([\w-]+-by|change-id): .*\n?")  # these name people, and say nothing of the task


class _Commit(NamedTuple):
    id: str
    parent: str
    message: str


class _History:
    """Reads commits and their text files, with commands that run no program of the repository's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._texts: dict[tuple[str, str], str | None] = {}  # by path and blob, so that commits share them

    def commits(self, span: str) -> list[_Commit]:
        """The commits with one parent, the oldest first."""
        only = "--min-parents=1", "--no-merges", f"--max-count={MAX_COMMITS + 1}", "--reverse"
        form = "--format=%H %P%x00%B%x00", "--no-commit-header", "--encoding=UTF-8"
        fields = self._git("rev-list", *only, *form, "--end-of-options", span, "--").split(b"\0")[:-1]
        require(len(fields) <= 2 * MAX_COMMITS, f"--commits={span} has more than {MAX_COMMITS:,} commits")
        pairs = ((ids.decode().split(), text) for ids, text in zip(fields[::2], fields[1::2], strict=True))
        return [_Commit(own, parent, text.decode(errors="replace")) for (own, parent), text in pairs]

    def changed(self, commit: _Commit) -> list[str]:
        """The paths that a commit changes."""
        listing = self._git("diff-tree", "-r", "-z", "--name-only", "--relative", commit.parent, commit.id)
        return os.fsdecode(listing).split("\0")[:-1]

    def tree(self, commit: str) -> dict[str, str]:
        """The text files that a task may hold."""
        listing = os.fsdecode(self._git("ls-tree", "-r", "-z", "--long", commit))
        found = re.findall(r"(?:^|\0)100\d+ blob (\w+) +(\d+)\t([^\0]*)", listing)
        sizes = {(path, blob): int(size) for blob, size, path in found if int(size) <= _MAX_FILE_MB << 20}
        if len(sizes) > MAX_FILES or sum(sizes.values()) > 10 * _MAX_TREE_MB << 20:
            raise Unsupported(f"too_large: it has over {MAX_FILES:,} files or {10 * _MAX_TREE_MB} MB")
        new = [key for key in sizes if key not in self._texts]
        data, at = self._git("cat-file", "--batch", stdin="".join(f"{blob}\n" for _, blob in new)), 0
        for key in new:
            start = data.index(b"\n", at) + 1
            at = start + sizes[key] + 1
            self._texts[key] = _text(key[0], data[start : at - 1])
        files = {key[0]: text for key in sizes if (text := self._texts[key]) is not None}
        if sum(map(len, files.values())) > _MAX_TREE_MB << 20:
            raise Unsupported(f"too_large: it has over {_MAX_TREE_MB} MB of text")
        return files

    def _git(self, *args: str, stdin: str = "") -> bytes:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        argv = ["git", "-c", "protocol.allow=never", "-c", "core.fsmonitor=", "-C", str(self._folder), *args]
        done = subprocess.run(argv, input=stdin.encode(), capture_output=True, env=environment)
        require(
            not done.returncode,
            f"git cannot read {self._folder}: {done.stderr.decode(errors='replace').strip()}",
        )
        return done.stdout


def entries(folder: Path, config: ImportConfig) -> Iterator[tuple[str, str, Callable[[], Row]]]:
    """Yields a place, an id and a converter for each commit that changes both code and tests."""
    require(folder.is_dir(), f"--commits needs a git repository, and {folder} is not a folder")
    require(
        not (config.image or config.workdir),
        "--commits takes no --image or --workdir, since an image's own copy of the code may hold the answer",
    )
    history, name = _History(folder), folder.resolve().name.removesuffix(".git")
    commits, chosen = history.commits(config.commits), []
    with bar("Reading commits", len(commits), unit="commit", leave=False, delay=2) as progress:
        for commit in commits:
            changed = history.changed(commit)
            if any(map(_is_program, changed)) and any(map(_is_test_code, changed)):
                chosen.append(commit)
            progress.update()
    if not chosen:
        raise InputError(
            f"none of the {len(commits)} commits in {config.commits} changes both code and tests"
        )
    try:
        repo = _shared(name, history.tree(chosen[0].parent), history.tree(chosen[-1].id))
    except Unsupported as error:
        raise InputError(f"{folder}: {error}") from None
    for commit in chosen:
        yield (
            f"commit {commit.id}",
            f"{name}-{commit.id[:12]}",
            functools.partial(_convert, history, commit, repo, config),
        )


def _shared(name: str, first: Mapping[str, str], last: Mapping[str, str]) -> Repo:
    """The files that are the same at both ends of the range, which the task file then holds only once."""
    files = {path: text for path, text in first.items() if last.get(path) == text}
    return make_repo(name, files, {p: text for p, text in files.items() if file_roles.is_test(p)}, ())


def _convert(history: _History, commit: _Commit, repo: Repo, config: ImportConfig) -> Row:
    before, after = history.tree(commit.parent), history.tree(commit.id)
    prompt = _TRAILER.sub("", commit.message.replace("\r\n", "\n")).strip()
    if not prompt:
        raise Unsupported("no_prompt: its message is empty")
    tests = {path: text for path, text in after.items() if file_roles.is_test(path)}
    changed = {path: text for path, text in after.items() if before.get(path) != text}
    deleted = sorted(path for path in before.keys() - after if not file_roles.is_test(path))
    paths = before.keys() | after.keys()
    if any(not paths.isdisjoint(folders_above(path)) for path in paths):
        raise Unsupported("replaced_folder: it swaps a file and a folder")
    if not (config.command or any(path.endswith(".py") for path in tests)):
        raise Unsupported("no_command: its tests are not Python's; give --command and --report")
    return {
        "prompt": prompt,
        # A shared file can be replaced, but not removed.
        "repo": repo if repo.files.keys() <= before.keys() & after.keys() else None,
        "files": before,
        "tests": tests,
        "solution": {path: text for path, text in changed.items() if path not in tests},
        "solution_patch": "".join(diff_of(p, Node(Kind.FILE, before[p].encode()), None) for p in deleted),
        "command": config.command_for([path for path in changed if _is_test_code(path)]) or None,
        "report": config.report,
        "timeout_s": _TIMEOUT_S,
    }


def _text(path: str, data: bytes) -> str | None:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return None
    return text if "\0" not in text and is_shareable(path, text) else None


def _is_program(path: str) -> bool:
    return file_roles.is_code(path) and file_roles.is_source(path)


def _is_test_code(path: str) -> bool:
    return file_roles.is_code(path) and file_roles.is_test(path)
