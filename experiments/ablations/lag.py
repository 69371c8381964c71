"""Rollouts whose weights are 0, 2 or 8 steps behind, at the tiny preset's rate and three times that.

The higher rate is Muon's best in muon.py. It was chosen before any run with a lag.
"""

from pathlib import Path

from matplotlib.figure import Figure

from experiments.ablations.shared import by, cases, configure, dots, train

CASES = cases(rate=(1e-3, 3e-3), lag=(0, 2, 8))


def measure(folder: Path, seed: int, rate: float, lag: int) -> dict:
    settings = {"optimizer.learning_rate": rate, "rollout.eval_every": 0}
    settings |= {"train.lockstep_lag": lag, "train.max_staleness": max(lag, 4)}
    return train(configure(folder, "tiny", seed, settings), "reward/mean", "ratio/masked_frac")


def draw(rows: list[dict], figure: Figure) -> None:
    left, right = figure.subplots(1, 2)
    for number, (rate, own) in enumerate(by(rows, "rate").items()):
        lags, shift = by(own, "lag"), 0.2 * number - 0.1
        dots(left, lags, lambda row: 100 * row["after"], label=f"rate {rate:g}", shift=shift)
        dots(right, lags, lambda row: 100 * sum(row["ratio/masked_frac"]) / row["steps"], shift=shift)
    left.set(xlabel="lag, steps", ylabel="held-out pass@1, %", ylim=(-3, 103))
    right.set(xlabel="lag, steps", ylabel="tokens outside the ratio limit, %")
    figure.legend(loc="outside right center", frameon=False)
