import collections

import pytest

from swe17_jax.records import Episode, Group, Stop, Task
from swe17_jax.rollout.draws import Draws

SCORES = {"mixed": (0, 1), "never": (0, 0), "always": (1, 1), "broken": (None, 0)}
TASKS = [Task(name, "", {}, {}) for name in SCORES]


def shares(draws, scores):
    counts = collections.Counter()
    for _ in range(4000):
        name = draws.draw().id
        counts[name] += 1
        draws.record(Group(name, tuple(Episode((), score, "", Stop.SUBMITTED) for score in scores[name])))
    return [counts[name] / counts["mixed"] for name in ("never", "always", "broken")]


@pytest.mark.parametrize(
    ("floor", "spare_solved", "expected"),
    [(0.1, False, [0.1, 0.1, 1]), (0.1, True, [0.1, 1, 1]), (1, False, [1, 1, 1])],
)
def test_tasks_without_signal_fall_to_the_floor(floor, spare_solved, expected):
    assert shares(Draws(TASKS, 0, floor, spare_solved), SCORES) == pytest.approx(expected, abs=0.03)


def test_a_task_that_gives_signal_again_is_restored():
    draws = Draws(TASKS, 0, 0.1, False)
    shares(draws, SCORES)
    assert shares(draws, SCORES | {"never": (1, 0)})[0] == pytest.approx(1, abs=0.03)
