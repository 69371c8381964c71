"""How fast a host takes up a delta, on one core and on two.

python experiments/measurements/delta_cores.py experiments/results/delta_cores.json

A gigabyte of bfloat16 changes in 1% of its places, as SmolLM2's weights do at a learning rate of 1e-5. A
subscriber reads the delta from a folder, verifies it and applies it. The core counts take turns.

The estimate scales one core's rate to a trillion parameters. It is arithmetic, not a measurement.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from swe17_jax.store.folder import FolderStore
from swe17_jax.sync.config import SyncConfig
from swe17_jax.sync.publisher import Publisher
from swe17_jax.sync.subscriber import Subscriber

ARRAYS, SHAPE, CHANGED, TURNS = 8, (16384, 4096), 0.01, 5


def timed(cores: list[int], work, *args) -> float:
    """Threads inherit the cores of the one that starts them."""
    os.sched_setaffinity(0, cores)
    started = time.perf_counter()
    work(*args)
    return time.perf_counter() - started


def main(out: str) -> None:
    rng, cores = np.random.default_rng(0), sorted(os.sched_getaffinity(0))
    table = (0.02 * rng.standard_normal(SHAPE, np.float32)).astype(bfloat16)
    weights = {f"w{number}": table.copy() for number in range(ARRAYS)}
    gigabytes = ARRAYS * table.nbytes / 1e9
    rates = {(work, count): [] for work in ("publish", "take_up") for count in (1, 2)}
    with tempfile.TemporaryDirectory() as folder:
        publisher, subscriber = (
            Publisher(FolderStore(folder), 0, SyncConfig()),
            Subscriber(FolderStore(folder)),
        )
        publisher.publish(0, weights)
        subscriber.history.refresh()
        subscriber.advance(0)
        for version, count in enumerate([1, 2] * TURNS, 1):
            for array in weights.values():
                places = rng.integers(table.size, size=int(CHANGED * table.size))
                array.view(np.int16).ravel()[places] += rng.choice(np.int16([-1, 1]), len(places))
            rates["publish", count].append(
                gigabytes / timed(cores[:count], publisher.publish, version, weights)
            )
            subscriber.history.refresh()
            subscriber.take_changes()
            rates["take_up", count].append(gigabytes / timed(cores[:count], subscriber.advance, version))
            print(
                f"Version {version}, on {count} cores: {rates['take_up', count][-1]:.2f} GB/s",
                file=sys.stderr,
            )
    assert all(subscriber.weights[name].tobytes() == array.tobytes() for name, array in weights.items())

    result = {}
    for work in ("publish", "take_up"):
        one, two = (statistics.median(rates[work, count]) for count in (1, 2))
        result[work] = {"gb_per_s": [round(one, 2), round(two, 2)], "speed_up": round(two / one, 2)}
    Path(out).write_text(json.dumps(result, indent=1) + "\n")
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
