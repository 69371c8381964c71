import dataclasses

import numpy as np
import pytest

from swe17_jax.recipe.length_penalty import LengthConfig, budget, rewards
from swe17_jax.records import Group
from tests.support.groups import episode, segment

ALWAYS = LengthConfig("always", turn_cost=0)


def group(*episodes, task="task"):
    """Each episode is a score and a length."""
    rng = np.random.default_rng(0)
    return Group(task, tuple(episode(score, segment(rng, length)) for score, length in episodes))


EASY = group((1, 10), (1, 20), (1, 40), (0, 50), (None, 50))


@pytest.mark.parametrize(
    ("penalty", "active"), [("off", "0000000"), ("alternating", "0011001"), ("always", "1111111")]
)
def test_phases(penalty, active):
    config = dataclasses.replace(ALWAYS, penalty=penalty, phase_steps=2)
    expected = [[1, 1, 0.5 if on == "1" else 1, 0] for on in active]
    assert [rewards(config, EASY, step, {}) for step in range(1, 8)] == expected


def test_cost_weighs_tokens_of_every_segment_turns_and_seconds():
    rng = np.random.default_rng(0)
    made = dataclasses.replace(episode(1, segment(rng, 7), segment(rng, 3)), turns=4, tool_s=1.5)
    assert LengthConfig(token_cost=2, turn_cost=100, second_cost=1000).cost(made) == 1420


def test_a_budget_is_a_percentile_of_the_successes_until_it_is_fixed():
    assert budget(ALWAYS, EASY, {"other": 1}) == 20
    assert budget(dataclasses.replace(ALWAYS, percentile=75), EASY, {}) == 30
    assert rewards(ALWAYS, EASY, 1, {"task": 10}) == [1, 0.5, 0.5, 0]
    assert rewards(ALWAYS, EASY, 1, {"task": 40}) == [1, 1, 1, 0]


def test_the_timers_jitter_gives_no_signal():
    alike = [dataclasses.replace(EASY.episodes[0], tool_s=0.01 * n) for n in range(8)]
    assert rewards(ALWAYS, Group("task", tuple(alike)), 1, {}) == [1] * 8


def test_a_group_that_is_seldom_solved_is_spared_even_with_a_budget():
    hard = group((1, 10), (1, 40), (0, 5), (0.9, 50))
    assert budget(ALWAYS, hard, {}) is None
    assert rewards(ALWAYS, hard, 1, {"task": 1}) == [1, 1, 0, 0.9]
    assert rewards(dataclasses.replace(ALWAYS, min_solve_rate=0), hard, 1, {"task": 1}) == [0.5, 0.5, 0, 0.9]
