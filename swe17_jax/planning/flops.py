"""Counts the floating-point operations of a step's matrix products, from the model's shape.

The compiler cannot count them, since the attention and expert kernels are closed to it.
"""

import dataclasses
import math

import jax

from swe17_jax.model.config import LoraConfig, ModelConfig
from swe17_jax.model.lora import trained
from swe17_jax.model.transformer import muon_matrices, param_shapes

_NEWTON_SCHULZ_STEPS = 5


def weights_per_token(model: ModelConfig) -> int:
    """Returns how many of the layers' weights multiply one token. Of the experts, only its own count."""
    shapes, total = param_shapes(model), 0
    for stack in model.stacks:
        for name, x in shapes[stack.name].items():
            if model.experts and name.startswith("expert_"):
                total += x.size // model.experts.count * model.experts.active
            elif x.ndim == 3 and name != "router_bias" and not name.endswith("_taps"):
                total += x.size
    return total


def attention_channels(model: ModelConfig) -> tuple[int, int]:
    """Returns the size of one head's queries and keys, and the size of its values."""
    if model.latent:
        return model.head_size + model.latent.rope_size, model.latent.value_size
    return model.head_size, model.head_size


def forward_flops(model: ModelConfig, length: int, head_rows: int) -> int:
    """Returns the FLOPs of one token's forward pass, in a causal sequence of `length` tokens.

    `head_rows` is how many logits a token needs: its kept-set's size, or the whole vocabulary.
    """
    attention = len(model.attention_layers) * model.heads * sum(attention_channels(model)) * (length + 1) // 2
    if r := model.recurrent:  # a token reads the state twice, and writes it once
        attention += len(r.layers) * r.value_heads * 3 * r.key_size * r.value_size
    return 2 * (weights_per_token(model) + attention + head_rows * model.hidden_size)


def training_flops(model: ModelConfig, length: int, head_rows: int, remat: bool = False) -> int:
    """Adds the backward pass to `forward_flops`, and with `remat` the layers' second forward pass."""
    total = 3 * forward_flops(model, length, head_rows) + (forward_flops(model, length, 0) if remat else 0)
    if not model.lora.rank:
        return total
    # A frozen matrix passes the gradient on, but has none of its own.
    frozen = weights_per_token(dataclasses.replace(model, lora=LoraConfig())) + head_rows * model.hidden_size
    return total - 2 * frozen


def kl_flops(model: ModelConfig, scorer: ModelConfig, length: int) -> int:
    """Returns what a KL term adds for one token: the scorer's forward pass, and both models' logits.

    The backward pass computes the logits again, and then the gradients of the model's own.
    """
    products = 3 if model.lora.rank else 4
    logits = 2 * products * model.vocab_size * model.hidden_size
    return forward_flops(scorer, length, 2 * scorer.vocab_size) + logits


def muon_flops(model: ModelConfig) -> int:
    """A Newton-Schulz step on X is three products: R = XXᵀ, R², and a polynomial in R times X."""

    def count(x: jax.ShapeDtypeStruct, is_matrix: bool) -> int:
        if not is_matrix:
            return 0
        short, long = sorted(x.shape[-2:])
        return math.prod(x.shape[:-2]) * _NEWTON_SCHULZ_STEPS * (4 * short**2 * long + 2 * short**3)

    return sum(
        jax.tree.leaves(trained(model, jax.tree.map(count, param_shapes(model), muon_matrices(model))))
    )
