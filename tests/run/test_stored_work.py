"""Nothing that a run has stored is lost, or mixed with work of another kind."""

import json
import shutil

import pytest

from swe17_jax.rollout import soundness
from swe17_jax.run import task_sets
from swe17_jax.run.plugin import plugin_digest
from swe17_jax.tasks.files import load_tasks
from tests.agent.scripted import BROKEN, FIXED
from tests.support.checkpoints import byte_tokenizer_files, write_tiny_model
from tests.support.commands import call, json_lines

pytestmark = pytest.mark.usefixtures("laptop")

COIN = """
from swe17_jax.agent import Environment, Grade
import zlib
class Coin(Environment):
    def reward(self, grade):
        return Grade(float(zlib.crc32(repr(self.messages).encode()) % 2), "by lot")
"""
FLAGS = (
    *("--preset=tiny", "--lockstep", "--agent.max_turns=2", "--agent.max_tokens=4", "--agent.context=1024"),
    *("--engine.slots=4", "--train.groups_per_step=1", "--train.patience=8"),
    *("--rollout.group_size=4", "--rollout.eval_samples=1"),
)


def task(name, solution=FIXED):
    cases = [{"function": "calc:add", "args": [1, 2], "expect": 3}]
    row = {"id": name, "prompt": "Fix.", "files": {"calc.py": BROKEN}, "solution": {"calc.py": solution}}
    return json.dumps(row | {"cases": cases}) + "\n"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_tiny_model(folder / "model", files=byte_tokenizer_files(), vocab_size=320)
    (folder / "tasks.jsonl").write_text("".join(task(f"t{n}") for n in range(300)))
    (folder / "held_out.jsonl").write_text(task("held out"))
    return folder


@pytest.fixture
def start(inputs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plugin.py").write_text(COIN)
    files = (
        f"--model={inputs}/model",
        f"--tasks={inputs}/tasks.jsonl",
        f"--eval_tasks={inputs}/held_out.jsonl",
    )
    return lambda *flags: call(
        capsys, "run", "--run_dir=run", "--plugin=plugin.py:Coin", *FLAGS, *files, *flags
    )


@pytest.mark.slow
def test_an_edited_plugin_is_refused_until_the_user_means_it(start, tmp_path, capsys):
    assert start("--steps=1")[0] == 0
    (rows, _) = json_lines(capsys, "report", "--run_dir=run")
    assert rows["eval/unparseable_frac"] == 1  # though the plug-in gives a reason of its own
    (tmp_path / "plugin.py").write_text(COIN.replace("% 2", "% 2 == 0"))
    (tmp_path / "run/evals/00000001").unlink()  # so that a host has work
    for status, _, err in (
        start("--steps=2"),
        call(capsys, "rollout", "--run_dir=run", "--plugin=plugin.py:Coin"),
    ):
        assert status == 1 and "--plugin=plugin.py:Coin is not what" in err and "--plugin_changed" in err
    assert start("--steps=2", "--plugin_changed")[0] == start("--steps=2")[0] == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lockstep=false --train.lockstep_lag=2", "--train.lockstep_lag needs --lockstep"),
        ("--optimizer.decay_to=0.1", "--optimizer.decay_to needs --optimizer.schedule"),
    ],
)
def test_a_setting_that_nothing_would_read_is_refused(start, tmp_path, flags, words):
    status, _, err = start(*flags.split())
    assert status == 1 and words in err and not (tmp_path / "run/run.json").exists()


def test_a_plugin_is_its_own_code_and_its_helpers_however_they_are_saved(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = f"{COIN}    def helped(self):\n        import coin_helper\n"

    def digest(plugin, helper):
        (tmp_path / "plugin.py").write_bytes(plugin.encode())
        (tmp_path / "coin_helper.py").write_text(helper)
        return plugin_digest(f"{tmp_path}/plugin.py:Coin")

    first = digest(source, "A = 1")
    assert digest("\ufeff" + source.replace("\n", "\r\n"), "A = 1") == first != digest(source, "A = 2")


@pytest.mark.slow
def test_damage_to_the_newest_object_costs_at_most_that_step(start, tmp_path, capsys):
    assert start("--steps=2")[0] == 0
    shutil.copytree("run", "whole")
    assert start("--steps=3")[0] == 0
    (straight,) = json_lines(capsys, "status", "--run_dir=run")
    for folder in ("versions", "ledger", "metrics", "evals"):
        shutil.rmtree("run")
        shutil.copytree("whole", "run")
        (tmp_path / "run" / folder / "00000002").write_bytes(b"")
        assert call(capsys, "export", "--run_dir=run", "--version=1", f"--out={folder}")[0] == 0
        status, _, err = start("--steps=3")
        assert status == 0 and f"{folder}/00000002 is damaged" in err, err
        (replayed,) = json_lines(capsys, "replay", "--run_dir=run")
        assert replayed["matches"] and replayed["digest"] == straight["digest"]


@pytest.mark.slow
@pytest.mark.parametrize(("reward", "status", "words"), [(1, 0, "tasks are solved"), (0, 1, "too hard")])
def test_solved_tasks_end_a_run_and_failed_ones_are_an_error(start, tmp_path, capsys, reward, status, words):
    assert start("--steps=1", "--sync.publish_every=2")[0] == 0
    (tmp_path / "plugin.py").write_text(COIN.replace("% 2", f"* 0 + {reward}"))
    found, _, err = start("--steps=9", "--sync.publish_every=2", "--plugin_changed")
    assert found == status and words in err
    (now,) = json_lines(capsys, "status", "--run_dir=run")
    assert (now["step"], now["done"]) == (1, status == 0)


@pytest.mark.slow
def test_a_training_task_is_checked_when_it_is_drawn(start, tmp_path, monkeypatch):
    checked, real = [], soundness.verifier_of
    for module in (soundness, task_sets):
        monkeypatch.setattr(module, "verifier_of", lambda t, c: checked.append(t.id) or real(t, c))
    (tmp_path / "mixed.jsonl").write_text("".join(task(n, BROKEN if n % 3 else FIXED) for n in range(300)))
    status, _, err = start("--steps=3", "--tasks=mixed.jsonl")
    assert status == 0 and "Dropped the training task" in err and len(checked) < 100
    played = [line for line in err.splitlines() if "Dropped" in line]
    assert all(int(line.split("'")[1]) % 3 for line in played)
    for path in tmp_path.glob("run/groups/*/*"):
        assert int(path.read_bytes().partition(b'"task_id": "')[2].partition(b'"')[0]) % 3 == 0


@pytest.mark.slow
def test_a_large_file_is_evaluated_on_a_sample_of_what_it_holds_out(start, monkeypatch):
    monkeypatch.setattr(task_sets, "MAX_EVALUATED", 2)
    status, _, err = start("--steps=0", "--eval_tasks=")
    assert status == 0 and "Evaluating on 2 of the" in err
    assert len(load_tasks("run/tasks/eval.jsonl")) == 2 and len(load_tasks("run/tasks/train.jsonl")) < 270
