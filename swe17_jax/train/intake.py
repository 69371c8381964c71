"""Finds the groups that hosts have uploaded, and judges whether a step may train on them."""

import dataclasses
import threading
from collections.abc import Callable, Sequence

from swe17_jax.errors import InputError, require
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.recipe.objective import has_signal
from swe17_jax.records import Group
from swe17_jax.store import documents, layout
from swe17_jax.store.groups import decode_group
from swe17_jax.sync.manifest import History

TRAINED, STALE, NO_SIGNAL, INVALID = "trained", "stale", "no_signal", "invalid"


@dataclasses.dataclass(frozen=True, eq=False)
class Arrival:
    key: str
    hash: str
    group: Group | None  # None if it was refused
    oldest_step: int = 0  # of the weights that drew its oldest token

    @property
    def rewards(self) -> list[float]:
        """Of the episodes that were scored."""
        return [e.score for e in self.group.episodes if e.score is not None] if self.group else []


class Intake:
    """`poll` runs in a thread of its own, so that groups are fetched and counted during a step."""

    def __init__(
        self,
        store: Store,
        history: History,
        check: Callable[[Group], None],
        max_staleness: int,
        consumed: set[str],
    ) -> None:
        self._store, self._history, self._check, self._max_staleness = store, history, check, max_staleness
        self._seen = consumed
        self._pending: dict[str, Arrival] = {}  # in order of arrival
        self._lock = threading.Lock()

    def poll(self, step: int) -> None:
        # Looking past the bound lets stale groups be counted; not looking further keeps the listing short.
        manifests = self._history.manifests
        version = max(len(manifests) - 1, 0)
        while version > 0 and manifests[version - 1].step >= step - 2 * (self._max_staleness + 1):
            version -= 1
        for key in self._store.list(layout.GROUPS, layout.groups_of(version)):
            if key not in self._seen:
                arrival = self.load(key)
                with self._lock:
                    self._pending[key] = arrival
                self._seen.add(key)

    def load(self, key: str) -> Arrival:
        data = documents.need(self._store, key)
        try:
            group = decode_group(data, "it")
            self._check(group)
            oldest, newest = group.versions.min(), group.versions.max()
            manifests = self._history.refresh()
            require(oldest >= 0 and newest < len(manifests), "it names a version that was never published")
        except InputError as error:
            say(f"Setting aside {key}: {error}")
            return Arrival(key, documents.content_hash(data), None)
        return Arrival(key, documents.content_hash(data), group, manifests[oldest].step)

    def verdict(self, arrival: Arrival, step: int) -> str:
        """For the update that starts from the weights after `step`."""
        if arrival.group is None:
            return INVALID
        if step - arrival.oldest_step > self._max_staleness:
            return STALE
        return TRAINED if has_signal(arrival.rewards) else NO_SIGNAL

    def usable(self, step: int) -> int:
        with self._lock:
            return sum(self.verdict(arrival, step) == TRAINED for arrival in self._pending.values())

    def take(self, keys: Sequence[str] | None = None) -> list[Arrival]:
        """The oldest arrival or, given keys, all of those. Nothing, if they have not come."""
        with self._lock:
            keys = list(self._pending)[:1] if keys is None else keys
            return (
                [self._pending.pop(key) for key in keys] if all(key in self._pending for key in keys) else []
            )
