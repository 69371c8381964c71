"""The long preset on three seeds, and each trained model without its summaries.

python experiments/long_preset.py NEW_FOLDER_FOR_THE_RUNS experiments/results/long_preset.json [SEED ...]
"""

import dataclasses
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from swe17_jax.report.metrics import read_metrics
from swe17_jax.run import preset
from swe17_jax.run.evaluation import EvalConfig, evaluate_model
from swe17_jax.store.folder import FolderStore


def measure(run_dir: Path, seed: int) -> dict:
    started = time.monotonic()
    flags = "--preset=long", f"--run_dir={run_dir}", f"--seed={seed}"
    subprocess.run([sys.executable, "-m", "swe17_jax", "run", *flags], check=True)
    seconds, rows = time.monotonic() - started, read_metrics(FolderStore(run_dir))
    found = {
        "seed": seed,
        "seconds": round(seconds),
        "compactions": round(statistics.mean(row["episode/compactions"] for row in rows[1:]), 2),
        "pass@1": {row["step"]: round(row["eval/pass@1"], 3) for row in rows if "eval/pass@1" in row},
        "gain": [round(rows[-1][f"eval/gain{end}"], 3) for end in ("", "/low", "/high")],
    }
    for compaction in ("blank", "truncate"):
        agent = dataclasses.replace(preset("long").agent, compaction=compaction)
        found[compaction] = round(evaluate_model(EvalConfig(run_dir=str(run_dir), agent=agent))["pass@1"], 3)
    return found


def main(folder: str, out: str, *seeds: str) -> None:
    results = []
    for seed in map(int, seeds or (0, 1, 2)):
        results.append(measure(Path(folder) / str(seed), seed))
        Path(out).write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
