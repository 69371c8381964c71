"""Sends each token to the devices that hold its experts, and sums what comes back. No token is dropped.

A token travels once to each shard of the experts that it needs, however many of its experts are there. The
exchange is an all-to-all of fixed buffers, in rounds: in each, a device sends as many of its next tokens as
fit. Skewed routing therefore takes more rounds and no more memory. All of a token's experts are applied in
one round, so the order of its sum does not depend on the other tokens.

`jax.lax.ragged_all_to_all` would save the buffers' padding, but a CPU cannot run it, and its buffers would
need rounds too.

In shapes, N is a device's tokens, W those that a round looks at, K the choices of one, and P the shards.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from swe17_jax.distributed.sharding import mesh_axes, on_each_device, spec
from swe17_jax.model.experts import Copies, Matrices, apply_experts, collect, spread
from swe17_jax.model.layer import RESIDUAL

_WIDENING = ("experts", "adapter", "embed"), ("experts", "mlp", "adapter")
AXES = (  # of each of the `Matrices`
    *(("experts", "mlp", "embed"), ("experts", "mlp", "embed"), ("experts", "embed", "mlp")),
    *(*_WIDENING, *_WIDENING, ("experts", "adapter", "mlp"), ("experts", "embed", "adapter")),
)

# A round's assignments on a device, under even routing. Each round reads all of the device's experts, so
# rounds should be large; at these sizes, the backward pass of one takes about 4 GiB.
_MOST_ROWS, _MOST_NUMBERS = 1 << 17, 1 << 28
_FEW_ROWS = 2048  # cost little beside reading the experts, so decoding gets room for any routing
_SLACK = 1.25  # how much busier than the mean a shard may be before another round is needed


@dataclasses.dataclass(frozen=True)
class Rounds:
    """The static sizes of an exchange, and the mesh axes that it runs over."""

    by_expert: tuple[str, ...]
    by_channel: tuple[str, ...]  # these devices hold parts of the same experts, and pool what they receive
    shards: int
    usual: int  # the number of rounds under even routing
    window: int  # the most tokens that a device takes in a round
    tokens: int  # the most that it sends to one shard
    assignments: int  # the most that those may have in that shard


def plan_rounds(
    tokens: int, active: int, width: int, by_expert: tuple[str, ...], by_channel: tuple[str, ...]
) -> Rounds:
    """Sizes the buffers for a device with `tokens` tokens of `width` channels, each with `active` choices."""
    shards, parts = _size(by_expert), _size(by_channel)
    usual = math.ceil(tokens * active * parts / min(_MOST_ROWS, _MOST_NUMBERS // width))
    load = math.ceil(tokens / usual * (_SLACK if shards > 1 else 1))
    window = min(load, tokens)

    def room(mean: float) -> int:
        """Adds four standard deviations of chance, which matter where tokens are few."""
        return max(math.ceil(mean + 4 * math.sqrt(mean)), _FEW_ROWS // (shards * parts), active)

    needs_a_shard = 1 - (1 - 1 / shards) ** active
    sent, assignments = room(load * needs_a_shard), room(load * active / shards)
    return Rounds(
        by_expert, by_channel, shards, usual, window, min(sent, window), min(assignments, window * active)
    )


def dispatch(
    x_BTD: jax.Array, chosen_BTK: jax.Array, weights_BTK: jax.Array, matrices: Matrices
) -> jax.Array:
    """Sums each token's chosen experts, with their weights. A choice of -1 is skipped, and is not sent."""
    tokens = spec(RESIDUAL, x_BTD.shape)
    places = tuple(spec(axes, matrix.shape) for axes, matrix in zip(AXES, matrices, strict=False))
    by_expert, by_channel = mesh_axes(places[0][0]), mesh_axes(places[0][1])
    by_token = [name for entry in tokens for name in mesh_axes(entry)]
    # Devices that have the same tokens, as in a prefill of one row, each send a share of them.
    sharers = tuple(name for name in (*by_expert, *by_channel) if name not in by_token)

    def local(arrays: tuple[jax.Array, ...], matrices: Matrices) -> jax.Array:
        rows, length, width = arrays[0].shape
        x_ND, chosen_NK, weights_NK = (
            _share(x.reshape(rows * length, -1), sharers, padding)
            for x, padding in zip(arrays, (0, -1, 0), strict=True)
        )
        rounds = plan_rounds(len(chosen_NK), chosen_NK.shape[1], width, by_expert, by_channel)
        y_ND = _all_rounds(rounds, x_ND, chosen_NK, weights_NK, tuple(map(_whole, matrices, AXES, places)))
        return _gather(y_ND, sharers)[: rows * length].reshape(rows, length, width)

    arrays = x_BTD, chosen_BTK.astype(jnp.int32), weights_BTK.astype(jnp.float32)
    return on_each_device(local, (tokens, places), tokens)(arrays, matrices)


