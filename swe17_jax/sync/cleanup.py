"""Deletes weights that no host needs."""

from swe17_jax.parallel import in_threads
from swe17_jax.protocols import Store
from swe17_jax.store import layout
from swe17_jax.sync.history import History, pinned


def clean_up(store: Store, history: History, keep_snapshots: int, needed: int) -> None:
    """Keeps version 0, and everything from some snapshot on: enough to reach `needed` and every pin.

    Offers are withdrawn before their weights go, so even after a crash each leads to the latest version.
    """
    offers = history.snapshots()
    versions = sorted({offer.version for offer in offers})
    if not keep_snapshots or len(versions) <= keep_snapshots:
        return
    needed = min(needed, versions[-keep_snapshots], *pinned(store))
    floor = max((version for version in versions if version <= needed), default=0)
    for offer in offers:
        if offer.version < floor:
            store.delete(layout.snapshot(offer.version, offer.epoch, offer.serial))
    keys = store.list(layout.WEIGHTS, layout.numbered(layout.WEIGHTS, 1))
    list(in_threads(store.delete, (key for key in keys if 0 < (layout.number_of(key) or 0) < floor)))
