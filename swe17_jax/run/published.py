"""Reads a run's published weights."""

import re

from swe17_jax.errors import InputError, require
from swe17_jax.protocols import Store
from swe17_jax.store.results import Ranking
from swe17_jax.store.versions import History, Manifest
from swe17_jax.sync.codec import DeltaError
from swe17_jax.sync.subscriber import Subscriber

LATEST = -1
VERSION_HELP = "a number, latest, or best: the one with the highest held-out pass@1."


def read_version(store: Store, flag: str) -> int:
    """The number that a --version stands for, which may be LATEST."""
    if flag == "best":
        best = Ranking(store).best()
        if best is None:
            raise InputError(f"no version in {store.url('')} has been evaluated yet, so none is the best")
        return best
    require(
        re.fullmatch(r"latest|-?[0-9]{1,18}", flag),
        f"--version is {flag!r:.40}, not a number, latest or best",
    )
    return LATEST if flag == "latest" else int(flag)


def find_version(history: History, version: int) -> Manifest:
    """The manifest of a version, which may be LATEST."""
    require(
        history.refresh() if version == LATEST else history.count(), "the run has published no weights yet"
    )
    latest = len(history) - 1
    require(LATEST <= version <= latest, f"there is no version {version}; the latest is {latest}")
    return history[latest if version == LATEST else version]


def fetch_version(subscriber: Subscriber, version: int) -> Manifest:
    """Brings a subscriber's weights to a version, which may be LATEST."""
    manifest = find_version(subscriber.history, version)
    try:
        subscriber.advance(manifest.version)
    except DeltaError as error:
        old = manifest.version < len(subscriber.history) - 1
        hint = "; the trainer deletes old versions, unless --sync.keep_snapshots=0" if old else ""
        raise InputError(f"{error}{hint}") from None
    return manifest
