"""Creates a run in its store, or opens the one there. Bad input is refused before anything is written."""

import dataclasses
import functools
import json
import os
import uuid
from collections.abc import Callable

from swe17_jax.agent.chat import Chat
from swe17_jax.agent.limits import fit
from swe17_jax.config import RunConfig
from swe17_jax.distributed import world
from swe17_jax.errors import require
from swe17_jax.model.hf import hub
from swe17_jax.model.transformer import Params
from swe17_jax.options import override
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.records import Task
from swe17_jax.run.builtin import MODELS, environment
from swe17_jax.run.devices import mesh_for
from swe17_jax.run.plugin import class_name, load_objective, plugin_digest, probe
from swe17_jax.run.stored import (
    FILE_BYTES,
    StoredRun,
    check_objective,
    check_plugin,
    read_stored,
    shared_settings,
    stored_config,
)
from swe17_jax.run.task_sets import choose_tasks, drop_unsolvable, require_solvable
from swe17_jax.run.warm_start import warm_start
from swe17_jax.sandbox import check_sandbox
from swe17_jax.store import documents, layout
from swe17_jax.store.ledger import count_steps
from swe17_jax.store.results import RunRecord
from swe17_jax.tasks.files import dump_tasks, load_tasks
from swe17_jax.tokenizer.text import Tokenizer
from swe17_jax.train.qk_clip import check_clippable
from swe17_jax.train.recovery import repair_newest

# These do not change what is learned, so a resumed run may change them. Task files are compared by content.
_CHANGEABLE = (
    *("steps", "tasks", "eval_tasks", "engine.", "rollout.eval_every"),
    *("devices.data_parallel", "devices.expert_parallel", "devices.tensor_parallel"),
    *("sync.codec", "sync.snapshot_every", "sync.keep_snapshots", "sync.silence_s", "train.prune"),
    "rollout.min_draw",
    *("optimizer.microbatch_tokens", "optimizer.remat", "train.checkpoint_every", "train.patience"),
)


def create_or_open(store: Store, config: RunConfig) -> tuple[StoredRun, Callable[[], Params]]:
    """Also returns how to get the initial weights, which only a run without a checkpoint needs."""
    if os.path.isdir(os.path.expanduser(config.model)):
        config = override(config, {"model": os.path.abspath(os.path.expanduser(config.model))})
    loaded: list[Params] = []

    def prepare() -> None:
        if record := documents.read(store, layout.RUN, RunRecord):
            _update(store, record, config)
        else:
            loaded.append(_create(store, config))

    if world.rank():
        say("Waiting for process 0 to open the run")
    world.from_leader(prepare, None)
    run = dataclasses.replace(read_stored(store, config.run_dir), config=config)
    return run, loaded.pop if loaded else functools.partial(_initial_params, config, run.files, run.tasks)


def _initial_params(config: RunConfig, files: dict[str, bytes], tasks: list[Task]) -> Params:
    if config.warm_start.tasks:
        return warm_start(config, files, tasks)
    if config.model:
        return hub.fetch_params(config.model, hub.config_of(files))
    return MODELS[config.preset].warm_start(files, config.seed, config.devices)


def _fingerprints(flag: str, path: str) -> dict[str, str]:
    """Of a task file. Its extra fields have their own, which a run that never read them lacks."""
    if not path:
        return {flag: ""}
    tasks = load_tasks(path)
    standard = dump_tasks(dataclasses.replace(task, extra={}) for task in tasks)
    extra = json.dumps([task.extra for task in tasks]).encode()
    return {flag: documents.content_hash(standard), f"{flag}_extra": documents.content_hash(extra)}


