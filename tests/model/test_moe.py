"""The grouped matmul against every expert applied to every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.kernels import grouped_matmul
from swe17_jax.model import moe

ROWS, LENGTH, COUNT = 4, 48, 8


def inputs(chances, count=COUNT):
    rng = np.random.default_rng(0)
    chosen = [np.sort(rng.choice(count, 2, replace=False, p=chances)) for _ in range(ROWS * LENGTH)]
    chosen = np.reshape(chosen, (ROWS, LENGTH, 2))
    chosen[1, -9:] = -1
    shapes = [(ROWS, LENGTH, 16), chosen.shape, (count, 12, 16), (count, 12, 16), (count, 16, 12)]
    x, weights, *matrices = (0.4 * rng.standard_normal(shape, np.float32) for shape in shapes)
    return x, chosen, weights, tuple(matrices)


def dense(x, chosen, weights, matrices):
    gate, up = (jnp.einsum("btd,efd->btef", x, matrix) for matrix in matrices[:2])
    every = jnp.einsum("btef,edf->bted", jax.nn.silu(gate) * up, matrices[2])
    return jnp.einsum("btk,btke,bted->btd", weights, jax.nn.one_hot(chosen, COUNT), every)


def value_and_gradients(function, x, chosen, weights, matrices):
    def total(x, weights, matrices):
        y = function(x, chosen, weights, matrices)
        return jnp.sin(y).sum(), y

    return jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(x, weights, matrices)


@pytest.mark.parametrize(
    ("chances", "mesh", "pooled"),
    [
        (None, None, 1000),
        ([0, 0, 0.5, 0, 0, 0, 0, 0.5], None, 50),  # far past any capacity factor
        ([0.5, 0.5, 0, 0, 0, 0, 0, 0], {"expert": 2, "tensor": 2}, 50),  # some devices get nothing
        (None, {"expert": 8}, 1000),  # more devices than rows
    ],
)
def test_no_token_is_dropped(monkeypatch, chances, mesh, pooled):
    monkeypatch.setattr(moe, "_POOLED", pooled)
    expected = value_and_gradients(dense, *inputs(chances))
    with jax.set_mesh(mesh and make_mesh(**mesh)):
        actual = value_and_gradients(moe.apply, *inputs(chances))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), actual, expected)


def test_the_work_follows_the_experts_that_are_used(monkeypatch):
    expert, rows = grouped_matmul._expert, []

    def counted(x, *others):
        jax.debug.callback(lambda: rows.append(len(x)))
        return expert(x, *others)

    monkeypatch.setattr(grouped_matmul, "_expert", counted)
    jax.jit(moe.apply)(*inputs([0.25] * 4 + [0] * 252, 256)).block_until_ready()
    jax.effects_barrier()
    assert 2 * (ROWS * LENGTH - 9) <= sum(rows) <= 2 * ROWS * LENGTH + 4 * rows[0] < 3 * ROWS * LENGTH
