"""Makes a new run from another's checkpoint. Bad input is refused before anything is written."""

import dataclasses
import uuid

from swe17_jax.agent.limits import fit
from swe17_jax.config import RunConfig
from swe17_jax.errors import require
from swe17_jax.options import flatten
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.run.devices import mesh_for
from swe17_jax.run.fingerprints import (
    has_other_tasks,
    of_harness,
    of_objective,
    of_objects,
    of_plugin,
    of_task_files,
)
from swe17_jax.run.fork_history import choose_inheritance, copy_history
from swe17_jax.run.fork_point import ForkPoint
from swe17_jax.run.load import StoredRun, read_stored, shared_settings
from swe17_jax.run.plugin import load_objective
from swe17_jax.run.preset_type import Preset
from swe17_jax.run.task_sets import choose_tasks, drop_unsolvable, require_solvable, store_tasks
from swe17_jax.run.teacher import check_teacher, teacher_objects
from swe17_jax.sandbox import check_sandbox
from swe17_jax.store import documents, layout
from swe17_jax.store.results import RunRecord
from swe17_jax.tasks.mixture import shares_of
from swe17_jax.train.qk_clip import check_clippable

# These decide what a checkpoint's arrays are, or how version 0 was made. A dot stands for a whole section.
_KEPT = ("preset", "model", "warm_start.", "lora.", "optimizer.name")
# These decide the value of a length budget. In lockstep, seconds cost nothing.
_BUDGETED = ("length.percentile", "length.token_cost", "length.turn_cost", "length.second_cost", "lockstep")
_PLAYERS = ("plugin", "plugin_source", "harness")  # the fingerprints of the code that plays an episode


def create_fork(store: Store, config: RunConfig, preset: Preset, plays: bool) -> None:
    """Stores the fork that `config` describes. If this process `plays`, it must have what that takes."""
    point = ForkPoint.parse(config.fork)
    source, record = point.open()
    parent = read_stored(source, point.parent)
    old, new = flatten(parent.config), shared_settings(config)
    changed = {name for name in new if new[name] != old[name]}
    refused = [
        f"--{n} is {old[n]!r} there and {new[n]!r} here" for n in sorted(changed) if n.startswith(_KEPT)
    ]
    require(not refused, f"a fork cannot change these flags of {point.parent}: {'; '.join(refused)}")
    config.require_effect(changed)
    step = point.checkpoint(source).step
    require(config.steps >= step, f"--steps is {config.steps}, but a fork counts on from step {step}")

    run = dataclasses.replace(parent, config=config, fingerprints=_with_code(parent, config))
    if plays:
        run.chat(preset)
    mesh_for(run.model, config.devices)
    check_clippable(run.model, config.optimizer.qk_clip)
    has_new_player = any(run.fingerprints.get(key) != value for key, value in _players(parent).items())
    # A preset's own tools come only with its own tasks.
    has_new_player |= bool(preset.tools) and bool(config.tasks) != bool(parent.config.tasks)
    run = _with_tasks(run, parent, preset, changed, has_new_player)

    objects, sources = store_tasks(run.tasks, run.eval_tasks)
    objects |= {layout.model_file(name): data for name, data in run.files.items()}
    fingerprints = dict(run.fingerprints)
    if "loss.teacher" in changed:
        fingerprints.pop(layout.TEACHER_CONFIG, None)
        objects |= teacher_objects(config, run.files, run.limits.context)
    elif parent.teacher:
        check_teacher(config, run.model, parent.teacher, run.limits.context)
    fingerprints |= of_objects(objects)

    # Checking tasks takes long, and a running parent may have moved on.
    checkpoint = point.checkpoint(source)
    require(config.steps >= checkpoint.step, f"--steps is {config.steps}, which the parent has now passed")
    budgets = {} if changed.intersection(_BUDGETED) else _still_valid(checkpoint.budgets, parent, run)
    # A gain, or the best version, means something only among evaluations that were made alike.
    is_alike = not has_new_player and all(
        getattr(run, name) == getattr(parent, name) for name in ("eval_tasks", "limits")
    )
    is_alike = is_alike and config.sampling == parent.config.sampling
    inheritance = choose_inheritance(
        source,
        dataclasses.replace(checkpoint, budgets=budgets),
        config,
        evaluations=is_alike,
        teacher="loss.teacher" not in changed,
    )
    forked = RunRecord(
        new,
        fingerprints,
        run.limits.context,
        run.limits.max_tokens,
        uuid.uuid4().hex,
        parent=point.parent,
        forked_at=checkpoint.step,
        lost_versions=inheritance.lost_versions,
        sources=sources,
        shares=shares_of("tasks", config.tasks) if "tasks" in changed else record.shares,
    )

    say(f"Forking {point.parent} at step {checkpoint.step}")
    if not is_alike:
        say("The fork evaluates differently, so it leaves out the parent's held-out scores and makes its own")
    copy_history(source, record.id, store, inheritance, objects)
    # run.json goes last, so that it never names what is not there.
    ours = store.create(layout.RUN, documents.encode(forked))
    require(ours, f"another process has just started a run in {config.run_dir}")
    store.delete(layout.FORKING)


