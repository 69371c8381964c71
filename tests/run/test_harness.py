"""A whole run through a harness that rewrites its history, on a random model with experts."""

import dataclasses
import json

import pytest

from swe17_jax.records import Task
from swe17_jax.tasks.files import dump_tasks
from tests.agent.scripted import TOKENIZER
from tests.support.checkpoints import QWEN3_MOE, byte_tokenizer_files, write_tiny_model
from tests.support.commands import call, json_lines
from tests.support.harnesses import harness

# Whether it solves the task depends on what was sampled, so groups have signal.
COMMAND = harness("""
first = ask(PROMPT, temperature=0.1, stop=list("abcdefghijklmnop"))
history = [*PROMPT, first, user("On.")]
ask(history), ask([user("Aside.")])
if sum(ask(history)["content"].encode()) % 2:
    open("done", "w").write("yes")
""")
TASK = Task("a", "Do it.", {"notes": ""}, {"done": "yes"}, command="test -f done")


@pytest.mark.slow
def test_a_run_trains_on_exactly_what_was_sampled(tmp_path, capsys, laptop):
    write_tiny_model(tmp_path / "model", files=byte_tokenizer_files(), vocab_size=TOKENIZER.size, **QWEN3_MOE)
    (tmp_path / "tasks.jsonl").write_bytes(dump_tasks([TASK]))
    (tmp_path / "held.jsonl").write_bytes(dump_tasks([dataclasses.replace(TASK, id="b")]))
    run, own = f"--run_dir={tmp_path}/run", f"--harness={COMMAND}"
    flags = [
        run,
        f"--model={tmp_path}/model",
        f"--tasks={tmp_path}/tasks.jsonl",
        f"--eval_tasks={tmp_path}/held.jsonl",
    ]
    flags += [
        "--steps=2",
        "--lockstep",
        "--train.groups_per_step=1",
        "--rollout.group_size=4",
        "--engine.slots=4",
    ]
    flags += ["--agent.context=128", "--agent.max_tokens=12"]
    status, _, err = call(capsys, "run", *flags, own)
    assert status == 0, err

    for row in json_lines(capsys, "report", run)[1:]:
        assert row["mismatch_max"] < 1e-4 and row["grad_norm"] > 0
        assert (row["routing/recorded_frac"], row["routing/mismatch_frac"]) == (1, 0)
        assert (row["episode/turns"], row["episode/rewrites"], row["episode/compactions"]) == (4, 2, 0)
    assert json_lines(capsys, "replay", run)[0]["matches"]
    assert "2 rewrites" in call(capsys, "episodes", run)[1]
    (scores,) = json_lines(capsys, "eval", run, own, "--engine.slots=4")
    assert scores["pass@1"] == row["eval/pass@1"] and not scores["errors"]

    # The store has no command to give, and ignores one that is put there.
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert "Aside" not in json.dumps(record)
    record["config"]["harness"] = COMMAND
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    for command, cause in [
        (["run", run, "--steps=3"], "give --harness=COMMAND"),
        (["rollout", run], "give --harness=COMMAND"),
        (["eval", run], "give --harness=COMMAND"),
        (["run", run, "--steps=3", "--harness=other"], "is not the command"),
        (["rollout", run, "--harness=other"], "is not the command"),
    ]:
        status, _, err = call(capsys, *command)
        assert status == 1 and cause in err, command
