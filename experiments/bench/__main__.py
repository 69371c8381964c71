"""Runs us beside the peers, and writes the ratios and the raw figures. docs/results.md shows them.

make bench                        every row
make bench ARGS=flops_vs_matmul   that row, and any that share its contest; the others keep their figures

It takes about 40 minutes once the peers are installed, and needs 24 GB. Without a GPU, installing vLLM needs
PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu.

The model is SmolLM2-135M-Instruct. A step is 6 prompts of 50 tokens, each sampled 8 times for exactly 32
tokens at top-p 0.95, with a reward that costs nothing. Each contender is a process, and each peer has its own
environment under .bench/. After one turn to warm up, the contenders take turns while the others are stopped.

What each row times:

- Our step: the engine, the groups' trip through a store, packing, the gradient, the update, publishing a
  delta and applying it. Memory is the process's peak, with both roles' weights.
- TRL: `GRPOTrainer` with fused AdamW and huge pages, and with no reference model, padding, clipping or
  activation checkpointing. The faster of 4 and 8 sequences a pass counts, for both time and memory.
- Tunix: its GRPO learner with two prompts a pass, and no reference model or rematerialisation.
- Generation: we record kept-sets, and the peers do not. transformers uses SDPA and top-k 64. vLLM uses prefix
  caching in eager mode; its compiled mode has not been tried.
- Agents: 3 groups of 8 episodes, in 16 slots. Prompts of 200, 700 and 1,500 tokens share a preamble. An
  episode has 2 to 12 turns of uneven replies, observations and tool delays. Both engines have the same cache.
- Drafts: one sequence copies a function with a variable renamed, at temperature 0.2, with up to 7 draft
  tokens and with none.
- Ten turns: 16 episodes, in which each turn samples 32 tokens and gets an observation of 32.
- Gradient: useful FLOP/s, against a matmul of 4,096 × 4,096. Padding and recomputation count for nothing.
- Head and loss: the value and gradients for one step's kept-sets. Memory is XLA's temporaries.
- Deltas: bfloat16 weights of which 1% changed, in chunks as they are published, on one core.
- Pause: both ways start from weights that are already verified in host memory.
"""

import argparse
import dataclasses
import json
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from experiments.bench.parts import make_workload
from experiments.bench.rows import CONTESTS, ROWS, ratio, ulp_link
from experiments.bench.workers import contest
from swe17_jax.parallel import usable_cores


def machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    return {"cpu": name, "cores": usable_cores(), "python": platform.python_version()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--random_weights", action="store_true", help="SmolLM2's shape, with no download")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "results/speed.json")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"unknown row {min(unknown)!r}; there are: {', '.join(ROWS)}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    args.out.parent.mkdir(parents=True, exist_ok=True)
    raw_path = args.out.with_name(f"{args.out.stem}_raw.json")
    raw = json.loads(raw_path.read_text()) if raw_path.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        model, workload = f"{folder}/model" if args.random_weights else "", Path(folder, "workload.json")
        if model:  # in another process, or this one would hold the accelerator
            subprocess.run([sys.executable, "-m", "experiments.bench.random_model", model], check=True)
        workload.write_text(json.dumps(dataclasses.asdict(work := make_workload(model))))
        for name in dict.fromkeys(ROWS[row].contest for row in args.rows or ROWS):
            print(f"Contest {name}", file=sys.stderr)
            figures = contest(CONTESTS[name], str(workload), args.repeats)
            setting = {"machine": machine(), "dtype": work.dtype, "random_weights": args.random_weights}
            raw[name] = setting | {"contenders": figures}
            ratios = [{"name": n, "ratio": ratio(row, raw), "target": row.target} for n, row in ROWS.items()]
            raw_path.write_text(json.dumps(raw, indent=1) + "\n")
            args.out.write_text(json.dumps(ratios, indent=1) + "\n")
    for row in ratios:
        verdict = "met" if row["ratio"] >= row["target"] else "MISSED" if row["ratio"] else "DID NOT RUN"
        print(f"{row['name']:26}{row['ratio']:8.2f}   target {row['target']:<5}{verdict}")
    if link := ulp_link(raw):
        print(f"ulp wins on links below {link:.0f} Mbit/s")
    print(f"Each contender's times, with set-up, warm-up and compiling apart, are in {raw_path}")


if __name__ == "__main__":
    main()
