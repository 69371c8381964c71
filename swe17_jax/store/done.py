"""Whether a run has finished."""

from swe17_jax.protocols import Store
from swe17_jax.store import layout
from swe17_jax.store.pins import pinned
from swe17_jax.store.versions import Manifest


def is_done(store: Store, steps: int, latest: Manifest | None) -> bool:
    """True once the last step is published, recorded and evaluated, and no other evaluation is owed."""
    if latest is None or latest.step < steps:
        return False
    if store.get(layout.evaluation(latest.version)) is None:
        return False
    if steps and store.get(layout.metrics(steps)) is None:
        return False
    return all(version > latest.version for version in pinned(store))
