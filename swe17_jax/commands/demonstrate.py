"""`tasks demonstrate`: writes a script's episodes to a file, for `sft`."""

import dataclasses
import json
from typing import Any

from swe17_jax.agent.config import AgentConfig
from swe17_jax.config import MISTAKE_HELP, MISTAKE_RATE, PLUGIN_HELP, PRESET_HELP, PRETRAINED_PRESETS
from swe17_jax.curation import pipeline
from swe17_jax.curation.demonstrations import demonstrate
from swe17_jax.errors import require
from swe17_jax.model.hf import hub
from swe17_jax.options import option, section
from swe17_jax.presets import with_preset
from swe17_jax.run.plugin import environment_for
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.store.outputs import check_output, write_whole
from swe17_jax.tasks.files import hold_out, load_tasks
from swe17_jax.tokenizer.text import Tokenizer


@dataclasses.dataclass(frozen=True)
class DemonstrateConfig:
    """The flags of `swe17 tasks demonstrate`."""

    tasks: str = option("", "The task file to read.")
    out: str = option("", "The episodes file to write, gzipped if its name ends in .gz.")
    model: str = option("", "A hub id or a folder. Its tokenizer decides when a context is full.")
    preset: str = option("default", PRESET_HELP, choices=PRETRAINED_PRESETS)
    hold_out: bool = option(True, "Skip the fifth of the tasks that `run --tasks` evaluates on.")
    mistake_rate: float = option(MISTAKE_RATE, MISTAKE_HELP)
    seed: int = option(0, "Chooses the mistakes.")
    plugin: str = option("", PLUGIN_HELP)
    agent: AgentConfig = section(AgentConfig)
    sandbox: SandboxConfig = section(SandboxConfig)

    def __post_init__(self) -> None:
        require(0 <= self.mistake_rate <= 1, "--mistake_rate must be from 0 to 1")


def defaults(given: dict[str, Any]) -> DemonstrateConfig:
    """The settings of the preset among the flags given."""
    return with_preset(DemonstrateConfig(), given)


def write_demonstrations(config: DemonstrateConfig) -> None:
    """Has the script play the tasks, and writes its episodes to --out."""
    for name in ("tasks", "model"):
        require(getattr(config, name), f"--{name} is missing")
    check_output(config.out, config.tasks)
    tasks = given = load_tasks(config.tasks)
    if config.hold_out:
        families = {task.family or task.id for task in tasks}
        require(len(families) > 1, "tasks of one family cannot be held out; give --hold_out=false")
        tasks, _ = hold_out(tasks)
    tokenizer = Tokenizer(hub.read_files(config.model))
    environment = environment_for(config.plugin, config.agent)
    journal = pipeline.open_journal(config.out, ("demonstrate", config, tokenizer.digest))
    rows = demonstrate(
        tasks, tokenizer, environment, config.agent, config.sandbox, journal, config.mistake_rate, config.seed
    )
    write_whole(config.out, "".join(json.dumps(row) + "\n" for row in rows).encode())
    journal.remove()
    skipped = f"; {len(given) - len(tasks)} more are held out" if config.hold_out else ""
    print(f"Wrote demonstrations of {len(rows)} of {len(tasks)} tasks to {config.out}{skipped}")
