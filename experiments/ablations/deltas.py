"""Delta size on real training steps of SmolLM2-135M, against the learning rate and K.

Each rate gets a lockstep run of the default preset, which is resumed if it is there. Sizes are of what the
publisher would store between two of its versions K steps apart, averaged over the second half of the run.
"""

import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from swe17_jax.presets.default import repair_tasks
from swe17_jax.run import preset, run
from swe17_jax.store.folder import FolderStore
from swe17_jax.sync import DeltaCheckpointHandler, DeltaSave
from swe17_jax.sync.chunks import Weights
from swe17_jax.sync.subscriber import Subscriber
from swe17_jax.tasks.files import dump_tasks

CASES = [{"rate": rate} for rate in (8e-5, 1e-5, 1e-6)]
EVERY = (1, 2, 4, 8)
STEPS = 16


def percentages(old: Weights, new: Weights) -> dict[str, float]:
    changed = sum(np.count_nonzero(old[name].view("u2") != new[name].view("u2")) for name in new)
    found = {"changed": 100 * changed / sum(array.size for array in new.values())}
    for codec in ("xor", "ulp"):
        with tempfile.TemporaryDirectory() as folder:
            index = DeltaCheckpointHandler().save(folder, DeltaSave(new, old, codec=codec))
        found[codec] = 100 * index.stored_bytes / index.raw_bytes
    return found


def measure(folder: Path, rate: float) -> dict:
    run_dir, held_out = folder / f"deltas-{rate:g}", folder / "held_out.jsonl"
    held_out.write_bytes(dump_tasks(repair_tasks()[1][:1]))  # evaluation is not what is measured
    settings = {"optimizer.learning_rate": rate, "train.groups_per_step": 4, "engine.slots": 32}
    rows = run(preset(run_dir=run_dir, eval_tasks=held_out, steps=STEPS, lockstep=True, **settings))

    subscriber = Subscriber(FolderStore(run_dir))
    subscriber.history.refresh()
    bases: dict[int, Weights] = {}
    sizes: dict[int, list[dict[str, float]]] = {k: [] for k in EVERY}
    for version in range(STEPS // 2, STEPS + 1):
        subscriber.advance(version)
        weights = {name: array.copy() for name, array in subscriber.weights.items()}
        for k in (k for k in EVERY if version % k == 0):
            sizes[k] += [percentages(bases[k], weights)] if k in bases else []
            bases[k] = weights
    return {
        "xor_by_step": [round(100 * row["sync/delta_frac"], 3) for row in rows[1:]],
        "by_k": {k: {n: round(np.mean([s[n] for s in own]), 3) for n in own[0]} for k, own in sizes.items()},
    }


def draw(rows: list[dict], figure: Figure) -> None:
    axes = figure.subplots()
    for number, row in enumerate(rows):
        for codec, style in (("xor", "o-"), ("ulp", ".:")):
            sizes, label = [own[codec] for own in row["by_k"].values()], f"rate {row['rate']:g}, {codec}"
            axes.plot([*row["by_k"]], sizes, f"C{number}{style}", label=label)
    axes.axhline(1, color="0.6", linewidth=0.8)
    axes.set(xlabel="K, steps between versions", ylabel="delta, % of the bfloat16 size", yscale="log")
    figure.legend(loc="outside right center", frameon=False)
