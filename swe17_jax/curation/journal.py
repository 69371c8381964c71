"""Finished work, so that an interrupted command can resume."""

import json
import os
from pathlib import Path
from typing import Any

import xxhash

from swe17_jax.caches import cache_folder
from swe17_jax.records import Task
from swe17_jax.tasks.files import dump_task


class Journal:
    """Each entry is a line, under a hash of its item and of the settings that decided it."""

    def __init__(self, path: str | os.PathLike[str], settings: object) -> None:
        self._path, self._settings = Path(path).expanduser(), repr(settings)
        self._entries: dict[str, Any] = {}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(self._path, "a+b") as file:
            file.seek(0)
            for line in file:
                try:
                    key, self._entries[key] = json.loads(line)
                except (ValueError, TypeError):  # cut by a kill
                    continue

    @classmethod
    def in_cache(cls, settings: object) -> "Journal":
        """For a command that has no output file to keep one beside."""
        return cls(cache_folder() / f"{xxhash.xxh3_64_hexdigest(repr(settings).encode())}.progress", settings)

    def key(self, item: object) -> str:
        described = [dump_task(item), item.repo and item.repo.digest] if isinstance(item, Task) else item
        return xxhash.xxh3_128_hexdigest(json.dumps([self._settings, described]).encode())

    def get(self, key: str) -> Any:
        return self._entries.get(key)

    def add(self, key: str, entry: object) -> None:
        with open(self._path, "a") as file:
            file.write(f"\n{json.dumps([key, entry])}")  # the break comes first, to end a line that was cut

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
