"""A store in a folder."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path


class FolderStore:
    """Implements `protocols.Store`. An object is written beside its place, then moved in whole."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root).expanduser().absolute()

    def get(self, key: str) -> bytes | None:
        try:
            return (self._root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def put(self, key: str, data: bytes) -> None:
        with self._draft(key, data) as draft:
            os.replace(draft, self._root / key)

    def create(self, key: str, data: bytes) -> bool:
        with self._draft(key, data) as draft:
            try:
                os.link(draft, self._root / key)  # unlike a rename, this fails if the key exists
            except FileExistsError:
                return False
        return True

    def list(self, prefix: str, start: str = "") -> Sequence[str]:
        return sorted(self._walk(prefix.rstrip("/"), start))

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)

    def url(self, key: str) -> str:
        return str(self._root / key)

    def _walk(self, folder: str, start: str) -> Iterator[str]:
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(self._root / folder) as entries,
        ):
            for entry in entries:
                key = f"{folder}/{entry.name}"
                if entry.name.startswith("."):
                    continue
                if not entry.is_dir():
                    yield from [key] if key >= start else []
                elif f"{key}/" >= start[: len(key) + 1]:
                    yield from self._walk(key, start)

    @contextlib.contextmanager
    def _draft(self, key: str, data: bytes) -> Iterator[Path]:
        draft = (self._root / key).with_name(f".{uuid.uuid4().hex}")
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the name without the bytes
            yield draft
        finally:
            draft.unlink(missing_ok=True)
