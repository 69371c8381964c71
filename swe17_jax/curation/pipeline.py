"""What every `swe17 tasks` step shares: judging tasks in parallel, resuming, and writing the output."""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from swe17_jax.curation.journal import Journal
from swe17_jax.errors import BrokenTask, SandboxError, require
from swe17_jax.parallel import usable_cores
from swe17_jax.progress import bar, say
from swe17_jax.records import Task
from swe17_jax.store.outputs import write_whole
from swe17_jax.tasks.files import dump_task, dump_tasks, parse_task

OUT_HELP = "The task file to write, gzipped if its name ends in .gz."


@dataclasses.dataclass(frozen=True)
class Verdict:
    """A step's decision on one task: to keep it, perhaps changed, or to drop it."""

    id: str
    task: Task | None = None  # None if it is dropped
    reason: str = ""  # why it is dropped, as "a_word: the details"; or a remark on one that is kept
    counts: Mapping[str, float] = dataclasses.field(default_factory=dict)  # to be summed over the tasks
    error: bool = False  # this machine could not judge it, so the next run tries again


def open_journal(out: str, settings: object) -> Journal:
    """The journal that is kept beside the output file `out`."""
    return Journal(f"{out}.progress", settings)


def judge_all(
    title: str, tasks: Sequence[Task], judge: Callable[[Task], Verdict], journal: Journal, at_once: int = 0
) -> list[Verdict]:
    """Calls `judge` on each task in parallel, unless the journal has its verdict. Returns them in order."""

    def attempt(task: Task) -> Verdict:
        try:
            return judge(task)
        except BrokenTask as error:
            return Verdict(task.id, reason=f"broken: {error}")
        except SandboxError as error:
            return Verdict(task.id, reason=f"error: {error}", error=True)

    keys = [journal.key(task) for task in tasks]
    verdicts = {i: _restore(tasks[i], entry) for i, key in enumerate(keys) if (entry := journal.get(key))}
    if verdicts:
        say(f"Resuming: {len(verdicts)} of {len(tasks)} are done")
    pool = concurrent.futures.ThreadPoolExecutor(at_once or usable_cores())
    try:
        running = {pool.submit(attempt, task): i for i, task in enumerate(tasks) if i not in verdicts}
        with bar(title, len(tasks), initial=len(verdicts), unit="task", leave=False) as progress:
            for future in concurrent.futures.as_completed(running):
                i = running[future]
                verdict = verdicts[i] = future.result()
                if not verdict.error:
                    journal.add(keys[i], _entry(tasks[i], verdict))
                progress.update()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [verdicts[i] for i in range(len(tasks))]


def conclude(verdicts: Sequence[Verdict], out: str, journal: Journal | None = None) -> None:
    """Writes the tasks that are kept, and prints what became of the rest. Errors are raised afterwards."""
    kept = [verdict.task for verdict in verdicts if verdict.task]
    errors = [verdict for verdict in verdicts if verdict.error]
    if kept:
        write_whole(out, dump_tasks(kept))
    if journal and not errors:
        journal.remove()
    for verdict in verdicts:
        if verdict.reason:
            text = " ".join(f"{verdict.id}: {verdict.reason}".split())
            print(_action(verdict), text.encode("unicode_escape").decode())
    summary = f"Kept {len(kept)} of {len(verdicts)} tasks"
    if kept:
        summary += f" in {out}"
    if causes := collections.Counter(v.reason.partition(":")[0] for v in verdicts if not v.task):
        listing = ", ".join(f"{count} {cause}" for cause, count in causes.most_common())
        summary += f" ({listing})"
    print(summary)
    if errors:
        raise SandboxError(
            f"{len(errors)} tasks could not be judged on this machine; the same command tries them again. "
            f"The first was {errors[0].id!r}: {errors[0].reason.removeprefix('error: ')}"
        )
    require(kept, f"no task was kept, so {out} was not written")


def totals(verdicts: Iterable[Verdict]) -> Mapping[str, float]:
    """Sums the verdicts' `counts` by name."""
    summed: dict[str, float] = collections.defaultdict(int)
    for verdict in verdicts:
        for name, count in verdict.counts.items():
            summed[name] += count
    return summed


def _action(verdict: Verdict) -> str:
    if verdict.task:
        return "kept"
    return "left out" if verdict.error else "dropped"


def _entry(task: Task, verdict: Verdict) -> dict[str, Any]:
    """A journal entry. Its "task" is True for an unchanged task, None for a dropped one, or the new row."""
    row: object = None
    if verdict.task:
        row = True if verdict.task is task else dump_task(verdict.task)
    return {"task": row, "reason": verdict.reason, "counts": verdict.counts}


def _restore(task: Task, entry: dict[str, Any]) -> Verdict:
    kept = task if entry["task"] is True else None
    if isinstance(entry["task"], dict):
        kept = parse_task(entry["task"], {task.repo.name: task.repo} if task.repo else {})
    return Verdict(task.id, kept, entry["reason"], entry["counts"])
