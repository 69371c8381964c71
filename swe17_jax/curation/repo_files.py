"""Reads a repository's text files, leaving out secrets, build outputs and whatever git ignores."""

import codecs
import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from swe17_jax.errors import InputError, require
from swe17_jax.sandbox import check_files

MAX_FILES = 5_000  # every grade writes them all
_MAX_ENTRIES = 10 * MAX_FILES  # looked at, ignored or not
_OUTPUTS = ("build", "dist", "_build", "htmlcov")
_LITTER = re.compile(
    r"\..*|__pycache__|node_modules|site-packages|.*\.(egg-info|dist-info|egg|progress|orig|bak|rej|swp)|.*~|.*\.py,cover"
)
_SECRET = re.compile(
    r".*\.(env|pem|key|p12|pfx|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519).*"
    r"|(.*[._-])?(secrets?|credentials?)(\.(json|ya?ml|toml|ini|cfg|txt))?",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\n)*[A-Za-z0-9+/]{40}")

# An earlier output of `tasks synth`, which holds the answers.
_TASKS = re.compile(r'\{"id": "[^"]*", "family": ')


def read_tree(root: Path, max_mb: float) -> dict[str, str]:
    """The text of each file under `root`, by path. Raises if there is more than `max_mb` of it."""
    require(root.is_dir(), f"{root} is not a folder")
    files: dict[str, str] = {}
    room = int(max_mb * 2**20)
    for path in _paths(root):
        if (text := _text(root / path, room)) is None or _TASKS.match(text):
            continue
        room -= len(text.encode())
        require(room >= 0, f"{root} holds more than {max_mb:g} MB of text (reached at {path}); see --max_mb")
        require(len(files) < MAX_FILES, f"{root} holds more than {MAX_FILES:,} text files")
        if is_shareable(path, text):
            files[path] = text
    return dict(sorted(files.items()))


def is_shareable(path: str, text: str) -> bool:
    """Whether a task may hold this file: it has a plain name, and is neither litter nor a secret."""
    try:
        check_files({path: ""})
    except InputError:
        return False
    *folders, name = path.split("/")
    is_litter = any(map(_LITTER.fullmatch, [*folders, name]))
    return not (is_litter or _SECRET.fullmatch(name) or _PRIVATE_KEY.search(text) or _TASKS.match(text))


def _text(path: Path, most: int) -> str | None:
    """None for a binary file. One that is longer than `most` bytes is cut soon after them."""
    with open(path, "rb") as file:
        decoder, pieces, size = codecs.getincrementaldecoder("utf-8")(), [], 0
        try:
            while size <= most + 4 and (data := file.read(1 << 16)):
                if b"\0" in data:
                    return None
                pieces.append(decoder.decode(data, final=not file.peek(1)))
                size += len(data)
        except UnicodeDecodeError:
            return None
    return "".join(pieces)


def _paths(root: Path) -> Iterator[str]:
    """Yields the wanted files a level at a time, so that nothing under an ignored folder is even listed."""
    folders, seen = [""], 0
    with _ignore_rules(root) as ignored:
        while folders:
            level = []
            for folder in folders:
                with os.scandir(root / folder) as entries:
                    for entry in entries:
                        seen += 1
                        require(seen <= _MAX_ENTRIES, f"{root} holds over {_MAX_ENTRIES:,} files and folders")
                        if _is_wanted(entry):
                            level.append(folder + entry.name + ("/" if entry.is_dir() else ""))
            left_out = ignored([path.rstrip("/") for path in level])
            level = sorted(path for path in level if path.rstrip("/") not in left_out)
            folders = [path for path in level if path.endswith("/")]
            yield from (path for path in level if not path.endswith("/"))


def _is_wanted(entry: os.DirEntry[str]) -> bool:
    if entry.is_symlink() or _LITTER.fullmatch(entry.name):
        return False
    if not entry.is_dir():
        return entry.is_file() and not _SECRET.fullmatch(entry.name)
    if any(os.path.exists(f"{entry.path}/{marker}") for marker in ("pyvenv.cfg", "conda-meta")):
        return False
    is_package = os.path.exists(f"{entry.path}/__init__.py")
    return is_package or not (entry.name in _OUTPUTS or _SECRET.fullmatch(entry.name))


@contextlib.contextmanager
def _ignore_rules(root: Path) -> Iterator[Callable[[list[str]], set[str]]]:
    """Provides a function that returns those of some paths that git ignores."""
    is_checkout = (root / ".git").exists()
    # A source distribution holds generated files that its .gitignore names, such as _version.py.
    if not (is_checkout or ((root / ".gitignore").exists() and not (root / "PKG-INFO").exists())):
        yield lambda _: set()
        return
    require(shutil.which("git"), f"git is needed to tell which files of {root} are ignored")
    # In a repository of our own: the checkout's settings could name programs for git to run.
    with tempfile.TemporaryDirectory() as scratch:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}

        def git(*args: str, stdin: bytes = b"") -> bytes:
            argv = ["git", f"--git-dir={scratch}", f"--work-tree={root}", *args]
            done = subprocess.run(argv, input=stdin, capture_output=True, cwd=root, env=environment)
            require(
                done.returncode in (0, 1), f"git failed on {root}: {done.stderr.decode(errors='replace')}"
            )
            return done.stdout

        def ignored(paths: list[str]) -> set[str]:
            listing = b"".join(os.fsencode(f"./{path}\0") for path in paths)
            found = git("check-ignore", "--no-index", "--stdin", "-z", stdin=listing)
            return {os.fsdecode(path).removeprefix("./") for path in found.split(b"\0")}

        git("init", "--template=")
        if (exclude := root / ".git/info/exclude").is_file():
            os.mkdir(f"{scratch}/info")
            shutil.copyfile(exclude, f"{scratch}/info/exclude")
        yield ignored
