"""Muon, as an optax transform (Jordan et al. 2024; scaled as in Liu et al., arXiv 2502.16982)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from swe17_jax.distributed.sharding import mesh_axes, on_each_device

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ELEMENTS_AT_ONCE = 1 << 24  # of the matrices orthogonalised together, which bounds the temporaries

_Cut = tuple[tuple[str, ...], int]  # the mesh axes that split a stack's matrices along its axis 1 or 2


class MuonState(NamedTuple):
    """Muon's optimizer state, which is one momentum for each matrix."""

    momentum: optax.Updates  # M ← βM + G


def _newton_schulz(x: jax.Array, steps: int) -> jax.Array:
    """X ← aX + (bR + cR²)X, where R = XXᵀ, for a matrix that is no taller than it is wide.

    The term aX must stay outside the products. An accelerator rounds their operands, and the iteration would
    grow that rounding a⁵ ≈ 500 times in the directions where the gradient is zero.
    """
    a, b, c = _QUINTIC

    def step(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.T
        return a * x + (b * gram + c * (gram @ gram)) @ x

    return jax.lax.fori_loop(0, steps, step, x / (jnp.linalg.norm(x) + 1e-12))


def orthogonalise(x: jax.Array, steps: int, cuts: Sequence[_Cut] = ()) -> jax.Array:
    """Drives the singular values of each matrix in the last two axes towards 1, by Newton-Schulz.

    It overwrites the stack a few matrices at a time, so it needs no second copy of a large model's layers.

    Under `shard_map`, `x` is one device's parts of the matrices, and `cuts` says how they are split. The
    devices trade parts until each has some matrices whole. That takes two exchanges, where Newton-Schulz on
    split matrices would take one for each of its products.
    """
    sharers = math.prod(jax.lax.axis_size(names) for names, _ in cuts)
    count, rows, columns = math.prod(x.shape[:-2]), *x.shape[-2:]
    each = -(-count // sharers)
    # A number that divides a device's matrices, because a remainder would be compiled apart.
    most = max(1, _ELEMENTS_AT_ONCE // max(rows * columns * sharers, 1))
    at_once = max((n for n in range(1, min(most, each) + 1) if each % n == 0), default=1)
    size = at_once * sharers

    def one(x: jax.Array) -> jax.Array:
        # The Gram matrix of the short side is smaller.
        return _newton_schulz(x.T, steps).T if x.shape[0] > x.shape[1] else _newton_schulz(x, steps)

    def overwrite(number: jax.Array, stack: jax.Array) -> jax.Array:
        piece = jax.lax.dynamic_slice_in_dim(stack, number * size, size)
        for names, axis in cuts:
            piece = jax.lax.all_to_all(piece, names, 0, axis, tiled=True)
        piece = jax.vmap(one)(piece)
        for names, axis in reversed(cuts):
            piece = jax.lax.all_to_all(piece, names, axis, 0, tiled=True)
        return jax.lax.dynamic_update_slice_in_dim(stack, piece, number * size, 0)

    if not x.size:
        return x.astype(jnp.float32)
    stack = x.astype(jnp.float32).reshape(count, rows, columns)
    stack = jnp.pad(stack, [(0, each * sharers - count), (0, 0), (0, 0)])
    return jax.lax.fori_loop(0, each // at_once, overwrite, stack)[:count].reshape(x.shape)


def _spread(x: jax.Array, steps: int, place: PartitionSpec) -> jax.Array:
    """Orthogonalises a stack of matrices that is laid out on the current mesh as `place` says."""
    entries = (*place, *[None] * x.ndim)[x.ndim - 2 : x.ndim]
    cuts = [(names, axis) for axis, entry in enumerate(entries, 1) if (names := mesh_axes(entry))]
    return on_each_device(lambda parts: orthogonalise(parts, steps, cuts), place, place)(x)


def _scale_by_muon(beta: float, steps: int, specs: Any) -> optax.GradientTransformation:
    places = dict(jax.tree.leaves_with_path(specs))

    def init(params: optax.Params) -> MuonState:
        return MuonState(jax.tree.map(jnp.zeros_like, params))

    def direction(path: Any, grad: jax.Array, momentum: jax.Array) -> jax.Array:
        ahead, place = grad + beta * momentum, places.get(path)
        unit = orthogonalise(ahead, steps) if place is None else _spread(ahead, steps, place)
        return (0.2 * math.sqrt(max(grad.shape[-2:])) * unit).astype(grad.dtype)

    def update(grads: optax.Updates, state: MuonState, params: Any = None) -> tuple[optax.Updates, MuonState]:
        momentum = jax.tree.map(lambda m, g: beta * m + g, state.momentum, grads)
        return jax.tree.map_with_path(direction, grads, momentum), MuonState(momentum)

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
    specs: Any = None,
) -> optax.GradientTransformation:
    """Muon for matrices, AdamW for the rest, at one learning rate.

        M ← βM + G,   W ← W − η·(0.2·√max(rows, columns)·NewtonSchulz(G + βM) + λW)

    The scale gives the update AdamW's usual size, so a search can start at AdamW's rate. A leaf's last two
    axes are the matrix and the others are batch axes: store a fused projection as [parts, rows, columns].

    `matrices` is a tree of booleans like the parameters that declares which leaves Muon updates. By default
    it is every leaf with two axes or more, so a model with embeddings or stacked norms should pass it.
    `specs`, a like tree of `PartitionSpec`s on the current mesh, spreads the work over that mesh.
    """

    def roles(params: optax.Params) -> Any:
        declared = jax.tree.map(lambda p: jnp.ndim(p) >= 2, params) if matrices is None else matrices
        return jax.tree.map(lambda matrix: "muon" if matrix else "adam", declared)

    scalers = {
        "muon": _scale_by_muon(momentum, ns_steps, specs),
        "adam": optax.scale_by_adam(adam_b1, adam_b2),
    }
    decay = [optax.add_decayed_weights(weight_decay)] if weight_decay else []
    return optax.chain(optax.partition(scalers, roles), *decay, optax.scale_by_learning_rate(learning_rate))
