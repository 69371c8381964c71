"""A mixture of experts: the router chooses each token's experts, and `dispatch` applies them.

In shapes, E is the experts and K those of one token.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from swe17_jax.distributed.sharding import constrain, on_each_device, spec
from swe17_jax.model.config import Experts
from swe17_jax.model.dispatch import AXES, dispatch
from swe17_jax.model.layer import RESIDUAL, Layer, declare
from swe17_jax.model.mlp import mlp

# The router's bias is float32, and rounding it would change the choice of experts. It is held as this many
# bfloat16 numbers that sum to it exactly, so it travels as any other parameter does. It is never trained.
BIAS_TERMS = 3


def mixture_of_experts(
    layer: Layer, h_BTD: jax.Array, replayed_BTK: jax.Array | None, real_BT: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the experts' weighted sum for each token, and the experts that the router chose.

    Where `replayed_BTK` is not -1, its experts are used in place of that choice. Their weights still come
    from the router, so it still learns.
    """
    config = layer.config.experts
    assert config
    sizes = {"experts": config.count, "mlp": config.size, "embed": layer.config.hidden_size}
    router_ED = layer.weight("router", routes=config.count, embed=sizes["embed"])
    logits_BTE = jnp.einsum(
        "btd,ed->bte", h_BTD, router_ED, precision="highest", preferred_element_type=jnp.float32
    )
    activation = jax.nn.sigmoid if config.sigmoid else jax.nn.softmax
    scores_BTE = biased_BTE = activation(constrain(logits_BTE, RESIDUAL))
    if config.sigmoid:
        terms = declare(layer, "router_bias", nn.initializers.zeros, terms=BIAS_TERMS, routes=config.count)
        biased_BTE += sum(terms.astype(jnp.float32))
    own_BTK = chosen_BTK = choose(config, jax.lax.stop_gradient(biased_BTE))
    if replayed_BTK is not None:
        chosen_BTK = jnp.where(replayed_BTK >= 0, replayed_BTK, own_BTK)
    shapes = {
        f"expert_{name}": {axis: sizes[axis] for axis in axes}
        for name, axes in zip(("gate", "up", "down"), AXES[:3], strict=True)
    }
    matrices = tuple(layer.weight(name, **shape) for name, shape in shapes.items())
    matrices += tuple(factor for name, shape in shapes.items() for factor in layer.adapter(name, **shape))
    weights_BTK = weigh(config, scores_BTE, chosen_BTK)
    y_BTD = dispatch(h_BTD, jnp.where(real_BT[..., None], chosen_BTK, -1), weights_BTK, matrices)
    if config.shared_size:
        shared_BTD = mlp(layer, h_BTD, config.shared_size, "shared_")
        if config.shared_gate:
            switch_1D = layer.weight("shared_switch", gates=1, embed=sizes["embed"])
            shared_BTD *= jax.nn.sigmoid(jnp.einsum("btd,od->bto", h_BTD, switch_1D, precision="highest"))
        y_BTD += shared_BTD
    return y_BTD, own_BTK.astype(jnp.int16)


def choose(config: Experts, scores_BTE: jax.Array) -> jax.Array:
    """Returns each token's K experts, in rising order of their numbers."""
    tokens = spec(RESIDUAL, scores_BTE.shape)  # XLA would gather every token on every device for top_k
    return on_each_device(functools.partial(_choose, config), tokens, tokens)(scores_BTE)


def _choose(config: Experts, scores_BTE: jax.Array) -> jax.Array:
    """Takes the best experts of the best groups. A group's score is the sum of its best two."""
    if config.active_groups < config.groups:
        grouped = scores_BTE.reshape(*scores_BTE.shape[:-1], config.groups, -1)
        worth = jax.lax.top_k(grouped, min(2, grouped.shape[-1]))[0].sum(-1)
        best = jax.lax.top_k(worth, config.active_groups)[1]
        allowed = (best[..., None] == jnp.arange(config.groups)).any(-2)
        scores_BTE = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores_BTE.shape)
    return jnp.sort(jax.lax.top_k(scores_BTE, config.active)[1], -1)


def weigh(config: Experts, scores_BTE: jax.Array, chosen_BTK: jax.Array) -> jax.Array:
    """Returns the weight of each chosen expert in its token's sum."""
    picked = chosen_BTK[..., None] == jnp.arange(config.count)  # a gather's gradient would be a scatter
    weights_BTK = jnp.where(picked, scores_BTE[..., None, :], 0).sum(-1)
    if config.normalised:
        weights_BTK /= weights_BTK.sum(-1, keepdims=True) + 1e-20
    return config.scale * weights_BTK
