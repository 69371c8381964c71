import asyncio

import pytest

from swe17_jax.errors import Error, SandboxError
from swe17_jax.presets.tiny_tasks import arithmetic_tasks
from swe17_jax.records import Grade
from swe17_jax.rollout import grader
from swe17_jax.rollout.draws import nth_task
from swe17_jax.sandbox import SandboxConfig

TASKS = arithmetic_tasks()[0]


def test_equal_submissions_to_one_task_run_once(monkeypatch):
    runs, real = [], grader.grade
    monkeypatch.setattr(grader, "grade", lambda *args: runs.append(args) or real(*args))

    async def play():
        grade, task, other = grader.Grader(SandboxConfig()), TASKS[0], TASKS[-1]
        calls = [
            (task, task.solution),
            (task, task.files),
            (task, dict(task.solution)),
            (other, task.solution),
        ]
        return await asyncio.gather(*(grade(*call) for call in calls))

    assert [result.reward for result in asyncio.run(play())] == [1, 0, 1, 0]
    assert len(runs) == 3


def test_a_broken_sandbox_is_tried_again_and_one_that_stays_broken_ends_the_host(monkeypatch):
    working = iter([False, True])

    def flaky(*args):
        if not next(working, False):
            raise SandboxError("killed")
        return Grade(1.0, "passed")

    monkeypatch.setattr(grader, "grade", flaky)

    async def play():
        grade = grader.Grader(SandboxConfig())
        with pytest.raises(SandboxError):
            await grade(TASKS[0], {})
        assert (await grade(TASKS[0], {})).reward == 1
        return await asyncio.gather(*(grade(task, {}) for task in TASKS[1:65]), return_exceptions=True)

    assert (
        sorted(type(error).__name__ for error in asyncio.run(play()))
        == [Error.__name__] + ["SandboxError"] * 63
    )


def test_a_host_walks_through_every_task_in_its_own_order():
    laps = [[nth_task(range(50), seed, 50 * lap + i) for i in range(50)] for seed in (0, 1) for lap in (0, 1)]
    assert all(sorted(lap) == list(range(50)) for lap in laps)
    assert len(set(map(tuple, laps))) == 4
