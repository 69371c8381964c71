"""A folder whose contents untrusted code controls, so that no link in it may be followed."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Mapping
from typing import IO

from swe17_jax.errors import InputError, SandboxError, require
from swe17_jax.sandbox.config import MAX_FILE_MB, MAX_FILES

# What the path or the workspace's contents can cause. Any other error, such as a full disk, is the host's.
_REFUSALS = {
    errno.ENOENT: "does not exist",
    errno.ELOOP: "is, or lies under, a symbolic link",
    errno.ENOTDIR: "lies under a file or a symbolic link",
    errno.EISDIR: "is a folder",
    errno.ENXIO: "is not a regular file",
    errno.EOPNOTSUPP: "is not a regular file",
    errno.EACCES: "does not permit this",
}


def check_files(files: Mapping[str, str]) -> None:
    """Raises InputError unless these files can all be written to one workspace."""
    for path, text in files.items():
        parts = _split(path)
        _encode(path, text)
        for end in range(1, len(parts)):
            folder = "/".join(parts[:end])
            require(folder not in files, f"path {folder!r} is both a file and a folder")


def read(root: str, path: str) -> str:
    with _open(root, path, "rb") as file:
        data = file.read((MAX_FILE_MB << 20) + 1)
    require(len(data) <= MAX_FILE_MB << 20, f"{path!r} is over the limit of {MAX_FILE_MB} MB")
    return data.decode(errors="replace")


def write(root: str, path: str, text: str) -> None:
    data = _encode(path, text)
    with _open(root, path, "wb") as file:
        file.write(data)


def files(root: str) -> list[str]:
    if not os.path.isdir(root):
        raise SandboxError(f"the workspace {root} is gone")
    found, folders, count = [], [""], 0
    while folders:
        folder = folders.pop()
        # One that is locked, or too deep to name, holds nothing that could be read.
        with contextlib.suppress(OSError), os.scandir(f"{root}/{folder}") as entries:
            for entry in entries:
                count += 1
                require(count <= MAX_FILES, f"the workspace holds more than {MAX_FILES:,} files and folders")
                if entry.is_dir(follow_symlinks=False):
                    folders.append(f"{folder}{entry.name}/")
                elif entry.is_file(follow_symlinks=False):
                    found.append(folder + entry.name)
    return sorted(found)


def _split(path: str) -> list[str]:
    parts, name = path.split("/"), f"path {path[:80]!r}"
    require(not path.startswith("/") and ".." not in parts, f"{name} leaves the workspace")
    # One spelling for each file, or a change to ./a.py would not replace a.py.
    plain = path.isprintable() and "\\" not in path and "" not in parts and "." not in parts
    require(plain, f"{name} is not a plain relative path such as 'pkg/a.py'")
    require(len(path) <= 1024 and all(len(part.encode()) <= 255 for part in parts), f"{name} is too long")
    return parts


def _encode(path: str, text: str) -> bytes:
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{path!r} holds a lone surrogate") from None
    require(len(data) <= MAX_FILE_MB << 20, f"{path!r} is over the limit of {MAX_FILE_MB} MB")
    return data


@contextlib.contextmanager
def _open(root: str, path: str, mode: str) -> Iterator[IO[bytes]]:
    *folders, name = _split(path)

    def opener(name: str, flags: int, parent: int | None) -> int:
        # O_NONBLOCK: opening a FIFO would otherwise wait for ever.
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644, dir_fd=parent)

    if not os.path.isdir(root):
        raise SandboxError(f"the workspace {root} is gone")
    try:
        with contextlib.ExitStack() as stack:
            parent = None
            for folder in [root, *folders]:
                if mode == "wb":
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=parent)
                parent = opener(folder, os.O_RDONLY | os.O_DIRECTORY, parent)
                stack.callback(os.close, parent)
            with open(name, mode, opener=lambda name, flags: opener(name, flags, parent)) as file:
                require(stat.S_ISREG(os.fstat(file.fileno()).st_mode), f"{path!r} is not a regular file")
                yield file
    except OSError as error:
        if error.errno in _REFUSALS:
            raise InputError(f"{path!r} {_REFUSALS[error.errno]}") from None
        raise SandboxError(f"cannot use {path!r} in the workspace {root}: {error.strerror}") from error
