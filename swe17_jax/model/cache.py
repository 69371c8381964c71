"""The KV cache: a fixed number of slots, each a context of fixed length."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from swe17_jax.model.config import ModelConfig
from swe17_jax.sharding import sharding


class Cache(NamedTuple):
    keys: jax.Array  # [layers, slots, H, S, C]
    values: jax.Array  # the same

    @classmethod
    def empty(cls, config: ModelConfig, slots: int, length: int, dtype: DTypeLike, mesh: Mesh) -> "Cache":
        shape = (config.layers, slots, config.kv_heads, length, config.head_size)
        place = sharding(mesh, ("layer", "batch", "kv_heads", None, None), shape)
        return cls(jnp.zeros(shape, dtype, device=place), jnp.zeros(shape, dtype, device=place))

    @property
    def length(self) -> int:
        return self.keys.shape[3]

    def write(
        self,
        layer: jax.Array,
        slot: jax.Array | int,
        positions_BT: jax.Array,
        k_BTHC: jax.Array,
        v_BTHC: jax.Array,
    ) -> "Cache":
        """Row b goes to slot `slot` + b. Positions past the end, which mark padding, are dropped."""
        slots_B1 = slot + jnp.arange(len(positions_BT))[:, None]
        return Cache(
            self.keys.at[layer, slots_B1, :, positions_BT].set(k_BTHC, mode="drop"),
            self.values.at[layer, slots_B1, :, positions_BT].set(v_BTHC, mode="drop"),
        )

    def read(self, layer: jax.Array, slot: jax.Array | int, rows: int) -> tuple[jax.Array, jax.Array]:
        """Keys and values [B, H, S, C] of `rows` slots from `slot` on."""
        start, size = (layer, slot, 0, 0, 0), (1, rows, *self.keys.shape[2:])
        return jax.lax.dynamic_slice(self.keys, start, size)[0], jax.lax.dynamic_slice(
            self.values, start, size
        )[0]

    def copy_slot(self, source: jax.Array, target: jax.Array) -> "Cache":
        return Cache(*(x.at[:, target].set(x[:, source]) for x in self))

    def take_slot(self, slot: jax.Array) -> "Cache":
        return Cache(*(x[:, slot][:, None] for x in self))

    def fill_slot(self, slot: jax.Array, other: "Cache", other_slot: jax.Array) -> "Cache":
        return Cache(*(x.at[:, slot].set(y[:, other_slot]) for x, y in zip(self, other, strict=True)))
