"""Decides whether a task is worth training on, from how often a model solves it."""

from swe17_jax.curation.pipeline import Verdict
from swe17_jax.records import SUCCESS, Task


def judge(task: Task, scores: list[float | None], reasons: list[str], low: float, high: float) -> Verdict:
    """Keeps the task if the share of its episodes that succeeded is from `low` to `high`."""
    if None in scores:
        return Verdict(task.id, reason=f"error: {reasons[scores.index(None)]}", error=True)
    solved = sum((score or 0) >= SUCCESS for score in scores)
    counts, rate = {"signal": int(len(set(scores)) > 1)}, solved / len(scores)
    if low <= rate <= high:
        return Verdict(task.id, task, counts=counts)
    return Verdict(
        task.id, None, f"too_{'hard' if rate < low else 'easy'}: solved {solved} of {len(scores)}", counts
    )
