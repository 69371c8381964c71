"""One RL step, from top to bottom.

1. Groups.      Take enough of the hosts' groups, leaving out those that are stale or have no signal.
2. Rewards.     Apply the length penalty, and write the groups and their rewards into the ledger.
3. Advantages.  Subtract each group's baseline from its rewards.
4. Batch.       Pack the episodes' tokens into rows, with their kept-sets.
5. Loss.        Score each token over its kept-set, and sum the gradient over the rows.
6. Update.      Move the float32 weights, with Muon.
7. Publish.     Round them to bfloat16, and store the delta for the hosts.

Stages 3 to 6 depend only on the ledger's entry, so a restart and `swe17 replay` repeat them exactly.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from swe17_jax.config import RunConfig
from swe17_jax.distributed.operations import Operation, on_all_processes
from swe17_jax.errors import require
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.recipe import length_penalty
from swe17_jax.recipe.objective import Objective
from swe17_jax.records import Group
from swe17_jax.store import documents, layout, ledger
from swe17_jax.store.ledger import Entry
from swe17_jax.store.results import StepMetrics
from swe17_jax.sync.publisher import Publisher
from swe17_jax.train.chooser import Choice, Chooser
from swe17_jax.train.gradient import replays
from swe17_jax.train.group_metrics import group_metrics, penalty_metrics
from swe17_jax.train.learner import Learner
from swe17_jax.train.packing import Example, from_segment


@dataclasses.dataclass(frozen=True)
class Method:
    """What turns a step's groups into new weights."""

    config: RunConfig
    objective: Objective
    learner: Learner
    settings: dict[str, Any]  # the flags, devices and library versions that decide the result's bits


class Stepper:
    """Takes steps. `check` raises if this trainer must not write any more."""

    chooser: Chooser  # the trainer sets it, once it knows how far the run has got

    def __init__(
        self, store: Store, method: Method, publisher: Publisher, epoch: int, check: Callable[[], None]
    ) -> None:
        self._store, self._method, self._publisher = store, method, publisher
        self._epoch, self._check = epoch, check
        self._learn = on_all_processes(Operation.LEARN, self._learn_here)
        self._publish = on_all_processes(Operation.PUBLISH, self._publish_here)
        self.last_step = method.config.steps
        self.taken = 0  # the steps that the weights have taken
        self.recorded = 0  # the steps in the ledger; after a crash, more than are taken
        self.budgets: dict[str, float] = {}  # the length penalty's, by task
        self.activity = "starting"

    def step(self, wait: Callable[[], bool]) -> bool:
        """Takes the next step, or returns False if `wait`, called while groups are missing, gives up."""
        started = time.monotonic()
        if self.recorded == self.taken:
            choice = self.chooser.choose(self.taken, wait)
            if choice is None:
                return False
            self._record(make_entry(self._method, choice, self._epoch, self.budgets))
        entry = ledger.read_entry(self._store, self.taken + 1)

        chosen, self.activity = time.monotonic(), "training"
        metrics = entry.observed | self._learn(entry)
        self.taken = entry.step
        self.budgets |= entry.budgets
        if metrics["skipped"]:
            say(f"Step {entry.step} was skipped: its gradient is not finite. The weights are unchanged")

        self._check()
        self.publish()
        self._save_metrics(
            metrics | {"time/step_s": time.monotonic() - chosen, "time/wait_s": chosen - started}
        )
        return True

    def publish(self) -> None:
        """Publishes the weights if a version is due, and pins that version if it is to be evaluated."""
        step, config = self.taken, self._method.config
        publish_every, eval_every = config.sync.publish_every, config.rollout.eval_every
        due = step % publish_every == 0 or step == self.last_step
        pinned = step in (0, self.last_step) or (eval_every > 0 and step % eval_every < publish_every)
        self.activity = "publishing"
        with self._publisher.lock:
            self._publish(step, due, pinned)

    def _record(self, entry: Entry) -> None:
        self._check()
        if not ledger.append(self._store, entry):  # a deposed trainer's entry stands, with other groups
            self.chooser = self.chooser.after(entry.step)
        self.recorded = entry.step

    def _learn_here(self, entry: Entry) -> dict[str, float]:
        return learn(self._store, self._method, entry)

    def _publish_here(self, step: int, due: bool, pinned: bool) -> None:
        self._publisher.publish(step, self._method.learner.masters, due=due, pinned=pinned)

    def _save_metrics(self, metrics: dict[str, float]) -> None:
        if self._publisher.latest.step == self.taken:
            metrics["sync/delta_frac"] = self._publisher.latest.delta_frac
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        # Create-only: a redone step keeps the metrics that it had.
        self._store.create(layout.metrics(self.taken), documents.encode(StepMetrics(self.taken, values)))


def make_entry(method: Method, choice: Choice, epoch: int, budgets: Mapping[str, float]) -> Entry:
    """Stage 2: gives the chosen groups their rewards, and a length budget to each task that lacks one."""
    length, step = method.config.length, choice.step + 1
    groups = choice.groups(ledger.TRAINED)
    rewards = [length_penalty.rewards(length, group, step, budgets) for group in groups]

    new_budgets: dict[str, float] = {}
    for group in groups + choice.groups(ledger.NO_SIGNAL):
        estimate = length_penalty.budget(length, group, {})
        if estimate is not None and group.task_id not in budgets:
            new_budgets.setdefault(group.task_id, estimate)

    arrivals = choice.arrivals[ledger.TRAINED]
    return Entry(
        step=step,
        epoch=epoch,
        trained=[ledger.Trained(a.key, a.hash, own) for a, own in zip(arrivals, rewards, strict=True)],
        dropped=choice.dropped(),
        settings=method.settings,
        observed=group_metrics(choice) | penalty_metrics(length.is_active(step), groups, rewards),
        budgets=new_budgets,
    )


def make_examples(
    groups: Sequence[Group], rewards: Sequence[Sequence[float]], objective: Objective, replay: bool
) -> tuple[list[Example], int]:
    """Stage 3: returns an example for each context of each episode, and the number of sampled tokens.

    An episode that compacted has several contexts, and they all share its advantage.
    """
    examples, sampled_tokens = [], 0
    for group, own in zip(groups, rewards, strict=True):
        lengths = [episode.length for episode in group.scored]
        advantages = np.asarray(objective.advantages(np.array(own, np.float64), np.array(lengths)))
        require(
            advantages.shape == (len(own),) and np.isfinite(advantages).all(),
            f"{type(objective).__name__}.advantages gave {advantages} for the rewards {own}",
        )
        for episode, advantage in zip(group.scored, advantages, strict=True):
            examples += [from_segment(segment, advantage, replay) for segment in episode.segments]
        sampled_tokens += sum(lengths)
    return examples, sampled_tokens


def learn(store: Store, method: Method, entry: Entry) -> dict[str, float]:
    """Stages 3 to 6: moves the learner's weights by one entry of the ledger, and returns the metrics."""
    objective, learner = method.objective, method.learner
    groups = ledger.load_groups(store, entry)
    rewards = [group.rewards for group in entry.trained]
    replay = replays(method.config.sampling, objective.config)

    examples, sampled_tokens = make_examples(groups, rewards, objective, replay)
    batch = learner.pack(examples, sampled_tokens)
    gradient, sums = learner.gradient(batch)  # of `gradient.rl_loss`
    return learner.update(gradient, sums, batch.sampled_tokens)
