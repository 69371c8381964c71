"""The alternating length penalty, after Kimi K2.5's Toggle (arXiv 2602.02276)."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from swe17_jax.errors import require
from swe17_jax.options import option
from swe17_jax.records import SUCCESS, Episode, Group


@dataclasses.dataclass(frozen=True)
class LengthConfig:
    """When the length penalty applies, and what an episode costs."""

    penalty: str = option(
        "off",
        "Which steps penalise a success that costs more than its task's budget.",
        choices=("off", "alternating", "always"),
    )
    phase_steps: int = option(5, "m: steps in each phase. The first phase is free.")
    percentile: float = option(50.0, "A task's budget is this percentile of its successes' costs.")
    min_solve_rate: float = option(0.75, "λ: a group that is solved less often is never penalised.")
    kept_reward: float = option(0.5, "The share of its reward that a success over budget keeps.")
    token_cost: float = option(1.0, "The cost of a sampled token, summaries included.")
    turn_cost: float = option(20.0, "The cost of a turn.")
    second_cost: float = option(10.0, "The cost of a whole second in tools. With --lockstep it is 0.")

    def __post_init__(self) -> None:
        require(self.phase_steps >= 1, "length.phase_steps must be at least 1")
        require(0 <= self.percentile <= 100, "length.percentile must be from 0 to 100")
        require(0 <= self.min_solve_rate <= 1, "length.min_solve_rate must be from 0 to 1")
        require(0 < self.kept_reward <= 1, "length.kept_reward must be above 0 and at most 1")
        for name in ("token_cost", "turn_cost", "second_cost"):
            require(0 <= getattr(self, name) < math.inf, f"length.{name} must be 0 or more, and finite")

    def is_active(self, step: int) -> bool:
        """Whether this step, counted from 1, is in a budget phase."""
        alternate = (step - 1) // self.phase_steps % 2 == 1
        return self.penalty == "always" or (self.penalty == "alternating" and alternate)

    def cost(self, episode: Episode) -> float:
        """The weighted sum of an episode's sampled tokens, turns and seconds in tools."""
        # Whole seconds, or the timer's jitter would rank episodes that are otherwise alike.
        seconds = int(episode.tool_s)
        return self.token_cost * episode.length + self.turn_cost * episode.turns + self.second_cost * seconds


def budget(config: LengthConfig, group: Group, fixed: Mapping[str, float]) -> float | None:
    """The cost that this group's successes should stay within, or None if the penalty spares the group.

    A task keeps the first budget that was estimated for it. `fixed` holds those, by task id.
    """
    costs = [config.cost(e) for e, score in zip(group.scored, group.scores, strict=True) if score >= SUCCESS]
    if config.penalty == "off" or not costs or len(costs) / len(group.scored) < config.min_solve_rate:
        return None
    return fixed[group.task_id] if group.task_id in fixed else float(np.percentile(costs, config.percentile))


def rewards(config: LengthConfig, group: Group, step: int, fixed: Mapping[str, float]) -> list[float]:
    """The rewards of a group's scored episodes in this step: their scores, cut if they are over budget."""
    limit = budget(config, group, fixed) if config.is_active(step) else None
    if limit is None:
        return group.scores
    return [
        score * config.kept_reward if score >= SUCCESS and config.cost(episode) > limit else score
        for episode, score in zip(group.scored, group.scores, strict=True)
    ]
