"""The arms of top_p.py in the default preset, on one seed.

Each arm takes 10 steps, in 14 to 35 minutes. Entropy is compared between steps 1 to 3 and steps 8 to 10. A
score is of 180 episodes, with a standard error of 3.7 points. The saved rows are from Python 3.12.
"""

from pathlib import Path

from experiments.ablations.shared import cases, configure, train
from experiments.ablations.top_p import ARMS, METRICS, draw

__all__ = ["CASES", "draw", "measure"]

CASES = cases([0], arm=ARMS)


def measure(folder: Path, seed: int, arm: str) -> dict:
    brief = {"steps": 10, "rollout.eval_every": 0, "rollout.eval_samples": 1}  # a step takes minutes
    return train(configure(folder, "default", seed, brief | ARMS[arm]), *METRICS)
