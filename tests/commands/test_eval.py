"""`eval` and `tasks calibrate`, with replies that are scripted so that each task's solve rate is known."""

import collections
import json
import re
import types

import pytest

from swe17_jax.run import roles
from swe17_jax.tasks.files import load_tasks
from tests.agent.scripted import BROKEN, FIXED, TOKENIZER, Replies
from tests.support.checkpoints import byte_tokenizer_files, write_tiny_model
from tests.support.commands import call, json_lines

SOLVED = (0, 1, 2, 3, 4)
FLAGS = "--model=model", "--tasks=tasks.jsonl", "--engine.slots=2"


@pytest.fixture(autouse=True)
def engine(tmp_path, monkeypatch):
    """Task n is solved by its first n samples. Asking for task `fails_at` is an interruption."""
    monkeypatch.chdir(tmp_path)
    write_tiny_model(tmp_path / "model", files=byte_tokenizer_files(), vocab_size=320)
    task = {"files": {"calc.py": BROKEN}, "solution": {"calc.py": FIXED}}
    task["cases"] = [{"function": "calc:add", "args": [1, 2], "expect": 3}]
    rows = (json.dumps(task | {"id": n, "prompt": f"Task {n}."}) for n in SOLVED)
    (tmp_path / "tasks.jsonl").write_text("\n".join(rows))

    async def switch(version):
        fake.asked = collections.Counter()

    async def generate(request):
        n = int(re.search(r"Task (\d)", TOKENIZER.decode(request.prompt))[1])
        if n == fake.fails_at:
            raise OSError("interrupted")
        fake.asked[n] += 1
        return await Replies([f"{FIXED if fake.asked[n] <= n else BROKEN}```"]).generate(request)

    fake = types.SimpleNamespace(stage=id, switch=switch, generate=generate, release=id, fails_at=None)
    monkeypatch.setattr(roles, "JaxEngine", lambda *args: fake)
    return fake


def test_calibrate_keeps_what_is_solved_seldom_but_not_never(capsys):
    status, out, _ = call(capsys, "tasks", "calibrate", *FLAGS, "--samples=4", "--out=kept.jsonl")
    assert status == 0 and [task.id for task in load_tasks("kept.jsonl")] == ["1", "2"]
    for line in ("3 of 5 groups had signal", "dropped 0: too_hard", "dropped 3: too_easy: solved 3 of 4"):
        assert line in out


def test_a_band_that_keeps_nothing_can_be_changed_without_sampling_again(capsys, engine, tmp_path):
    (tmp_path / "tasks.jsonl").write_text((tmp_path / "tasks.jsonl").read_text().splitlines()[3])
    command = "tasks", "calibrate", *FLAGS, "--samples=4", "--out=kept.jsonl"
    assert call(capsys, *command)[0] == 1
    assert call(capsys, *command, "--max_rate=0.8")[0] == 0 and not engine.asked


@pytest.mark.parametrize(("flag", "played"), [("--seed=0", [3, 4]), ("--seed=1", [0, 1, 2, 3, 4])])
def test_eval_resumes_only_under_the_same_settings(capsys, engine, flag, played):
    engine.fails_at = 3
    assert call(capsys, "eval", *FLAGS)[0] == 1
    engine.fails_at = None
    (result,) = json_lines(capsys, "eval", *FLAGS, flag)
    assert sorted(engine.asked) == played
    assert [result[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx([0.5, (0 + 3 + 5 + 6 + 6) / 30, 0.8])
    json_lines(capsys, "eval", *FLAGS, flag)
    assert len(engine.asked) == 5  # a finished evaluation is not kept


def test_predictions_have_a_row_for_each_task(capsys, tmp_path):
    assert call(capsys, "eval", *FLAGS, "--predictions=p.jsonl")[0] == 0
    unsolved, solved, *_ = rows = list(map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines()))
    assert [row["instance_id"] for row in rows] == list("01234")
    assert unsolved == {"instance_id": "0", "model_name_or_path": "model", "model_patch": ""}
    assert solved["model_patch"].endswith("-    return a - b\n+    return a + b\n")


def test_a_task_that_cannot_be_graded_fails_the_command_and_is_played_again(capsys, engine, tmp_path):
    with open("tasks.jsonl", "a") as file:
        task = {"id": 5, "prompt": "Task 5.", "files": {"calc.py": BROKEN}, "command": "no-such-compiler"}
        file.write(f"\n{json.dumps(task)}")
    for played in ([0, 1, 2, 3, 4, 5], [5]):
        status, out, err = call(capsys, "eval", *FLAGS)
        assert status == 1 and "pass@1: 50.0%" in out and "no-such-compiler" in err
        assert sorted(engine.asked) == played


def test_episodes_hold_each_reply_and_why_it_failed_across_an_interruption(capsys, engine, tmp_path):
    engine.fails_at = 3
    assert call(capsys, "eval", *FLAGS, "--episodes=e.jsonl")[0] == 1
    engine.fails_at = None
    assert call(capsys, "eval", *FLAGS, "--episodes=e.jsonl")[0] == 0
    rows = list(map(json.loads, (tmp_path / "e.jsonl").read_text().splitlines()))
    assert [(row["id"], row["reward"]) for row in rows] == [(str(n), i < n) for n in SOLVED for i in range(4)]
    assert (
        rows[0]["messages"][-1]["content"] == f"```python\n{BROKEN}```"
        and rows[0]["reason"] == "wrong_answer"
    )
    assert (rows[0]["detail"], rows[-1]["detail"]) == ("FAILED calc:add(1, 2) returned -1, not 3", "")


def test_an_edited_plugin_starts_an_evaluation_afresh(capsys, engine, tmp_path):
    source = "from swe17_jax.agent import Environment\nclass Mine(Environment): pass\n"
    (tmp_path / "mine.py").write_text(source)
    engine.fails_at = 3
    assert call(capsys, "eval", *FLAGS, "--plugin=mine.py:Mine")[0] == 1
    engine.fails_at = None
    (tmp_path / "mine.py").write_text(source + "EDITED = True\n")
    json_lines(capsys, "eval", *FLAGS, "--plugin=mine.py:Mine")
    assert sorted(engine.asked) == list(SOLVED)


def test_servers_that_are_not_compared_need_no_weights_here(capsys, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(roles, "VllmEngine", lambda *args: engine)
    (tmp_path / "model/model.safetensors").unlink()
    servers = "--engine=vllm", "--engine.servers=http://127.0.0.1:1"
    assert json_lines(capsys, "eval", *FLAGS, *servers, "--engine.compare=false")[0]["pass@1"] == 0.5
    assert call(capsys, "eval", *FLAGS, *servers)[0] == 1
