"""The engine's weights on its mesh, and how they are updated in place.

Each device's part is updated by itself, so a process needs only its own slices, and no word from the others.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from swe17_jax.distributed.sharding import local_spans, overlap
from swe17_jax.errors import require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.hf.checkpoint import put, put_frozen
from swe17_jax.model.lora import held_dtype, is_frozen
from swe17_jax.model.transformer import Params, param_shapes, param_shardings
from swe17_jax.parallel import in_threads, usable_cores
from swe17_jax.records import WeightChange

_BATCH = 1 << 18  # the most elements that one call patches

Box = tuple[range, ...]
Batch = tuple[jax.Device, np.ndarray, np.ndarray]  # places in that device's part, and their new values


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def _overwrite(old: jax.Array, new: jax.Array) -> jax.Array:
    return new.astype(old.dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _scatter(part: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    """`places` has an index for each axis, since a flat one into a large parameter would not fit 32 bits."""
    axes = tuple(range(part.ndim))
    numbers = jax.lax.ScatterDimensionNumbers((), axes, axes)
    return jax.lax.scatter(part, places, values.astype(part.dtype), numbers, mode="promise_in_bounds")


def abstract_weights(model: ModelConfig, dtype: DTypeLike, mesh: Mesh | AbstractMesh) -> Params:
    """The shape, dtype and sharding of each of the engine's parameters."""

    def describe(path: Any, x: Any, place: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            x.shape, held_dtype(mesh) if is_frozen(model, path[-1].key) else dtype, sharding=place
        )

    return jax.tree.map_with_path(describe, param_shapes(model), param_shardings(model, mesh))


class DeviceWeights:
    """The parameters on the devices. An update replaces an array, or scatters its few changes into it.

    Under LoRA, the first update brings the frozen weights too, and the others only the adapters.
    """

    def __init__(self, model: ModelConfig, dtype: DTypeLike, mesh: Mesh) -> None:
        self._specs = flatten_dict(abstract_weights(model, dtype, mesh), sep="/")
        self._spans = {name: local_spans(x.sharding, x.shape) for name, x in self._specs.items()}
        self._frozen = {name for name in self._specs if is_frozen(model, name)}
        self._arrays: dict[str, jax.Array] = {}
        # On a CPU, XLA widens all of a bfloat16 array for each scatter, which is slower than replacing it.
        self._can_patch = mesh.devices.flat[0].platform != "cpu" or np.dtype(dtype) != jnp.bfloat16

    @property
    def params(self) -> Params:
        """The parameters, as the model takes them."""
        return unflatten_dict(self._arrays, sep="/")

    def needs(self, name: str, spans: tuple[range, ...]) -> bool:
        """Whether this process's devices hold any of that box of a parameter."""
        return any(all(overlap(spans, held)) for held in self._spans.get(name, {}).values())

    def stage(
        self, weights: Mapping[str, np.ndarray], changes: Sequence[WeightChange] | None
    ) -> Callable[[], None]:
        """Prepares an update while the devices decode. Returns a function that applies it."""
        frozen = self._frozen - self._arrays.keys()
        for name, spec in self._specs.items():
            if name in self._frozen - frozen:
                continue
            require(
                name in weights and weights[name].shape == spec.shape,
                f"the weights lack {name} of shape {spec.shape}",
            )
        if changes is None:
            whole = self._specs.keys() - self._frozen
        else:
            whole = {change.name for change in changes if change.offsets is None or not self._can_patch}
        sparse: dict[str, list[WeightChange]] = {}
        for change in changes or ():
            if change.name not in whole:
                sparse.setdefault(change.name, []).append(change)
        batches = in_threads(
            lambda name: list(self._batches(name, sparse[name], weights[name])), sparse, usable_cores()
        )
        patches = dict(zip(sparse, batches, strict=True))

        def apply() -> None:
            for name in sorted(frozen):
                self._arrays[name] = put_frozen(weights[name], self._specs[name].sharding)
            # One parameter at a time, so the device never holds two copies of the model.
            for name in sorted(whole | patches.keys()):
                spec, parts, first = self._specs[name], self._parts(name), name not in self._arrays
                if name in whole:
                    for new in put(weights[name], spec.sharding).addressable_shards:
                        parts[new.device] = _overwrite(parts[new.device], new.data)
                if first and self._can_patch:  # a patch that changes nothing, so that no later one compiles
                    patches[name] = list(self._idle_batches(name, weights[name]))
                for device, *batch in patches.pop(name, ()):
                    parts[device] = _scatter(parts[device], *batch)
                done = jax.block_until_ready([*parts.values()])
                self._arrays[name] = jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, done)

        return apply

    def _parts(self, name: str) -> dict[jax.Device, jax.Array]:
        if name in self._arrays:
            return {shard.device: shard.data for shard in self._arrays[name].addressable_shards}
        dtype, held = self._specs[name].dtype, self._spans[name]
        return {device: jnp.zeros([*map(len, held[device])], dtype, device=device) for device in held}

    def _batches(self, name: str, changes: Sequence[WeightChange], new: np.ndarray) -> Iterator[Batch]:
        spans = self._spans[name]
        # By box, so that the replicas of a part share their arrays.
        found: dict[Box, list[tuple[np.ndarray, np.ndarray]]] = {held: [] for held in spans.values()}
        for change in changes:
            flat = np.ravel_multi_index(change.origin, new.shape) + np.asarray(change.offsets, np.int64)
            index, values = np.unravel_index(flat, new.shape), new.reshape(-1).take(flat)
            touched = [range(at.min(), at.max() + 1) for at in index]
            for held in (held for held in found if all(overlap(touched, held))):
                cuts = zip(index, touched, overlap(touched, held), strict=True)
                inside = [(both.start <= at) & (at < both.stop) for at, own, both in cuts if both != own]
                here = np.flatnonzero(np.all(inside, 0)) if inside else slice(None)
                places = [at[here] - span.start for at, span in zip(index, held, strict=True)]
                found[held].append((np.stack(places, -1, dtype=np.int32), values[here]))
        while found:
            held, pieces = found.popitem()
            for batch in _cut(held, pieces) if pieces else ():
                yield from ((device, *batch) for device in spans if spans[device] == held)

    def _idle_batches(self, name: str, new: np.ndarray) -> Iterator[Batch]:
        for device, held in self._spans[name].items():
            # By slices, since the weights may still be on disk.
            value = np.ravel(new[tuple(slice(span.start, span.start + 1) for span in held)])
            corner = np.zeros((1, len(held)), np.int32), value
            yield from ((device, *batch) for batch in _cut(held, [corner]))


def _cut(held: Box, pieces: list[tuple[np.ndarray, np.ndarray]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Places and values in batches of one size for each part. The last is filled up with its last change."""
    places, values = map(np.concatenate, zip(*pieces, strict=True))
    size = min(max(math.prod(map(len, held)) >> 9, 64), _BATCH)
    for first in range(0, len(values), size):
        index = np.minimum(np.arange(first, first + size), len(values) - 1)
        yield places.take(index, 0), values.take(index)