def _players(run: StoredRun) -> dict[str, str | None]:
    """The fingerprints of its plug-in and harness. The earliest runs have none of a plug-in's source."""
    known = {key: run.fingerprints[key] for key in _PLAYERS if key in run.fingerprints}
    return {"harness": None, **known}


def _with_code(parent: StoredRun, config: RunConfig) -> dict[str, str]:
    """The fingerprints, with those of any code that is given. No run stores where its code is."""
    found = dict(parent.fingerprints)
    began = found.get("objective", "")
    require(
        config.objective or not began,
        f"the run in {parent.config.run_dir} has its own objective; give --objective=FILE.py:{began}, "
        "or --objective=swe17_jax.recipe:Objective for the built-in one",
    )
    found |= of_objective(config.objective, load_objective(config.objective, config.loss))
    if config.plugin_changed:
        found = {key: value for key, value in found.items() if key not in _PLAYERS} | of_plugin("")
    return found | (of_plugin(config.plugin) if config.plugin else {}) | of_harness(config.harness)


def _with_tasks(
    run: StoredRun, parent: StoredRun, preset: Preset, changed: set[str], has_new_player: bool
) -> StoredRun:
    """The fork with its own tasks and limits. Whatever no changed flag bears on stays the parent's."""
    config, fingerprints = run.config, dict(run.fingerprints)
    other = set()
    for flag in ("tasks", "eval_tasks"):
        old, new = getattr(parent.config, flag), getattr(config, flag)
        if has_other_tasks(fingerprints, flag, old, new):
            require(
                flag in changed,
                f"--{flag}={new} has changed since the run in {parent.config.run_dir} began. For that run's "
                "tasks, restore the file or move it away; for the new ones, give it another name",
            )
            other.add(flag)
            fingerprints.pop(f"{flag}_extra", None)
            fingerprints |= of_task_files(flag, new)
    if not (other or has_new_player or config.agent != parent.config.agent):
        return run

    tasks, eval_tasks = choose_tasks(
        config,
        preset,
        train=None if "tasks" in other else parent.tasks,
        held_out=None if "eval_tasks" in other or (other and not config.eval_tasks) else parent.eval_tasks,
    )
    has_files = bool(config.tasks or config.eval_tasks)
    if other and has_files:
        check_sandbox(config.sandbox, tasks + eval_tasks)
    limits = fit(config.agent, run.chat(preset), tasks + eval_tasks, run.model.max_positions, config.harness)
    if config.tasks and tasks != parent.tasks:
        require_solvable(tasks, config.sandbox)
    if has_files and eval_tasks != parent.eval_tasks:
        eval_tasks = drop_unsolvable(eval_tasks, config.sandbox, "held-out")
        if seen := {task.id for task in parent.tasks} & {task.id for task in eval_tasks}:
            say(f"Warning: {len(seen)} held-out ids, such as {min(seen)!r}, are the parent's training tasks")
    return dataclasses.replace(
        run, tasks=tasks, eval_tasks=eval_tasks, limits=limits, fingerprints=fingerprints
    )


def _still_valid(budgets: dict[str, float], parent: StoredRun, run: StoredRun) -> dict[str, float]:
    """The budgets of the tasks that the fork has too. An id may have come to mean another task."""
    old, new = ({t.id: dataclasses.replace(t, source="") for t in each.tasks} for each in (parent, run))
    return {name: budget for name, budget in budgets.items() if old.get(name) == new.get(name)}
