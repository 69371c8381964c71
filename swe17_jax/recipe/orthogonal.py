"""Muon, as an optax transform (Jordan et al. 2024; scaled as in Liu et al., arXiv 2502.16982)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

_QUINTIC = (3.4445, -4.7750, 2.0315)


class MuonState(NamedTuple):
    momentum: optax.Updates  # M ← βM + G


def orthogonalise(x: jax.Array, steps: int) -> jax.Array:
    """Drives the singular values of each matrix in the last two axes towards 1, by Newton-Schulz."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalise(x.mT, steps).mT  # the Gram matrix of the short side is smaller
    a, b, c = _QUINTIC

    def iterate(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * (gram @ gram)) @ x

    x = x.astype(jnp.float32)
    return jax.lax.fori_loop(
        0, steps, iterate, x / (jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-12)
    )


def _scale_by_muon(beta: float, steps: int) -> optax.GradientTransformation:
    def init(params: optax.Params) -> MuonState:
        return MuonState(jax.tree.map(jnp.zeros_like, params))

    def direction(grad: jax.Array, momentum: jax.Array) -> jax.Array:
        scale = 0.2 * math.sqrt(max(grad.shape[-2:]))
        return (scale * orthogonalise(grad + beta * momentum, steps)).astype(grad.dtype)

    def update(grads: optax.Updates, state: MuonState, params: Any = None) -> tuple[optax.Updates, MuonState]:
        momentum = jax.tree.map(lambda m, g: beta * m + g, state.momentum, grads)
        return jax.tree.map(direction, grads, momentum), MuonState(momentum)

    return optax.GradientTransformation(init, update)


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: float = 0.95,
    weight_decay: float = 0.0,
    ns_steps: int = 5,
    matrices: Any = None,
    adam_b1: float = 0.9,
    adam_b2: float = 0.95,
) -> optax.GradientTransformation:
    """Muon for matrices, AdamW for the rest, at one learning rate.

        M ← βM + G,   W ← W − η·(0.2·√max(rows, columns)·NewtonSchulz(G + βM) + λW)

    The scale gives the update AdamW's usual size, so AdamW's learning rates carry over. A leaf's last two
    axes are the matrix and the others are batch axes: store a fused projection as [parts, rows, columns].

    `matrices` is a tree of booleans like the parameters that declares which leaves Muon updates. By default
    it is every leaf with two axes or more, so a model with embeddings or stacked norms should pass it.
    """

    def roles(params: optax.Params) -> Any:
        declared = jax.tree.map(lambda p: jnp.ndim(p) >= 2, params) if matrices is None else matrices
        return jax.tree.map(lambda matrix: "muon" if matrix else "adam", declared)

    scalers = {"muon": _scale_by_muon(momentum, ns_steps), "adam": optax.scale_by_adam(adam_b1, adam_b2)}
    decay = [optax.add_decayed_weights(weight_decay)] if weight_decay else []
    return optax.chain(optax.partition(scalers, roles), *decay, optax.scale_by_learning_rate(learning_rate))
