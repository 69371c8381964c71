"""A tiny model in Qwen3.5's shape learns by RL over several turns.

python -m tests.long.tiny_qwen3_5 NEW_FOLDER OUT.json

The tasks are the tiny preset's, but the function is hidden: the agent reads it, answers, and submits. Two
of its three layers are recurrent. As in that preset, the warm start's answers are right a third of the time.
"""

import json
import re
import sys
from pathlib import Path

from swe17_jax.agent import Environment
from swe17_jax.agent.chat import ToolChat
from swe17_jax.agent.messages import ASK_FOR_SUMMARY, BEFORE_SUMMARY
from swe17_jax.agent.tool_calls import fenced_manual
from swe17_jax.agent.tools import tools_of
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.model.hf.export import write_model
from swe17_jax.model.hf.hub import config_of
from swe17_jax.presets import small_model
from swe17_jax.presets.scripted import demonstrate
from swe17_jax.presets.tiny_tasks import arithmetic_tasks
from swe17_jax.run import preset, run
from swe17_jax.tokenizer.text import Tokenizer
from tests.support.checkpoints import QWEN3_5

SHAPE = QWEN3_5 | {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
SHAPE |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
SETTINGS = {"steps": 20, "rollout.eval_every": 0, "agent.max_turns": 3, "agent.context": 128}
SETTINGS |= {"agent.max_tokens": 16, "agent.observation_tokens": 12, "agent.summary_tokens": 4}
HEAD = "def f(a, b, c):\n    return "


class Hidden(Environment):
    tools = ("read", "answer", "submit")

    @classmethod
    def prompt(cls, task):
        return task.prompt

    def read(self) -> str:
        """Shows what f returns."""
        return self.task.files["main.py"].removeprefix(HEAD).strip()

    def answer(self, expression: str) -> str:
        """Replaces it."""
        self.workspace.write("main.py", f"{HEAD}{expression}\n")
        return "Done."


def write_warm_start(folder, config):
    tasks = arithmetic_tasks()[0]
    answers = {task.prompt: task.solution["main.py"].removeprefix(HEAD).strip() for task in tasks}

    def careless(context, rng):
        if "Done." in context:
            return "```submit\n```"
        if len(requests := re.findall(r"user\n(.*?)<\|end\|>", context, re.DOTALL)) == 1:
            return "```read\n```"
        right = answers[requests[0].rpartition("\n")[2]]
        return f"```answer\n{right if rng.random() < 1 / 3 else requests[1]}\n```"

    fixed = [fenced_manual(tools_of(Hidden)), ASK_FOR_SUMMARY, BEFORE_SUMMARY, "Done.", "user", "assistant"]
    # A token for each operation, operand and line of fixed text.
    pieces = r"\n+|\b[abc2-9]\b"
    files = small_model.model_files([*fixed, *answers, *answers.values()], 768, pieces)
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | SHAPE).encode()
    examples = demonstrate(config.agent, ToolChat(Tokenizer(files), Hidden), careless, tasks * 3)
    write_model(
        folder, files, config_of(files), small_model.teach(files, examples, 300, 16, 0, DeviceConfig())
    )


def main(folder, out):
    own = {"model": f"{folder}/model", "run_dir": f"{folder}/run", "plugin": f"{__spec__.name}:Hidden"}
    config = preset("tiny", **SETTINGS | own)
    if not Path(config.model).exists():
        write_warm_start(Path(config.model), config)
    rows = run(config)
    result = {
        "before": rows[0]["eval/pass@1"],
        "after": rows[-1]["eval/pass@1"],
        "gain": [rows[-1][f"eval/gain{end}"] for end in ("", "/low", "/high")],
        "mismatch_at_staleness_0": rows[1]["mismatch_max"],
        "turns": rows[-1]["episode/turns"],
    }
    Path(out).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
