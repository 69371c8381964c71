"""What is kept between commands only to save time."""

import contextlib
import os
from pathlib import Path

import filelock


def cache_folder() -> Path:
    """The folder for everything that can be made again."""
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "swe17")


def compiled_folder() -> Path:
    """The folder for JAX's compiled programs."""
    return cache_folder() / "compiled"


def keep_compiled_programs() -> None:
    """Turns on JAX's cache of compiled programs, unless its own variables say otherwise.

    Call it before JAX is imported. If the folder cannot be used, there is no cache.
    """
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError), filelock.FileLock((folder := compiled_folder()) / ".lockfile", 10):
        # JAX writes an entry in place, then its time. One that a kill cut short would break later writes.
        for entry in folder.glob("*-cache"):
            stamp = entry.with_name(entry.name.removesuffix("cache") + "atime")
            if not (stamp.exists() and stamp.stat().st_size):
                entry.unlink()
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2 << 30))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
