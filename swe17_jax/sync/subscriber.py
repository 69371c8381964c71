"""The receiving end of weight sync: one copy of the published weights, in host memory."""

from collections.abc import Callable

from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout
from swe17_jax.sync.codec import DeltaError, apply_delta, array_hash
from swe17_jax.sync.manifest import History, Manifest, Weights, chunks, digest, zeros


class Subscriber:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.history = History(store)
        self.held: Manifest | None = None
        self.weights: Weights = {}

    def advance(self, version: int, on_progress: Callable[[int, int], None] | None = None) -> None:
        """Moves to a version in `history`, by deltas from the one held or else from the last snapshot."""
        chain = []
        link: int | None = version
        while link is not None and (self.held is None or link != self.held.version):
            chain.append(self.history.manifests[link])
            link = chain[-1].parent
        for done, manifest in enumerate(reversed(chain), 1):
            self._apply(manifest)
            if on_progress:
                on_progress(done, len(chain))

    def _apply(self, manifest: Manifest) -> None:
        # Every object is fetched and verified first, so that a damaged one leaves the weights as they were.
        deltas = []
        for index, expected in enumerate(manifest.stored):
            key = layout.chunk(manifest.version, manifest.epoch, index)
            delta = self._store.get(key)
            if delta is None or documents.content_hash(delta) != expected:
                raise DeltaError(f"{self._store.url(key)} is {'missing' if delta is None else 'damaged'}")
            deltas.append(delta)
        if manifest.parent is None:
            self.weights = zeros(manifest.shapes)
        elif self.held is None or self.held.after != manifest.before:
            raise DeltaError(f"version {manifest.version} was not made from the weights held")
        self.held = None  # until the patch is whole
        hashes = []
        for chunk, delta in zip(chunks(self.weights, manifest.chunk_elements), deltas, strict=True):
            apply_delta(chunk, delta)
            hashes.append(array_hash(chunk).hex())
        if digest(manifest.shapes, hashes) != manifest.digest:
            raise DeltaError(f"version {manifest.version} does not have the digest that its manifest gives")
        self.held = manifest
