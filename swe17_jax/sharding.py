"""The device mesh, and the one table from logical axes to mesh axes."""

from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from swe17_jax.errors import require

Axes = Sequence[str | None]

# "embed" on the data axis shards weights and optimizer state as FSDP does. Other names are replicated.
RULES = {
    "batch": "data",
    "embed": "data",
    "heads": "model",
    "kv_heads": "model",
    "mlp": "model",
    "vocab": "model",
}


def make_mesh(model_parallel: int = 1, devices: Sequence[jax.Device] | None = None) -> Mesh:
    devices = devices or jax.devices()
    require(
        model_parallel >= 1 and len(devices) % model_parallel == 0,
        f"model_parallel is {model_parallel}, which does not divide the {len(devices)} devices",
    )
    shape = (len(devices) // model_parallel, model_parallel)
    return jax.make_mesh(shape, ("data", "model"), axis_types=(AxisType.Auto,) * 2, devices=devices)


def _spec(mesh: Mesh | AbstractMesh, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
    names = [RULES.get(axis or "") for axis in axes]
    # A dimension that its mesh axis does not divide, such as 3 KV heads on 2 devices, is replicated.
    return PartitionSpec(
        *(
            name if name and size % mesh.shape[name] == 0 else None
            for name, size in zip(names, shape, strict=True)
        )
    )


def sharding(mesh: Mesh, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
    """Where an array with these logical axes lives; with none, on every device."""
    return NamedSharding(mesh, _spec(mesh, axes, shape))


def constrain(x: jax.Array, axes: Axes) -> jax.Array:
    """Pins an activation's layout under the current mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    return x if mesh.empty else jax.lax.with_sharding_constraint(x, _spec(mesh, axes, x.shape))
