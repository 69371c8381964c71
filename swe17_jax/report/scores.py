"""pass@k and its uncertainty.

Samples of one task, and tasks of one family, are correlated. So the unit of every interval is the family.
"""

import math
from collections.abc import Mapping

import numpy as np
from scipy.special import stdtrit

from swe17_jax.records import CHEAT, SUCCESS, UNPARSEABLE
from swe17_jax.store.results import Evaluation


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a pass (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _per_task(evaluation: Evaluation, k: int) -> dict[int, float]:
    """pass@k by task. Episodes whose sandbox broke are left out, and so is a task with fewer than k left."""
    scored = ([score for score in scores if score is not None] for scores in evaluation.scores)
    return {
        i: pass_at_k(len(own), sum(s >= SUCCESS for s in own), k)
        for i, own in enumerate(scored)
        if len(own) >= k
    }


def _clustered(evaluation: Evaluation, values: Mapping[int, float]) -> tuple[float, float, int]:
    """The mean over tasks, its cluster-robust variance, and the number of families."""
    _, family = np.unique([evaluation.families[i] for i in values], return_inverse=True)
    array, count = np.array(list(values.values())), int(family.max()) + 1
    residuals = np.bincount(family, array - array.mean()) / len(array)
    return float(array.mean()), float(residuals @ residuals) * count / max(count - 1, 1), count


def _wilson(mean: float, variance: float, families: int, most: int) -> tuple[float, float]:
    """Wilson's 95% interval, at the number of independent trials that would have this variance."""
    if families < 2:
        return 0.0, 1.0
    trials = min(mean * (1 - mean) / variance, most) if variance > 1e-12 else families
    spread = float(stdtrit(families - 1, 0.975)) ** 2 / trials
    centre, radius = mean + spread / 2, math.sqrt(spread * (mean * (1 - mean) + spread / 4))
    low, high = (centre - radius) / (1 + spread), (centre + radius) / (1 + spread)
    return max(0.0, min(mean, low)), min(1.0, max(mean, high))


def summarise(evaluation: Evaluation) -> dict[str, float]:
    """pass@k with its 95% interval, for k = 1, 2, 4, ... and the number of samples; and pass@1 by source."""
    samples = max(map(len, evaluation.scores))
    reasons = [reason for own in evaluation.reasons for reason in own]
    summary: dict[str, float] = {}
    for k in sorted({samples, *(1 << i for i in range(samples.bit_length()))}):
        if values := _per_task(evaluation, k):
            mean, variance, families = _clustered(evaluation, values)
            low, high = _wilson(mean, variance, families, len(reasons) // k)
            summary |= {f"pass@{k}": mean, f"pass@{k}/low": low, f"pass@{k}/high": high}
    rates = _per_task(evaluation, 1)
    for source in dict.fromkeys(evaluation.sources):
        if own_rates := [rate for i, rate in rates.items() if evaluation.sources[i] == source]:
            summary[f"pass@1/{source}"] = float(np.mean(own_rates))
    unparseable = evaluation.unparseable
    if unparseable is None:
        unparseable = sum(reason in UNPARSEABLE for reason in reasons)
    summary["unparseable_frac"] = unparseable / len(reasons)
    summary["cheat_frac"] = sum(reason.startswith(CHEAT) for reason in reasons) / len(reasons)
    if evaluation.solved:
        summary["solved_tokens"], summary["solved_turns"] = np.mean(evaluation.solved, 0).tolist()
    summary["errors"] = sum(score is None for own in evaluation.scores for score in own)
    return summary


def paired_gain(before: Evaluation, after: Evaluation) -> dict[str, float]:
    """The change in pass@1, task by task, with Student's 95% interval. Empty if the tasks differ."""
    if before.ids != after.ids:
        return {}
    old, new = _per_task(before, 1), _per_task(after, 1)
    changes = {i: new[i] - old[i] for i in new if i in old}
    if not changes:
        return {}
    mean, variance, families = _clustered(after, changes)
    radius = float(stdtrit(families - 1, 0.975)) * math.sqrt(variance) if families > 1 else 2.0
    if variance <= 1e-12:  # all changed alike, which still leaves room for this share of families that do not
        radius = max(radius, 1 - 0.05 ** (1 / families))
    return {"gain": mean, "gain/low": max(mean - radius, -1.0), "gain/high": min(mean + radius, 1.0)}
