"""What a run keeps in its store besides weights, and which settings it never keeps."""

import dataclasses
import json
from typing import Any

import numpy as np

from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.config import RunConfig, preset
from swe17_jax.errors import InputError, require
from swe17_jax.model.hf import hub
from swe17_jax.options import flatten, override
from swe17_jax.protocols import Store
from swe17_jax.recipe.objective import Objective
from swe17_jax.records import Task
from swe17_jax.run.builtin import environment
from swe17_jax.run.plugin import class_name, load_objective, plugin_digest, probe
from swe17_jax.store import documents, layout
from swe17_jax.store.results import RunRecord, read_run
from swe17_jax.tasks.files import parse_tasks
from swe17_jax.tokenizer.text import Tokenizer

# Each start has its own. The store never decides where code runs, or where a key is sent.
_LOCAL = (
    *("run_dir", "plugin", "plugin_changed", "objective", "sandbox.", "sync.poll_s", "world.", "profile."),
    *("engine.kind", "engine.servers", "engine.compare", "engine.timeout_s", "engine.patience_s"),
)
FILE_BYTES = 1 << 30  # of a task file, or one of the model's small files


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """All that either role needs besides weights."""

    config: RunConfig
    limits: AgentConfig
    files: dict[str, bytes]
    tasks: list[Task]
    eval_tasks: list[Task]
    id: str
    fingerprints: dict[str, str]

    def chat(self) -> Chat:
        """With this process's own plug-in."""
        plugin = self.fingerprints.get("plugin", "")
        require(
            plugin in ("", class_name(self.config.plugin)),
            f"the run in {self.config.run_dir} is played with a plug-in; give --plugin=FILE.py:{plugin}",
        )
        return Chat.of(Tokenizer(self.files), environment(self.config), self.config.agent)


def check_objective(fingerprints: dict[str, str], config: RunConfig) -> Objective:
    """This process's own, if it is the one that the run began with."""
    name, began = fingerprints.get("objective", ""), f"the run in {config.run_dir} began with"
    fix = f"give --objective=FILE.py:{name}" if name else "give no --objective"
    require(name == class_name(config.objective), f"{began} another objective; {fix}")
    objective = load_objective(config.objective, config.loss)
    require(
        not name or np.allclose(probe(objective), json.loads(fingerprints["objective_probe"]), 1e-4, 1e-6),
        f"{began} a {name} that computed something else; choose another --run_dir",
    )
    return objective


def check_plugin(fingerprints: dict[str, str], config: RunConfig) -> None:
    """Other code under the same name would mix two rewards in one run."""
    if config.plugin and "plugin_source" in fingerprints:
        require(
            plugin_digest(config.plugin) == fingerprints["plugin_source"],
            f"the code of --plugin={config.plugin} is not what the run in {config.run_dir} has used so far. "
            "Put it back or choose another --run_dir. If you mean it, give the trainer --plugin_changed",
        )


def _read_file(store: Store, record: RunRecord, key: str) -> bytes:
    data = documents.need(store, key, FILE_BYTES)
    intact = documents.content_hash(data) == record.fingerprints.get(key)
    require(intact, f"{store.url(key)} has changed since the run began")
    return data


def read_model_files(store: Store, record: RunRecord) -> dict[str, bytes]:
    keys = {name: layout.model_file(name) for name in hub.MODEL_FILES}
    return {name: _read_file(store, record, key) for name, key in keys.items() if key in record.fingerprints}


def read_stored(store: Store, run_dir: str) -> StoredRun:
    record = read_run(store)
    files = read_model_files(store, record)
    tasks, eval_tasks = (
        parse_tasks(_read_file(store, record, key), store.url(key))
        for key in (layout.TRAIN_TASKS, layout.EVAL_TASKS)
    )
    config = stored_config(record, run_dir)
    limits = config.agent.within(record.context, record.max_tokens)
    return StoredRun(config, limits, files, tasks, eval_tasks, record.id, record.fingerprints)


def stored_config(record: RunRecord, run_dir: str) -> RunConfig:
    # Whatever the record says of local settings is ignored: it could name the unisolated sandbox.
    shared = {name: value for name, value in record.config.items() if not name.startswith(_LOCAL)}
    try:
        return override(preset(str(shared.get("preset"))), shared | {"run_dir": run_dir})
    except InputError as error:
        raise InputError(
            f"the {layout.RUN} in {run_dir} is damaged, or from a later swe17: {error}"
        ) from None


def shared_settings(config: RunConfig) -> dict[str, Any]:
    return {name: value for name, value in flatten(config).items() if not name.startswith(_LOCAL)}
