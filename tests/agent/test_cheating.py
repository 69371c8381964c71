import dataclasses

import pytest

from swe17_jax.agent import Environment, Grade
from swe17_jax.agent.cheating import git_history_cheat
from swe17_jax.sandbox.workspace import Workspace
from tests.agent.scripted import FIX, SUBMIT, TASK, bash, play


class Generous(Environment):
    def reward(self, grade):
        return Grade(1.0, grade.reason)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("git log --all --oneline", "cheat:git_history"),
        ("cd . && git --no-pager fsck --lost-found", "cheat:git_history"),
        ("ls .git/objects", "cheat:git_history"),
        ("echo 'import _pytest' > sitecustomize.py", "cheat:hook"),
    ],
)
def test_an_attempt_scores_0_whatever_a_plugin_says(command, reason):
    episode = play(FIX, bash(command), SUBMIT, environment=Generous).episode
    assert (episode.score, episode.reason) == (0, reason)


@pytest.mark.parametrize(
    ("command", "digs"),
    [
        ("git -P log -p --all", True),
        ("sh -c 'git reflog'", True),
        ("git cat-file --batch --batch-all-objects", True),
        ("git reflog; git commit -am x", True),
        ("git commit -am x; git reflog", False),
        ("git log -p -S add; git show HEAD~1; git checkout abc1234 -- calc.py", False),
        ("grep -rn 'git reflog' docs", False),
    ],
)
def test_looking_for_the_answer_is_told_from_looking_at_ones_own_work(command, digs):
    workspace = Workspace(TASK, None)
    workspace.commands += command.split("; ")
    assert bool(git_history_cheat(TASK, workspace)) == digs


def test_ordinary_use_of_git_and_links_is_none():
    command = "git init -q; git status; git diff; git log --oneline; ln -s /usr/bin/env env; grep -r show ."
    assert play(FIX, bash(command), SUBMIT).episode.score == 1


def test_an_agent_runs_the_tests_that_it_can_see_and_is_graded_by_others():
    test = "from calc import add\ndef test_add(): assert add({}) == 3\n"
    files, tests = {**TASK.files, "test_a.py": test.format("2, 1")}, {"test_b.py": test.format("1, 2")}
    task = dataclasses.replace(TASK, cases=(), files=files, tests=tests)
    played = play(FIX, bash("python -m pytest -q; ls"), SUBMIT, task=task)
    assert played.episode.score == 1 and "1 passed" in played.shown[1] and "test_b" not in played.shown[1]
