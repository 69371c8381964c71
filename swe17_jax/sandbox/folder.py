"""A folder whose contents untrusted code controls, so that no link in it may be followed."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO

from swe17_jax.errors import InputError, SandboxError, require
from swe17_jax.records import Kind, Node, Submission
from swe17_jax.sandbox.config import MAX_FILE_MB, MAX_FILES

Skips = Callable[[str, list[str]], bool]  # is given a folder's path, and the names in it

# What the path or the workspace's contents can cause. Any other error, such as a full disk, is the host's.
REFUSALS = {
    errno.ENOENT: "does not exist",
    errno.ELOOP: "is, or lies under, a symbolic link",
    errno.ENOTDIR: "lies under a file or a symbolic link",
    errno.EISDIR: "is a folder",
    errno.ENXIO: "is not a regular file",
    errno.EOPNOTSUPP: "is not a regular file",
    errno.EACCES: "does not permit this",
    errno.ENAMETOOLONG: "is too long",
}
PERMISSIONS = 0o777  # no set-user-id bit may reach a file that the host owns
LONG_AGO = (946_684_800, 946_684_800)  # the year 2000


def check_files(files: Mapping[str, str]) -> None:
    """Raises InputError unless these are plain paths and UTF-8 texts, which fit in one workspace."""
    for path, text in files.items():
        parts = split_plain(path)
        encode(path, text, "strict")
        for end in range(1, len(parts)):
            folder = "/".join(parts[:end])
            require(folder not in files, f"path {folder!r} is both a file and a folder")


def read(root: str, path: str) -> str:
    """Reads a text file. Bytes that are not UTF-8 become lone surrogates, which `write` turns back."""
    with _parent(root, path, split_plain(path)) as (parent, name):
        return _read(path, name, parent).decode(errors="surrogateescape")


def write(root: str, path: str, text: str) -> None:
    """Writes a text file, and the folders above it."""
    data = encode(path, text, "surrogateescape")
    with (
        _parent(root, path, split_plain(path), make=True) as (parent, name),
        _open(path, name, "wb", parent) as file,
    ):
        file.write(data)


def get(root: str, path: str) -> Node:
    """The file, link or folder at a path."""
    with _parent(root, path, split(path)) as (parent, name):
        mode = os.lstat(name, dir_fd=parent).st_mode
        if stat.S_ISLNK(mode):
            return Node(Kind.LINK, os.fsencode(os.readlink(name, dir_fd=parent)), PERMISSIONS)
        if stat.S_ISDIR(mode):
            return Node(Kind.FOLDER, b"", mode & PERMISSIONS)
        return Node(Kind.FILE, _read(path, name, parent), mode & PERMISSIONS)


def put(root: str, changes: Submission) -> None:
    """Replaces whatever is at each path, and any file or link that stands where a folder is needed."""
    for path, new in sorted(changes.items()):
        if new is None:
            with contextlib.suppress(InputError), _parent(root, path, split(path)) as (parent, name):
                _remove(name, parent)
        else:
            with _parent(root, path, split(path), make=True, replace=True) as (parent, name):
                _create(path, name, parent, new)
    # Last, and the deepest first, since a folder's mode may shut us out of it.
    for path, new in sorted(changes.items(), reverse=True):
        if isinstance(new, Node) and new.kind == Kind.FOLDER:
            with _parent(root, path, [*split(path), "."]) as (folder, _):
                os.chmod(folder, new.mode & PERMISSIONS)


def walk(root: str, skips: Skips = lambda folder, names: False) -> dict[str, Kind]:
    """Every file, link and folder, in order, except the folders that `skips` chooses by path and contents."""
    if not os.path.isdir(root):
        raise SandboxError(f"the workspace {root} is gone")

    def entries(folder: str) -> Iterator[tuple[str, Kind | None]]:
        # One that is locked, or too deep to name, holds nothing that could be read.
        with contextlib.suppress(OSError), os.scandir(f"{root}/{folder}") as listing:
            for entry in listing:
                if entry.is_symlink():
                    yield entry.name, Kind.LINK
                elif entry.is_dir(follow_symlinks=False):
                    yield entry.name, Kind.FOLDER
                else:
                    yield entry.name, Kind.FILE if entry.is_file(follow_symlinks=False) else None

    return walk_tree(entries, skips)


def walk_tree(entries: Callable[[str], Iterable[tuple[str, Kind | None]]], skips: Skips) -> dict[str, Kind]:
    """`walk`, given each folder's names and kinds. A pipe, a socket or a device has no kind."""
    found = {}
    folders = [""]
    count = 0
    while folders:
        folder = folders.pop()
        kinds = dict(itertools.islice(entries(folder), MAX_FILES + 1))
        count += len(kinds)
        require(count <= MAX_FILES, f"the workspace holds more than {MAX_FILES:,} files and folders")
        if folder and skips(folder, list(kinds)):
            continue
        if folder:
            found[folder] = Kind.FOLDER
        for name, kind in kinds.items():
            path = f"{folder}/{name}".lstrip("/")
            if kind == Kind.FOLDER:
                folders.append(path)
            elif kind:
                found[path] = kind
    return dict(sorted(found.items()))


