"""Chooses the engine's mesh, and the size of its cache."""

import dataclasses
import itertools
import math

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.distributed.sharding import ways
from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native.passes import Sizes
from swe17_jax.engine.native.steps import abstract_cache
from swe17_jax.engine.native.weights import abstract_weights
from swe17_jax.errors import require
from swe17_jax.model.config import ModelConfig
from swe17_jax.run.devices import abstract_mesh, given_sizes, memory_of, on_devices, refusal
from swe17_jax.run.footprint import bytes_on_a_chip

_WEIGHTS_SHARE = 1 / 3  # of a device's memory, so that most is left for the cache
_TEMPORARIES_SHARE = 1 / 10


def lay_out_engine(
    config: EngineConfig,
    model: ModelConfig,
    length: int,
    dtype: DTypeLike,
    given: DeviceConfig,
    cpu_memory: int = 0,
) -> tuple[EngineConfig, Mesh]:
    """Returns the settings and the mesh for an engine on all of this role's devices.

    On a CPU, the default cache is made smaller only if `cpu_memory` says what the engine may take.
    """
    devices = jax.devices()
    memory = memory_of(devices)
    mesh = choose_engine_mesh(model, given, len(devices), memory, dtype)
    fitted = fit_cache(config, model, length, dtype, mesh, devices[0].platform, memory or cpu_memory)
    return fitted, on_devices(mesh, devices)


def choose_engine_mesh(
    model: ModelConfig, config: DeviceConfig, count: int, memory: int, dtype: DTypeLike
) -> AbstractMesh:
    """Chooses the sizes that `config` leaves open, for `count` devices of `memory` bytes each.

    FSDP would gather the weights for every token, so it gets devices only if the given sizes leave no other
    way. As few devices as can share one copy of the model, and the other copies go along the data axis.
    Sharing out experts comes before splitting matrices, which repeats part of the attention's work.
    """
    given = given_sizes(config) | {"context": 1}  # a pass has no row to split
    divisors = [size for size in range(1, count + 1) if count % size == 0]
    choices = ([given[axis]] if given[axis] else divisors for axis in ("expert", "tensor"))
    meshes = []
    for expert, tensor in itertools.product(*choices):
        data = given["data"] or max(count // (expert * tensor), 1)
        sizes = {"data": data, "expert": expert, "context": 1, "tensor": tensor}
        if not refusal(model, sizes, count):
            meshes.append(abstract_mesh(sizes, count))
    require(meshes, refusal(model, {axis: size or 1 for axis, size in given.items()}, count))

    def cost(mesh: AbstractMesh) -> tuple[float, ...]:
        weights = bytes_on_a_chip(abstract_weights(model, dtype, mesh))
        excess = max(weights - _WEIGHTS_SHARE * memory, 0) if memory else 0
        return mesh.shape["fsdp"], excess, mesh.shape["expert"] * mesh.shape["tensor"], mesh.shape["tensor"]

    return min(meshes, key=cost)


def most_cache_tokens(
    model: ModelConfig, sizes: Sizes, dtype: DTypeLike, mesh: AbstractMesh, platform: str, memory: int
) -> int:
    """Returns how many tokens of cache fit on all the devices together, if the engine has them to itself."""
    parts = [bytes_on_a_chip(x) for x in jax.tree.leaves(abstract_weights(model, dtype, mesh))]
    # While a snapshot is loaded, one parameter at a time is there twice.
    cache = abstract_cache(model, sizes, dtype, mesh, platform)
    room = memory * (1 - _TEMPORARIES_SHARE) - sum(parts) - max(parts) - bytes_on_a_chip(cache.states)
    page = bytes_on_a_chip(cache.pages) / sizes.pages
    return max(math.floor(room / page), 0) * sizes.page_size * sizes.shards


def fit_cache(
    config: EngineConfig,
    model: ModelConfig,
    length: int,
    dtype: DTypeLike,
    mesh: AbstractMesh,
    platform: str,
    memory: int,
) -> EngineConfig:
    """Makes the default cache smaller if it would not fit. A CPU's `memory` is 0, which is no limit."""
    if config.cache_tokens or not memory:
        return config
    sizes = Sizes.of(config, length, ways(mesh, "batch"), platform, bool(model.recurrent))
    most = max(most_cache_tokens(model, sizes, dtype, mesh, platform, memory), sizes.least_cache_tokens)
    return dataclasses.replace(config, cache_tokens=min(sizes.cache_tokens, most))
