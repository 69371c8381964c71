"""A layer's attention, grouped-query or latent: its projections, and the call of a kernel or the cache."""

import jax
import jax.numpy as jnp

from swe17_jax.kernels import attention
from swe17_jax.model.kv_cache import Cache
from swe17_jax.model.layer import Context, Layer

# The mixed values by head, the cache with these tokens added, and each head's largest logit if asked for.
Attended = tuple[jax.Array, Cache | None, jax.Array | None]

# The norms of latent attention's small vectors ignore rms_norm_eps, in the models' code and in transformers.
_LATENT_EPS = 1e-6


def grouped_query_attention(
    layer: Layer, h_BTD: jax.Array, cache: Cache | None, number: jax.Array, context: Context
) -> Attended:
    """Attention in which several query heads share a key-value head, as in Llama and Qwen."""
    config = layer.config
    q = _heads(layer, "q", h_BTD, "embed", config.head_size)
    k = _heads(layer, "k", h_BTD, "embed", config.head_size, "kv_heads")
    v = _heads(layer, "v", h_BTD, "embed", config.head_size, "kv_heads")
    if config.qk_norm:
        q = layer.norm("q_norm", q, "channel")
        k = layer.norm("k_norm", k, "channel")
    q = _scaled(layer, config.rope(q, context.turns), config.kv_heads)
    k = config.rope(k, context.turns)
    if cache is None:
        mixed, _, peaks = _within_row(layer, q, k, v, context)
    else:
        cache = cache.write(number, k, v)
        mixed, peaks = cache.attend(number, q), None
    if config.gated_attention:
        gate = _heads(layer, "q_gate", h_BTD, "embed", config.head_size)
        mixed = mixed.reshape(gate.shape) * jax.nn.sigmoid(gate)
    return mixed, cache, peaks


def latent_attention(
    layer: Layer, h_BTD: jax.Array, cache: Cache | None, number: jax.Array, context: Context
) -> Attended:
    """Attention whose keys and values all come from one small vector a token, as in DeepSeek-V3 and Kimi.

    Checkpoints fuse q with q_rope, kv_down with k_rope, and k with v. They are separate matrices here,
    because Muon must orthogonalise each alone.
    """
    config, sizes = layer.config, layer.config.latent
    assert sizes
    source, axis = h_BTD, "embed"
    if sizes.query_rank:
        down = layer.project("q_down", h_BTD, "embed", rank=sizes.query_rank)
        source, axis = layer.norm("q_down_norm", down, "rank", _LATENT_EPS), "latent"
    q = _heads(layer, "q", source, axis, config.head_size)
    q_rope = config.rope(_heads(layer, "q_rope", source, axis, sizes.rope_size), context.turns)
    latent = layer.project("kv_down", h_BTD, "embed", rank=sizes.rank)
    latent = layer.norm("kv_down_norm", latent, "rank", _LATENT_EPS)
    k_rope = layer.project("k_rope", h_BTD, "embed", rank=sizes.rope_size)
    k_rope = config.rope(k_rope[:, :, None], context.turns)
    if cache is None:
        k = _heads(layer, "k", latent, "latent", config.head_size)
        v = _heads(layer, "v", latent, "latent", sizes.value_size)
        k = jnp.concatenate([k, jnp.broadcast_to(k_rope, q_rope.shape)], -1)
        q = _scaled(layer, jnp.concatenate([q, q_rope], -1), config.heads)
        return _within_row(layer, q, k, v, context)

    # The cache holds only the small vector. The matrices that would expand it into keys and values are
    # applied to the query and to the result instead.
    def factors(name: str, size: int) -> list[list[jax.Array]]:
        """The matrix by head, and under LoRA the adapter's B by head with its A."""
        shape = {"heads": config.heads * size, "latent": sizes.rank}
        terms = [[layer.weight(name, **shape)], list(layer.adapter(name, **shape))[::-1]]
        return [[first.reshape(config.heads, size, -1), *rest] for first, *rest in filter(None, terms)]

    def apply(patterns: tuple[str, str], x: jax.Array, terms: list[list[jax.Array]]) -> jax.Array:
        products = [
            jnp.einsum(p, x, *term, precision="highest") for p, term in zip(patterns, terms, strict=False)
        ]
        return sum(products[1:], products[0])

    k_up, v_up = factors("k", config.head_size), factors("v", sizes.value_size)
    cache = cache.write(number, k_rope, latent[:, :, None])
    q = apply(("btogc,gcr->btogr", "btogc,gca,ar->btogr"), _scaled(layer, q, 1), k_up)
    mixed = cache.attend(number, _scaled(layer, q_rope, 1), q)
    return apply(("btogr,gcr->btgc", "btogr,gca,ar->btgc"), mixed, v_up), cache, None


def _heads(layer: Layer, name: str, x: jax.Array, source: str, size: int, axis: str = "heads") -> jax.Array:
    """Projects `x` to the query heads or the key-value heads, of `size` channels each."""
    count = layer.config.heads if axis == "heads" else layer.config.kv_heads
    return layer.project(name, x, source, **{axis: count * size}).reshape(*x.shape[:2], count, size)


def _scaled(layer: Layer, q_BTHC: jax.Array, kv_heads: int) -> jax.Array:
    """Multiplies queries by the softmax's scale, and groups them by key-value head: [B, T, H, G, C]."""
    scaled = (q_BTHC.astype(jnp.float32) * layer.config.softmax_scale).astype(q_BTHC.dtype)
    return scaled.reshape(*q_BTHC.shape[:2], kv_heads, -1, q_BTHC.shape[-1])


def _within_row(
    layer: Layer, q_BTHGC: jax.Array, k_BTHC: jax.Array, v_BTHC: jax.Array, context: Context
) -> Attended:
    """Attention without a cache: each token sees its ancestors in its own packed row."""
    assert context.ends_BS is not None
    q_BTNC = q_BTHGC.reshape(*q_BTHGC.shape[:2], layer.config.heads, -1)
    mixed_BTNC, peaks_BTN = attention.attend(q_BTNC, k_BTHC, v_BTHC, context.ends_BS, layer.kernel)
    peaks_N = jnp.where(context.real_BT[..., None], peaks_BTN, 0).max((0, 1), initial=0)
    return mixed_BTNC, None, peaks_N if layer.peaks else None