def _create(store: Store, config: RunConfig) -> Params:
    kind = environment(config)
    objective = load_objective(config.objective, config.loss)
    tasks, eval_tasks = choose_tasks(config)
    if config.tasks or config.eval_tasks:
        check_sandbox(config.sandbox, tasks + eval_tasks)
    files = hub.read_files(config.model) if config.model else MODELS[config.preset].files()
    model = hub.config_of(files)
    mesh_for(model, config.devices)
    check_clippable(model, config.optimizer.qk_clip)
    chat = Chat.of(Tokenizer(files), kind, config.agent)
    limits = fit(config.agent, chat, tasks + eval_tasks, model.max_positions)
    if config.tasks:
        require_solvable(tasks, config.sandbox)
    if config.tasks or config.eval_tasks:
        eval_tasks = drop_unsolvable(eval_tasks, config.sandbox, "held-out")
    objects = {layout.model_file(name): data for name, data in files.items()}
    objects |= {layout.TRAIN_TASKS: dump_tasks(tasks), layout.EVAL_TASKS: dump_tasks(eval_tasks)}
    for key, data in objects.items():
        require(len(data) <= FILE_BYTES, f"{key} would be larger than the limit of {FILE_BYTES:,} bytes")
        vacant = store.get(key, FILE_BYTES) in (None, data)
        require(vacant, f"{store.url(key)} is in the way; choose another --run_dir")
    for folder in (layout.TRAINERS, layout.CHECKPOINTS):
        require(
            not store.list(folder),
            f"{store.url(folder)} is there without a run.json; choose another --run_dir",
        )
    fingerprints = {key: documents.content_hash(data) for key, data in objects.items()}
    fingerprints |= _fingerprints("tasks", config.tasks) | _fingerprints("eval_tasks", config.eval_tasks)
    fingerprints |= {"plugin": class_name(config.plugin), "objective": class_name(config.objective)}
    if config.plugin:
        fingerprints["plugin_source"] = plugin_digest(config.plugin)
    if config.objective:
        fingerprints["objective_probe"] = json.dumps(probe(objective).tolist())
    record = RunRecord(
        shared_settings(config), fingerprints, limits.context, limits.max_tokens, uuid.uuid4().hex
    )

    params = _initial_params(config, files, tasks)
    # run.json goes last, so that it never names what is not there.
    for key, data in (objects | {layout.RUN: documents.encode(record)}).items():
        ours = store.create(key, data) or store.get(key, FILE_BYTES) == data
        require(ours, f"another process has just started a different run in {config.run_dir}")
    return params


def _update(store: Store, record: RunRecord, config: RunConfig) -> None:
    check_objective(record.fingerprints, config)
    old, new = shared_settings(stored_config(record, config.run_dir)), shared_settings(config)
    conflicts = [
        f"--{name} is {old[name]!r} there and {value!r} here"
        for name, value in new.items()
        if value != old[name] and not name.startswith(_CHANGEABLE)
    ]
    for name in ("tasks", "eval_tasks"):
        gone = new[name] == old[name] and not os.path.exists(new[name])  # the run has its own copy
        found = {} if gone else _fingerprints(name, new[name])
        if any(record.fingerprints.get(key, value) != value for key, value in found.items()):
            conflicts.append(f"--{name} holds other tasks than the run began with")
    require(
        not conflicts,
        f"the run in {config.run_dir} has a conflicting config: {'; '.join(conflicts[:4])}. "
        "Resume it with the same flags, or choose another --run_dir",
    )
    mesh_for(hub.config_of(read_stored(store, config.run_dir).files), config.devices)
    taken = count_steps(store)
    require(
        config.steps >= taken, f"--steps is {config.steps}, but the run in {config.run_dir} has taken {taken}"
    )
    updated = dataclasses.replace(record, config=new, fingerprints=_with_plugin(record.fingerprints, config))
    repair_newest(store)
    if updated != record:
        store.put(layout.RUN, documents.encode(updated))


def _with_plugin(fingerprints: dict[str, str], config: RunConfig) -> dict[str, str]:
    """A trainer alone needs no plug-in. One that is given must be the run's, unless the change is meant."""
    if not config.plugin:
        return fingerprints
    new = {"plugin": class_name(config.plugin), "plugin_source": plugin_digest(config.plugin)}
    known = {"plugin_source": new["plugin_source"] if fingerprints.get("plugin") else ""} | fingerprints
    if not config.plugin_changed:
        check_plugin(known, config)
        # A run that has no hash yet takes this one. Another class is refused by name, when it is to play.
        return known if fingerprints.get("plugin") == new["plugin"] else fingerprints
    if known | new != known:
        say("The plug-in has changed: rewards and evaluations from here on may not compare with earlier ones")
    return fingerprints | new
