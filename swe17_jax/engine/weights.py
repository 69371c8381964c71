"""The engine's weights on its mesh, and how they are updated in place."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from swe17_jax.errors import require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.transformer import Params, param_shapes, param_shardings
from swe17_jax.records import Change

_BATCH = 1 << 15  # elements patched by one call; fixed, so that a parameter needs one program


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def _overwrite(old: jax.Array, new: jax.Array) -> jax.Array:
    return new.astype(old.dtype)


def _scatter(array: jax.Array, origin: jax.Array, offsets: jax.Array, values: jax.Array) -> jax.Array:
    # An origin and offsets, since a flat index into a large parameter would not fit 32 bits.
    places = tuple(origin[axis] + at for axis, at in enumerate(jnp.unravel_index(offsets, array.shape)))
    return array.at[places].set(values.astype(array.dtype), indices_are_sorted=True)


class DeviceWeights:
    def __init__(self, model: ModelConfig, dtype: DTypeLike, mesh: Mesh) -> None:
        places = flatten_dict(param_shardings(model, mesh), sep="/")
        self._specs = {
            name: jax.ShapeDtypeStruct(x.shape, dtype, sharding=places[name])
            for name, x in flatten_dict(param_shapes(model), sep="/").items()
        }
        self._arrays: dict[str, jax.Array] = {}
        self._scatters: dict[str, Any] = {}
        # On a CPU, XLA widens all of a bfloat16 array for each scatter, which is slower than replacing it.
        self._can_patch = mesh.devices.flat[0].platform != "cpu" or np.dtype(dtype) != jnp.bfloat16

    @property
    def params(self) -> Params:
        return unflatten_dict(self._arrays, sep="/")

    def stage(
        self, weights: Mapping[str, np.ndarray], changes: Sequence[Change] | None
    ) -> Callable[[], None]:
        """Does all that can be done while the device decodes, compiling included. Returns the rest."""
        for name, spec in self._specs.items():
            require(
                name in weights and weights[name].shape == spec.shape,
                f"the weights lack {name} of shape {spec.shape}",
            )
        if changes is None:
            whole = set(self._specs)
        else:
            whole = {change.name for change in changes if change.offsets is None or not self._can_patch}
        patches = []
        for change in changes or ():
            if change.name not in whole and change.offsets is not None:
                patches += self._batches(change.name, change.origin, change.offsets, weights[change.name])

        def apply() -> None:
            # One parameter at a time, so the device never holds two copies of the model.
            for name in sorted(whole):
                spec = self._specs[name]
                if name not in self._arrays:
                    self._arrays[name] = jnp.zeros(spec.shape, spec.dtype, device=spec.sharding)
                new = jax.device_put(weights[name], spec.sharding)
                self._arrays[name] = _overwrite(self._arrays[name], new).block_until_ready()
            for name, *batch in patches:
                self._arrays[name] = self._scatters[name](self._arrays[name], *batch).block_until_ready()

        return apply

    def _batches(self, name: str, origin: Sequence[int], offsets: np.ndarray, new: np.ndarray) -> list[tuple]:
        size = min(_BATCH, new.size)
        offsets = np.pad(offsets, (0, -len(offsets) % size), mode="edge").reshape(-1, size)
        values = new.reshape(-1)[np.ravel_multi_index(tuple(origin), new.shape) :].take(offsets)
        batches = [(name, np.array(origin, np.int32), *batch) for batch in zip(offsets, values, strict=True)]
        if name not in self._scatters:
            spec = self._specs[name]
            scatter = jax.jit(_scatter, donate_argnums=0, out_shardings=spec.sharding)
            self._scatters[name] = scatter.lower(spec, *batches[0][1:]).compile()
        return batches
