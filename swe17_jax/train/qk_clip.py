"""QK-clip (Kimi K2, arXiv 2507.20534): after a step, a head whose logits grew too large is scaled back."""

import jax
import jax.numpy as jnp

from swe17_jax.errors import require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.transformer import Params


def check_clippable(model: ModelConfig, limit: float) -> None:
    """Refuses QK-clip for a model on which it would do nothing."""
    require(
        not (limit and model.qk_norm),
        "optimizer.qk_clip has no effect on a model that normalises its queries and keys, as Qwen3 does",
    )
    require(not (limit and model.lora.rank), "optimizer.qk_clip rescales weights that --lora.rank freezes")


def clip_logits(model: ModelConfig, params: Params, peaks: dict[str, jax.Array], limit: float) -> Params:
    """Multiplies each head's logits by γ = min(1, limit / peak). `peaks` are [layers, heads], by stack.

    Keys that other heads share are left alone, and the query takes all of γ.
    """
    powers = {"q": 0.5, "k": 0.5, "q_rope": 1.0} if model.latent else {"q": 1.0, "q_bias": 1.0}

    def scale(weights: jax.Array, factor_LH: jax.Array) -> jax.Array:
        rows = jnp.repeat(factor_LH, weights.shape[1] // model.heads, 1)
        return weights * jnp.expand_dims(rows, range(2, weights.ndim))

    clipped = dict(params)
    for stack, peak_LH in peaks.items():
        gamma_LH, own = jnp.where(peak_LH > limit, limit / peak_LH, 1), params[stack]
        clipped[stack] = own | {n: scale(own[n], gamma_LH**power) for n, power in powers.items() if n in own}
    return clipped
