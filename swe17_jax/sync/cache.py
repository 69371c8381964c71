"""A folder that the hosts of one cluster share, so that each part of the weights is downloaded once."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from swe17_jax.errors import Error, InputError
from swe17_jax.progress import say, say_once
from swe17_jax.store import documents
from swe17_jax.store.folder import FolderStore

_PATIENCE_S = 120  # for another host's download of one part
_ENTRY = re.compile("[0-9a-f]{32}")
_DRAFT_OR_LOCK = re.compile(r"\.[0-9a-f]{32}|[0-9a-f]{32}\.lock")
_ABANDONED_S = 3600  # long enough for clocks that disagree
_SLACK = 0.1  # of the size limit: how much is fetched between two trims


class Cache:
    """The `--cache_dir`. Entries are named by their hash, so none is stale and any may be deleted."""

    def __init__(self, folder: str, max_bytes: float) -> None:
        self._folder, self._max_bytes = Path(folder).expanduser() / "swe17-parts", max_bytes
        self._store = FolderStore(self._folder)
        self._fetched = 0  # bytes, since they last caused a trim
        self._counting = threading.Lock()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--cache_dir cannot be used: {error}") from None

    def fetch(self, name: str, size: int, download: Callable[[], bytes]) -> bytes:
        """The part with this hash, from the cache or else from `download`. A failing cache is passed over."""
        self._make_room(size)
        if (data := self._read(name, size)) is not None:
            return data
        with self._lock(name):
            if (data := self._read(name, size)) is None:
                data = download()
                with self._optional():
                    self._store.put(name, data)
        return data

    def trim(self) -> None:
        """Deletes the oldest entries that are over the size limit, and what killed hosts left behind."""
        entries = []
        with self._optional():
            for entry in os.scandir(self._folder):
                with contextlib.suppress(FileNotFoundError):  # another host is trimming too
                    if _ENTRY.fullmatch(entry.name):
                        entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
                    elif (
                        _DRAFT_OR_LOCK.fullmatch(entry.name)
                        and time.time() - entry.stat().st_mtime > _ABANDONED_S
                    ):
                        self._store.delete(entry.name)
            room = self._max_bytes
            for _, size, name in sorted(entries, reverse=True):
                room -= size
                if room < 0:
                    self._store.delete(name)
                    self._store.delete(f"{name}.lock")

    def _make_room(self, size: int) -> None:
        """Trims now and then, as a snapshot may exceed the cache. Hits count: other hosts added them."""
        with self._counting:
            self._fetched += size
            if self._fetched < _SLACK * self._max_bytes:
                return
            self._fetched = 0
        self.trim()

    def _read(self, name: str, size: int) -> bytes | None:
        with contextlib.suppress(Error):
            data = self._store.get(name, size)
            if data is not None and documents.content_hash(data) == name:
                return data
        return None

    @contextlib.contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        """The system frees the lock of a host that dies; one that hangs is waited for only so long."""
        with contextlib.ExitStack() as stack:
            with self._optional():
                lock = filelock.FileLock(self._folder / f"{name}.lock")
                try:
                    stack.enter_context(lock.acquire(timeout=10))
                except filelock.Timeout:
                    say(f"Waiting for another host to download a part into {self._folder}")
                    stack.enter_context(lock.acquire(timeout=_PATIENCE_S))
            yield

    @contextlib.contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (Error, OSError) as error:
            cause = str(error).rpartition(": ")[2]  # without the entry's name, so that it is said once
            say_once(f"The cache in {self._folder} is failing ({cause}); downloading without it")
