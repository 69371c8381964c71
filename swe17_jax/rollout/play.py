"""Plays groups and evaluations. All chance derives from a seed and a name, never from the clock."""

import asyncio
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import xxhash

from swe17_jax.agent.episode import Agent
from swe17_jax.errors import require
from swe17_jax.options import option
from swe17_jax.progress import bar
from swe17_jax.records import SUCCESS, Group, Task
from swe17_jax.rollout.waves import play_in_waves
from swe17_jax.store.results import Evaluation


@dataclasses.dataclass(frozen=True)
class RolloutConfig:
    group_size: int = option(8, "G: episodes of one task that share a baseline.")
    eval_every: int = option(
        10, "Steps between evaluations on the held-out tasks. 0: only the first and last."
    )
    eval_samples: int = option(4, "Episodes of each held-out task in an evaluation.")

    def __post_init__(self) -> None:
        require(self.group_size >= 2, "rollout.group_size must be at least 2, or no group has signal")
        require(self.eval_every >= 0, "rollout.eval_every must be at least 0")
        require(self.eval_samples >= 1, "rollout.eval_samples must be at least 1")


def derive_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


@functools.lru_cache(maxsize=2)
def _permutation(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


def nth_task(tasks: Sequence[Task], seed: int, number: int) -> Task:
    """Walks through all the tasks, in a new order each time round."""
    lap, index = divmod(number, len(tasks))
    return tasks[_permutation(len(tasks), derive_seed(seed, lap))[index]]


async def play_groups(
    agent: Agent, tasks: Sequence[tuple[Task, int]], size: int, lockstep: bool
) -> list[Group]:
    """A group for each task and seed."""
    games = [(task, derive_seed(seed, i)) for task, seed in tasks for i in range(size)]
    episodes = await (
        play_in_waves(agent, games) if lockstep else asyncio.gather(*(agent.play(*g) for g in games))
    )
    return [Group(task.id, tuple(episodes[n * size : (n + 1) * size])) for n, (task, _) in enumerate(tasks)]


async def evaluate(
    agent: Agent,
    tasks: Sequence[Task],
    *,
    samples: int,
    seed: int,
    slots: int,
    version: int,
    step: int,
    lockstep: bool = False,
) -> Evaluation:
    """Every version gets the same seeds, so that a difference between two owes less to chance."""
    scores: list[list[float | None]] = [[] for _ in tasks]
    reasons: list[list[str]] = [[] for _ in tasks]
    solved: list[tuple[int, int]] = []
    at_once = groups_in_flight(slots, samples)
    workers, each = (1, at_once) if lockstep else (at_once, 1)
    remaining = iter(range(0, len(tasks), each))

    async def work() -> None:
        for first in remaining:
            seeded = [(task, derive_seed(seed, "eval", task.id)) for task in tasks[first : first + each]]
            for index, group in enumerate(await play_groups(agent, seeded, samples, lockstep), first):
                scores[index] = [episode.score for episode in group.episodes]
                reasons[index] = [episode.reason for episode in group.episodes]
                solved.extend((e.length, e.turns) for e in group.episodes if (e.score or 0) >= SUCCESS)
                progress.update()

    with bar(f"Evaluating step {step}", len(tasks), unit="task", leave=False) as progress:
        await asyncio.gather(*(work() for _ in range(workers)))
    return Evaluation(
        version,
        step,
        [t.id for t in tasks],
        [t.family or t.id for t in tasks],
        scores,
        reasons,
        sorted(solved),
    )


def groups_in_flight(slots: int, size: int) -> int:
    """Enough to keep the slots full while some groups are down to their longest episode, or being graded."""
    return -(-2 * slots // size)
