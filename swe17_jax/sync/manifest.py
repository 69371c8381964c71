"""A published version, and the list of them."""

import dataclasses
import json
import threading
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from swe17_jax.errors import require
from swe17_jax.options import option
from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout

Weights = dict[str, np.ndarray]  # bfloat16, under the parameters' slash-separated paths

CHUNK_ELEMENTS = 1 << 22


@dataclasses.dataclass(frozen=True)
class SyncConfig:
    publish_every: int = option(1, "K: optimizer steps between published versions.")
    poll_s: float = option(0.1, "Seconds between looks at the store.")

    def __post_init__(self) -> None:
        require(self.publish_every >= 1, "sync.publish_every must be at least 1")
        require(0 < self.poll_s <= 30, "sync.poll_s must be above 0 and at most 30")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Written after the chunks, so a version exists whole or not at all."""

    version: int
    step: int
    epoch: int  # of the trainer that wrote the chunks
    parent: int | None  # None for a snapshot, whose chunks are deltas from zeros
    digest: str
    shapes: dict[str, list[int]]
    chunk_elements: int
    before: list[str]  # each chunk's hash in the parent
    after: list[str]
    stored: list[str]  # the hash of each chunk's object
    stored_bytes: int

    @property
    def delta_frac(self) -> float:
        """Bytes sent ÷ the bfloat16 size."""
        return self.stored_bytes / (2 * sum(int(np.prod(shape)) for shape in self.shapes.values()))


def zeros(shapes: Mapping[str, list[int]]) -> Weights:
    return {name: np.zeros(shape, ml_dtypes.bfloat16) for name, shape in shapes.items()}


def chunks(weights: Weights, elements: int) -> list[np.ndarray]:
    """Views of logical slices, in the order of their names: no mesh has a say in them."""
    flat = [weights[name].reshape(-1, copy=False) for name in sorted(weights)]
    return [array[start : start + elements] for array in flat for start in range(0, array.size, elements)]


def digest(shapes: Mapping[str, list[int]], chunk_hashes: list[str]) -> str:
    return documents.content_hash(json.dumps([shapes, chunk_hashes], sort_keys=True).encode())


class History:
    """The versions in a store. They are numbered from 0 without gaps, so one request finds a new one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self.manifests: list[Manifest] = []

    def refresh(self) -> list[Manifest]:
        with self._lock:
            while found := documents.read(self._store, layout.manifest(len(self.manifests)), Manifest):
                self.manifests.append(found)
        return self.manifests
