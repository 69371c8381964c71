"""Deletes weights that no host needs."""

from swe17_jax.parallel import in_threads
from swe17_jax.protocols import Store
from swe17_jax.store import layout
from swe17_jax.store.pins import pinned
from swe17_jax.store.results import Ranking
from swe17_jax.store.versions import History


def clean_up(store: Store, history: History, ranking: Ranking, keep_snapshots: int, needed: int) -> None:
    """Keeps version 0, enough to reach the best version, and everything from some snapshot on.

    That snapshot is early enough to reach `needed` and every pin. A snapshot's notice is deleted before its
    weights, so even after a crash every notice leads to the latest version or to the best.
    """
    offers = history.snapshots()
    versions = sorted({offer.version for offer in offers})
    if not keep_snapshots or len(versions) <= keep_snapshots:
        return

    def snapshot_for(wanted: int) -> int:
        return max((version for version in versions if version <= wanted), default=0)

    # Pins are read first: a version gets its evaluation before it loses its pin.
    floor = snapshot_for(min(needed, versions[-keep_snapshots], *pinned(store)))
    best = ranking.best()
    spared = range(snapshot_for(best), best + 1) if best else range(0)

    def is_unwanted(version: int) -> bool:
        return version < floor and version not in spared

    for offer in offers:
        if is_unwanted(offer.version):
            store.delete(layout.snapshot(offer.version, offer.epoch, offer.serial))
    keys = store.list(layout.WEIGHTS, layout.numbered(layout.WEIGHTS, 1))
    list(in_threads(store.delete, (k for k in keys if (n := layout.number_of(k)) and is_unwanted(n))))
