"""What the parts of a transformer layer share: declaring parameters, norms and projections."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from swe17_jax.distributed.sharding import constrain
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.products import linear, published

RESIDUAL = ("batch", "sequence", None)  # the logical axes of the residual stream


class Context(NamedTuple):
    """What every layer is told about the tokens."""

    positions_BT: jax.Array
    turns: tuple[jax.Array, jax.Array]  # RoPE's cosines and sines for those positions
    real_BT: jax.Array  # False for padding
    ends_BS: jax.Array | None  # without a cache: token s is seen by the tokens s <= t < ends[s]
    slots_B: jax.Array | None  # with a cache: each row's slot, or None if row b is slot b
    reach: jax.Array | None  # with a cache: how many of its positions the longest row sees


def declare(module: Any, name: str, init: nn.initializers.Initializer, **sizes: int) -> jax.Array:
    """Declares a parameter of a Flax module, and returns it. Its logical axes are the names in `sizes`."""
    boxed = module.param(name, nn.with_partitioning(init, tuple(sizes)), tuple(sizes.values()), unbox=False)
    value = boxed.value if isinstance(boxed, nn.Partitioned) else boxed
    if module.dtype is None:
        return value
    # The constraint makes FSDP gather the rounded copy, which is half the size of the master.
    return constrain(published(value, module.dtype), tuple(sizes))


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    """Divides the last axis by its root mean square, in float32, and multiplies it by `scale`."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)).astype(x.dtype) * scale


class Layer(nn.Module):
    """Owns one layer's parameters. Attention and the MLP declare theirs through these methods."""

    config: ModelConfig
    sparse: bool  # it has a mixture of experts in place of an MLP
    kernel: str
    peaks: bool  # it reports each head's largest attention logit
    dtype: DTypeLike | None

    def norm(self, name: str, x: jax.Array, axis: str = "embed", eps: float | None = None) -> jax.Array:
        """Applies the RMS norm called `name` to the last axis of `x`, whose logical name is `axis`."""
        scale = declare(self, name, nn.initializers.ones, **{axis: x.shape[-1]})
        return rms_norm(x, scale, eps or self.config.norm_eps)

    def matrix(self, name: str, **sizes: int) -> jax.Array:
        """Declares a matrix of shape [..., outputs, inputs], which is how Hugging Face stores it."""
        inputs = list(sizes.values())[-1]
        return declare(self, name, nn.initializers.normal(0.5 / math.sqrt(inputs)), **sizes)

    def project(self, name: str, x: jax.Array, source: str, **target: int) -> jax.Array:
        """Applies the matrix called `name`, and its bias if it has one.

        `source` is the logical name of the input's channels, and `target` the name and size of the output's.
        """
        y = linear(x, self.matrix(name, **target, **{source: x.shape[-1]}))
        y = constrain(y, RESIDUAL if "embed" in target else ("batch", "tokens", *target))
        if name in self.config.biased:
            y += declare(self, f"{name}_bias", nn.initializers.zeros, **target)
        return y
