"""The long preset's tasks, and a short multi-turn run of it with a plug-in."""

import asyncio
import dataclasses
import json
import re
import shutil

import pytest

from swe17_jax.agent.messages import ASK_FOR_SUMMARY
from swe17_jax.options import flatten
from swe17_jax.presets import long
from swe17_jax.presets.long_tasks import log_tasks
from swe17_jax.presets.scripted import Script
from swe17_jax.run import preset, run
from swe17_jax.tasks.files import dump_tasks
from swe17_jax.tokenizer.text import Tokenizer
from tests.agent.scripted import make_agent
from tests.presets.test_tiny import digests
from tests.support.commands import call

TASKS = log_tasks()[1][:40]
# Its tools take a random time, and its reward has signal for a model that has hardly begun.
PLUGIN = """
import random, time, zlib
from swe17_jax.agent import Grade
from swe17_jax.presets.long import LogReader

class Erratic(LogReader):
    def read(self) -> str:
        time.sleep(random.random() / 100)
        return super().read()

    def reward(self, grade):
        return Grade(float(zlib.crc32(repr(self.workspace.changes()).encode()) % 4 > 0), "by lot")
"""


def careful(context, rng):
    if ASK_FOR_SUMMARY not in context:
        return long.demonstrator(context, rng)
    asked = re.search(r"Find (.=)", context)[1]
    return "".join(re.findall(rf"{asked}[a-z]\d;", context))


@pytest.mark.parametrize(
    ("policy", "compaction", "least", "most"),
    [
        (careful, "summary", 40, 40),
        (careful, "blank", 0, 9),
        (careful, "truncate", 0, 9),
        (long.demonstrator, "summary", 4, 16),
    ],
)
def test_the_right_summaries_solve_every_task_and_nothing_else_does(policy, compaction, least, most):
    tokenizer = Tokenizer(long.model_files())
    limits = flatten(dataclasses.replace(preset("long").agent, compaction=compaction))
    agent = make_agent(
        Script(tokenizer, policy), environment=long.LogReader, tokenizer=tokenizer, task=TASKS[0], **limits
    )

    async def play():
        return await asyncio.gather(*(agent.play(task, seed) for seed, task in enumerate(TASKS)))

    episodes = asyncio.run(play())
    assert least <= sum(episode.score for episode in episodes) <= most
    for task, episode in zip(TASKS, episodes, strict=True):
        values = re.findall(r"[a-z]\d;", task.cases[0].expect)
        before_the_answer = tokenizer.decode(episode.segments[-1].tokens).rpartition("assistant")[0]
        if policy is careful:
            assert [value in before_the_answer for value in values] == [compaction == "summary", True]
        assert len(episode.segments) >= (2 if compaction == "truncate" else 3)


@pytest.mark.slow
def test_a_multi_turn_run_in_lockstep_repeats_replays_and_reads(tmp_path, monkeypatch, capsys, laptop):
    monkeypatch.setattr(long, "WARM_START_STEPS", 100)
    monkeypatch.setattr(long, "log_tasks", lambda: (log_tasks()[0][:200], []))
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "held_out.jsonl").write_bytes(dump_tasks(TASKS[:2]))
    plugin, first = f"{tmp_path}/mine.py:Erratic", f"--run_dir={tmp_path / 'first'}"
    settings = {"plugin": plugin, "eval_tasks": tmp_path / "held_out.jsonl", "steps": 2, "lockstep": True}
    settings |= {
        "engine.slots": 8,
        "train.groups_per_step": 3,
        "length.phase_steps": 1,
        "length.min_solve_rate": 0,
    }
    rows = run(preset("long", run_dir=tmp_path / "first", **settings))[1:]
    assert [row["budget/active"] for row in rows] == [0, 1]
    assert all(row["episode/compactions"] > 1 and row["mismatch_max"] < 1e-3 for row in rows)

    assert call(capsys, "export", first, "--version=0", f"--out={tmp_path / 'model'}")[0] == 0
    run(preset("long", run_dir=tmp_path / "second", model=tmp_path / "model", **settings))
    assert len(set(digests(tmp_path / "first"))) == 3 and digests(tmp_path / "first") == digests(
        tmp_path / "second"
    )
    assert json.loads(call(capsys, "replay", first, "--json")[1])["matches"]

    assert all(word in call(capsys, "episodes", first)[1] for word in ("(by lot)", "Turn 1 (", "version 1"))
    assert len(call(capsys, "episodes", first, "--step=1", "--list")[1].splitlines()) >= 24
    shutil.rmtree(tmp_path / "second/ledger")
    assert "(not trained on)" in call(capsys, "episodes", f"--run_dir={tmp_path / 'second'}")[1]
    for command, cause in [
        (["episodes", "--step=3"], "has taken 2 steps"),
        (["episodes", "--task=none"], "no group of the task 'none'"),
        (["run", "--steps=3"], "give --plugin=FILE.py:Erratic"),
        (["rollout"], "give --plugin=FILE.py:Erratic"),
        (["eval"], "give --plugin=FILE.py:Erratic"),
    ]:
        status, _, err = call(capsys, command[0], first, *command[1:])
        assert (status, cause in err) == (1, True), err
