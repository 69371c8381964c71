"""Decides a new run's training and held-out tasks."""

import concurrent.futures

from swe17_jax.errors import BrokenTask, require
from swe17_jax.progress import bar, say
from swe17_jax.records import Task
from swe17_jax.run.builtin import preset_tasks
from swe17_jax.run.config import RunConfig
from swe17_jax.sandbox import SandboxConfig, usable_cores
from swe17_jax.tasks.files import hold_out, load_tasks
from swe17_jax.tasks.grading import Verifier

_NAMED = 5  # dropped tasks that are listed one by one


def choose_tasks(config: RunConfig) -> tuple[list[Task], list[Task]]:
    if not config.tasks:
        train = preset_tasks(config.preset, config.sandbox, held_out=False)
        if not config.eval_tasks:
            held_out = preset_tasks(config.preset, config.sandbox, held_out=True)
    else:
        train = load_tasks(config.tasks)
        if not config.eval_tasks:
            train, held_out = hold_out(train)
    if config.eval_tasks:
        held_out = load_tasks(config.eval_tasks)
        if shared := {task.id for task in train} & {task.id for task in held_out}:
            say(f"Warning: {len(shared)} ids, such as {min(shared)!r}, are both trained on and held out")
    return train, held_out


def drop_unsolvable(tasks: list[Task], sandbox: SandboxConfig, purpose: str) -> list[Task]:
    """A task whose own solution fails would teach nothing, or something wrong."""

    def failure(task: Task) -> str | None:
        verifier = Verifier(task, sandbox)
        try:
            solution = verifier.solution()
            result = verifier.judge(solution, verifier.reference()) if task.has_solution else None
        except BrokenTask as error:
            return str(error)
        return result.reason if result and result.reward < 1 else None

    kept, dropped = [], []
    with (
        concurrent.futures.ThreadPoolExecutor(usable_cores()) as pool,
        bar(f"Checking the {purpose} tasks' solutions", len(tasks), unit="task", leave=False) as progress,
    ):
        for task, reason in zip(tasks, pool.map(failure, tasks), strict=True):
            if reason:
                dropped.append(f"{task.id!r} ({reason})")
            else:
                kept.append(task)
            progress.update()
    listing = ", ".join(dropped[:_NAMED]) + (", ..." if len(dropped) > _NAMED else "")
    require(kept, f"no {purpose} task's solution passes its own verifier: {listing}")
    if dropped:
        say(f"Dropped {len(dropped)} {purpose} tasks whose solution fails its own verifier: {listing}")
    return kept
