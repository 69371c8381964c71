"""Pins. The trainer pins a version to ask for its evaluation, and the host that evaluates it unpins it."""

import dataclasses

from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout


@dataclasses.dataclass(frozen=True)
class Note:
    """The contents of a pin, a claim or a request for a snapshot. Its key says what it is about."""

    author: str


def pin(store: Store, version: int) -> None:
    """Asks for an evaluation. Clean-up spares the version until it has one."""
    store.create(layout.pin(version), documents.encode(Note("trainer")))


def pinned(store: Store) -> list[int]:
    """The versions that are waiting for an evaluation, in order."""
    versions = ((key, layout.number_of(key)) for key in store.list(layout.PINS))
    return [version for key, version in versions if version is not None and key == layout.pin(version)]


def unpin(store: Store, version: int) -> None:
    """Deletes a pin and the claims on it. The pin goes first, so that no host claims it again."""
    for key in store.list(layout.PINS, layout.pin(version)):
        if layout.number_of(key) == version:
            store.delete(key)
