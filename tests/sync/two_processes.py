"""One of two processes that publish from one mesh and follow on another. Prints what it wrote and read."""

import contextlib
import functools
import json
import sys
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from swe17_jax.distributed import world
from swe17_jax.distributed.config import WorldConfig
from swe17_jax.distributed.processes import joined
from swe17_jax.distributed.sharding import make_mesh, sharding
from swe17_jax.engine.native.weights import DeviceWeights
from swe17_jax.model.hf.checkpoint import put
from swe17_jax.model.transformer import param_shardings
from swe17_jax.store import layout
from swe17_jax.store.folder import FolderStore
from swe17_jax.sync import parts
from swe17_jax.sync.config import SyncConfig
from swe17_jax.sync.publisher import Publisher
from swe17_jax.sync.subscriber import Subscriber
from swe17_jax.train.checkpoints import Checkpoints
from swe17_jax.train.gradient import TrainState
from tests.support.checkpoints import QWEN3_MOE, tiny_model
from tests.sync.weights import rounded

ELEMENTS = 4096  # half of an expert's matrix


@functools.cache
def model():
    """Not made on import, since that would start JAX before the processes have joined."""
    return tiny_model(**QWEN3_MOE | {"moe_intermediate_size": 256})


def masters(step):
    arrays = {name: x.copy() for name, x in flatten_dict(model().params, sep="/").items()}
    for x in arrays.values():
        x.reshape(-1)[::97] *= 1 + step
    return arrays


class Metered(FolderStore):
    written = read = 0

    def put(self, key, data):
        self.written += len(data) * (not key.endswith("index"))
        super().put(key, data)

    def get(self, key, *limit):
        data = super().get(key, *limit)
        self.read += len(data or b"") * (key.startswith("weights/") and not key.endswith("index"))
        return data


def resume_past_damage_that_one_process_sees(store):
    place = sharding(make_mesh(), ["embed"], [400_000])
    values = np.random.default_rng(0).random((2, 400_000), np.float32)
    with contextlib.closing(Checkpoints(store, 0)) as checkpoints:
        for step in (0, 1):
            checkpoints.save(step, TrainState({"w": put(values[step], place)}, ()), {})
    files = Path(store.url(layout.checkpoint(1, 0))).glob("ocdbt.process_1/d/*")
    world.from_leader(lambda: max(files, key=lambda file: file.stat().st_size).unlink(), None)
    abstract = TrainState({"w": jax.ShapeDtypeStruct((400_000,), np.float32, sharding=place)}, ())
    assert Checkpoints(store, 1).restore_latest(abstract)[0].step == 0


def main(folder, address, rank):
    parts._PART_BYTES = 1
    with joined(WorldConfig(address, 2, int(rank))):
        store, places = (
            Metered(folder),
            flatten_dict(param_shardings(model().config, make_mesh(tensor=2)), sep="/"),
        )
        for epoch, steps in enumerate([(0, 1), (2,)]):  # the second trainer must fetch its share as a base
            publisher = Publisher(store, epoch, SyncConfig(), chunk_elements=ELEMENTS)
            for step in steps:
                publisher.publish(step, {name: put(x, places[name]) for name, x in masters(step).items()})

        weights, store.read = DeviceWeights(model().config, np.float32, make_mesh(expert=2, tensor=2)), 0
        subscriber = Subscriber(store, needs=weights.needs)
        subscriber.history.refresh()
        for version in (0, 2):
            subscriber.advance(version)
            weights.stage(subscriber.weights, subscriber.take_changes())()
            expected = rounded(masters(version))
            for name, array in flatten_dict(weights.params, sep="/").items():
                for shard in array.addressable_shards:
                    np.testing.assert_array_equal(shard.data, expected[name][shard.index].astype(np.float32))
        resume_past_damage_that_one_process_sees(store)
        print(json.dumps({"written": store.written, "read": store.read}))
        world.collect(None, None)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    main(*sys.argv[1:])
