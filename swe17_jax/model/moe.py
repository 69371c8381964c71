"""A mixture of experts: the choice of each token's experts, and a grouped matmul that drops no token.

E experts, K of them for a token, F an expert's channels, N tokens, A = N × K assignments, R rows of a tile.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from swe17_jax.distributed.sharding import mesh_axes, on_each_device, spec
from swe17_jax.model.config import Experts

Matrices = tuple[jax.Array, jax.Array, jax.Array]  # gate [E, F, D], up [E, F, D] and down [E, D, F]
AXES = (("experts", "mlp", "embed"), ("experts", "mlp", "embed"), ("experts", "embed", "mlp"))

_TOKENS = ("batch", "sequence", None)
_POOLED = 1 << 16  # tokens at once on a device


def choose(config: Experts, scores_BTE: jax.Array) -> jax.Array:
    tokens = spec(_TOKENS, scores_BTE.shape)  # XLA would gather every token on every device for top_k
    return on_each_device(functools.partial(_choose, config), tokens, tokens)(scores_BTE)


def _choose(config: Experts, scores_BTE: jax.Array) -> jax.Array:
    """The best experts of the best groups, in rising order. A group is as good as its best two."""
    if config.active_groups < config.groups:
        grouped = scores_BTE.reshape(*scores_BTE.shape[:-1], config.groups, -1)
        worth = jax.lax.top_k(grouped, min(2, grouped.shape[-1]))[0].sum(-1)
        best = jax.lax.top_k(worth, config.active_groups)[1]
        allowed = (best[..., None] == jnp.arange(config.groups)).any(-2)
        scores_BTE = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores_BTE.shape)
    return jnp.sort(jax.lax.top_k(scores_BTE, config.active)[1], -1)


def weigh(config: Experts, scores_BTE: jax.Array, chosen_BTK: jax.Array) -> jax.Array:
    picked = chosen_BTK[..., None] == jnp.arange(config.count)  # a gather's gradient would be a scatter
    weights_BTK = jnp.where(picked, scores_BTE[..., None, :], 0).sum(-1)
    if config.normalised:
        weights_BTK /= weights_BTK.sum(-1, keepdims=True) + 1e-20
    return config.scale * weights_BTK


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


def _grouped(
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


def _tile_rows(load: float) -> int:
    """For an expert's mean number of tokens. Few should fit one tile, since each tile reads the expert."""
    wanted = min(max(load / 4, min(2 * load, 64), 8), 1024)
    return 1 << (int(wanted) - 1).bit_length()


def apply(x_BTD: jax.Array, chosen_BTK: jax.Array, weights_BTK: jax.Array, matrices: Matrices) -> jax.Array:
    """A choice of -1 is skipped.

    The devices that share out a layer's experts, or their channels, pool their tokens and sum their results.
    """
    tokens = spec(_TOKENS, x_BTD.shape)
    places = tuple(spec(axes, matrix.shape) for axes, matrix in zip(AXES, matrices, strict=True))
    by_expert, count = mesh_axes(places[0][0]), len(matrices[0])
    token_axes = {name: axis for axis, entry in enumerate(tokens) for name in mesh_axes(entry)}
    pooled = [(name, token_axes.get(name)) for name in (*by_expert, *mesh_axes(places[0][1]))]

    def whole(matrix: jax.Array, axes: tuple[str, ...], place: Any) -> jax.Array:
        names = mesh_axes(place[axis := axes.index("embed")])
        return jax.lax.all_gather(matrix, names, axis=axis, tiled=True) if names else matrix

    def local(arrays: tuple[jax.Array, ...], matrices: Matrices) -> jax.Array:
        held: Any = tuple(map(whole, matrices, AXES, places))
        rows, length, _ = arrays[0].shape
        total = (
            rows * length * math.prod(jax.lax.axis_size(name) for name, axis in pooled if axis is not None)
        )
        if (turns := math.gcd(length, 1 << ((total - 1) // _POOLED).bit_length())) == 1:
            return pool(arrays, held)
        cut = tuple(x.reshape(rows, turns, length // turns, -1).swapaxes(0, 1) for x in arrays)
        results = jax.lax.map(jax.checkpoint(lambda part: pool(part, held)), cut)
        return results.swapaxes(0, 1).reshape(arrays[0].shape)

    def pool(arrays: tuple[jax.Array, ...], held: Matrices) -> jax.Array:
        for name, axis in pooled:
            arrays = arrays if axis is None else jax.lax.all_gather(arrays, name, axis=axis, tiled=True)
        x_ND, chosen_NK, weights_NK = (x.reshape(-1, x.shape[-1]) for x in arrays)
        first = jax.lax.axis_index(by_expert) * len(held[0]) if by_expert else 0
        y_ND = _grouped(x_ND, chosen_NK - first, weights_NK, held, _tile_rows(chosen_NK.size / count))
        y_BTD = y_ND.reshape(arrays[0].shape)
        for name, axis in reversed(pooled):
            if axis is None:
                y_BTD = jax.lax.psum(y_BTD, name)
            else:
                y_BTD = jax.lax.psum_scatter(y_BTD, name, scatter_dimension=axis, tiled=True)
        return y_BTD

    return on_each_device(local, (tokens, places), tokens)((x_BTD, chosen_BTK, weights_BTK), matrices)
