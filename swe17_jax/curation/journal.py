"""A file of finished work, from which an interrupted command resumes."""

import json
import os
from pathlib import Path
from typing import Any

import xxhash

from swe17_jax.caches import cache_folder
from swe17_jax.records import Task
from swe17_jax.tasks.files import dump_task


class Journal:
    """Stores one result a line, under a hash of the item and of the settings that decided the result."""

    def __init__(self, path: str | os.PathLike[str], settings: object) -> None:
        self._path, self._settings = Path(path).expanduser(), repr(settings)
        self._entries: dict[str, Any] = {}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(self._path, "a+b") as file:
            file.seek(0)
            for line in file:
                try:
                    key, entry = json.loads(line)
                    self._entries[key] = entry
                except (ValueError, TypeError):  # the command was killed while it wrote this line
                    continue

    @classmethod
    def in_cache(cls, settings: object) -> "Journal":
        """A journal in the cache folder, for a command that has no output file to put one beside."""
        return cls(cache_folder() / f"{xxhash.xxh3_64_hexdigest(repr(settings).encode())}.progress", settings)

    def key(self, item: object) -> str:
        """The key of a task, or of any JSON value, under this journal's settings."""
        if isinstance(item, Task):
            item = [dump_task(item), item.repo.digest if item.repo else None]
        return xxhash.xxh3_128_hexdigest(json.dumps([self._settings, item]).encode())

    def get(self, key: str) -> Any:
        """The result that was stored before this journal was opened, or None."""
        return self._entries.get(key)

    def add(self, key: str, entry: object) -> None:
        """Appends a result to the file."""
        with open(self._path, "a") as file:
            file.write(f"\n{json.dumps([key, entry])}")  # the break comes first, to end a line that was cut

    def remove(self) -> None:
        """Deletes the file, once the command has finished."""
        self._path.unlink(missing_ok=True)
