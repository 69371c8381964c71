"""The ledger: everything that a step depends on, written before the step."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from swe17_jax.errors import Error, require
from swe17_jax.parallel import in_threads
from swe17_jax.protocols import Store
from swe17_jax.recipe.objective import Objective
from swe17_jax.records import Group
from swe17_jax.store import documents, layout
from swe17_jax.store.groups import GROUP_BYTES, decode_group
from swe17_jax.train.packing import Example, from_segment


@dataclasses.dataclass(frozen=True)
class Trained:
    key: str
    hash: str
    rewards: list[float]  # of its scored episodes, after the length penalty


@dataclasses.dataclass(frozen=True)
class Dropped:
    key: str
    reason: str
    lengths: list[int]  # of its episodes


@dataclasses.dataclass(frozen=True)
class Entry:
    step: int  # the step that this makes, from 1
    epoch: int
    trained: list[Trained]  # in order
    dropped: list[Dropped]
    settings: dict[str, Any]  # the flags, topology and library versions that the result depends on
    observed: dict[str, int | float]  # the metrics that come from the groups alone
    budgets: dict[str, float] = dataclasses.field(default_factory=dict)  # by task: those that it fixes

    @property
    def keys(self) -> list[str]:
        return [group.key for group in self.trained] + [group.key for group in self.dropped]


def count_steps(store: Store) -> int:
    return documents.count(lambda index: store.get(layout.ledger(index + 1)) is not None)


def read_entry(store: Store, step: int) -> Entry:
    key = layout.ledger(step)
    entry = documents.decode(Entry, documents.need(store, key), store.url(key))
    require(entry.step == step, f"{store.url(key)} is of another step")
    return entry


def read_ledger(store: Store, after: int = 0, until: int | None = None) -> Iterator[Entry]:
    last = count_steps(store) if until is None else until
    return in_threads(lambda step: read_entry(store, step), range(after + 1, last + 1))


def append(store: Store, entry: Entry) -> bool:
    """False if a trainer that this one deposed got its own entry in first. That one then stands."""
    if store.create(layout.ledger(entry.step), documents.encode(entry)):
        return True
    if read_entry(store, entry.step).epoch >= entry.epoch:
        raise Error(f"another trainer has taken step {entry.step} of this run")
    return False


def load_groups(store: Store, entry: Entry) -> list[Group]:
    damaged = f"{store.url(layout.ledger(entry.step))} is damaged"

    def load(trained: Trained) -> Group:
        require(layout.is_group(trained.key), damaged)
        data, url = documents.need(store, trained.key, GROUP_BYTES), store.url(trained.key)
        require(documents.content_hash(data) == trained.hash, f"{url} has changed since step {entry.step}")
        group = decode_group(data, url)
        require(len(trained.rewards) == len(group.scored), damaged)
        return group

    return list(in_threads(load, entry.trained))


def examples(
    groups: Sequence[Group], rewards: Sequence[Sequence[float]], objective: Objective, replay: bool
) -> tuple[list[Example], int]:
    """What a step trains on, and its number of sampled tokens. An episode's segments share its advantage."""
    found, sampled_tokens = [], 0
    for group, own in zip(groups, rewards, strict=True):
        lengths = [episode.length for episode in group.scored]
        sampled_tokens += sum(lengths)
        advantages = np.asarray(objective.advantages(np.array(own, np.float64), np.array(lengths)))
        require(
            advantages.shape == (len(own),) and np.isfinite(advantages).all(),
            f"{type(objective).__name__}.advantages gave {advantages} for the rewards {own}",
        )
        for episode, advantage in zip(group.scored, advantages, strict=True):
            found += [from_segment(segment, advantage, replay) for segment in episode.segments]
    return found, sampled_tokens


def describe_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Between two entries' settings."""
    return [f"{name} was {old.get(name)!r} and is {x!r}" for name, x in new.items() if old.get(name) != x]
