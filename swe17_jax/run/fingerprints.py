"""What a run remembers of the user's task files and code, so that it notices when they change."""

import dataclasses
import json

import numpy as np

from swe17_jax.config import RunConfig
from swe17_jax.errors import require
from swe17_jax.recipe.objective import Objective
from swe17_jax.run.load import FILE_BYTES
from swe17_jax.run.plugin import class_name, load_objective, plugin_digest, probe
from swe17_jax.store import documents
from swe17_jax.tasks.files import dump_tasks
from swe17_jax.tasks.mixture import count_sources, is_present, load_mixture, shares_of


def of_objects(objects: dict[str, bytes]) -> dict[str, str]:
    """Hashes of the files that a run stores, by key. One too large to be read back is refused."""
    for key, data in objects.items():
        require(len(data) <= FILE_BYTES, f"{key} would be larger than the limit of {FILE_BYTES:,} bytes")
    return {key: documents.content_hash(data) for key, data in objects.items()}


def of_task_files(flag: str, value: str) -> dict[str, str]:
    """Hashes of a flag's tasks. The rows' extra fields have their own, which the earliest runs lack."""
    if not value:
        return {flag: ""}
    tasks = load_mixture(flag, value, weighted=flag == "tasks")
    standard = dump_tasks(dataclasses.replace(task, extra={}) for task in tasks)
    if shares := shares_of(flag, value):
        standard += json.dumps([count_sources(tasks), shares]).encode()
    extra = json.dumps([task.extra for task in tasks]).encode()
    return {flag: documents.content_hash(standard), f"{flag}_extra": documents.content_hash(extra)}


def has_other_tasks(fingerprints: dict[str, str], flag: str, old: str, new: str) -> bool:
    """Whether a flag's value `new` gives other tasks or weights than a run began with, as `old`.

    Task files may move, and are compared by content. They may also go, since the run has its own copy.
    """
    if new == old and not is_present(new):
        return False
    return any(fingerprints.get(key, value) != value for key, value in of_task_files(flag, new).items())


def of_plugin(plugin: str) -> dict[str, str]:
    """A plug-in's class name and the hash of its source.

    The path is left out, so that a bucket cannot make a host import code.
    """
    if not plugin:
        return {"plugin": ""}
    return {"plugin": class_name(plugin), "plugin_source": plugin_digest(plugin)}


def of_harness(command: str) -> dict[str, str]:
    """A hash of a harness's command, which could hold a secret, and which no bucket may choose."""
    return {"harness": documents.content_hash(command.encode(errors="replace"))} if command else {}


def of_objective(name: str, objective: Objective) -> dict[str, str]:
    """An objective's class name, and its results on a fixed test input."""
    if not name:
        return {"objective": ""}
    kind, methods = type(objective), ("advantages", "loss", "episode_loss")
    require(
        kind is Objective
        or any(getattr(kind, method) is not getattr(Objective, method) for method in methods),
        f"--objective={name} would change nothing: it overrides none of {', '.join(methods)}",
    )
    return {"objective": class_name(name), "objective_probe": json.dumps(probe(objective).tolist())}


def check_objective(fingerprints: dict[str, str], config: RunConfig) -> Objective:
    """Returns this process's objective, after checking that it is the one that the run began with."""
    name, began = fingerprints.get("objective", ""), f"the run in {config.run_dir} began with"
    fix = f"give --objective=FILE.py:{name}" if name else "give no --objective"
    require(name == class_name(config.objective), f"{began} another objective; {fix}")
    objective = load_objective(config.objective, config.loss)
    if name:
        now, then = probe(objective), json.loads(fingerprints["objective_probe"])
        require(
            len(now) == len(then) and np.allclose(now, then, 1e-4, 1e-6),
            f"{began} a {name} that computed something else; choose another --run_dir",
        )
    return objective


def check_plugin(fingerprints: dict[str, str], config: RunConfig) -> None:
    """Refuses a plug-in whose code has changed, since that would mix two rewards in one run."""
    if config.plugin and "plugin_source" in fingerprints:
        require(
            plugin_digest(config.plugin) == fingerprints["plugin_source"],
            f"the code of --plugin={config.plugin} is not what the run in {config.run_dir} has used so far. "
            "Put it back or choose another --run_dir. If you mean it, give the trainer --plugin_changed",
        )


def check_harness(fingerprints: dict[str, str], config: RunConfig) -> None:
    """Refuses a command that is not the run's, since that would mix two agents in one run."""
    if config.harness and "harness" in fingerprints:
        require(
            of_harness(config.harness)["harness"] == fingerprints["harness"],
            f"--harness is not the command that the run in {config.run_dir} has used so far. "
            "Give that one or choose another --run_dir. If you mean it, give the trainer --plugin_changed",
        )
