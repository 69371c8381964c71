"""`tasks synth --tasks`: makes bug-fixing tasks by planting bugs in the solutions of other tasks."""

import collections
import random
from collections.abc import Iterator, Sequence

import xxhash

from swe17_jax.curation import mutants
from swe17_jax.curation.pipeline import Verdict
from swe17_jax.grading.verifier import Verifier
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.tasks.files import dump_task, parse_task

_ASK = "The workspace holds an attempt at this, with a bug in it. Find the bug and fix it."


def obstacle(task: Task) -> str:
    """Why no bug can be planted in the task, or an empty string if one can."""
    if task.files_patch or task.solution_patch or task.solution_command:
        return "patched: its start or its solution is a patch or a script, not files"
    if not any(path.endswith(".py") for path in task.solution):
        return "no_solution: it has no solution in Python"
    return ""


def candidates(tasks: Sequence[Task], seed: int) -> Iterator[Task]:
    """Yields tasks with a planted bug, from each source task in turn. Each is made only when it is needed."""
    shuffled = random.Random(seed).sample(tasks, len(tasks))
    waiting = collections.deque(_variants(task, seed) for task in shuffled)
    while waiting:
        variants = waiting.popleft()
        if variant := next(variants, None):
            yield variant
            waiting.append(variants)


def judge(task: Task, config: SandboxConfig) -> Verdict:
    """Keeps a candidate if its tests catch the bug in time, and pass once it is fixed."""
    verifier = Verifier(task, config)
    if (start := verifier.grade({})).reward:
        return Verdict(task.id, reason="not_caught: the verifier does not notice this bug")
    if start.reason == "timeout":
        return Verdict(task.id, reason="timeout: the tests do not end")
    if not (fixed := verifier.grade_solution()).reward:
        return Verdict(task.id, reason=f"solution_fails: {fixed.reason}")
    return Verdict(task.id, task)


def _variants(task: Task, seed: int) -> Iterator[Task]:
    row, repos = dump_task(task), {task.repo.name: task.repo} if task.repo else {}
    rng = random.Random(f"{seed} {task.id}")
    for path, bug in mutants.solution_mutants(task.files, task.solution, mutants.mutants, rng):
        planted = {
            "id": f"{task.id}-{xxhash.xxh3_64_hexdigest(f'{path} {bug.text}'.encode())[:12]}",
            "family": task.family or task.id,  # so that it is held out with its source
            "prompt": f"{task.prompt.rstrip()}\n\n{_ASK}",
            "files": {**row["files"], **task.solution, path: bug.text},
            "solution": {path: bug.source},
        }
        yield parse_task(row | planted, repos)
