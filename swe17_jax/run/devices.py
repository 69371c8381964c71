"""Chooses the trainer's mesh, and says why a model does not go on a mesh."""

import itertools
import math
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, Mesh

from swe17_jax.distributed import world
from swe17_jax.distributed.chips import GIB
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.distributed.sharding import AXES, make_mesh, slices_of
from swe17_jax.errors import require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.transformer import count_parameters
from swe17_jax.run.footprint import Workload, training_memory

_LAYER_PARAMETERS = 6e8  # FSDP gathers one layer at a time: a device's part of it should stay below this
_EXPERT_WAYS = 8  # a longer expert axis would leave a machine of GPUs, and its fast links

Sizes = dict[str, int]  # of each mesh axis but fsdp, which gets the devices that are left


def check_devices(config: DeviceConfig) -> None:
    """Refuses what can be refused before the model is known."""
    require(
        jax.process_count() == world.size(),
        f"these devices belong to {jax.process_count()} processes; start them with --world.coordinator=auto",
    )
    make_mesh(jax.devices(), **{axis: size or 1 for axis, size in given_sizes(config).items()})


def mesh_for(
    model: ModelConfig,
    config: DeviceConfig,
    devices: Sequence[jax.Device] | None = None,
    workload: Workload | None = None,
) -> Mesh:
    """Returns the mesh for these devices, or for all. A trainer passes its `workload`, so that it fits."""
    devices = devices or jax.devices()
    mesh = choose_mesh(model, config, len(devices), slices_of(devices), memory_of(devices), workload)
    return on_devices(mesh, devices)


def on_devices(mesh: AbstractMesh, devices: Sequence[jax.Device]) -> Mesh:
    """Arranges the devices as a mesh of that shape."""
    return make_mesh(devices, **{axis: size for axis, size in mesh.shape.items() if axis != "fsdp"})


def choose_mesh(
    model: ModelConfig,
    config: DeviceConfig,
    count: int,
    slices: int,
    memory: int,
    workload: Workload | None = None,
) -> AbstractMesh:
    """Chooses the sizes that `config` leaves open, for `count` devices of `memory` bytes each.

    The usual mesh splits a layer only if it is too large to gather. A CPU, whose `memory` is 0, always gets
    that one. Elsewhere, if the model does not divide it or the workload is estimated not to fit, the first of
    `_alternatives` that serves is taken, or else the one that needs the least memory.
    """

    def refused(sizes: Sizes) -> str:
        teacher = workload.teacher if workload else None
        return refusal(model, sizes, count) or (_teachers_refusal(teacher, sizes, count) if teacher else "")

    usual, needs = _usual_sizes(model, config, count, slices), {}
    for sizes in (usual, *(_alternatives(model, config, usual, count) if memory else ())):
        if refused(sizes):
            continue
        mesh = abstract_mesh(sizes, count)
        if not (workload and memory):
            return mesh
        needs[mesh] = max(sum(spent.values()) for spent in training_memory(model, workload, mesh).values())
        if needs[mesh] <= memory:
            return mesh
    require(needs, refused(usual))
    return min(needs, key=needs.__getitem__)


