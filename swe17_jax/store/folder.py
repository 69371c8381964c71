"""A store in a folder."""

import contextlib
import errno
import os
import stat
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import tenacity

from swe17_jax.errors import StoreError, TooLarge
from swe17_jax.protocols import OBJECT_BYTES

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

# On NFS an open file or folder goes stale when another machine replaces or deletes it.
_retry_if_stale = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: getattr(error, "errno", None) == errno.ESTALE),
    stop=tenacity.stop_after_attempt(10),
    reraise=True,
)


class FolderStore:
    """Implements `protocols.Store`. An object is a file, written beside its place, then moved in whole."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root).expanduser().absolute()

    def get(self, key: str, limit: int = OBJECT_BYTES) -> bytes | None:
        """The object, or None if there is none."""
        with self._reporting("read", key):
            return self._read(key, limit)

    def put(self, key: str, data: bytes) -> None:
        """Writes or replaces an object."""
        with self._reporting("write", key), self._draft(key, data) as draft:
            os.replace(draft, self._root / key)

    def create(self, key: str, data: bytes) -> bool:
        """Writes an object unless its key exists. Returns whether it did."""
        with self._reporting("write", key), self._draft(key, data) as draft:
            try:
                os.link(draft, self._root / key)  # unlike a rename, this fails if the key exists
            except FileExistsError:
                return draft.stat().st_nlink > 1  # on NFS it may be ours, from a try whose reply was lost
        return True

    def list(self, prefix: str, start: str = "") -> Sequence[str]:
        """The keys under the folder `prefix` that sort at or after `start`, in order."""
        with self._reporting("list", prefix):
            return self._list(f"{prefix.rstrip('/')}/".lstrip("/"), start)

    def delete(self, key: str) -> None:
        """Removes the object if there is one."""
        with self._reporting("delete", key), contextlib.suppress(*_ABSENT):
            (self._root / key).unlink()
        with contextlib.suppress(OSError):  # at the first folder that holds anything, even a draft
            for folder in Path(key).parents[:-1]:
                (self._root / folder).rmdir()

    def url(self, key: str) -> str:
        """The key's absolute path."""
        return str(self._root / key)

    @_retry_if_stale
    def _read(self, key: str, limit: int) -> bytes | None:
        with contextlib.suppress(*_ABSENT), open(self._root / key, "rb", opener=_open_at_once) as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode):
                if status.st_size > limit:
                    raise TooLarge(self.url(key), limit)
                return file.read(status.st_size)
        return None

    @_retry_if_stale
    def _list(self, folder: str, start: str) -> Sequence[str]:
        return sorted(self._walk(folder, start))

    def _walk(self, folder: str, start: str) -> Iterator[str]:
        with contextlib.suppress(*_ABSENT), os.scandir(self._root / folder) as entries:
            for entry in entries:
                key = folder + entry.name
                if entry.name.startswith("."):
                    continue
                if entry.is_file() and key >= start:
                    yield key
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


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # a FIFO would wait for a writer


# Until the file is in its folders, a `delete` may remove them again.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type((FileNotFoundError, FileExistsError)),
    stop=tenacity.stop_after_attempt(100),
    reraise=True,
)
def _open_with_folders(path: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("wb")
