"""The KV cache: a fixed number of slots, each a context of fixed length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from swe17_jax.distributed.sharding import mesh_axes, on_each_device, sharding, spec
from swe17_jax.kernels import attention
from swe17_jax.model.config import ModelConfig

_AXES = ("layer", "batch", "kv_heads", None, None)
_ALL = PartitionSpec()
_MIN_BLOCK = 32


class Cache(NamedTuple):
    """Every layer's keys and values, for each slot's context so far.

    With latent attention there is one head: `keys` are the rotated channels that all heads share, and
    `values` are the latent vectors.
    """

    keys: Any  # [layers, slots, H, S, C]
    values: Any

    @classmethod
    def abstract(cls, config: ModelConfig, slots: int, length: int, dtype: DTypeLike, mesh: Mesh) -> "Cache":
        """Describes a cache's shapes, dtype and layout on the mesh, without allocating it."""
        heads, sizes = config.kv_heads, (config.head_size, config.head_size)
        if config.latent:
            heads, sizes = 1, (config.latent.rope_size, config.latent.rank)
        shapes = [(config.layers, slots, heads, length, size) for size in sizes]
        return cls(*(jax.ShapeDtypeStruct(s, dtype, sharding=sharding(mesh, _AXES, s)) for s in shapes))

    def zeros(self) -> "Cache":
        """Allocates an empty cache with this one's shapes and layout."""
        return Cache(*(jnp.zeros(x.shape, x.dtype, device=x.sharding) for x in self))

    @property
    def length(self) -> int:
        """The number of positions in a slot."""
        return self.keys.shape[3]

    def write(
        self,
        layer: jax.Array,
        slots_B: jax.Array | None,
        positions_BT: jax.Array,
        k_BTHC: jax.Array,
        v_BTHC: jax.Array,
    ) -> "Cache":
        """Stores one layer's keys and values: row b in slot b, or in `slots_B[b]`.

        Positions past the end of a slot are dropped.
        """
        place = self._place
        rows = place[1] if slots_B is None else None

        def local(cache: Cache, new: Cache, layer: jax.Array, slots_B: Any, positions_BT: jax.Array) -> Cache:
            index_B = jnp.arange(len(positions_BT))
            if slots_B is not None:
                index_B, here_B = cache._find(slots_B, place)
                positions_BT = jnp.where(here_B[:, None], positions_BT, cache.length)
            at = layer, index_B[:, None], slice(None), positions_BT
            return _each(lambda x, y: x.at[at].set(y, mode="drop"), cache, new)

        specs = (place, PartitionSpec(rows, None, place[2]), _ALL, _ALL, PartitionSpec(rows))
        return on_each_device(local, specs, place)(self, Cache(k_BTHC, v_BTHC), layer, slots_B, positions_BT)

    def attend(
        self,
        layer: jax.Array,
        slots_B: jax.Array | None,
        positions_BT: jax.Array,
        reach: Any,
        *queries_BTHGC: jax.Array,
    ) -> jax.Array:
        """Attends to one layer's first `reach` positions, a block at a time, and reads none beyond them.

        The logits are the first queries' products with the keys. Latent attention passes second queries,
        whose products with the values are added.
        """
        place, size = self._place, _block_size(self.length)
        rows = place[1] if slots_B is None else None
        if place[2]:
            by_head = PartitionSpec(rows, None, place[2], None)
        else:  # each device has every key-value head, so the devices share out each one's query heads
            by_head = PartitionSpec(rows, None, None, *spec(("heads",), queries_BTHGC[0].shape[3:4]))

        def local(cache: Cache, queries: Any, positions_BT: jax.Array, shared: Any) -> jax.Array:
            layer, slots_B, reach = shared
            index_B, here_B = (None, None) if slots_B is None else cache._find(slots_B, place)

            def block(number: jax.Array) -> Any:
                start = jnp.minimum(number * size, cache.length - size)  # the last may overlap its neighbour
                read = _each(lambda x: _read(x, layer, index_B, start, size), cache)
                index_S = start + jnp.arange(size)
                mask_BTS = (number * size <= index_S) & (index_S <= positions_BT[..., None])
                return sum(map(attention.scores, queries, read)), read.values, mask_BTS

            blocks = -(-reach // size)  # rounded up
            shape = (*queries[0].shape[:-1], cache.values.shape[-1])
            mixed = attention.mix_blocks(block, blocks, shape).astype(cache.values.dtype)
            if here_B is not None and (names := mesh_axes(place[1])):
                return jax.lax.psum(jnp.where(here_B[:, None, None, None, None], mixed, 0), names)
            return mixed

        specs = (place, by_head, PartitionSpec(rows), _ALL)
        return on_each_device(local, specs, by_head)(
            self, queries_BTHGC, positions_BT, (layer, slots_B, reach)
        )

    def take_slot(self, slot: jax.Array) -> "Cache":
        """Returns a cache of that one slot, copied to every device."""
        place = self._place

        def local(cache: Cache, slot: jax.Array) -> Cache:
            index, here = cache._find(slot, place)
            taken = _each(lambda x: x[:, index][:, None], cache)
            if names := mesh_axes(place[1]):
                return jax.lax.psum(_each(lambda x: jnp.where(here, x, 0), taken), names)
            return taken

        return on_each_device(local, (place, _ALL), PartitionSpec(None, None, place[2]))(self, slot)

    def fill_slot(self, slot: jax.Array, taken: "Cache") -> "Cache":
        """Overwrites a slot with one that `take_slot` returned."""
        place = self._place

        def local(cache: Cache, slot: jax.Array, taken: Cache) -> Cache:
            index, here = cache._find(slot, place)
            index = jnp.where(here, index, cache.keys.shape[1])
            return _each(lambda x, y: x.at[:, index].set(y[:, 0], mode="drop"), cache, taken)

        specs = (place, _ALL, PartitionSpec(None, None, place[2]))
        return on_each_device(local, specs, place)(self, slot, taken)

    @property
    def _place(self) -> PartitionSpec:
        return spec(_AXES, self.keys.shape)

    def _find(self, slot: jax.Array, place: PartitionSpec) -> tuple[jax.Array, jax.Array]:
        """Returns a slot's index on the devices that hold it, and whether this device is one of them.

        If XLA indexed the slots itself, it would first gather all of them on every device.
        """
        device, index = divmod(slot, self.keys.shape[1])
        names = mesh_axes(place[1])
        this_device = jax.lax.axis_index(names) if names else 0
        return index, device == this_device


def _block_size(length: int) -> int:
    """How many positions are read at once: a power of two that cuts a long slot into 16 to 32 blocks."""
    power_of_two = 2 ** (length.bit_length() - 1)  # the largest that is at most `length`
    return min(length, max(_MIN_BLOCK, power_of_two // 16))


def _each(function: Callable[..., jax.Array], *caches: Cache) -> Cache:
    return jax.tree.map(function, *caches)


def _read(
    x: jax.Array, layer: jax.Array, index_B: jax.Array | None, start: jax.Array, size: int
) -> jax.Array:
    """Reads `size` positions from `start` in one layer: [B, H, size, C], for the given slots or for all."""

    def slots(first: Any, count: int) -> jax.Array:
        sizes = (1, count, x.shape[2], size, x.shape[4])
        return jax.lax.dynamic_slice(x, (layer, first, 0, start, 0), sizes)[0]

    if index_B is None:
        return slots(0, x.shape[1])
    return jax.vmap(lambda index: slots(index, 1)[0])(index_B)
