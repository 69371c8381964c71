"""Applies each token's experts to it, as a loop over tiles of tokens that share an expert.

E experts, K of them for a token, F an expert's channels, N tokens, A = N × K assignments, R rows of a tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Matrices = tuple[jax.Array, jax.Array, jax.Array]  # gate [E, F, D], up [E, F, D] and down [E, D, F]


class _Tiles(NamedTuple):
    """The assignments sorted by expert, and each expert's cut into tiles of R."""

    order_A: jax.Array
    bounds: jax.Array  # [E + 1]: where each expert's begin in that order
    firsts: jax.Array  # [E + 1]: the number of each expert's first tile


def _each_tile(
    visit: Callable[[Any, jax.Array, jax.Array, jax.Array], Any],
    start: Any,
    tiles: _Tiles,
    rows: int,
    active: int,
) -> Any:
    """Folds `visit(state, expert, assignments, tokens)` over as many tiles as there are."""
    padded = jnp.pad(tiles.order_A, (0, rows))

    def step(number: jax.Array, state: Any) -> Any:
        expert = jnp.sum(tiles.firsts[1:] <= number)
        first = tiles.bounds[expert] + (number - tiles.firsts[expert]) * rows
        real_R = first + jnp.arange(rows) < tiles.bounds[expert + 1]
        beyond_R = len(tiles.order_A) + jnp.arange(rows) * active
        assignments_R = jnp.where(real_R, jax.lax.dynamic_slice_in_dim(padded, first, rows), beyond_R)
        return visit(state, expert, assignments_R, assignments_R // active)

    return jax.lax.fori_loop(0, tiles.firsts[-1], step, start)


# No token is twice in a tile, and tiles take turns, so every sum has one order on every back end.
def _take(x: jax.Array, index_R: jax.Array) -> jax.Array:
    return x.at[index_R].get(mode="fill", fill_value=0, unique_indices=True, indices_are_sorted=True)


def _add(x: jax.Array, index_R: jax.Array, values: jax.Array) -> jax.Array:
    return x.at[index_R].add(
        values.astype(x.dtype), mode="drop", unique_indices=True, indices_are_sorted=True
    )


def _expert(x_RD: jax.Array, weights_R: jax.Array, matrices: Matrices) -> jax.Array:
    gate_RF, up_RF = (jnp.einsum("rd,fd->rf", x_RD, matrix, precision="highest") for matrix in matrices[:2])
    y_RD = jnp.einsum("rf,df->rd", jax.nn.silu(gate_RF) * up_RF, matrices[2], precision="highest")
    return y_RD * weights_R[:, None]


def grouped_mlp(
    x_ND: jax.Array, chosen_NK: jax.Array, weights_NK: jax.Array, matrices: Matrices, rows: int
) -> jax.Array:
    """Σₖ weight × expert(x), over the choices from 0 to E - 1. The others cost nothing.

    The number of tiles depends on the routing, and JAX cannot reverse such a loop by itself.
    """
    count, active = len(matrices[0]), chosen_NK.shape[1]
    chosen_A = jnp.where(chosen_NK < 0, count, chosen_NK).ravel()
    sizes_E = jnp.sum(chosen_A[:, None] == jnp.arange(count), 0)
    bounds, firsts = (jnp.cumulative_sum(x, include_initial=True) for x in (sizes_E, -(-sizes_E // rows)))

    def inputs(arrays: Any, expert: jax.Array, assignments_R: jax.Array, tokens_R: jax.Array) -> tuple:
        x_ND, weights_A, matrices = arrays
        return _take(x_ND, tokens_R), _take(weights_A, assignments_R), tuple(m[expert] for m in matrices)

    def forward(arrays: Any, tiles: _Tiles) -> jax.Array:
        def visit(y_ND: jax.Array, *tile: jax.Array) -> jax.Array:
            return _add(y_ND, tile[2], _expert(*inputs(arrays, *tile)))

        start = jnp.zeros(arrays[0].shape, jnp.float32)
        return _each_tile(visit, start, tiles, rows, active).astype(arrays[0].dtype)

    def backward(saved: tuple[Any, _Tiles], dy_ND: jax.Array) -> tuple[Any, None]:
        arrays, tiles = saved

        def visit(sums: Any, expert: jax.Array, assignments_R: jax.Array, tokens_R: jax.Array) -> Any:
            _, pull = jax.vjp(_expert, *inputs(arrays, expert, assignments_R, tokens_R))
            dx_RD, dweights_R, dmatrices = pull(_take(dy_ND, tokens_R).astype(jnp.float32))
            return (
                _add(sums[0], tokens_R, dx_RD),
                _add(sums[1], assignments_R, dweights_R),
                tuple(
                    jax.lax.dynamic_update_index_in_dim(total, total[expert] + d, expert, 0)
                    for total, d in zip(sums[2], dmatrices, strict=True)
                ),
            )

        sums = _each_tile(visit, jax.tree.map(lambda x: jnp.zeros(x.shape), arrays), tiles, rows, active)
        return jax.tree.map(lambda total, x: total.astype(x.dtype), sums, arrays), None

    run = jax.custom_vjp(forward)
    run.defvjp(lambda *args: (forward(*args), args), backward)
    return run((x_ND, weights_NK.ravel(), matrices), _Tiles(jnp.argsort(chosen_A), bounds, firsts))


def tile_rows(load: float) -> int:
    """The rows of a tile, given an expert's mean number of tokens. Each tile reads its whole expert."""
    wanted = min(max(load / 4, min(2 * load, 64), 8), 1024)
    return 1 << (int(wanted) - 1).bit_length()
