"""Top-p sampling that records the set each token was drawn from."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from swe17_jax.errors import require
from swe17_jax.options import option

# Float32 sums fall just short: without this, 0.5 + 0.3 might not reach 0.8.
_SLACK = 1e-6
_BLOCK = 32  # logits that `_top` ranks as one


@dataclasses.dataclass(frozen=True)
class SamplingConfig:
    """The sampling distribution, which the sampler draws from and the trainer scores."""

    top_p: float = option(0.95, "Mass of the kept-set. 1 samples from the whole vocabulary, with no cap.")
    temperature: float = option(1.0, "Divides the logits, in the sampler and the trainer alike.")
    max_kept: int = option(64, "Cap on a kept-set's size. It is part of the policy.")

    def __post_init__(self) -> None:
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}")
        require(0 < self.temperature < math.inf, f"temperature must be above 0, not {self.temperature}")
        require(self.max_kept >= 1, f"max_kept must be at least 1, not {self.max_kept}")


class Draw(NamedTuple):
    """One sampled token, and what the trainer needs to score it in the same way."""

    token: jax.Array  # int32
    logprob: jax.Array  # log μ, renormalised over `kept`
    entropy: jax.Array  # of the whole vocabulary
    capped: jax.Array  # the cap cut the set short of top_p
    kept: jax.Array  # int32 [K], padded with -1; K is 0 when top_p is 1


def _top(x_V: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`, for which an accelerator would sort the whole vocabulary. This sorts `count` blocks.

    The best `count` entries lie in the `count` blocks with the best maxima, which are found in the same way.
    """
    *rows, size = x_V.shape
    if size <= count * _BLOCK:
        return jax.lax.top_k(x_V, count)
    padded = jnp.pad(x_V, [(0, 0)] * len(rows) + [(0, -size % _BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(*rows, -1, _BLOCK)
    best_K = jnp.sort(_top(blocks.max(-1), count)[1], -1)  # in order, so that ties still go to the lower id
    candidates = jnp.take_along_axis(blocks, best_K[..., None], -2, mode="promise_in_bounds")
    top_K, at_K = jax.lax.top_k(candidates.reshape(*rows, -1), count)
    return top_K, jnp.take_along_axis(best_K, at_K // _BLOCK, -1) * _BLOCK + at_K % _BLOCK


def _nucleus(
    logits_V: jax.Array, top_p: float | jax.Array, max_kept: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The kept ids and their logits, padded with -1 and -inf, and whether the cap bound."""
    # top_k breaks ties towards the lower id, but ranks 0.0 above -0.0.
    top_K, ids_K = _top(jnp.where(logits_V == 0, 0.0, logits_V), min(max_kept, logits_V.shape[-1]))
    # Not top_K[..., :1]: XLA would merge that slice into top_k, and then sort all of its input.
    peak = logits_V.max(-1, keepdims=True)
    mass_K = jnp.cumsum(jnp.exp(top_K - peak), -1) / jnp.exp(logits_V - peak).sum(-1, keepdims=True)
    short_K = mass_K < jnp.where(top_p < 1, top_p * (1 - _SLACK), jnp.inf)
    keep_K = jnp.concatenate([jnp.ones_like(short_K[..., :1]), short_K[..., :-1]], -1) & (top_K != -jnp.inf)
    capped = short_K[..., -1] & keep_K[..., -1] & (max_kept < logits_V.shape[-1])
    return jnp.where(keep_K, ids_K, -1), jnp.where(keep_K, top_K, -jnp.inf), capped


def kept_set(
    logits: ArrayLike, *, top_p: float, temperature: float = 1.0, max_kept: int | None = None
) -> jax.Array:
    """The shortest most-probable prefix of softmax(logits / temperature) whose mass reaches `top_p`.

    The token that crosses the threshold is kept, and ties go to the lower id. Returns int32
    [..., max_kept], likeliest first, padded with -1. By default there is no cap.
    """
    logits_V = jnp.asarray(logits, jnp.float32)
    config = SamplingConfig(top_p, temperature, logits_V.shape[-1] if max_kept is None else max_kept)
    kept_K, _, _ = _nucleus(logits_V / temperature, top_p, config.max_kept)
    padding = [(0, 0)] * (kept_K.ndim - 1) + [(0, config.max_kept - kept_K.shape[-1])]
    return jnp.pad(kept_K, padding, constant_values=-1)


def entropy(logits_V: jax.Array) -> jax.Array:
    """-Σ p log p, with 0 log 0 = 0 in value and gradient."""
    # In the terms of `_nucleus`, so that a sampler finds the peak and the total once.
    shifted_V = logits_V - logits_V.max(-1, keepdims=True)
    weights_V = jnp.exp(shifted_V)
    total = weights_V.sum(-1)
    return jnp.log(total) - jnp.sum(weights_V * jnp.where(shifted_V == -jnp.inf, 0, shifted_V), -1) / total


def draw(key: jax.Array, logits_V: jax.Array, config: SamplingConfig) -> Draw:
    """Samples one token from exactly the set that it records."""
    logits_V = logits_V / config.temperature
    if config.top_p == 1:
        token = jax.random.categorical(key, logits_V)
        logprob = jax.nn.log_softmax(logits_V)[token]
        return Draw(token, logprob, entropy(logits_V), jnp.array(False), jnp.zeros(0, jnp.int32))
    kept_K, logits_K, capped = _nucleus(logits_V, config.top_p, config.max_kept)
    choice = jax.random.categorical(key, logits_K)
    return Draw(kept_K[choice], jax.nn.log_softmax(logits_K)[choice], entropy(logits_V), capped, kept_K)


def draw_each(
    keys_D: jax.Array, logits_DV: jax.Array, temperature_D: jax.Array, top_p_D: jax.Array, max_kept: int
) -> Draw:
    """The token that `draw` gives for each row, under that row's own settings. Nothing else is recorded."""
    logits_DV = logits_DV / temperature_D[:, None]
    kept_DK, logits_DK, _ = _nucleus(logits_DV, top_p_D[:, None], max_kept)
    choice_D = jax.vmap(jax.random.categorical)(keys_D, logits_DK)
    kept_D = jnp.take_along_axis(kept_DK, choice_D[:, None], -1)[:, 0]

    def with_whole_vocabulary() -> jax.Array:
        return jnp.where(top_p_D == 1, jax.vmap(jax.random.categorical)(keys_D, logits_DV), kept_D)

    # That takes a random number for every logit, so it is skipped unless some row needs it.
    token_D = jax.lax.cond((top_p_D == 1).any(), with_whole_vocabulary, lambda: kept_D)
    return Draw(token_D, jnp.zeros_like(top_p_D), entropy(logits_DV), top_p_D < 0, kept_DK[:, :0])
