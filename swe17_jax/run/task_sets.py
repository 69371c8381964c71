"""Decides a new run's training and held-out tasks."""

import concurrent.futures

from swe17_jax.config import RunConfig
from swe17_jax.errors import InputError, require
from swe17_jax.grading.verifier import verifier_of
from swe17_jax.progress import bar, say
from swe17_jax.records import Task
from swe17_jax.rollout.play import derive_seed
from swe17_jax.rollout.soundness import describe
from swe17_jax.run.preset_type import Preset
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.tasks.files import hold_out, load_tasks

MAX_EVALUATED = 256  # of the tasks that a run holds out of its own file
_NAMED = 5  # dropped tasks that are listed one by one


def choose_tasks(config: RunConfig, preset: Preset) -> tuple[list[Task], list[Task]]:
    """Returns the training tasks and the held-out ones, from the given files or else from the preset."""
    train = load_tasks(config.tasks) if config.tasks else preset.training_tasks(config.sandbox)
    if config.eval_tasks:
        held_out = load_tasks(config.eval_tasks)
        if shared := {task.id for task in train} & {task.id for task in held_out}:
            say(f"Warning: {len(shared)} ids, such as {min(shared)!r}, are both trained on and held out")
        return train, held_out
    if config.tasks:
        train, held_out = hold_out(train)
        return train, _sample(held_out)
    return train, preset.held_out_tasks(config.sandbox)


def _sample(held_out: list[Task]) -> list[Task]:
    """A fifth of a large file would take longer to evaluate than the steps between two evaluations."""
    if len(held_out) <= MAX_EVALUATED:
        return held_out
    say(
        f"Evaluating on {MAX_EVALUATED} of the {len(held_out):,} held-out tasks; "
        "a file given as --eval_tasks is used whole"
    )
    ids = sorted((task.id for task in held_out), key=derive_seed)
    chosen = set(ids[:MAX_EVALUATED])
    return [task for task in held_out if task.id in chosen]


def require_solvable(tasks: list[Task], sandbox: SandboxConfig) -> None:
    """Finds one training task that is sound. Hosts check each of the others when they first draw it."""
    faults = []
    with bar(
        "Looking for a training task whose solution passes", len(tasks), leave=False, delay=5
    ) as progress:
        for task in tasks:
            if not (fault := verifier_of(task, sandbox).fault()):
                return
            faults.append(describe(task, fault))
            progress.update()
    raise InputError(f"no training task's solution passes its own verifier: {_listing(faults)}")


def _listing(faults: list[str]) -> str:
    return ", ".join(faults[:_NAMED]) + (", ..." if len(faults) > _NAMED else "")


def drop_unsolvable(tasks: list[Task], sandbox: SandboxConfig, purpose: str) -> list[Task]:
    """Grades every task's solution now, and returns the tasks whose solution passes."""

    def failure(task: Task) -> str:
        return verifier_of(task, sandbox).fault()

    kept, dropped = [], []
    with (
        concurrent.futures.ThreadPoolExecutor(sandbox.at_once) as pool,
        bar(f"Checking the {purpose} tasks' solutions", len(tasks), unit="task", leave=False) as progress,
    ):
        for task, reason in zip(tasks, pool.map(failure, tasks), strict=True):
            if reason:
                dropped.append(describe(task, reason))
            else:
                kept.append(task)
            progress.update()
    listing = _listing(dropped)
    require(kept, f"no {purpose} task's solution passes its own verifier: {listing}")
    if dropped:
        say(f"Dropped {len(dropped)} {purpose} tasks whose solution fails its own verifier: {listing}")
    return kept
