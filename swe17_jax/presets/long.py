"""The long preset: an agent reads a log that outlasts its context, and learns what to summarise."""

import re

import numpy as np

from swe17_jax.agent import Environment, Task, ToolError
from swe17_jax.agent.chat import ToolChat
from swe17_jax.agent.messages import ASK_FOR_SUMMARY, BEFORE_SUMMARY
from swe17_jax.agent.tool_calls import fenced_manual
from swe17_jax.agent.tools import tools_of
from swe17_jax.config import RunConfig
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.model.transformer import Params
from swe17_jax.options import override
from swe17_jax.presets import small_model
from swe17_jax.presets.long_tasks import ANSWER, answer_file, log_tasks
from swe17_jax.presets.scripted import demonstrate
from swe17_jax.progress import say
from swe17_jax.run.preset_type import Preset, SmallModel
from swe17_jax.sandbox.workspace import Workspace
from swe17_jax.tokenizer.text import Tokenizer

SETTINGS = {
    "model": "",
    "steps": 50,
    "optimizer.learning_rate": 0.001,
    "train.groups_per_step": 16,
    "rollout.eval_every": 25,
    "rollout.eval_samples": 2,
    "length.penalty": "alternating",
    "agent.max_turns": 10,
    "agent.context": 88,
    "agent.max_tokens": 10,
    "agent.observation_tokens": 6,
    "agent.summary_tokens": 5,
}
WARM_START_STEPS = 800

_END = "End of the log."
_KEPT_ENTRIES = 2


class LogReader(Environment):
    """The preset's tools. There is no shell and no edit, so no note can be left and no page read twice."""

    tools = ("read", "answer")

    def __init__(self, task: Task, workspace: Workspace) -> None:
        super().__init__(task, workspace)
        self._pages = [text for path, text in sorted(task.files.items()) if path != ANSWER]

    @classmethod
    def prompt(cls, task: Task) -> str:
        """The task's prompt, with nothing added."""
        return task.prompt

    def read(self) -> str:
        """Shows the next page of the log."""
        if not self._pages:
            raise ToolError(_END)
        return self._pages.pop(0) + ("" if self._pages else _END)

    def answer(self, values: str) -> str:
        """Ends your work."""
        self.workspace.write(ANSWER, answer_file(values.strip()))
        return self.submit()


def demonstrator(context: str, rng: np.random.Generator) -> str:
    """Knows the format and can look a value up, but summarises with no regard to what was asked."""
    seen = dict(re.findall(r"([A-Z]=)([a-z]\d;)", context))
    if ASK_FOR_SUMMARY in context:
        return "".join(key + seen[key] for key in rng.permutation(sorted(seen))[:_KEPT_ENTRIES])
    if _END not in context:
        return "```read\n```"
    values = (
        key + seen.get(key, f"{key[0].lower()}{rng.integers(10)};")
        for key in re.findall(r"([A-Z]=)\?", context)
    )
    return f"```answer\n{''.join(values)}\n```"


def model_files() -> dict[str, bytes]:
    """The model's config, and a tokenizer fitted to the logs."""
    phrases = [fenced_manual(tools_of(LogReader)), ASK_FOR_SUMMARY, BEFORE_SUMMARY, _END, "user", "assistant"]
    texts = phrases + [task.prompt + task.files["log/0"] for task in log_tasks()[0]]
    # A token for each key, value and line of fixed text keeps a context near a hundred tokens.
    return small_model.model_files(texts, vocab_size=832, pieces=r"[A-Z]=|\?;|[a-z]\d;|\n+")


def warm_start(files: dict[str, bytes], seed: int, devices: DeviceConfig) -> Params:
    """Trains a model that can use the tools, but whose summaries keep entries at random."""
    say("Warm-starting a small model on demonstrations whose summaries keep entries at random")
    # The preset's own limits, whatever the run's are, so that ablations start alike.
    limits = override(RunConfig(), {"preset": "long", **SETTINGS}).agent
    chat = ToolChat(Tokenizer(files), LogReader)
    examples = demonstrate(limits, chat, demonstrator, log_tasks()[0])
    return small_model.teach(files, examples, WARM_START_STEPS, 32, seed, devices)


PRESET = Preset(
    settings=SETTINGS,
    training_tasks=lambda sandbox: log_tasks()[0],
    held_out_tasks=lambda sandbox: log_tasks()[1],
    model=SmallModel(model_files, warm_start),
    tools=LogReader,
)