def _size(names: tuple[str, ...]) -> int:
    return math.prod(jax.lax.axis_size(name) for name in names)


def _gather(x: jax.Array, names: tuple[str, ...]) -> jax.Array:
    return jax.lax.all_gather(x, names, tiled=True) if names else x


def _whole(matrix: jax.Array, axes: tuple[str, ...], place: Any) -> jax.Array:
    """Gathers the channels that FSDP has split.

    A GPU wants the gathered axis first in memory. If that were one of the matrix's own, XLA would hold a
    transposed copy of every layer's experts, or of their gradient.
    """
    if "embed" not in axes:
        return matrix
    axis = axes.index("embed")
    parts = _gather(matrix[None], mesh_axes(place[axis]))
    return jax.lax.collapse(jnp.moveaxis(parts, 0, axis), axis, axis + 2)


def _share(x: jax.Array, names: tuple[str, ...], padding: int) -> jax.Array:
    """Returns this device's part of the rows that all the devices along `names` have."""
    if not names:
        return x
    padded = jnp.pad(x, ((0, -len(x) % _size(names)), (0, 0)), constant_values=padding)
    size = len(padded) // _size(names)
    return jax.lax.dynamic_slice_in_dim(padded, jax.lax.axis_index(names) * size, size)


def _one_round(
    rounds: Rounds, chosen_WK: jax.Array, x_WD: jax.Array, weights_WK: jax.Array, matrices: Matrices
) -> jax.Array:
    """Returns the experts' sum for tokens that fit the buffers."""
    if rounds.shards == 1:
        return _on_shard(rounds, x_WD, chosen_WK, weights_WK, matrices)

    def exchange(buffer: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(buffer, rounds.by_expert, 0, 0, tiled=True)

    held, active = len(matrices[0]), chosen_WK.shape[1]
    copies = _outbox(rounds, _assignments_by_shard(chosen_WK, held, rounds.shards) > 0, active)
    # Choices and weights go in one message. Experts count from 1 in it, since empty rows are zero.
    routes = jnp.concatenate([chosen_WK + 1.0, weights_WK], 1)
    numbers, weights = jnp.split(exchange(spread(routes, copies)), 2, 1)
    chosen = numbers.astype(jnp.int32) - 1 - jax.lax.axis_index(rounds.by_expert) * held
    results = _on_shard(rounds, exchange(spread(x_WD, copies)), chosen, weights, matrices)
    return collect(exchange(results), copies)


def _on_shard(
    rounds: Rounds, x: jax.Array, chosen: jax.Array, weights: jax.Array, matrices: Matrices
) -> jax.Array:
    names = rounds.by_channel
    x, chosen, weights = (_gather(array, names) for array in (x, chosen, weights))
    y = apply_experts(x, chosen, weights, matrices, rounds.assignments * rounds.shards * _size(names))
    return jax.lax.psum_scatter(y, names, tiled=True) if names else y


def _assignments_by_shard(chosen_WK: jax.Array, held: int, shards: int) -> jax.Array:
    """Counts each token's choices in each shard, as [W, P]. Rounding down leaves -1 in none."""
    return jnp.sum((chosen_WK // held)[..., None] == jnp.arange(shards), 1)


def _outbox(rounds: Rounds, needs_WP: jax.Array, active: int) -> Copies:
    """Lays out a buffer that has `rounds.tokens` rows for each shard, with the tokens that need it first."""
    room = rounds.tokens
    token_PW = jnp.sort(jnp.where(needs_WP.T, jnp.arange(rounds.window), rounds.window))
    row_WP = jnp.arange(rounds.shards) * room + jnp.cumsum(needs_WP, 0) - 1
    row_WP = jnp.where(needs_WP, row_WP, rounds.shards * room)
    return Copies(token_PW[:, :room].ravel(), jnp.sort(row_WP)[:, :active])


def _fold(
    rounds: Rounds,
    chosen_NK: jax.Array,
    held: int,
    visit: Callable[[Any, jax.Array, jax.Array], Any],
    state: Any,
) -> Any:
    """Calls `visit(state, first, chosen_WK)` for each round, and returns the last state.

    A round's window starts at token `first`. Those of its tokens that belong to other rounds choose -1.
    """
    count, active = chosen_NK.shape

    def one(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        done, state = carry
        first = jnp.minimum(done, count - rounds.window)
        waiting_W = first + jnp.arange(rounds.window) >= done
        chosen_WK = jnp.where(waiting_W[:, None], _window(rounds, chosen_NK, first), -1)
        load_WP = _assignments_by_shard(chosen_WK, held, rounds.shards)
        fits_WP = (jnp.cumsum(load_WP > 0, 0) <= rounds.tokens) & (
            jnp.cumsum(load_WP, 0) <= rounds.assignments
        )
        fits_W = fits_WP.all(1)
        return first + fits_W.sum(), visit(state, first, jnp.where(fits_W[:, None], chosen_WK, -1))

    def turn(number: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        if (rounds.tokens, rounds.assignments) == (rounds.window, rounds.window * active):
            return one(carry)  # any routing fits
        goal = jnp.minimum((number + 1) * -(-count // rounds.usual), count)
        # Every device makes the same number of rounds, since they meet in each.
        everyone = tuple(jax.sharding.get_abstract_mesh().axis_names)
        return jax.lax.while_loop(lambda carry: jax.lax.pmin(carry[0], everyone) < goal, one, carry)

    # One loop would do, but with two, `plan` can read the usual number of rounds from the program.
    return jax.lax.fori_loop(0, rounds.usual, turn, (jnp.int32(0), state))[1]


def _window(rounds: Rounds, x: jax.Array, first: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, first, rounds.window)


def _add_window(rounds: Rounds, total: jax.Array, first: jax.Array, part: jax.Array) -> jax.Array:
    """This is exact, since a token's part is zero in every round but one."""
    return jax.lax.dynamic_update_slice_in_dim(total, _window(rounds, total, first) + part, first, 0)


# JAX cannot reverse a loop whose length the data decide. So the backward pass makes the same rounds again.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _all_rounds(
    rounds: Rounds, x_ND: jax.Array, chosen_NK: jax.Array, weights_NK: jax.Array, matrices: Matrices
) -> jax.Array:
    def visit(y_ND: jax.Array, first: jax.Array, chosen_WK: jax.Array) -> jax.Array:
        x_WD, weights_WK = _window(rounds, x_ND, first), _window(rounds, weights_NK, first)
        return _add_window(rounds, y_ND, first, _one_round(rounds, chosen_WK, x_WD, weights_WK, matrices))

    return _fold(rounds, chosen_NK, len(matrices[0]), visit, jnp.zeros_like(x_ND))


def _gradients(rounds: Rounds, saved: tuple[Any, ...], dy_ND: jax.Array) -> tuple[Any, ...]:
    x_ND, chosen_NK, weights_NK, matrices = saved
    frozen, trained = (matrices[:3], matrices[3:]) if matrices[3:] else ((), matrices)

    def visit(sums: tuple[Any, ...], first: jax.Array, chosen_WK: jax.Array) -> tuple[Any, ...]:
        x_WD, weights_WK, dy_WD = (_window(rounds, x, first) for x in (x_ND, weights_NK, dy_ND))
        _, pull = jax.vjp(
            lambda x, weights, own: _one_round(rounds, chosen_WK, x, weights, (*frozen, *own)),
            x_WD,
            weights_WK,
            trained,
        )
        dx_WD, dweights_WK, dmatrices = pull(dy_WD)
        return (
            _add_window(rounds, sums[0], first, dx_WD),
            _add_window(rounds, sums[1], first, dweights_WK),
            jax.tree.map(jnp.add, sums[2], dmatrices),
        )

    wide = tuple(jnp.zeros(matrix.shape, jnp.float32) for matrix in trained)
    start = jnp.zeros_like(x_ND), jnp.zeros_like(weights_NK), wide
    dx_ND, dweights_NK, wide = _fold(rounds, chosen_NK, len(matrices[0]), visit, start)
    return (
        dx_ND,
        None,
        dweights_NK,
        (*[None] * len(frozen), *(total.astype(trained[0].dtype) for total in wide)),
    )


_all_rounds.defvjp(lambda rounds, *arrays: (_all_rounds(rounds, *arrays), arrays), _gradients)
