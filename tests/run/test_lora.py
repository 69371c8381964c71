"""A run with LoRA, and the commands around it."""

import json
import shutil

import numpy as np
import pytest

from swe17_jax.engine.native.weights import DeviceWeights
from swe17_jax.model import load_model, lora
from swe17_jax.run import preset
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.versions import History
from swe17_jax.tasks.files import dump_tasks
from swe17_jax.train.loop import Trainer
from tests.agent.scripted import TASK, TOKENIZER
from tests.support.checkpoints import byte_tokenizer_files, write_tiny_model
from tests.support.commands import call, json_lines

# A random model solves nothing.
PLUGIN = """
from swe17_jax.agent import Environment, Grade

class ByLot(Environment):
    def reward(self, grade):
        return Grade(float(sum(self.messages[-1]["content"].encode()) % 2), "by lot")
"""


def succeed(capsys, *args):
    status, out, err = call(capsys, *args)
    assert status == 0, err
    return out


@pytest.mark.slow
def test_it_trains_resumes_replays_and_exports_with_one_copy_of_the_base(
    tmp_path, capsys, laptop, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    base = write_tiny_model(tmp_path / "model", files=byte_tokenizer_files(), vocab_size=TOKENIZER.size)
    (tmp_path / "tasks.jsonl").write_bytes(dump_tasks([TASK]))
    (tmp_path / "lot.py").write_text(PLUGIN)
    made = {}
    for kind in (Trainer, DeviceWeights):
        monkeypatch.setattr(
            kind,
            "__init__",
            lambda self, *args, init=kind.__init__: made.update({type(self): self}) or init(self, *args),
        )
    run, plugin = "--run_dir=run", "--plugin=lot.py:ByLot"
    flags = ["--model=model", "--tasks=tasks.jsonl", "--eval_tasks=tasks.jsonl", "--agent.max_tokens=30"]
    flags += ["--lockstep", "--train.groups_per_step=1", "--engine.slots=4", "--lora.rank=2"]
    succeed(capsys, "run", run, plugin, *flags, "--steps=1")
    assert made[Trainer].base.keys() >= {"embedding", "layers/q"}
    for name, x in made[Trainer].base.items():
        assert (
            x.itemsize == 2
            and made[DeviceWeights]._arrays[name].unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
        )

    shutil.rmtree(tmp_path / "model")  # the run has all that it needs
    succeed(capsys, "run", run, plugin, "--steps=3")
    rows = json_lines(capsys, "report", run)[1:]
    assert all(row["mismatch_max"] < 1e-4 and row["grad_norm"] > 0 for row in rows)
    assert json_lines(capsys, "replay", run)[0]["matches"]
    assert json_lines(capsys, "eval", run, plugin, "--engine.slots=4")[0]["pass@1"] == rows[-1]["eval/pass@1"]
    # Seven matrices in each of two layers, whose inputs and outputs add up to 464.
    assert History(FolderStore("run")).refresh().raw_bytes == 2 * 2 * 2 * 464

    succeed(capsys, "export", run, "--out=first", "--version=0")
    succeed(capsys, "export", run, "--out=last")
    first, last = (load_model(tmp_path / name).params for name in ("first", "last"))
    assert np.array_equal(first["layers"]["q"], base.params["layers"]["q"].astype(lora.FROZEN))
    assert np.array_equal(first["embedding"], last["embedding"])
    assert not np.array_equal(first["layers"]["q"], last["layers"]["q"])
    for _ in range(2):
        succeed(capsys, "export", run, "--out=adapter", "--adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 2
    assert "not empty" in call(capsys, "export", run, "--out=last", "--adapter")[2]

    data = {"prompt": "Say hello.", "completion": "hello"}
    (tmp_path / "data.jsonl").write_text(json.dumps(data))
    flags = (
        "--model=first",
        "--data=data.jsonl",
        "--out=taught",
        "--steps=20",
        "--optimizer.learning_rate=0.01",
    )
    assert float(succeed(capsys, "sft", *flags, "--lora.rank=2").split()[-1]) < 3
    taught = load_model(tmp_path / "taught")
    assert np.array_equal(first["embedding"], taught.params["embedding"])
    prompt = TOKENIZER.prompt([{"role": "user", "content": data["prompt"]}])
    assert taught.logits([prompt])[0, -1].argmax() == TOKENIZER.encode("hello")[0]


def test_the_default_rate_is_higher_and_a_given_one_stands():
    rates = [preset(**{"lora.rank": rank}).optimizer.learning_rate for rank in (0, 2, 8, 64)]
    assert rates == [8e-5, 4e-4, 8e-4, 8e-4]
    assert preset("tiny", **{"lora.rank": 8}).optimizer.learning_rate == 1e-3  # ten times that ruins it
    assert preset(**{"lora.rank": 4, "optimizer.learning_rate": 1e-5}).optimizer.learning_rate == 1e-5
