"""Creates a run in its store. Bad input is refused before anything is written."""

import dataclasses
import functools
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
from swe17_jax.run.devices import mesh_for
from swe17_jax.run.fingerprints import of_harness, of_objective, of_objects, of_plugin, of_task_files
from swe17_jax.run.fork import create_fork
from swe17_jax.run.fork_point import ForkPoint
from swe17_jax.run.load import FILE_BYTES, StoredRun, read_stored, shared_settings
from swe17_jax.run.plugin import load_objective
from swe17_jax.run.preset_type import Preset
from swe17_jax.run.resume import resume
from swe17_jax.run.task_sets import choose_tasks, drop_unsolvable, require_solvable, store_tasks
from swe17_jax.run.teacher import teacher_objects
from swe17_jax.run.warm_start import warm_start
from swe17_jax.sandbox import check_sandbox
from swe17_jax.store import documents, layout
from swe17_jax.store.results import RunRecord
from swe17_jax.tasks.mixture import shares_of
from swe17_jax.tokenizer.text import Tokenizer
from swe17_jax.train.qk_clip import check_clippable


def create_or_resume(
    store: Store, config: RunConfig, preset: Preset, plays: bool = False
) -> tuple[StoredRun, Callable[[], Params]]:
    """Returns the run, and a function that gives its initial weights, for a run with no checkpoint.

    `plays` says that this process will be a host too.
    """
    for flag, model in {"model": config.model, "loss.teacher": config.loss.teacher}.items():
        if os.path.isdir(os.path.expanduser(model)):
            config = override(config, {flag: os.path.abspath(os.path.expanduser(model))})
    loaded: list[Params] = []

    def prepare() -> None:
        record = documents.read(store, layout.RUN, RunRecord)
        if config.fork:
            ForkPoint.parse(config.fork).check_destination(config.run_dir, record)
        if record:
            resume(store, record, config)
        elif config.fork:
            create_fork(store, config, preset, plays)
        else:
            loaded.append(_create(store, config, preset))

    if world.rank():
        say("Waiting for process 0 to open the run")
    world.from_leader(prepare, None)
    run = read_stored(store, config.run_dir)
    config = override(config, {"loss.kind": run.config.loss.kind})  # see `resume`
    run = dataclasses.replace(run, config=config)
    return run, loaded.pop if loaded else functools.partial(
        _initial_params, config, preset, run.files, run.tasks
    )


def _initial_params(config: RunConfig, preset: Preset, files: dict[str, bytes], tasks: list[Task]) -> Params:
    if config.warm_start.tasks:
        return warm_start(config, files, tasks)
    if config.model:
        return hub.fetch_params(config.model, hub.config_of(files))
    assert preset.model
    if config.harness and preset.model.warm_start_for_harness:
        return preset.model.warm_start_for_harness(files, config.seed, config.devices)
    return preset.model.warm_start(files, config.seed, config.devices)


def _create(store: Store, config: RunConfig, preset: Preset) -> Params:
    require(
        store.get(layout.FORKING) is None,
        f"{config.run_dir} holds an unfinished fork; give its --fork again, or choose another --run_dir",
    )
    config.require_effect(shared_settings(config))
    kind = preset.environment(config)
    objective = load_objective(config.objective, config.loss)
    tasks, eval_tasks = choose_tasks(config, preset)
    if config.tasks or config.eval_tasks:
        check_sandbox(config.sandbox, tasks + eval_tasks)
    files = preset.model.files() if preset.model and not config.model else hub.read_files(config.model)
    model = hub.config_of(files).with_lora(config.lora)
    mesh_for(model, config.devices)
    check_clippable(model, config.optimizer.qk_clip)
    chat = Chat.of(Tokenizer(files), kind, config.agent)
    limits = fit(config.agent, chat, tasks + eval_tasks, model.max_positions, config.harness)
    if config.tasks:
        require_solvable(tasks, config.sandbox)
    if config.tasks or config.eval_tasks:
        eval_tasks = drop_unsolvable(eval_tasks, config.sandbox, "held-out")
    objects = {layout.model_file(name): data for name, data in files.items()}
    task_files, sources = store_tasks(tasks, eval_tasks)
    objects |= task_files
    objects |= teacher_objects(config, files, limits.context)
    fingerprints = of_objects(objects)
    for key, data in objects.items():
        vacant = store.get(key, FILE_BYTES) in (None, data)
        require(vacant, f"{store.url(key)} is in the way; choose another --run_dir")
    for folder in (layout.TRAINERS, layout.CHECKPOINTS):
        require(
            not store.list(folder),
            f"{store.url(folder)} is there without a run.json; choose another --run_dir",
        )
    fingerprints |= of_task_files("tasks", config.tasks) | of_task_files("eval_tasks", config.eval_tasks)
    fingerprints |= of_plugin(config.plugin) | of_objective(config.objective, objective)
    fingerprints |= of_harness(config.harness)
    record = RunRecord(
        shared_settings(config),
        fingerprints,
        limits.context,
        limits.max_tokens,
        uuid.uuid4().hex,
        sources=sources,
        shares=shares_of("tasks", config.tasks),
    )

    params = _initial_params(config, preset, files, tasks)
    # run.json goes last, so that it never names what is not there.
    for key, data in (objects | {layout.RUN: documents.encode(record)}).items():
        ours = store.create(key, data) or store.get(key, FILE_BYTES) == data
        require(ours, f"another process has just started a different run in {config.run_dir}")
    return params
