"""What the parts of a transformer layer share: declaring parameters, norms and projections."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from swe17_jax.distributed.sharding import constrain
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.lora import A, B
from swe17_jax.model.products import linear, published

RESIDUAL = ("batch", "sequence", None)  # the logical axes of the residual stream


class Context(NamedTuple):
    """What every layer is told about the tokens."""

    positions_BT: jax.Array
    turns: tuple[jax.Array, jax.Array]  # RoPE's cosines and sines for those positions
    real_BT: jax.Array  # False for padding
    ends_BS: jax.Array | None  # without a cache: token s is seen by the tokens s <= t < ends[s]


def declare(module: Any, name: str, init: nn.initializers.Initializer, **sizes: int) -> jax.Array:
    """Declares a parameter of a Flax module, and returns it. Its logical axes are the names in `sizes`."""
    boxed = module.param(name, nn.with_partitioning(init, tuple(sizes)), tuple(sizes.values()), unbox=False)
    value = boxed.value if isinstance(boxed, nn.Partitioned) else boxed
    if module.dtype is None:
        return value
    # The constraint makes FSDP gather the rounded copy, which is half the size of the master.
    return constrain(published(value, module.dtype), tuple(sizes))


def rms_norm(x: jax.Array, scale: jax.Array, eps: float, centred: bool = False) -> jax.Array:
    """Divides the last axis by its root mean square, in float32, and multiplies it by `scale`, or 1 + it."""
    wide = x.astype(jnp.float32)
    unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)
    return (
        (unit * (1 + scale.astype(jnp.float32))).astype(x.dtype) if centred else unit.astype(x.dtype) * scale
    )


def declare_norm(module: Any, name: str, **size: int) -> jax.Array:
    """Declares the weight of a norm, which at first changes nothing."""
    return declare(
        module, name, nn.initializers.constant(0.0 if module.config.centred_norms else 1.0), **size
    )


class Layer(nn.Module):
    """Owns one layer's parameters. Attention and the MLP declare theirs through these methods."""

    config: ModelConfig
    sparse: bool  # it has a mixture of experts in place of an MLP
    recurrent: bool  # it has a Gated DeltaNet in place of attention
    kernel: str
    peaks: bool  # it reports each head's largest attention logit
    dtype: DTypeLike | None

    def norm(self, name: str, x: jax.Array, axis: str = "embed", eps: float | None = None) -> jax.Array:
        """Applies the RMS norm called `name` to the last axis of `x`, whose logical name is `axis`."""
        scale = declare_norm(self, name, **{axis: x.shape[-1]})
        return rms_norm(x, scale, eps or self.config.norm_eps, self.config.centred_norms)

    def weight(self, name: str, **sizes: int) -> jax.Array:
        """Declares a matrix of shape [..., outputs, inputs], which is how Hugging Face stores it."""
        inputs = list(sizes.values())[-1]
        return declare(self, name, nn.initializers.normal(0.5 / math.sqrt(inputs)), **sizes)

    def adapter(self, name: str, **sizes: int) -> tuple[jax.Array, ...]:
        """Under LoRA, declares that matrix's A [..., rank, inputs] and B [..., outputs, rank], scaled."""
        if not (rank := self.config.lora.rank):
            return ()
        *stacked, outputs, inputs = sizes.items()
        a = self.weight(name + A, **dict([*stacked, ("adapter", rank), inputs]))
        b = declare(self, name + B, nn.initializers.zeros, **dict([*stacked, outputs, ("adapter", rank)]))
        return a, b * self.config.lora.scale

    def project(self, name: str, x: jax.Array, source: str, **target: int) -> jax.Array:
        """Applies the matrix called `name`, with its adapter and its bias if it has them.

        `source` is the logical name of the input's channels, and `target` the name and size of the output's.
        """
        sizes = target | {source: x.shape[-1]}
        y = linear(x, self.weight(name, **sizes))
        if adapter := self.adapter(name, **sizes):
            y += linear(linear(x, adapter[0]), adapter[1])
        y = constrain(y, RESIDUAL if "embed" in target else ("batch", "tokens", *target))
        if name in self.config.biased:
            y += declare(self, f"{name}_bias", nn.initializers.zeros, **target)
        return y
