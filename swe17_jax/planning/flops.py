"""Counts the floating-point operations of a step's matrix products, from the model's shape.

The compiler cannot count them, since the attention and expert kernels are closed to it.
"""

import math

import jax

from swe17_jax.model.config import ModelConfig
from swe17_jax.model.transformer import muon_matrices, param_shapes

_NEWTON_SCHULZ_STEPS = 5


def weights_per_token(model: ModelConfig) -> int:
    """Returns how many of the layers' weights multiply one token. Of the experts, only its own count."""
    shapes, total = param_shapes(model), 0
    for stack in model.stacks:
        for name, x in shapes[stack.name].items():
            if model.experts and name.startswith("expert_"):
                total += x.size // model.experts.count * model.experts.active
            elif x.ndim == 3 and name != "router_bias":
                total += x.size
    return total


def attention_channels(model: ModelConfig) -> tuple[int, int]:
    """Returns the size of one head's queries and keys, and the size of its values."""
    if model.latent:
        return model.head_size + model.latent.rope_size, model.latent.value_size
    return model.head_size, model.head_size


def training_flops(model: ModelConfig, length: int, head_rows: int, remat: bool = False) -> int:
    """Returns the FLOPs of one token's forward and backward pass, in a causal sequence of `length` tokens.

    `head_rows` is how many logits a token needs: its kept-set's size, or the whole vocabulary.
    With `remat`, the layers' second forward pass counts too.
    """
    attention = model.layers * model.heads * sum(attention_channels(model)) * (length + 1) // 2
    layers = 2 * (weights_per_token(model) + attention)
    return (4 if remat else 3) * layers + 3 * 2 * head_rows * model.hidden_size


def muon_flops(model: ModelConfig) -> int:
    """A Newton-Schulz step on X is three products: R = XXᵀ, R², and a polynomial in R times X."""

    def count(x: jax.ShapeDtypeStruct, is_matrix: bool) -> int:
        if not is_matrix:
            return 0
        short, long = sorted(x.shape[-2:])
        return math.prod(x.shape[:-2]) * _NEWTON_SCHULZ_STEPS * (4 * short**2 * long + 2 * short**3)

    return sum(jax.tree.leaves(jax.tree.map(count, param_shapes(model), muon_matrices(model))))
