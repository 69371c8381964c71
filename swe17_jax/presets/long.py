"""The long preset: its tools, and a warm start whose summaries keep entries of the log at random."""

import re

import numpy as np

from swe17_jax.agent import Environment, Task, ToolError
from swe17_jax.agent.chat import ToolChat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.messages import ASK_FOR_SUMMARY, BEFORE_SUMMARY
from swe17_jax.agent.tool_calls import fenced_manual
from swe17_jax.agent.tools import tools_of
from swe17_jax.config import preset
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.model.transformer import Params
from swe17_jax.presets import small_model
from swe17_jax.presets.long_tasks import ANSWER, answer_file, log_tasks
from swe17_jax.presets.scripted import demonstrate
from swe17_jax.progress import say
from swe17_jax.sandbox.workspace import Workspace
from swe17_jax.tokenizer.text import Tokenizer

WARM_START_STEPS = 800

_END = "End of the log."
_KEPT_ENTRIES = 2


class LogReader(Environment):
    """There is no shell and no edit, so no note can be left, and no page read twice."""

    tools = ("read", "answer")

    def __init__(self, task: Task, workspace: Workspace) -> None:
        super().__init__(task, workspace)
        self._pages = [text for path, text in sorted(task.files.items()) if path != ANSWER]

    @classmethod
    def prompt(cls, task: Task) -> str:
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
    phrases = [fenced_manual(tools_of(LogReader)), ASK_FOR_SUMMARY, BEFORE_SUMMARY, _END, "user", "assistant"]
    texts = phrases + [task.prompt + task.files["log/0"] for task in log_tasks()[0]]
    # A token for each key, value and line of fixed text keeps a context near a hundred tokens.
    return small_model.model_files(texts, vocab_size=832, pieces=r"[A-Z]=|\?;|[a-z]\d;|\n+")


def warm_start(files: dict[str, bytes], seed: int, devices: DeviceConfig) -> Params:
    say("Warm-starting a small model on demonstrations whose summaries keep entries at random")
    limits: AgentConfig = preset("long").agent  # whatever the run's, so that ablations start alike
    chat = ToolChat(Tokenizer(files), LogReader)
    examples = demonstrate(limits, chat, demonstrator, log_tasks()[0])
    return small_model.teach(files, examples, WARM_START_STEPS, 32, seed, devices)