def memory_of(devices: Sequence[jax.Device]) -> int:
    """Returns the bytes that JAX has on each device, or 0 if they have no limit, as on a CPU."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    limit = (local[0].memory_stats() or {}).get("bytes_limit", 0)
    return limit // GIB * GIB  # rounded, so that every process of a role chooses alike


def given_sizes(config: DeviceConfig) -> Sizes:
    """Returns the sizes that the flags ask for, with 0 for those left open."""
    return {axis: getattr(config, f"{axis}_parallel") for axis in AXES if axis != "fsdp"}


def abstract_mesh(sizes: Sizes, count: int) -> AbstractMesh:
    """Returns the mesh of `count` devices with these sizes."""
    shape = sizes | {"fsdp": count // math.prod(sizes.values())}
    return AbstractMesh(tuple(shape[axis] for axis in AXES), AXES)


def _usual_sizes(model: ModelConfig, config: DeviceConfig, count: int, slices: int) -> Sizes:
    """A CPU always gets these sizes. If they changed, a stored run would resume with other bits."""
    given = given_sizes(config)
    sizes = {axis: size or 1 for axis, size in given.items()} | {"data": given["data"] or slices}
    layer = count_parameters(model) / model.layers
    # Beyond the key-value heads, a tensor axis would have to copy them.
    for axis, most in (("expert", _EXPERT_WAYS), ("tensor", math.gcd(model.kv_heads, count))):
        while (
            not given[axis]
            and sizes[axis] < most
            and layer / (sizes["expert"] * sizes["tensor"]) > _LAYER_PARAMETERS
            and math.gcd(*_split_by(model)[axis].values()) % (2 * sizes[axis]) == 0
            and count % (2 * math.prod(sizes.values())) == 0
        ):
            sizes[axis] *= 2
    return sizes


def _alternatives(model: ModelConfig, config: DeviceConfig, usual: Sizes, count: int) -> list[Sizes]:
    """Lists the choices of the open sizes, starting with the one that should communicate least.

    Devices that share a row exchange activations in every layer, so the fewest do. A context axis exchanges
    them only around attention, so it comes before a tensor axis.
    """
    divisors = [size for size in range(1, count + 1) if count % size == 0]
    open_axes = [axis for axis, size in given_sizes(config).items() if not size and axis != "data"]
    choices = (
        usual | dict(zip(open_axes, sizes, strict=True))
        for sizes in itertools.product(divisors, repeat=len(open_axes))
    )

    def sharers(sizes: Sizes) -> int:
        return sizes["context"] * sizes["tensor"]

    def cost(sizes: Sizes) -> tuple[float, ...]:
        return sharers(sizes), sizes["tensor"], abs(math.log(sizes["expert"] / usual["expert"]))

    # The devices that share a row divide its heads between them, and its tokens: a multiple of 128.
    return sorted((sizes for sizes in choices if math.gcd(model.heads, 128) % sharers(sizes) == 0), key=cost)


def _split_by(model: ModelConfig) -> dict[str, dict[str, int]]:
    """Returns what each axis must divide, by the names that an error gives them."""
    tensor = {"attention heads": model.heads}
    if model.recurrent:
        tensor["key heads of a recurrent layer"] = model.recurrent.key_heads
    if not all(stack.sparse for stack in model.stacks):
        tensor["MLP channels"] = model.mlp_size
    if model.experts:
        tensor["channels of an expert"] = model.experts.size
    return {"expert": {"experts": model.experts.count if model.experts else 1}, "tensor": tensor}


def _teachers_refusal(teacher: ModelConfig, sizes: Sizes, count: int) -> str:
    """A dense teacher's rows are spread along the student's expert axis, as along any other batch axis."""
    reason = refusal(teacher, sizes if teacher.experts else sizes | {"expert": 1}, count)
    return reason and f"for the teacher, {reason}"


def refusal(model: ModelConfig, sizes: Sizes, count: int) -> str:
    """Says why the model does not go on such a mesh, or returns an empty string."""
    if sizes["expert"] > 1 and not model.experts:
        return f"devices.expert_parallel is {sizes['expert']}, but the model has no experts"
    fsdp, rest = divmod(count, math.prod(sizes.values()))
    if rest:
        names = " × ".join(f"{axis}_parallel" for axis in sizes)
        numbers = " × ".join(map(str, sizes.values()))
        return f"devices.{names} is {numbers}, which does not divide the {count} devices"
    for axis, parts in _split_by(model).items():
        for name, size in parts.items():
            if size % sizes[axis]:
                flag = f"devices.{axis}_parallel"
                return f"{flag} is {sizes[axis]}, which does not divide the model's {size} {name}"
    if model.hidden_size % (sharding := fsdp * sizes["context"]):
        return (
            f"FSDP is left {sharding} devices, which does not divide the model's hidden size of "
            f"{model.hidden_size}; give more to --devices.data_parallel, expert_parallel or tensor_parallel"
        )
    return ""
