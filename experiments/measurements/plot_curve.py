"""Draws a run's learning curve. Needs matplotlib.

swe17 report --run_dir=runs/default --json > metrics.jsonl
python experiments/measurements/plot_curve.py metrics.jsonl curve.png
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

from swe17_jax.jsonl import read_jsonl


def main(source: str, out: str) -> None:
    rows = [row for _, row in read_jsonl(source)]

    def series(name: str) -> np.ndarray:
        return np.array([(row["step"], 100 * row[name]) for row in rows if name in row]).T

    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    axes.plot(*series("reward/mean"), ".-", color="0.7", linewidth=0.8, label="training reward")
    steps, passed = series("eval/pass@1")
    spread = [passed - series("eval/pass@1/low")[1], series("eval/pass@1/high")[1] - passed]
    axes.errorbar(steps, passed, spread, fmt="o-", capsize=3, label="held-out pass@1, 95% interval")
    axes.plot(*series("eval/unparseable_frac"), "s--", label="held-out replies unparseable")
    axes.set(xlabel="step", ylabel="%", ylim=(0, None))
    axes.locator_params(axis="x", integer=True, steps=[1, 2, 5, 10])
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
