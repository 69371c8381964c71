"""Picks the store for a --run_dir."""

from pathlib import Path

from swe17_jax.errors import require
from swe17_jax.protocols import Store
from swe17_jax.store.folder import FolderStore


def open_store(run_dir: str) -> Store:
    require(run_dir, "--run_dir is required")
    require("://" not in run_dir, f"--run_dir is {run_dir}, but only a folder is supported")
    require(not Path(run_dir).is_file(), f"--run_dir is {run_dir}, which is a file")
    return FolderStore(run_dir)
