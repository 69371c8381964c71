"""A store in a folder."""

import contextlib
import errno
import os
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

from swe17_jax.errors import StoreError, TooLarge
from swe17_jax.protocols import OBJECT_BYTES

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_FOLDER_TRIES = 100
_STALE_TRIES = 10

T = TypeVar("T")


class FolderStore:
    """Implements `protocols.Store`. An object is a file, written beside its place, then moved in whole."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root).expanduser().absolute()

    def get(self, key: str, limit: int = OBJECT_BYTES) -> bytes | None:
        with self._reporting("read", key):
            return _afresh(lambda: self._read(key, limit))

    def put(self, key: str, data: bytes) -> None:
        with self._reporting("write", key), self._draft(key, data) as draft:
            os.replace(draft, self._root / key)

    def create(self, key: str, data: bytes) -> bool:
        with self._reporting("write", key), self._draft(key, data) as draft:
            try:
                os.link(draft, self._root / key)  # unlike a rename, this fails if the key exists
            except FileExistsError:
                return draft.stat().st_nlink > 1  # on NFS it may be ours, from a try whose reply was lost
        return True

    def list(self, prefix: str, start: str = "") -> Sequence[str]:
        with self._reporting("list", prefix):
            return _afresh(lambda: sorted(self._walk(f"{prefix.rstrip('/')}/".lstrip("/"), start)))

    def delete(self, key: str) -> None:
        with self._reporting("delete", key), contextlib.suppress(*_ABSENT):
            (self._root / key).unlink()
        with contextlib.suppress(OSError):  # at the first folder that holds anything, even a draft
            for folder in Path(key).parents[:-1]:
                (self._root / folder).rmdir()

    def url(self, key: str) -> str:
        return str(self._root / key)

    def _read(self, key: str, limit: int) -> bytes | None:
        with contextlib.suppress(*_ABSENT), open(self._root / key, "rb", opener=_open_at_once) as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode):
                if status.st_size > limit:
                    raise TooLarge(self.url(key), limit)
                return file.read(status.st_size)
        return None

    def _walk(self, folder: str, start: str) -> Iterator[str]:
        with contextlib.suppress(*_ABSENT), os.scandir(self._root / folder) as entries:
            for entry in entries:
                key = folder + entry.name
                if entry.name.startswith("."):
                    continue
                if entry.is_file():
                    yield from [key] if key >= start else []
                elif entry.is_dir() and f"{key}/" >= start[: len(key) + 1]:
                    yield from self._walk(f"{key}/", start)

    @contextlib.contextmanager
    def _reporting(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot {verb} {self.url(key)}: {error.strerror or error}") from error

    @contextlib.contextmanager
    def _draft(self, key: str, data: bytes) -> Iterator[Path]:
        draft = (self._root / key).with_name(f".{uuid.uuid4().hex}")
        try:
            with _open_with_folders(draft) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the name without the bytes
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def _afresh(read: Callable[[], T]) -> T:
    """On NFS an open file or folder goes stale when another machine replaces or deletes it."""
    for _ in range(_STALE_TRIES):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return read()


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # a FIFO would wait for a writer


def _open_with_folders(path: Path) -> BinaryIO:
    # Until the file is in them, a `delete` may remove the folders again.
    for _ in range(_FOLDER_TRIES):
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return path.open("wb")
    return path.open("wb")