def folders_above(path: str) -> list[str]:
    """The folders that hold a path, the nearest first, without the workspace itself."""
    return [path[:end] for end in reversed(range(len(path))) if path[end] == "/"]


def split(path: str) -> list[str]:
    """Splits a path that must stay inside the workspace."""
    parts, name = path.split("/"), f"path {path[:80]!r}"
    require(not path.startswith("/") and ".." not in parts, f"{name} leaves the workspace")
    # One spelling for each file, or a change to ./a.py would not replace a.py.
    require("\0" not in path and "" not in parts and "." not in parts, _not_plain(name))
    return parts


def split_plain(path: str) -> list[str]:
    """Splits a path that a person or a model wrote, in which an odd character is a mistake."""
    parts, name = split(path), f"path {path[:80]!r}"
    require(path.isprintable() and "\\" not in path, _not_plain(name))
    require(len(path) <= 1024 and all(len(part.encode()) <= 255 for part in parts), f"{name} is too long")
    return parts


def _not_plain(name: str) -> str:
    return f"{name} is not a plain relative path such as 'pkg/a.py'"


def encode(path: str, text: str, errors: str) -> bytes:
    """A file's text as bytes, within the limit on its size."""
    try:
        data = text.encode(errors=errors)
    except UnicodeEncodeError:
        raise InputError(f"{path!r} holds a lone surrogate") from None
    require(len(data) <= MAX_FILE_MB << 20, f"{path!r} is over the limit of {MAX_FILE_MB} MB")
    return data


def _read(path: str, name: str, parent: int) -> bytes:
    with _open(path, name, "rb", parent) as file:
        size = os.fstat(file.fileno()).st_size
        require(size <= MAX_FILE_MB << 20, f"{path!r} is over the limit of {MAX_FILE_MB} MB")
        return file.read(size)


def _mode(name: str, parent: int) -> int:
    """The entry's type and permissions, or 0 if nothing is there."""
    try:
        return os.lstat(name, dir_fd=parent).st_mode
    except FileNotFoundError:
        return 0


def _remove(name: str, parent: int) -> None:
    if stat.S_ISDIR(mode := _mode(name, parent)):
        shutil.rmtree(name, dir_fd=parent)
    elif mode:
        os.unlink(name, dir_fd=parent)


def _create(path: str, name: str, parent: int, new: Node | str) -> None:
    old = _mode(name, parent)
    if isinstance(new, str):
        data = encode(path, new, "surrogateescape")
        new = Node(Kind.FILE, data, old) if stat.S_ISREG(old) else Node(Kind.FILE, data)
    if new.kind == Kind.FOLDER and stat.S_ISDIR(old):
        return
    _remove(name, parent)
    if new.kind == Kind.FOLDER:
        os.mkdir(name, dir_fd=parent)
    elif new.kind == Kind.LINK:
        os.symlink(new.data, name, dir_fd=parent)
    else:
        with _open(path, name, "wb", parent) as file:
            file.write(new.data)
            file.flush()
            os.chmod(file.fileno(), new.mode & PERMISSIONS)
            if new.is_binary:  # it may have been built from older sources, so make must not take it as fresh
                os.utime(file.fileno(), LONG_AGO)


def _descriptor(name: str, flags: int, parent: int | None) -> int:
    # O_NONBLOCK: opening a FIFO would otherwise wait for ever.
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644, dir_fd=parent)


@contextlib.contextmanager
def _open(path: str, name: str, mode: str, parent: int) -> Iterator[IO[bytes]]:
    with open(name, mode, opener=lambda name, flags: _descriptor(name, flags, parent)) as file:
        require(stat.S_ISREG(os.fstat(file.fileno()).st_mode), f"{path!r} is not a regular file")
        yield file


@contextlib.contextmanager
def _parent(
    root: str, path: str, parts: list[str], make: bool = False, replace: bool = False
) -> Iterator[tuple[int, str]]:
    """The descriptor of the folder that holds the path, and the path's name in it."""
    if not os.path.isdir(root):
        raise SandboxError(f"the workspace {root} is gone")
    try:
        with contextlib.ExitStack() as stack:
            parent = _descriptor(root, os.O_RDONLY | os.O_DIRECTORY, None)
            stack.callback(os.close, parent)
            for folder in parts[:-1]:
                if replace and not stat.S_ISDIR(_mode(folder, parent)):
                    _remove(folder, parent)
                if make:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=parent)
                parent = _descriptor(folder, os.O_RDONLY | os.O_DIRECTORY, parent)
                stack.callback(os.close, parent)
            yield parent, parts[-1]
    except OSError as error:
        if error.errno in REFUSALS:
            raise InputError(f"{path!r} {REFUSALS[error.errno]}") from None
        raise SandboxError(f"cannot use {path!r} in the workspace {root}: {error.strerror}") from error
