"""The commands of docs/repository.md, as the page gives them, on a model and a repository of a tiny size."""

import json
import re
import shlex
import signal
import string
import subprocess
import time
from pathlib import Path

import pytest

from swe17_jax.agent.function_tools import FunctionTools
from swe17_jax.agent.messages import ASK_FOR_SUMMARY
from swe17_jax.agent.tool_calls import fenced_manual
from swe17_jax.agent.tools import tools_of
from swe17_jax.model import load_model
from swe17_jax.model.hf import hub
from swe17_jax.model.hf.export import write_model
from swe17_jax.model.transformer import random_params
from swe17_jax.presets import small_model
from swe17_jax.tasks.files import hold_out, load_tasks
from tests.curation.test_synth import write
from tests.support.commands import finish, start

PAGE = Path(__file__).parents[2] / "docs/repository.md"
CODE = "def on():\n    return True\n\n\ndef off():\n    return False\n\n\ndef lit():\n    return not off()\n"
TESTS = "from lamp import *\ndef test():\n    assert on() and not off() and lit()\n"
RUN = "--steps=1 --train.groups_per_step=1 --engine.slots=4 --rollout.eval_samples=1"
SMALLER = {
    "check": "--repeats=1",
    "demonstrate": "--mistake_rate=0",
    "sft": "--steps=120 --optimizer.learning_rate=0.01",
    # It has learned its demonstrations by heart, so only a hot sampler makes some episodes fail.
    "run": f"{RUN} --sampling.top_p=1 --sampling.temperature=1.3",
}


@pytest.fixture(scope="module")
def walked(tmp_path_factory):
    """The folder, and what each command printed."""
    folder = tmp_path_factory.mktemp("repository")
    write(folder / "lamp", {"lamp.py": CODE, "test_lamp.py": TESTS})
    files = small_model.model_files([fenced_manual(tools_of(FunctionTools)), ASK_FOR_SUMMARY, CODE], 512)
    write_model(folder / "model", files, model := hub.config_of(files), random_params(model, 0))
    blocks = re.findall(r"```sh\n(.*?)```", PAGE.read_text().replace("\\\n", ""), re.DOTALL)
    printed = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for line in re.findall("^swe17 (.*)", "".join(blocks), re.MULTILINE):
            words = shlex.split(string.Template(line).substitute(REPO="lamp", MODEL="model"))
            name = words[words[0] == "tasks"]
            printed[name] = finish(*words, *SMALLER.get(name, "").split())[0]
        yield folder, printed


def rows_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_the_page_leads_from_a_repository_to_an_agent_that_solves_tasks(walked):
    folder, printed = walked
    assert list(printed) == ["synth", "check", "demonstrate", "sft", "run", "episodes", "eval", "export"]
    assert "```search" in printed["episodes"] and "pass@1" in printed["run"]
    assert float(re.search(r"pass@1: ([\d.]+)%", printed["eval"])[1]) > 0
    trained, held_out = hold_out(load_tasks(folder / "tasks.jsonl"))
    assert [row["id"] for row in rows_of(folder / "demos.jsonl")] == [task.id for task in trained]
    assert [row["id"] for row in rows_of(folder / "episodes.jsonl")] == [task.id for task in held_out]
    assert load_model(folder / "my_agent").config == load_model(folder / "model").config


def test_the_best_version_is_exported_by_name(walked):
    rows = map(json.loads, finish("report", "--run_dir=runs/mine", "--json")[0].splitlines())
    _, best = max((row["eval/pass@1"], row["step"]) for row in rows)
    assert (
        f"Wrote version {best} " in finish("export", "--run_dir=runs/mine", "--version=best", "--out=best")[0]
    )


def test_sft_reads_the_episodes_of_a_run(walked):
    folder, _ = walked
    (folder / "played.jsonl").write_text(finish("episodes", "--run_dir=runs/mine", "--json")[0])
    rows = rows_of(folder / "played.jsonl")
    assert len(rows) >= 4 and {row["reward"] for row in rows} == {0, 1}
    assert all(bool(row["detail"]) != row["reward"] for row in rows)
    assert "Wrote again" in finish("sft", "--model=warm", "--data=played.jsonl", "--out=again")[0]


def test_a_runs_own_warm_start_resumes_after_an_interrupt_and_is_made_once(walked, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    flags = "run", "--preset=repo", "--model=model", "--tasks=tasks.jsonl", *RUN.split(), "--steps=0"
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
