"""The feed-forward part of a dense layer."""

import jax

from swe17_jax.distributed.sharding import constrain
from swe17_jax.model.layer import Layer


def mlp(layer: Layer, h_BTD: jax.Array, size: int, prefix: str = "") -> jax.Array:
    """SwiGLU with `size` channels: down(silu(gate(h)) × up(h)). `prefix` starts the matrices' names."""
    h_BTD = constrain(h_BTD, ("batch", "tokens", None))
    gate = layer.project(f"{prefix}gate", h_BTD, "embed", mlp=size)
    up = layer.project(f"{prefix}up", h_BTD, "embed", mlp=size)
    return layer.project(f"{prefix}down", jax.nn.silu(gate) * up, "mlp", embed=layer.config.hidden_size)
