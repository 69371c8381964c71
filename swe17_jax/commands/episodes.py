"""`swe17 episodes`: prints the episodes that a step took."""

import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any

from swe17_jax.agent.trajectories import as_row
from swe17_jax.commands.flags import parse
from swe17_jax.errors import require
from swe17_jax.options import option
from swe17_jax.report.episodes import transcript
from swe17_jax.report.step_episodes import episodes_of, groups_of
from swe17_jax.run.load import read_model_files
from swe17_jax.store.backends import RUN_DIR_HELP, open_store
from swe17_jax.store.ledger import count_steps
from swe17_jax.store.results import read_run
from swe17_jax.tokenizer.text import Tokenizer


@dataclasses.dataclass(frozen=True)
class EpisodesConfig:
    """The flags of `swe17 episodes`."""

    run_dir: str = option("", RUN_DIR_HELP)
    step: int = option(0, "The step whose groups to show, trained on or dropped. 0: the latest, if any.")
    task: str = option("", "Only this task's episodes.")
    count: int = option(1, "Episodes to show. 0: all of the step's, which is the default with --json.")
    list: bool = option(False, "A line for each of the step's episodes, without their text.")
    json: bool = option(False, "Print JSON Lines, a row an episode, which `sft` reads.")

    def __post_init__(self) -> None:
        require(self.step >= 0 and self.count >= 0, "step and count must be at least 0")
        require(not (self.list and self.json), "--list and --json exclude each other")


def read_episodes(config: EpisodesConfig) -> Iterator[str]:
    """Yields the text to print."""
    store = open_store(config.run_dir)
    record = read_run(store)
    tokenizer, steps = Tokenizer(read_model_files(store, record)), count_steps(store)
    step = config.step or steps
    require(step <= steps, f"the run in {config.run_dir} has taken {steps} steps")
    found = (e for group in groups_of(store, step) for e in episodes_of(store, step, *group, config.task))
    shown = False
    for title, task_id, episode in itertools.islice(found, None if config.list else config.count or None):
        shown = True
        if config.json:
            require(
                episode.messages or not episode.segments,
                f"step {step} was stored as tokens alone; read it without --json",
            )
            yield json.dumps(as_row(task_id, episode, record.config.get("agent.thinking", False)))
        else:
            yield from [title] if config.list else [title, *transcript(episode, tokenizer), ""]
    require(shown, f"step {step} has no group" + (f" of the task {config.task!r}" if config.task else " yet"))


def _defaults(given: dict[str, Any]) -> EpisodesConfig:
    return EpisodesConfig(count=0) if given.get("json") else EpisodesConfig()


def main(title: str, argv: list[str]) -> None:
    """Runs the command."""
    for text in read_episodes(parse(title, argv, EpisodesConfig(), _defaults)):
        print(text)
