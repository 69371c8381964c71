"""What a run's programs need, by formula, for a topology whose compiler is not installed."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from swe17_jax.distributed.sharding import RULES, ways
from swe17_jax.distributed.topology import Topology
from swe17_jax.engine.native.passes import Sizes
from swe17_jax.engine.native.steps import abstract_cache
from swe17_jax.engine.native.weights import abstract_weights
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.lora import trained
from swe17_jax.model.transformer import param_shapes
from swe17_jax.planning.flops import attention_channels
from swe17_jax.planning.needs import Needs
from swe17_jax.planning.traffic import Collective
from swe17_jax.run.footprint import Workload, bytes_on_a_chip, layer_weights, training_memory

# A collective's kind, its operands' bytes, and the mesh axes that it runs along.
_Exchange = tuple[str, float, tuple[str, ...]]
_SHARDS = RULES["embed"]  # the axes over which weights are stored in parts


def training_needs(
    model: ModelConfig, workload: Workload, mesh: AbstractMesh, topology: Topology
) -> dict[str, Needs]:
    """Estimates the memory and the traffic of the gradient and the update."""
    memory = training_memory(model, workload, mesh)
    exchanges = {
        "train": [*_weight_exchanges(model, workload, mesh), *_token_exchanges(model, workload, mesh)]
    }
    # Muon trades each matrix's parts, so that some device has it whole, and then trades them back.
    traded = 2 * memory["update"]["gradient"] if workload.optimizer.name == "muon" else 0
    exchanges["update"] = [("all-to-all", traded, axes) for axes in (_SHARDS, ("tensor",))]
    return {
        name: Needs(memory[name], [_along(exchange, mesh, topology) for exchange in exchanges[name]])
        for name in memory
    }


def engine_needs(
    model: ModelConfig, sizes: Sizes, dtype: DTypeLike, mesh: AbstractMesh, platform: str
) -> dict[str, Needs]:
    """Estimates the engine's memory, but not its traffic."""
    weights = bytes_on_a_chip(abstract_weights(model, dtype, mesh))
    cache = bytes_on_a_chip(abstract_cache(model, sizes, dtype, mesh, platform))
    layer = max(sum(layer_weights(model, stack, mesh)) for stack in model.stacks)
    # Two layers' weights are in flight. Sampling has a few copies of the logits.
    temporaries = 2 * layer * jnp.dtype(dtype).itemsize
    logits = 16 * sizes.slots * model.vocab_size
    held = {"weights": weights, "cache": cache}
    return {
        "decode": Needs(held | {"temporaries": temporaries + logits}, None),
        "prefill": Needs(held | {"temporaries": temporaries + logits * (1 + sizes.draft_tokens)}, None),
    }


def _forward_passes(workload: Workload) -> int:
    return 1 if workload.optimizer.remat == "off" else 2


def _weight_exchanges(model: ModelConfig, workload: Workload, mesh: AbstractMesh) -> Iterator[_Exchange]:
    """FSDP gathers a layer for each direction. Its gradient is then summed over all the other rows."""
    width, fsdp = jnp.dtype(workload.dtype).itemsize, ways(mesh, "embed")
    stacks = [stack.length * np.array(layer_weights(model, stack, mesh)) for stack in model.stacks]
    experts, others = width * np.sum(stacks, axis=0)
    tables = 2 * model.vocab_size * model.hidden_size * width
    yield "all-gather", (2 * (experts + others) + tables) / fsdp, _SHARDS
    if model.lora.rank:
        experts, others, tables = *(width * _adapters(model, mesh, kind) for kind in (True, False)), 0
    yield "reduce-scatter", experts + others + tables, _SHARDS
    yield "all-reduce", experts / fsdp, ("data",)
    yield "all-reduce", (others + tables) / fsdp, ("data", "expert")


def _adapters(model: ModelConfig, mesh: AbstractMesh, of_experts: bool) -> float:
    """How many weights of the experts' adapters, or of the others, a device computes with."""
    sizes = flatten_dict(trained(model, param_shapes(model))).items()
    total = sum(x.size for path, x in sizes if path[-1].startswith("expert_") == of_experts)
    return total / (ways(mesh, "experts") if of_experts else 1)


def _token_exchanges(model: ModelConfig, workload: Workload, mesh: AbstractMesh) -> Iterator[_Exchange]:
    """Each exchange of a forward pass has its transpose in the backward pass."""
    width, passes = jnp.dtype(workload.dtype).itemsize, _forward_passes(workload) + 1
    tensor, context = mesh.shape["tensor"], mesh.shape["context"]
    tokens = math.prod(workload.rows(model)) / context
    stream = tokens * model.hidden_size * width
    yield "all-gather", 2 * passes * model.layers * stream / tensor, ("tensor",)
    yield "reduce-scatter", 2 * passes * model.layers * stream, ("tensor",)
    heads = (model.heads + max(model.kv_heads, tensor * context)) / tensor
    attended = tokens * heads * sum(attention_channels(model)) * width
    yield "all-to-all", passes * model.layers * attended, ("context",)
    if experts := model.experts:
        yield "all-to-all", 2 * passes * len(experts.layers) * experts.active * stream / tensor, ("expert",)


def _along(exchange: _Exchange, mesh: AbstractMesh, topology: Topology) -> Collective:
    kind, size, axes = exchange
    places = np.arange(mesh.size).reshape(mesh.axis_sizes)
    group = places[tuple(slice(None) if name in axes else slice(1) for name in mesh.axis_names)]
    return Collective(kind, float(size), group.size, int(np.sum(group < topology.island_size)))
