"""Plays groups and evaluations. All chance derives from a seed and a name, never from the clock."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import xxhash

from swe17_jax.agent.episode import Agent
from swe17_jax.progress import bar
from swe17_jax.records import SUCCESS, Group, Task
from swe17_jax.rollout.waves import play_in_waves
from swe17_jax.store.results import Evaluation


class Result(NamedTuple):
    """Of one task in an evaluation."""

    scores: list[float | None]
    reasons: list[str]
    solved: list[tuple[int, int]]
    unparseable: int


def derive_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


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
    known: Mapping[str, Result] | None = None,
    record: Callable[[Task, Result, Group], None] | None = None,
) -> Evaluation:
    """Every version gets the same seeds, so that a difference between two owes less to chance.

    Tasks whose ids are `known` are not played. `record` hears of each that is.
    """
    results = dict(known or {})
    unplayed = [task for task in tasks if task.id not in results]
    at_once = groups_in_flight(slots, samples)
    workers, each = (1, at_once) if lockstep else (at_once, 1)
    remaining = (unplayed[first : first + each] for first in range(0, len(unplayed), each))

    async def work() -> None:
        for batch in remaining:
            seeded = [(task, derive_seed(seed, "eval", task.id)) for task in batch]
            for task, group in zip(batch, await play_groups(agent, seeded, samples, lockstep), strict=True):
                results[task.id] = Result(
                    [episode.score for episode in group.episodes],
                    [episode.reason for episode in group.episodes],
                    [(e.length, e.turns) for e in group.episodes if (e.score or 0) >= SUCCESS],
                    sum(episode.unparseable for episode in group.episodes),
                )
                if record:
                    record(task, results[task.id], group)
                progress.update()

    with bar(
        f"Evaluating step {step}", len(tasks), initial=len(results), unit="task", leave=False
    ) as progress:
        await asyncio.gather(*(work() for _ in range(workers)))
    return Evaluation(
        version,
        step,
        [task.id for task in tasks],
        [task.family or task.id for task in tasks],
        [results[task.id].scores for task in tasks],
        [results[task.id].reasons for task in tasks],
        sorted((tokens, turns) for result in results.values() for tokens, turns in result.solved),
        sum(result.unparseable for result in results.values()),
    )


def groups_in_flight(slots: int, size: int) -> int:
    """Enough to keep the slots full while some groups are down to their longest episode, or being graded."""
    return -(-2 * slots // size)
