"""The device mesh, and the one table from logical axes to mesh axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from swe17_jax.errors import require

Axes = Sequence[str | None]

AXES = ("data", "fsdp", "expert", "context", "tensor")  # from the slowest links to the fastest

# Other names are replicated.
RULES = {
    "batch": ("data", "fsdp", "expert"),
    "tokens": ("context",),  # of a row, inside attention's projections and the MLP
    "sequence": ("context", "tensor"),  # of a row in the residual stream, which rematerialisation keeps
    "embed": ("fsdp", "context"),  # the devices that share a row also shard the parameters, as FSDP's do
    "latent": ("fsdp", "context"),  # in the matrices that read it, which have no "embed"
    "experts": ("expert",),
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "states": ("tensor", "context"),  # the heads of a recurrent layer, while it passes through a whole row
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "draws": ("data", "fsdp", "expert", "tensor"),  # the rows of logits that the engine samples from
}


def slices_of(devices: Sequence[jax.Device]) -> int:
    """Counts the TPU slices that the devices belong to. Other devices count as one slice."""
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1


def make_mesh(
    devices: Sequence[jax.Device] | None = None,
    *,
    data: int = 1,
    expert: int = 1,
    context: int = 1,
    tensor: int = 1,
) -> Mesh:
    """Arranges the devices along `AXES`. FSDP gets those that the other axes leave.

    The first axes that can span the slow links between TPU slices do so.
    """
    devices = devices or jax.devices()
    fsdp, rest = divmod(len(devices), data * expert * context * tensor)
    require(
        not rest,
        f"devices.data_parallel × expert_parallel × context_parallel × tensor_parallel is "
        f"{data} × {expert} × {context} × {tensor}, which does not divide the {len(devices)} devices",
    )
    shape, slices = (data, fsdp, expert, context, tensor), slices_of(devices)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // spanned for size, spanned in zip(shape, across, strict=True)]
    # Splitting lets an axis take part of a ring, so that any sizes fit any torus.
    if slices > 1:
        grid = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def ways(mesh: Mesh | AbstractMesh, axis: str) -> int:
    """Returns the number of parts into which the mesh can cut a logical axis."""
    return math.prod(mesh.shape[name] for name in RULES[axis])


def spec(axes: Axes, shape: Sequence[int], mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    """Translates an array's logical axes into a `PartitionSpec` on the given mesh, or the current one.

    A mesh axis that does not divide its dimension, such as the one row of a prefill, is left out.
    """
    mesh = mesh or jax.sharding.get_abstract_mesh()
    entries = []
    for axis, size in zip(axes, shape, strict=True):
        names = []
        for name in RULES.get(axis or "", ()):
            if (count := mesh.shape.get(name, 1)) > 1 and size % count == 0:
                names.append(name)
                size //= count
        entries.append(tuple(names) or None)
    return PartitionSpec(*entries)


def mesh_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Returns the mesh axes in one entry of a `PartitionSpec`, as a tuple."""
    return (entry,) if isinstance(entry, str) else entry or ()


def sharding(mesh: Mesh | AbstractMesh, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
    """Returns the layout of an array with these logical axes. With none, every device holds all of it."""
    return NamedSharding(mesh, spec(axes, shape, mesh))


def local_spans(place: Sharding, shape: Sequence[int]) -> dict[jax.Device, tuple[range, ...]]:
    """Returns the indices along each axis that each of this process's devices holds of an array."""
    indices: Any = place.addressable_devices_indices_map(tuple(shape))
    return {
        device: tuple(range(size)[at] for size, at in zip(shape, index, strict=True))
        for device, index in indices.items()
    }


def overlap(a: Sequence[range], b: Sequence[range]) -> list[range]:
    """Intersects two boxes, given as a range for each axis. They meet if no range of the result is empty."""
    return [range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)]


def constrain(x: jax.Array, axes: Axes) -> jax.Array:
    """Pins an activation's layout under the current mesh, if there is one."""
    if jax.sharding.get_abstract_mesh().empty:
        return x
    return jax.lax.with_sharding_constraint(x, spec(axes, x.shape))


def on_each_device(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`shard_map` over the current mesh, for work that XLA must not lay out in its own way."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return function
    mapped = jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    # JAX 0.12 cannot add a gradient in place to a weight that goes straight into such a map. A copy
    # stands between the two, and compiles to nothing.
    return lambda *arguments: mapped(*jax.tree.map(_copied, arguments))


def _copied(x: Any) -> Any:
    return x.copy() if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, np.floating) else x
