"""Lays a model on the devices, or says why it does not go."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from swe17_jax.distributed import world
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.distributed.sharding import make_mesh, slices_of
from swe17_jax.errors import require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.transformer import count_parameters

_LAYER_PARAMETERS = 6e8  # FSDP gathers one layer at a time: a device's part of it should stay below this
_EXPERT_WAYS = 8  # an expert axis gathers its devices' tokens, so a longer one costs more than it saves


def check_devices(config: DeviceConfig) -> None:
    """What can be refused before the model is known."""
    require(
        jax.process_count() == world.size(),
        f"these devices belong to {jax.process_count()} processes; start them with --world.coordinator=auto",
    )
    make_mesh(
        data=config.data_parallel or 1, expert=config.expert_parallel or 1, tensor=config.tensor_parallel or 1
    )


def mesh_for(model: ModelConfig, config: DeviceConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """The mesh that the flags ask for, with any size that they leave out chosen for this model."""
    devices = devices or jax.devices()
    data = config.data_parallel or slices_of(devices)
    expert, tensor = config.expert_parallel or 1, config.tensor_parallel or 1
    cut = {"expert": {"experts": model.experts.count if model.experts else 1}, "tensor": _split_sizes(model)}

    def may_double(axis: str, size: int) -> bool:
        too_large = count_parameters(model) / model.layers / (expert * tensor) > _LAYER_PARAMETERS
        fits = math.gcd(*cut[axis].values()) % (2 * size) == len(devices) % (2 * data * expert * tensor) == 0
        return too_large and fits

    while not config.expert_parallel and expert < _EXPERT_WAYS and may_double("expert", expert):
        expert *= 2
    while not config.tensor_parallel and may_double("tensor", tensor):
        tensor *= 2
    require(
        model.experts or expert == 1, f"devices.expert_parallel is {expert}, but the model has no experts"
    )
    mesh = make_mesh(devices, data=data, expert=expert, tensor=tensor)
    for axis, sizes in cut.items():
        for name, size in sizes.items():
            given = mesh.shape[axis]
            require(
                size % given == 0,
                f"devices.{axis}_parallel is {given}, which does not divide the model's {size} {name}",
            )
    require(
        model.hidden_size % mesh.shape["fsdp"] == 0,
        f"FSDP is left {mesh.shape['fsdp']} devices, which does not divide the model's hidden size of "
        f"{model.hidden_size}; give more to --devices.data_parallel, expert_parallel or tensor_parallel",
    )
    return mesh


def _split_sizes(model: ModelConfig) -> dict[str, int]:
    sizes = {"attention heads": model.heads, "key-value heads": model.kv_heads}
    if not all(stack.sparse for stack in model.stacks):
        sizes["MLP channels"] = model.mlp_size
    return sizes | ({"channels of an expert": model.experts.size} if model.experts else {})
