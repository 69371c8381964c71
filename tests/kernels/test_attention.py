"""Each way of attending within a packed row, against a mask built from the tokens' parents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.kernels import attention

LENGTH = 384


def forest(rng):
    """`ends`, and who sees whom, for random trees in depth-first order."""
    mask, path = np.zeros((LENGTH, LENGTH), bool), []
    for token in range(LENGTH):
        path = [*(path[: rng.integers(len(path) + 1)] if rng.random() < 0.02 else path), token]
        mask[token, path] = True
    return LENGTH - mask[::-1].argmax(0), mask


def inputs(groups, key_size):
    rng = np.random.default_rng(0)
    ends, masks = map(np.stack, zip(forest(rng), forest(rng), strict=True))
    shapes = [(2, LENGTH, 2, groups, key_size), (2, 2, LENGTH, key_size), (2, 2, LENGTH, 128)]
    return [0.4 * rng.standard_normal(shape, np.float32) for shape in shapes], ends, masks


def logits(q, k, masks):
    return jnp.where(masks[:, None, None], jnp.einsum("bthgc,bhsc->bhgts", q, k), -jnp.inf)


@pytest.mark.parametrize(
    ("kernel", "groups", "key_size", "at_once"),
    [
        (attention.PLAIN, 2, 16, 80),
        (attention.PLAIN, 2, 16, LENGTH),
        (attention.INTERPRETED_SPLASH, 2, 128, 80),
        (attention.INTERPRETED_SPLASH, 1, 192, 80),
    ],
)
def test_a_token_sees_exactly_its_ancestors(monkeypatch, kernel, groups, key_size, at_once):
    monkeypatch.setattr(attention, "_QUERIES", at_once)
    arrays, ends, masks = inputs(groups, key_size)

    def run(function):
        return jax.jit(jax.grad(lambda *x: (jnp.sin(y := function(*x)).sum(), y), (0, 1, 2), has_aux=True))(
            *arrays
        )

    expected = run(lambda q, k, v: jnp.einsum("bhgts,bhsc->bthgc", jax.nn.softmax(logits(q, k, masks)), v))
    with jax.set_mesh(make_mesh(jax.devices()[:4], tensor=2)):
        actual = run(lambda *x: attention.attend(*x, ends, kernel))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), actual, expected)


def test_peaks_leave_out_what_is_masked_and_padding(monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES", 80)
    (q, k, _), ends, masks = inputs(2, 16)
    real = np.tile(np.arange(LENGTH) < 100, (2, 1))
    expected = logits(q, k, masks)[..., :100, :].max((0, 3, 4)).ravel()
    np.testing.assert_allclose(attention.peaks(q, k, ends, real), expected, rtol=1e-5)
