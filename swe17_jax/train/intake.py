"""Finds the groups that hosts have uploaded, and judges whether a step may train on them."""

import dataclasses
import threading
from collections.abc import Mapping, Sequence

from swe17_jax.errors import InputError, require
from swe17_jax.parallel import in_threads
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.recipe import length_penalty
from swe17_jax.recipe.objective import has_signal
from swe17_jax.records import Group
from swe17_jax.store import documents, layout
from swe17_jax.store.groups import GROUP_BYTES, check_group, decode_group
from swe17_jax.store.ledger import read_ledger
from swe17_jax.store.versions import History
from swe17_jax.train.plan import Plan

TRAINED, STALE, NO_SIGNAL, INVALID = "trained", "stale", "no_signal", "invalid"


@dataclasses.dataclass(frozen=True, eq=False)
class Arrival:
    key: str
    hash: str
    group: Group | None  # None if it was refused
    oldest_step: int = 0  # of the weights that drew its oldest token
    refusal: str = ""

    @property
    def scores(self) -> list[float]:
        return self.group.scores if self.group else []


class Intake:
    """`poll` runs in a thread of its own, so that groups are fetched and counted during a step.

    It looks only at recent versions' groups, so neither its requests nor its memory grow with the run.
    """

    def __init__(
        self, store: Store, history: History, plan: Plan, steps: int, budgets: Mapping[str, float]
    ) -> None:
        """`steps` is the length of the ledger. The trainer adds to `budgets` as it takes steps."""
        self._store, self._history, self._plan, self._budgets = store, history, plan, budgets
        self._version = self._window(steps)
        since = history[self._version].step  # no earlier step can have taken a group of that version
        self._seen = {key for entry in read_ledger(store, since, steps) for key in entry.keys}
        self._pending: dict[str, Arrival] = {}
        self._lock = threading.Lock()
        self.inherited = set(store.list(layout.GROUPS, layout.numbered(layout.GROUPS, self._version)))

    def poll(self, step: int) -> None:
        self._version = max(self._version, self._window(step))
        start = layout.numbered(layout.GROUPS, self._version)
        keys = [key for key in self._store.list(layout.GROUPS, start) if key not in self._seen]
        if keys:
            self._history.refresh()
        arrivals = {arrival.key: arrival for arrival in in_threads(self._load, keys)}
        with self._lock:  # all at once, or the first in the listing would be favoured
            self._pending |= arrivals
        self._seen = {key for key in (*self._seen, *keys) if key >= start}

    def verdict(self, arrival: Arrival, step: int) -> str:
        """For the update that starts from the weights after `step`."""
        if arrival.group is None:
            return INVALID
        if step - arrival.oldest_step > self._plan.train.max_staleness:
            return STALE
        return TRAINED if has_signal(self.rewards(arrival, step)) else NO_SIGNAL

    def rewards(self, arrival: Arrival, step: int) -> list[float]:
        assert arrival.group
        return length_penalty.rewards(self._plan.length, arrival.group, step + 1, self._budgets)

    def usable(self, step: int) -> int:
        with self._lock:
            return sum(self.verdict(arrival, step) == TRAINED for arrival in self._pending.values())

    def take(self, step: int, wanted: int) -> list[Arrival]:
        """Up to the `wanted`-th that can be trained on: those nearest to going stale first, then by lot.

        The order of arrival would favour short episodes, and that of the keys some hosts. This way a group
        has its chance however long it took, and when there are too many, they all have the same.
        """
        with self._lock:
            taken = []
            for arrival in sorted(self._pending.values(), key=lambda a: (a.oldest_step, a.hash)):
                if not wanted:
                    break
                taken.append(self._pending.pop(arrival.key))
                wanted -= self.verdict(arrival, step) == TRAINED
            return taken

    def take_all(self, keys: Sequence[str]) -> list[Arrival]:
        """Nothing, until they have all come."""
        with self._lock:
            return [self._pending.pop(key) for key in keys] if self._pending.keys() >= set(keys) else []

    def _window(self, step: int) -> int:
        # Looking past the bound lets stale groups be counted.
        return self._history.first_since(step - 2 * (self._plan.train.max_staleness + 1))

    def _load(self, key: str) -> Arrival:
        plan = self._plan
        try:
            require(layout.is_group(key), "its name is not a group's")
            data = documents.need(self._store, key, GROUP_BYTES)
            group = decode_group(data, "it")
            require(group.run == plan.run, "it was played for another run")
            max_kept = plan.sampling.max_kept if plan.sampling.top_p < 1 else 0
            check_group(
                group,
                vocab_size=plan.vocab_size,
                context=plan.context,
                max_kept=max_kept,
                experts=plan.experts,
                routing_shape=plan.routing_shape,
            )
            oldest, newest = int(group.versions.min()), int(group.versions.max())
            require(
                oldest >= 0 and newest < len(self._history), "it names a version that was never published"
            )
            oldest_step = self._history[oldest].step
        except InputError as error:
            key = key.encode(errors="backslashreplace").decode()  # a file's name need not be valid in JSON
            say(f"Setting aside {key}: {error}")
            return Arrival(key, "", None, refusal=str(error))
        return Arrival(key, documents.content_hash(data), group, oldest_step)
