"""Compiles the training and decoding steps for a TPU, without one. Needs `jax[tpu]`.

python experiments/compile_for_tpu.py MODEL_OR_CONFIG_FOLDER [TOPOLOGY]
"""

import os
import sys
from pathlib import Path

# Before libtpu loads: otherwise it asks the cloud's metadata server what machine this is.
os.environ |= {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "JAX_PLATFORMS": "cpu",
}

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from swe17_jax.cli.flags import parse
from swe17_jax.engine.steps import _decode
from swe17_jax.model import hub
from swe17_jax.model.cache import Cache
from swe17_jax.run.config import RunConfig
from swe17_jax.sharding import make_mesh, sharding
from swe17_jax.train.learner import Learner
from swe17_jax.train.step import rl_loss


def show(name: str, lowered: jax.stages.Lowered) -> None:
    memory = lowered.compile().memory_analysis()
    held, scratch = memory.argument_size_in_bytes / 1e9, memory.temp_size_in_bytes / 1e9
    print(f"{name}: {held:.2f} GB of arguments and {scratch:.2f} GB of temporaries a chip", flush=True)


def main(name: str, topology: str = "v5e:2x4") -> None:
    config = parse("", [f"--flagfile={Path(__file__).parents[1] / 'launch/tpu_vm.flags'}"], RunConfig())
    model, context, slots = hub.config_of(hub.read_files(name)), config.agent.context, config.engine.slots
    mesh = make_mesh(config.devices.model_parallel, topologies.get_topology_desc(topology, "tpu").devices)
    learner = Learner(
        config.optimizer, model, rl_loss(config.sampling, config.loss), context, jnp.bfloat16, mesh
    )

    def array(shape: tuple[int, ...], dtype: type, *axes: str | None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, axes, shape if axes else ()))

    weights = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), learner.abstract_state.params)
    shape = (model.layers, slots, model.kv_heads, context, model.head_size)
    cache = Cache(*[array(shape, jnp.bfloat16, "layer", "batch", "kv_heads", None, None)] * 2)
    inputs = array((slots,), jnp.int32), array((slots,), jnp.int32), array((slots, 2), jnp.uint32)
    with jax.set_mesh(mesh):
        show("train", learner.train_step.lower(learner.abstract_state, learner.pack([], 1)))
        show(
            "decode",
            _decode.lower(model, config.sampling, config.engine.steps_per_call, weights, cache, *inputs),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
