"""The warm start that a run makes for itself, on a model and a repository of a tiny size."""

import json
import signal
import subprocess
import time

import pytest

from tests.support.commands import finish, start
from tests.support.lamp import write_lamp

RUN = "--steps=0 --train.groups_per_step=1 --engine.slots=4 --rollout.eval_samples=1"
OPERATORS = "arithmetic,bound,comparison,constant,logic,opposite,order,variable"
EASY = f"--show_tests --name_function --operators={OPERATORS}"


@pytest.mark.slow
def test_a_runs_own_warm_start_resumes_after_an_interrupt_and_is_made_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write_lamp(tmp_path)
    finish("tasks", "synth", "--repo=lamp", "--out=tasks.jsonl", *EASY.split())
    flags = "run", "--preset=repo", "--model=model", "--tasks=tasks.jsonl", *RUN.split()
    flags += "--warm_start.batch_size=1", "--agent.max_turns=2"
    process = start(*flags, "--run_dir=first", stderr=subprocess.PIPE)
    while not list(tmp_path.glob("swe17/warm_starts/*/sft.progress/trainers/0*")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    time.sleep(0.2)  # well within the compiling of its first step
    process.send_signal(signal.SIGINT)
    assert "saving a checkpoint" in process.communicate()[1] and process.returncode == 130
    assert "Resuming SFT from step" in finish(*flags, "--run_dir=first")[1]
    assert "SFT" not in finish(*flags, "--run_dir=second")[1]
    first, second = (json.loads(finish("status", f"--run_dir={n}", "--json")[0]) for n in ("first", "second"))
    assert first["digest"] == second["digest"]
