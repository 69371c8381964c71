"""The ledger: everything that a step depends on, written before the step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from swe17_jax.errors import Error, require
from swe17_jax.protocols import Store
from swe17_jax.recipe.objective import advantages
from swe17_jax.records import Group
from swe17_jax.store import documents, layout
from swe17_jax.store.groups import decode_group
from swe17_jax.train.packing import Example, from_segment


@dataclasses.dataclass(frozen=True)
class Entry:
    step: int  # the step that this makes, from 1
    epoch: int
    trained: list[dict[str, Any]]  # in order: each group's "key", "hash", and its scored episodes' "rewards"
    dropped: list[dict[str, Any]]  # "key", "reason", and its episodes' "lengths"
    settings: dict[str, Any]  # the flags, topology and library versions that the result depends on
    observed: dict[str, float]  # the metrics that come from the groups alone

    @property
    def keys(self) -> list[str]:
        return [group["key"] for group in (*self.trained, *self.dropped)]


def read_ledger(store: Store) -> list[Entry]:
    entries = [
        documents.decode(Entry, documents.need(store, key), store.url(key))
        for key in store.list(layout.LEDGER)
    ]
    for step, entry in enumerate(entries, 1):
        require(entry.step == step, f"{store.url(layout.ledger(step))} is missing")
    return entries


def append(store: Store, entry: Entry) -> None:
    if not store.create(layout.ledger(entry.step), documents.encode(entry)):
        raise Error(f"another trainer has taken step {entry.step} of this run")


def load_groups(store: Store, entry: Entry) -> list[Group]:
    groups = []
    for trained in entry.trained:
        data, url = documents.need(store, trained["key"]), store.url(trained["key"])
        require(documents.content_hash(data) == trained["hash"], f"{url} has changed since step {entry.step}")
        groups.append(decode_group(data, url))
    return groups


def examples(
    groups: Sequence[Group], rewards: Sequence[Sequence[float]], baseline: str, replay: bool
) -> tuple[list[Example], int]:
    """What a step trains on, and its number of sampled tokens. An episode's segments share its advantage."""
    found, sampled_tokens = [], 0
    for group, own in zip(groups, rewards, strict=True):
        lengths = [episode.length for episode in group.scored]
        sampled_tokens += sum(lengths)
        for episode, advantage in zip(group.scored, advantages(own, lengths, baseline), strict=True):
            found += [from_segment(segment, advantage, replay) for segment in episode.segments]
    return found, sampled_tokens
