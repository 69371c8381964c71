"""Rotary position embeddings, and the ways checkpoints stretch them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from swe17_jax.errors import InputError, require

_NUMBERS = (
    *("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim"),
)


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotates pairs of a head's channels by angles that grow with the token's position."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of channels
    scale: float = 1.0  # multiplies queries and keys
    reach: int = 0  # positions that YaRN stretches to; Qwen's configs leave their own limit unstretched
    interleaved: bool = False  # a pair's channels are neighbours, rather than half a head apart
    sharpening: float = 1.0  # multiplies attention logits, the unrotated channels' part included

    def turns(self, positions_BT: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the cosines and sines for these positions, which every layer and head shares."""
        angles = positions_BT[:, :, None, None] * jnp.array(self.frequencies, jnp.float32)
        # XLA would otherwise compute them again wherever they are used.
        return jax.lax.optimization_barrier((self.scale * jnp.cos(angles), self.scale * jnp.sin(angles)))

    def __call__(self, x_BTHC: jax.Array, turns: tuple[jax.Array, jax.Array]) -> jax.Array:
        """Rotates queries or keys by the angles in `turns`. Any channels beyond those are left alone."""
        cos, sin = turns
        if (size := 2 * len(self.frequencies)) < x_BTHC.shape[-1]:
            return jnp.concatenate([self(x_BTHC[..., :size], turns), x_BTHC[..., size:]], -1)
        if self.interleaved:
            first, second = x_BTHC[..., ::2], x_BTHC[..., 1::2]
        else:
            first, second = jnp.split(x_BTHC, 2, -1)
        rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
        return rotated.astype(x_BTHC.dtype)


def read_rope(
    settings: Mapping[str, Any], head_size: int, max_positions: int, latent: bool, partial: bool
) -> Rope:
    """Parses a config.json's RoPE settings, with linear, Llama 3 or YaRN scaling.

    If `partial`, the architecture rotates only some of a head's channels. Qwen3.5's three axes of position
    are all the same for text, so its `mrope` settings change nothing.
    """
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    require(isinstance(given, Mapping), f"the model's RoPE settings must be an object, not {given!r}")
    rope = {k: v for source in (settings, given) for k, v in source.items() if v is not None}
    kind = given.get("rope_type") or given.get("type") or "default"
    require(kind in ("default", "linear", "llama3", "yarn"), f"unknown RoPE type {kind!r}")
    share = rope.get("partial_rotary_factor", 0.25 if partial else 1)
    require(
        share == 1 or (partial and isinstance(share, float) and 0 < share < 1),
        f"a partial_rotary_factor of {share!r} is not supported in this architecture",
    )
    head_size = int(head_size * share)
    require(head_size and head_size % 2 == 0, f"RoPE needs an even head size, not {head_size}")
    theta = rope.get("rope_theta") or (settings.get("rope_parameters") or {}).get("rope_theta", 10_000.0)
    for name in _NUMBERS:
        value = rope.get(name, 1) or name.startswith("mscale")  # an mscale of 0 means that it is off
        require(
            isinstance(value, int | float) and 0 < value < math.inf,
            f"RoPE needs a positive {name}, not {rope.get(name)!r}",
        )
    require(
        isinstance(theta, int | float) and 1 < theta < math.inf,
        f"RoPE needs a rope_theta above 1, not {theta!r}",
    )
    plain = theta ** -(np.arange(0, head_size, 2) / head_size)
    interleaved = latent and bool(settings.get("rope_interleave", True))
    if kind == "default":
        return Rope(tuple(plain), interleaved=interleaved)
    trained = rope.get("original_max_position_embeddings", max_positions)
    try:
        factor = rope["factor"]
        # `slowed` is 1 for the channels that turn `factor` times slower, and 0 for those left alone.
        slowed, scale, reach = np.ones_like(plain), 1.0, 0
        if kind == "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            slowed = 1 - np.clip((trained * plain / (2 * math.pi) - low) / (high - low), 0, 1)
        elif kind == "yarn":
            slowed = _yarn_ramp(rope, theta, head_size, trained)
            scale, reach = _yarn_scale(rope), trained * factor
    except KeyError as missing:
        raise InputError(f"the model's {kind} RoPE settings lack {missing}") from None
    sharpening = _magnitude(rope, rope.get("mscale_all_dim", 0)) ** 2 if latent else 1.0
    return Rope(tuple(plain * (1 - slowed + slowed / factor)), scale, int(reach), interleaved, sharpening)


def _yarn_ramp(rope: Mapping[str, Any], theta: float, head_size: int, trained: int) -> np.ndarray:
    """YaRN (arXiv 2309.00071) blends between the channels that make beta_fast and beta_slow turns."""
    low, high = (
        head_size * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(theta))
        for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_size - 1)
    return np.clip((np.arange(head_size // 2) - low) / (high - low or 1e-3), 0, 1)


def _magnitude(rope: Mapping[str, Any], weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))


def _yarn_scale(rope: Mapping[str, Any]) -> float:
    scale = _magnitude(rope, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = _magnitude(rope, rope["mscale"]) / _magnitude(rope, rope["mscale_all_dim"])
    return rope.get("attention_factor", scale)
