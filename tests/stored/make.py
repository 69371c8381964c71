"""Stores a small run, for later releases to open. Run it for a new format, and never to replace an archive.

python -m tests.stored.make tests/stored/format_N.tar.xz
"""

import json
import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

from swe17_jax.presets import long
from swe17_jax.presets.long_tasks import log_tasks
from swe17_jax.report.metrics import read_metrics
from swe17_jax.store.folder import FolderStore
from swe17_jax.tasks.files import dump_tasks
from tests.support.checkpoints import write_tiny_model
from tests.support.commands import finish

PLUGIN = """from swe17_jax.agent import Environment, Grade


class Parity(Environment):
    tools = ("submit",)
    calls = 0

    def reward(self, grade):
        Parity.calls += 1
        return Grade(float(Parity.calls % 3 > 0), "in turn")
"""
FLAGS = """--preset=long --steps=3 --lockstep --length.penalty=always --train.groups_per_step=2
--rollout.group_size=4 --engine.slots=8 --agent.max_turns=6 --sampling.top_p=0.5 --sampling.max_kept=8
--agent.context=200"""


def processor():
    """XLA picks its kernels by this, which a ledger does not record."""
    text = Path("/proc/cpuinfo").read_text()
    found = re.findall(r"^model name.*|\b(?:avx|amx|fma|asimd|sve)\w*", text, re.MULTILINE)
    return sorted({" ".join(each.split()) for each in found})


def main(out):
    out, folder = Path(out).resolve(), Path("/tmp/swe17_stored")  # a run records its model's place
    folder.mkdir()
    os.chdir(folder)
    write_tiny_model(
        Path("model"), files=long.model_files(), vocab_size=832, hidden_size=16, tie_word_embeddings=True
    )
    Path("plugin.py").write_text(PLUGIN)
    for name, tasks in zip(("tasks", "eval_tasks"), log_tasks(), strict=True):
        Path(f"{name}.jsonl").write_bytes(dump_tasks(tasks[:3]))
    inputs = (
        "--model=model",
        "--tasks=tasks.jsonl",
        "--eval_tasks=eval_tasks.jsonl",
        "--plugin=plugin.py:Parity",
    )
    finish("run", "--run_dir=run", *inputs, *FLAGS.split())
    expected = {
        "processor": processor(),
        "digest": json.loads(finish("status", "--run_dir=run", "--json")[0])["digest"],
        "metrics": read_metrics(FolderStore("run")),
        "episodes": finish("episodes", "--run_dir=run", "--count=0")[0],
    }
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(out, "x:xz") as archive:
        for name in ("run", "plugin.py", "tasks.jsonl", "eval_tasks.jsonl", "expected.json"):
            archive.add(name)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
