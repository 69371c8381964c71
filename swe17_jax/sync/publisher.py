"""The trainer's end of weight sync."""

from collections.abc import Callable

import numpy as np

from swe17_jax.errors import Error
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout
from swe17_jax.sync.codec import array_hash, encode_delta
from swe17_jax.sync.manifest import CHUNK_ELEMENTS, History, Manifest, Weights, chunks, digest


class Publisher:
    def __init__(self, store: Store, epoch: int, chunk_elements: int = CHUNK_ELEMENTS) -> None:
        self._store, self._epoch, self._chunk_elements = store, epoch, chunk_elements
        self._base: Weights | None = None  # the latest version's weights, once this trainer has reached them
        self.history = History(store)
        self._latest = next(reversed(self.history.refresh()), None)

    @property
    def latest(self) -> Manifest:
        assert self._latest is not None, "nothing is published yet"
        return self._latest

    def publish(self, step: int, fetch: Callable[[], Weights]) -> None:
        """Makes the weights after `step` the latest version, unless the store is already that far.

        A restarted trainer passes through steps that it has published. If it arrives at other weights than
        it had then, they go out as a snapshot under a new number, so that no host mixes the two lineages.
        """
        latest = self._latest
        if latest and latest.step > step:
            return
        weights = fetch()
        shapes = {name: list(array.shape) for name, array in weights.items()}
        new = chunks(weights, self._chunk_elements)
        hashes = [array_hash(chunk).hex() for chunk in new]
        if latest and latest.step == step:
            if latest.digest == digest(shapes, hashes):
                self._base = weights
                return
            say(f"Step {step} now gives other weights than were published; publishing a snapshot of them")
            self._base = None

        version = latest.version + 1 if latest else 0
        parent = latest if self._base else None
        old = chunks(self._base, self._chunk_elements) if self._base else map(np.zeros_like, new)
        stored, stored_bytes = [], 0
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            delta = encode_delta(before, after)
            self._store.put(layout.chunk(version, self._epoch, index), delta)
            stored.append(documents.content_hash(delta))
            stored_bytes += len(delta)
        manifest = Manifest(
            version=version,
            step=step,
            epoch=self._epoch,
            parent=parent.version if parent else None,
            digest=digest(shapes, hashes),
            shapes=shapes,
            chunk_elements=self._chunk_elements,
            before=parent.after if parent else [],
            after=hashes,
            stored=stored,
            stored_bytes=stored_bytes,
        )
        if not self._store.create(layout.manifest(version), documents.encode(manifest)):
            raise Error(f"another trainer has published version {version} of this run")
        self._base, self._latest = weights, manifest
        self.history.refresh()
