"""Gated DeltaNet, the token mixer of most of Qwen3.5's layers: its projections, and the call of the rule."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from swe17_jax.distributed.sharding import constrain, on_each_device, spec
from swe17_jax.kernels.delta_rule import Inputs, within_rows
from swe17_jax.model.attention import Attended
from swe17_jax.model.kv_cache import Cache
from swe17_jax.model.layer import Context, Layer, declare, rms_norm


def gated_delta_net(
    layer: Layer, h_BTD: jax.Array, cache: Cache | None, number: jax.Array, context: Context
) -> Attended:
    """Mixes tokens through a state of fixed size, where attention would keep every key and value.

    Checkpoints fuse the queries, keys and values. Here they are apart, for Muon to take each alone.
    """
    sizes = layer.config.recurrent
    assert sizes
    keys, values = sizes.key_heads * sizes.key_size, sizes.value_heads * sizes.value_size
    widths = {"linear_q": keys, "linear_k": keys, "linear_v": values}

    def by_head(x: jax.Array) -> jax.Array:
        return x.reshape(*h_BTD.shape[:2], sizes.key_heads, -1)

    parts = [by_head(layer.project(name, h_BTD, "embed", heads=width)) for name, width in widths.items()]
    taps = [layer.weight(f"{name}_taps", heads=width, taps=sizes.taps) for name, width in widths.items()]
    taps_HXW = jnp.concatenate([each.reshape(sizes.key_heads, -1, sizes.taps) for each in taps], 1)

    def gate(name: str) -> jax.Array:
        matrix = layer.weight(name, gates=sizes.value_heads, embed=h_BTD.shape[-1])
        return jnp.einsum(
            "btd,hd->bth", h_BTD, matrix, precision="highest", preferred_element_type=jnp.float32
        )

    log_rate, shift = (
        declare(layer, name, nn.initializers.constant(start), gates=sizes.value_heads).astype(jnp.float32)
        for name, start in (("decay_log_rate", -2.0), ("decay_shift", 0.0))
    )
    log_alpha = -jnp.exp(log_rate) * jax.nn.softplus(gate("decay") + shift)
    inputs = Inputs(jnp.concatenate(parts, -1), by_head(log_alpha), by_head(jax.nn.sigmoid(gate("beta"))))

    if cache is None:
        mixed = _within_rows(inputs, taps_HXW, context, sizes.key_size)
    else:
        mixed, cache = cache.recur(number, inputs, taps_HXW)
    scale = declare(layer, "linear_norm", nn.initializers.ones, channel=sizes.value_size)
    mixed = rms_norm(
        mixed.reshape(*h_BTD.shape[:2], -1, sizes.value_size), scale, layer.config.norm_eps
    ).reshape(*h_BTD.shape[:2], values)
    output_gate = jax.nn.silu(layer.project("linear_gate", h_BTD, "embed", heads=values).astype(jnp.float32))
    return (mixed * output_gate).astype(mixed.dtype), cache, None


def _within_rows(inputs: Inputs, taps_HXW: jax.Array, context: Context, key_size: int) -> jax.Array:
    """The devices that share a row trade its tokens for its heads, since a state passes through all of it."""
    rows, _, heads, _ = inputs.x_THX.shape
    by_row, by_head = spec(("batch", "states"), (rows, heads))
    place = PartitionSpec(by_row, None, by_head)
    specs = place, PartitionSpec(by_head), PartitionSpec(by_row), PartitionSpec(by_row)
    local = on_each_device(functools.partial(within_rows, key_size=key_size), specs, place)
    # Without these, XLA would have the projections on either side split by head too, and move their weights.
    by_token = functools.partial(constrain, axes=("batch", "tokens", "heads", None))
    mixed = local(Inputs(*map(by_token, inputs)), taps_HXW, context.positions_BT, context.ends_BS)
    return by_token(mixed.reshape(*mixed.shape[:3], -1))
