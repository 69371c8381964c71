"""Picks the store for a --run_dir."""

from pathlib import Path

from swe17_jax.errors import require
from swe17_jax.protocols import Store
from swe17_jax.store.folder import FolderStore

RUN_DIR_HELP = "The run's folder, or gs://bucket/prefix."


def is_bucket(run_dir: str) -> bool:
    """Whether a --run_dir is in Google Cloud Storage."""
    return run_dir.startswith("gs://")


def open_store(run_dir: str) -> Store:
    """The store at a folder, or at gs://bucket/prefix."""
    require(run_dir, "--run_dir is required")
    if is_bucket(run_dir):
        from swe17_jax.store.gcs import GcsStore  # Google's client is slow to import

        return GcsStore(run_dir)
    # pathlib turns gs://bucket into gs:/bucket, which would be a folder named "gs:".
    require(":/" not in run_dir, f"--run_dir is {run_dir}, which is neither a folder nor gs://bucket/prefix")
    require(not Path(run_dir).is_file(), f"--run_dir is {run_dir}, which is a file")
    return FolderStore(run_dir)
