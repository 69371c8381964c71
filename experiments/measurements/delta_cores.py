"""How fast a delta travels from the trainer to an engine, on one core and on two.

python -m experiments.measurements.delta_cores experiments/results/delta_cores.json

Weights of Qwen3-0.6B's shape change in 1% of their places. The phases are publishing to a folder; fetching,
verifying and applying the delta in host memory; staging the changes for the device; and the engine's pause.
The core counts take turns.

The estimate for a trillion parameters is arithmetic on those rates, with the assumptions below. Its pause is
the least certain figure, since it takes each accelerator to scatter as slowly as one core of a CPU. Such an
update would be 4,300 writes and, to three hosts, 13,000 reads. A new GCS bucket starts at about 1,000 writes
and 5,000 reads a second.
"""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from ml_dtypes import bfloat16

from swe17_jax.checkup.parts import QWEN3_0_6B
from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.engine.native.weights import DeviceWeights
from swe17_jax.model.transformer import param_shapes
from swe17_jax.store.folder import FolderStore
from swe17_jax.sync.config import SyncConfig
from swe17_jax.sync.publisher import Publisher
from swe17_jax.sync.subscriber import Subscriber

CHANGED, TURNS, PHASES = 0.01, 5, ("publish", "take_up", "stage", "pause")

WEIGHTS_GB, DELTA_GB = 2000, 9.1  # the share that SmolLM2's deltas have at a learning rate of 1e-5
TRAINER_MACHINES, HOST_MACHINES, CORES, DEVICES = 64, 16, 16, 4  # the last two are a machine's
LINK_GB_PER_S = 1.25  # one link of 10 Gbit/s for all of a role's machines
NOTICING_S = 5  # a poll, and the requests' latency


def estimate(rates: dict[str, list[float]]) -> dict[str, float]:
    """Each pair of cores is taken to work at the rate measured for two."""
    encoding = WEIGHTS_GB / TRAINER_MACHINES / (rates["publish"][1] * CORES / 2)
    share, transfer = WEIGHTS_GB / HOST_MACHINES, DELTA_GB / LINK_GB_PER_S
    seconds = {
        "encode_and_upload": max(encoding, transfer),
        "notice_and_download": NOTICING_S + transfer,
        **{phase: share / (rates[phase][1] * CORES / 2) for phase in ("take_up", "stage")},
        "pause": share / (rates["pause"][0] * DEVICES),
    }
    return {name: round(value, 1) for name, value in (seconds | {"total": sum(seconds.values())}).items()}


def main(out: str) -> None:
    rng, cores = np.random.default_rng(0), sorted(os.sched_getaffinity(0))
    weights = {
        name: (0.02 * rng.standard_normal(x.shape, np.float32)).astype(bfloat16)
        for name, x in flatten_dict(param_shapes(QWEN3_0_6B), sep="/").items()
    }
    gigabytes = sum(array.nbytes for array in weights.values()) / 1e9
    found: dict[tuple[str, int], list[float]] = {(phase, count): [] for phase in PHASES for count in (1, 2)}

    def timed(phase: str, count: int, work, *args):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores[:count])
        started, result = time.perf_counter(), work(*args)
        found[phase, count].append(gigabytes / (time.perf_counter() - started))
        return result

    device = DeviceWeights(QWEN3_0_6B, "float32", make_mesh(jax.devices()[:1]))
    device.stage(weights, None)()
    with tempfile.TemporaryDirectory() as folder:
        publisher = Publisher(FolderStore(folder), 0, SyncConfig())
        subscriber = Subscriber(FolderStore(folder))
        publisher.publish(0, weights)
        subscriber.advance(subscriber.history.refresh().version)
        subscriber.take_changes()
        for version, count in enumerate([1, 2] * TURNS, 1):
            for array in weights.values():
                places = rng.integers(array.size, size=int(CHANGED * array.size))
                array.view(np.int16).ravel()[places] += rng.choice(np.int16([-1, 1]), len(places))
            timed("publish", count, publisher.publish, version, weights)
            timed("take_up", count, subscriber.advance, subscriber.history.refresh().version)
            timed(
                "pause",
                count,
                timed("stage", count, device.stage, subscriber.weights, subscriber.take_changes()),
            )
            print(f"On {count} cores:", {p: round(found[p, count][-1], 2) for p in PHASES}, file=sys.stderr)
    for name, array in flatten_dict(device.params, sep="/").items():
        # One step down from the bits of 0 is a NaN.
        assert np.array_equal(array, weights[name].astype(np.float32), equal_nan=True)

    rates = {phase: [round(statistics.median(found[phase, n]), 2) for n in (1, 2)] for phase in PHASES}
    result = {"gb_per_s_on_one_core_and_two": rates, "trillion_parameters_s": estimate(rates)}
    Path(out).write_text(json.dumps(result, indent=1) + "\n")
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
