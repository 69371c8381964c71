"""Attention over a packed row, and over a cache. Queries come already scaled.

A row is a forest in depth-first order: token s is seen by the tokens s <= t < ends[s].
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention

from swe17_jax.distributed.sharding import on_each_device, spec

PLAIN, SPLASH, INTERPRETED_SPLASH = "plain", "splash", "interpreted splash"

_QUERIES = 1024  # whose scores are held at once, without the kernel
_SHORT_PART = 128
_BLOCK = 512  # of the kernel


def scores(q_BTHGC: jax.Array, k_BHSC: jax.Array) -> jax.Array:
    """Returns the logits as [B, H, T, G, S], the order that the product gives without a transpose."""
    return _product(q_BTHGC.swapaxes(1, 2), k_BHSC, 3)


def _product(x_BHTGN: jax.Array, y_BHSC: jax.Array, axis: int) -> jax.Array:
    numbers = ((4,), (axis,)), ((0, 1), (0, 1))
    return jax.lax.dot_general(x_BHTGN.astype(y_BHSC.dtype), y_BHSC, numbers, "highest", jnp.float32)


def _masked(scores_BHTGS: jax.Array, mask_BTS: jax.Array) -> jax.Array:
    return jnp.where(mask_BTS[:, None, :, None], scores_BHTGS, -jnp.inf)


def _mask(index_T: jax.Array, ends_BS: jax.Array) -> jax.Array:
    return (jnp.arange(ends_BS.shape[-1]) <= index_T[:, None]) & (index_T[:, None] < ends_BS[..., None, :])


def _by_queries(
    reduce: Callable[[jax.Array], jax.Array], q_BTHGC: jax.Array, k_BHSC: jax.Array, ends_BS: jax.Array
) -> jax.Array:
    """`reduce(masked scores)` gives [B, T, ...]. A row's scores are made a part at a time."""
    rows, length = ends_BS.shape

    def part(queries: tuple[jax.Array, jax.Array], seen: int = length) -> jax.Array:
        return reduce(_masked(scores(queries[0], k_BHSC[:, :, :seen]), _mask(queries[1], ends_BS[:, :seen])))

    if length <= _QUERIES:  # few enough parts for each to have its own shape, and skip the keys after it
        cuts = itertools.pairwise([*range(0, length, max(_SHORT_PART, length // 4)), length])
        return jnp.concatenate([part((q_BTHGC[:, a:b], jnp.arange(a, b)), b) for a, b in cuts], 1)
    parts = -(-length // _QUERIES)
    size = -(-length // parts)
    padded = jnp.pad(q_BTHGC, [(0, 0), (0, parts * size - length), (0, 0), (0, 0), (0, 0)])
    cut = padded.reshape(rows, parts, size, *padded.shape[2:]).swapaxes(0, 1)
    index = jnp.minimum(jnp.arange(parts * size), length - 1)  # so that every query sees something
    results = jax.lax.map(jax.checkpoint(part), (cut, index.reshape(parts, size)))
    return results.swapaxes(0, 1).reshape(rows, parts * size, *results.shape[3:])[:, :length]


def _plain(q_BTHGC: jax.Array, k_BHSC: jax.Array, v_BHSC: jax.Array, ends_BS: jax.Array) -> jax.Array:
    def mix(scores_BHTGS: jax.Array) -> jax.Array:
        # Dividing after the product, and not before, divides C numbers for each query and not S.
        weights = jnp.exp(scores_BHTGS - jax.lax.stop_gradient(scores_BHTGS.max(-1, keepdims=True)))
        mixed = _product(weights, v_BHSC[:, :, : weights.shape[-1]], 2) / weights.sum(-1, keepdims=True)
        return mixed.astype(v_BHSC.dtype).swapaxes(1, 2)

    return _by_queries(mix, q_BTHGC, k_BHSC, ends_BS)


def _splash(
    q_BTHGC: jax.Array, k_BHSC: jax.Array, v_BHSC: jax.Array, ends_BS: jax.Array, interpret: bool
) -> jax.Array:
    length = ends_BS.shape[1]
    size: Any = math.gcd(length, _BLOCK)
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    blocks = splash_attention.BlockSizes(**dict.fromkeys(names, size))

    def row(arrays: tuple[jax.Array, ...]) -> jax.Array:
        q_THGC, k_HSC, v_HSC, ends_S = arrays
        # Segment ids cannot say that branches share a prompt. With a mask, the kernel skips its empty blocks.
        kernel = splash_attention.make_splash_mha_single_device(
            _mask(jnp.arange(length), ends_S)[None], block_sizes=blocks, interpret=interpret
        )
        # The flag only names a scope. JAX makes an array of it, and then fails to read that under jit.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
        mixed = kernel(q_THGC.reshape(length, -1, q_THGC.shape[-1]).swapaxes(0, 1), k_HSC, v_HSC)
        return mixed.swapaxes(0, 1).reshape(*q_THGC.shape[:-1], -1)

    return jax.lax.map(row, (q_BTHGC, k_BHSC, v_BHSC, ends_BS))


def attend(
    q_BTHGC: jax.Array, k_BHSC: jax.Array, v_BHSC: jax.Array, ends_BS: jax.Array, kernel: str
) -> jax.Array:
    """Mixes the values of each token's ancestors in its row, itself included: [B, T, H, G, C]."""
    local = _plain if kernel == PLAIN else functools.partial(_splash, interpret=kernel == INTERPRETED_SPLASH)
    queries = spec(("batch", None, "kv_heads"), q_BTHGC.shape[:3])
    keys = spec(("batch", "kv_heads"), k_BHSC.shape[:2])
    specs = (queries, keys, keys, spec(("batch",), ends_BS.shape[:1]))
    return on_each_device(local, specs, queries)(q_BTHGC, k_BHSC, v_BHSC, ends_BS)


def peaks(q_BTHGC: jax.Array, k_BHSC: jax.Array, ends_BS: jax.Array, real_BT: jax.Array) -> jax.Array:
    """Each head's largest attention logit, or 0 if that is more."""
    found_BTHG = _by_queries(
        lambda x: x.max(-1).swapaxes(1, 2), *jax.lax.stop_gradient((q_BTHGC, k_BHSC)), ends_BS
    )
    return jnp.where(real_BT[:, :, None, None], found_BTHG, 0).max((0, 1), initial=0).ravel()
