"""Gathers the groups for the next step."""

from collections.abc import Callable, Mapping

from swe17_jax.errors import Error
from swe17_jax.protocols import Store
from swe17_jax.recipe.length_penalty import budget
from swe17_jax.records import SUCCESS
from swe17_jax.store import layout
from swe17_jax.store.ledger import Dropped, Entry, Trained, read_entry
from swe17_jax.store.versions import History
from swe17_jax.train.group_metrics import observe
from swe17_jax.train.intake import INVALID, NO_SIGNAL, STALE, TRAINED, Arrival, Intake
from swe17_jax.train.plan import Plan


class NoSignal(Error):
    """Too many groups in a row could not be trained on."""


class Solved(NoSignal):
    """That is because the model solves the tasks."""


class Chooser:
    def __init__(
        self, store: Store, history: History, plan: Plan, steps: int, budgets: Mapping[str, float]
    ) -> None:
        """The arguments are the intake's."""
        self._history, self._plan, self._budgets = history, plan, budgets
        self.intake = Intake(store, history, plan, steps, budgets)
        self.missing = 0  # how many groups it is waiting for
        self.wave: tuple[int, int, int] | None = None  # what it has ordered, in lockstep
        taken = read_entry(store, steps).keys if steps and plan.lockstep else []
        self._next_number = max((int(key.rpartition("-")[2]) + 1 for key in taken), default=0)

    def choose(self, step: int, epoch: int, wait: Callable[[], bool]) -> Entry | None:
        """The entry that follows `step`. None if `wait`, which is called between looks, says to stop."""
        config = self._plan.train
        judged: dict[str, list[Arrival]] = {TRAINED: [], STALE: [], NO_SIGNAL: [], INVALID: []}
        fruitless: list[Arrival] = []
        try:
            while missing := config.groups_per_step - len(judged[TRAINED]):
                keys = self._order_wave(step, missing) if self._plan.lockstep else None
                while not (found := self.intake.take_all(keys) if keys else self.intake.take(step, missing)):
                    self.missing = missing
                    if wait():
                        return None
                for arrival in found:
                    verdict = self.intake.verdict(arrival, step)
                    judged[verdict].append(arrival)
                    if verdict == TRAINED:
                        fruitless.clear()
                    # Fresh groups are sure to follow stale ones. And what made an earlier start give up
                    # may have been put right since.
                    elif verdict != STALE and arrival.key not in self.intake.inherited:
                        fruitless.append(arrival)
                if len(fruitless) >= config.patience:
                    solved = sum(min(each.scores, default=0) >= SUCCESS for each in fruitless)
                    if 2 * solved > len(fruitless):
                        raise Solved(
                            f"every episode succeeded in {solved} of the last {len(fruitless)} groups"
                        )
                    raise NoSignal(_explain(fruitless, step))
        finally:
            self.missing, self.wave = 0, None
        trained = [Trained(each.key, each.hash, self.intake.rewards(each, step)) for each in judged[TRAINED]]
        penalised = [
            reward != score
            for each, arrival in zip(trained, judged[TRAINED], strict=True)
            for reward, score in zip(each.rewards, arrival.scores, strict=True)
        ]
        penalty = {
            "budget/active": int(self._plan.length.is_active(step + 1)),
            "budget/penalised_frac": sum(penalised) / len(penalised),
        }
        return Entry(
            step=step + 1,
            epoch=epoch,
            trained=trained,
            dropped=[
                Dropped(
                    arrival.key, verdict, [e.length for e in arrival.group.episodes] if arrival.group else []
                )
                for verdict in (STALE, NO_SIGNAL, INVALID)
                for arrival in judged[verdict]
            ],
            settings=self._plan.settings,
            observed=observe(judged, step, self._history, self._plan.vocab_size) | penalty,
            budgets=self._new_budgets(judged[TRAINED] + judged[NO_SIGNAL]),
        )

    def _new_budgets(self, arrivals: list[Arrival]) -> dict[str, float]:
        found: dict[str, float] = {}
        for group in (
            each.group for each in arrivals if each.group and each.group.task_id not in self._budgets
        ):
            if (estimate := budget(self._plan.length, group, {})) is not None:
                found.setdefault(group.task_id, estimate)
        return found

    def _order_wave(self, step: int, count: int) -> list[str]:
        """Asks for exactly the groups that are missing, so that none is left over to go stale."""
        every = self._plan.sync.publish_every
        played_step = max(step - self._plan.train.lockstep_lag, 0) // every * every
        version = next(m.version for m in reversed(self._history) if m.step <= played_step)
        first, self._next_number = self._next_number, self._next_number + count
        self.wave = version, first, count
        return [layout.group(version, layout.LOCKSTEP_HOST, first + i) for i in range(count)]


def _explain(fruitless: list[Arrival], step: int) -> str:
    invalid = sum(arrival.group is None for arrival in fruitless)
    counts = {NO_SIGNAL: len(fruitless) - invalid, INVALID: invalid}
    rewards = [reward for arrival in fruitless for reward in arrival.scores]
    mean = f"; their mean reward is {sum(rewards) / len(rewards):.2f}" if rewards else ""
    cause = (
        "A group has no signal when its episodes all score alike: the tasks may be too hard for "
        "this model; `swe17 episodes` shows some"
        if rewards
        else f"The last was refused: {fruitless[-1].refusal or 'its episodes all ended in errors'}"
    )
    return (
        f"none of the last {len(fruitless)} groups could be trained on "
        f"({', '.join(f'{count} {verdict}' for verdict, count in counts.items() if count)}{mean}). "
        f"{cause}. --steps={step} ends the run here, and a larger --train.patience goes on"
    )
