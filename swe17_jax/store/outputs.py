"""The file that a command writes to its --out."""

import gzip
import os
from pathlib import Path

from swe17_jax.errors import require
from swe17_jax.store.folder import FolderStore


def check_output(out: str, *inputs: str, flag: str = "out") -> None:
    """Refuses an output that could not be written, before the work that fills it."""
    require(out, f"--{flag} is missing")
    path = Path(out).expanduser().resolve()
    require("://" not in out, f"--{flag}={out} is an address; it must be a file on this machine")
    require(not out.endswith("/") and (not path.exists() or path.is_file()), f"--{flag}={out} is not a file")
    folder = next(parent for parent in path.parents if parent.exists())
    require(folder.is_dir() and os.access(folder, os.W_OK), f"--{flag}={out} cannot be written in {folder}")
    require(
        all(path != Path(given).expanduser().resolve() for given in inputs),
        f"--{flag}={out} is also the input, which would lose what is dropped",
    )


def write_whole(out: str, data: bytes) -> None:
    """Writes a file atomically, so a reader sees the old one or the new. A .gz file is compressed."""
    path = Path(out).expanduser().resolve()
    if out.lower().endswith(".gz"):
        data = gzip.compress(data, mtime=0)
    FolderStore(path.parent).put(path.name, data)
