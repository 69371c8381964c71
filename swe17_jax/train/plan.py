"""The part of a run's config that the trainer needs."""

import dataclasses
from typing import Any

from swe17_jax.config import TrainConfig
from swe17_jax.options import section
from swe17_jax.protocols import Store
from swe17_jax.recipe.length_penalty import LengthConfig
from swe17_jax.recipe.objective import Objective
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.store import ledger
from swe17_jax.sync.config import SyncConfig
from swe17_jax.train.gradient import replays
from swe17_jax.train.learner import Learner


@dataclasses.dataclass(frozen=True)
class Plan:
    steps: int
    eval_every: int
    lockstep: bool
    train: TrainConfig
    sync: SyncConfig
    sampling: SamplingConfig
    objective: Objective
    vocab_size: int
    context: int
    settings: dict[str, Any]  # for the ledger
    length: LengthConfig = section(LengthConfig)
    run: str = ""  # its id
    experts: int = 0
    routing_shape: tuple[int, int] = (0, 0)

    def publishes(self, step: int) -> bool:
        return step % self.sync.publish_every == 0 or step == self.steps

    def pins(self, step: int) -> bool:
        """Whether a version of this step is to be evaluated."""
        every = self.eval_every
        return step in (0, self.steps) or (every > 0 and step % every < self.sync.publish_every)


def take_step(store: Store, plan: Plan, learner: Learner, entry: ledger.Entry) -> dict[str, float]:
    """A new step, a redone one and a replayed one all read their groups back here, so they cannot differ."""
    groups, rewards = ledger.load_groups(store, entry), [group.rewards for group in entry.trained]
    examples = ledger.examples(groups, rewards, plan.objective, replays(plan.sampling, plan.objective.config))
    return learner.step(learner.pack(*examples))
