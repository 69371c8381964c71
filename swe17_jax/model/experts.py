"""Applies the experts that one device holds to the tokens that it has.

In shapes, N is the tokens, K the choices of one, R the rows of a buffer, E the experts and F their channels.
An assignment is one choice of one token.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from swe17_jax.kernels.grouped_matmul import grouped_matmul, low_rank_matmul

# Gate [E, F, D], up [E, F, D] and down [E, D, F]. Under LoRA, the A and B of each follow.
Matrices = tuple[jax.Array, ...]


class Copies(NamedTuple):
    """Says which rows of a buffer are copies of which tokens. An index past the end stands for none.

    It is held in both directions, so that `spread`, `collect` and their gradients only gather. A scatter
    would add in no fixed order.
    """

    token_R: jax.Array
    rows_NK: jax.Array


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="fill", fill_value=0)


@jax.custom_vjp
def spread(x_ND: jax.Array, copies: Copies) -> jax.Array:
    """Copies tokens into a buffer [R, D], whose other rows are zero."""
    return _take(x_ND, copies.token_R)


@jax.custom_vjp
def collect(y_RD: jax.Array, copies: Copies) -> jax.Array:
    """Sums each token's rows of a buffer, in float32 and in the order of `rows_NK`. Returns [N, D]."""
    terms = [_take(y_RD, row_N).astype(jnp.float32) for row_N in copies.rows_NK.T]
    return sum(terms[1:], terms[0]).astype(y_RD.dtype)


spread.defvjp(lambda x, copies: (spread(x, copies), copies), lambda copies, d: (collect(d, copies), None))
collect.defvjp(lambda y, copies: (collect(y, copies), copies), lambda copies, d: (spread(d, copies), None))


def apply_experts(
    x_ND: jax.Array, chosen_NK: jax.Array, weights_NK: jax.Array, matrices: Matrices, rows: int
) -> jax.Array:
    """Returns Σₖ weight × expert(x), over the choices from 0 to E - 1. At most `rows` may be such."""
    count, (tokens, active) = len(matrices[0]), chosen_NK.shape
    expert_A = jnp.where((chosen_NK >= 0) & (chosen_NK < count), chosen_NK, count).ravel()
    sizes_E = jnp.sum(expert_A[:, None] == jnp.arange(count), 0)
    order_A = jnp.argsort(expert_A)
    assignment_R = jnp.where(expert_A[order_A] < count, order_A, len(order_A))[:rows]
    row_A = jnp.where(expert_A < count, jnp.argsort(order_A), rows)

    def product(x: jax.Array, number: int) -> jax.Array:
        y, adapter = grouped_matmul(x, matrices[number], sizes_E), matrices[3 + 2 * number :][:2]
        return y + low_rank_matmul(x, adapter[0], adapter[1], sizes_E) if adapter else y

    copies = Copies(assignment_R // active, row_A.reshape(tokens, active))
    x_RD = spread(x_ND, copies)
    weight_R1 = spread(weights_NK.reshape(-1, 1), Copies(assignment_R, row_A[:, None]))
    gate_RF, up_RF = (product(x_RD, number).astype(jnp.float32) for number in (0, 1))
    # With the weight applied before the last product, the backward pass does not need that product's result.
    hidden_RF = (jax.nn.silu(gate_RF) * up_RF * weight_R1).astype(x_ND.dtype)
    return collect(product(hidden_RF, 2), copies)
