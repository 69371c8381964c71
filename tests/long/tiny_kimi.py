"""A tiny model in Kimi's shape: under `swe17 run` for three seeds, and once on two roles of two processes.

python -m tests.long.tiny_kimi NEW_FOLDER OUT.json

The model has latent attention and experts, and routing is replayed. In the last run the roles have different
meshes, and the trainer is killed once and stopped once before the replay. It takes 20 minutes on one core.
"""

import json
import signal
import sys
from pathlib import Path

import numpy as np

from swe17_jax.run import preset, run
from tests.support.tiny_kimi import run_on_two_pairs, write_tiny_kimi


def summary(rows: list[dict]) -> dict:
    return {
        "before": rows[0]["eval/pass@1"],
        "after": rows[-1]["eval/pass@1"],
        "gain": [rows[-1][f"eval/gain{end}"] for end in ("", "/low", "/high")],
        "mismatch_at_staleness_0": rows[1]["mismatch_max"],
        "routing_mismatch": float(np.mean([row["routing/mismatch_frac"] for row in rows[1:]])),
    }


def main(folder: str, out: str) -> None:
    results = {}
    for seed in range(3):
        own = Path(folder, str(seed))
        write_tiny_kimi(own / "model", seed)
        results[f"seed {seed}"] = summary(
            run(preset("tiny", model=own / "model", run_dir=own / "alone", seed=seed))
        )
    strikes = {8: signal.SIGKILL, 14: signal.SIGTERM}
    results["seed 0, two pairs"] = summary(run_on_two_pairs(Path(folder, "0"), 30, strikes))
    Path(out).write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
