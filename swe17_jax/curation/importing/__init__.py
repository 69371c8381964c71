"""`tasks import`: public data sets as task files. It runs no code from the data."""

from swe17_jax.curation.importing.command import import_tasks
from swe17_jax.curation.importing.config import ImportConfig

__all__ = ["ImportConfig", "import_tasks"]
