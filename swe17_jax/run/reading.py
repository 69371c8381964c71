"""The episodes that a step took, to read."""

import dataclasses
import itertools
import json
from collections.abc import Iterator

from swe17_jax.agent.trajectories import as_row
from swe17_jax.errors import require
from swe17_jax.options import option
from swe17_jax.protocols import Store
from swe17_jax.records import Episode
from swe17_jax.report.episodes import headline, plain, transcript
from swe17_jax.run.stored import read_model_files
from swe17_jax.store import documents, layout
from swe17_jax.store.backends import RUN_DIR_HELP, open_store
from swe17_jax.store.groups import GROUP_BYTES, decode_group
from swe17_jax.store.ledger import count_steps, read_entry
from swe17_jax.store.results import read_run
from swe17_jax.tokenizer.text import Tokenizer
from swe17_jax.train.intake import INVALID, TRAINED


@dataclasses.dataclass(frozen=True)
class EpisodesConfig:
    run_dir: str = option("", RUN_DIR_HELP)
    step: int = option(0, "The step whose groups to show, trained on or dropped. 0: the latest, if any.")
    task: str = option("", "Only this task's episodes.")
    count: int = option(1, "Episodes to show. 0: all of the step's, which is the default with --json.")
    list: bool = option(False, "A line for each of the step's episodes, without their text.")
    json: bool = option(False, "Print JSON Lines, a row an episode, which `sft` reads.")

    def __post_init__(self) -> None:
        require(self.step >= 0 and self.count >= 0, "step and count must be at least 0")
        require(not (self.list and self.json), "--list and --json exclude each other")


def groups_of(store: Store, step: int) -> list[tuple[str, str, list[float]]]:
    """Each one's key, what became of it, and the rewards that it was trained with."""
    if step == 0:  # a run that gets no signal never takes a step, and that is when episodes are most wanted
        return [(key, "not trained on", []) for key in store.list(layout.GROUPS) if layout.is_group(key)]
    entry = read_entry(store, step)
    trained = [(group.key, TRAINED, group.rewards) for group in entry.trained]
    return trained + [(group.key, group.reason, []) for group in entry.dropped if group.reason != INVALID]


def episodes_of(
    store: Store, step: int, key: str, verdict: str, rewards: list[float], task: str = ""
) -> Iterator[tuple[str, str, Episode]]:
    """Of one of `groups_of`, each with its title and its task's id."""
    group = decode_group(documents.need(store, key, GROUP_BYTES), store.url(key))
    remaining = iter(rewards)
    for number, episode in enumerate(group.episodes if task in ("", group.task_id) else (), 1):
        reward = None if episode.score is None else next(remaining, None)
        name = plain(f"Step {step}, task {group.task_id!r} ({verdict}), episode {number}")
        yield f"{name}: {headline(episode, reward)}", group.task_id, episode


def read_episodes(config: EpisodesConfig) -> Iterator[str]:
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
            require(episode.messages, f"step {step} was stored as tokens alone; read it without --json")
            yield json.dumps(as_row(task_id, episode, record.config.get("agent.thinking", False)))
        else:
            yield from [title] if config.list else [title, *transcript(episode, tokenizer), ""]
    require(shown, f"step {step} has no group" + (f" of the task {config.task!r}" if config.task else " yet"))
