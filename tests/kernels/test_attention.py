"""One contract for every way of attending within a packed row, against a mask built from tokens' parents."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.kernels import attention
from swe17_jax.kernels.flash_attention import flash_attention, visible_blocks
from swe17_jax.kernels.flash_attention_gpu import GpuKernels
from swe17_jax.kernels.flash_attention_tpu import TpuKernels

IMPLEMENTATIONS = {
    "plain": attention.plain_attention,
    "tpu": functools.partial(flash_attention, TpuKernels(interpret=True)),
    "gpu": functools.partial(flash_attention, GpuKernels(interpret=True)),
}


def forest(rng, length, branching, padding=0):
    """`ends`, and who sees whom, for random trees in depth-first order. Padding sees only itself."""
    mask, path = np.eye(length, dtype=bool), []
    for token in range(length - padding):
        path = [*(path[: rng.integers(len(path) + 1)] if rng.random() < branching else path), token]
        mask[token, path] = True
    return length - mask[::-1].argmax(0), mask


def rows(length):
    """One sequence, a few long branches before some padding, and many short ones."""
    rng = np.random.default_rng(0)
    made = forest(rng, length, 0), forest(rng, length, 0.01, padding=length // 7), forest(rng, length, 0.3)
    return map(np.stack, zip(*made, strict=True))


def inputs(length, heads, kv_heads, key_size, value_size, dtype="float32"):
    rng = np.random.default_rng(1)
    shapes = (heads, key_size), (kv_heads, key_size), (kv_heads, value_size), (heads, value_size)
    q, k, v, do = (rng.standard_normal((3, length, *shape)) for shape in shapes)
    return [x.astype(jnp.dtype(dtype)) for x in (2 * q / key_size**0.5, k, v, do)]


def by_hand(q, k, v, do, masks):
    """The result, the largest logits and the three gradients, in NumPy's float64."""
    group = q.shape[2] // k.shape[2]
    q, k, v, do = (x.astype(float).swapaxes(1, 2) for x in (q, k.repeat(group, 2), v.repeat(group, 2), do))
    logits = np.where(masks[:, None], q @ k.mT, -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    dweights = do @ v.mT
    dlogits = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
    dk, dv = (x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in (dlogits.mT @ q, weights.mT @ do))
    return [x.swapaxes(1, 2) for x in (weights @ v, logits.max(-1), dlogits @ k, dk, dv)]


def with_gradients(function):
    def run(q, k, v, do, ends):
        mixed, pull, peaks = jax.vjp(lambda *x: function(*x, ends), q, k, v, has_aux=True)
        return mixed, peaks, *pull(do)

    return jax.jit(run)


def check(function, length, *sizes, dtype="float32"):
    arrays, (ends, masks) = inputs(length, *sizes, dtype), rows(length)
    found = with_gradients(function)(*arrays, ends)
    assert [x.dtype for x in found] == [dtype, "float32", dtype, dtype, dtype]
    for actual, expected in zip(found, by_hand(*arrays, masks), strict=True):
        tolerance = 1e-5 if actual.dtype == "float32" else 1e-2
        np.testing.assert_allclose(np.float64(actual), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "key_size", "value_size", "dtype"),
    [
        pytest.param(384, 4, 2, 128, 128, "bfloat16", id="grouped"),
        pytest.param(384, 2, 2, 192, 128, "bfloat16", id="latent"),
        pytest.param(300, 6, 2, 40, 10, "float32", id="odd"),
    ],
)
def test_a_token_sees_exactly_its_ancestors(name, length, heads, kv_heads, key_size, value_size, dtype):
    check(IMPLEMENTATIONS[name], length, heads, kv_heads, key_size, value_size, dtype=dtype)


def test_the_reference_takes_a_long_row_in_parts(monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES", 30)
    check(attention.plain_attention, 101, 4, 2, 8, 8)


def test_the_tiles_of_a_small_gpu_give_the_same():
    small = functools.partial(flash_attention, GpuKernels(large=False, interpret=True))
    check(small, 256, 2, 1, 16, 16, dtype="bfloat16")


@pytest.mark.slow
def test_the_tpu_kernels_read_nothing_unwritten_when_its_memory_is_simulated():
    """This mode copies blocks as a TPU's pipeline does, fills new memory with NaN, and has two cores."""
    simulated = pltpu.InterpretParams(uninitialized_memory="nan", num_cores_or_threads=2, random_seed=0)
    check(functools.partial(flash_attention, TpuKernels(interpret=simulated)), 384, 4, 2, 16, 16)


@pytest.mark.parametrize(("queries", "keys"), [(32, 32), (64, 16), (16, 64)])
def test_exactly_the_blocks_that_nobody_sees_are_skipped(queries, keys):
    ends, masks = rows(512)
    blocks = masks.reshape(3, -1, queries, 512 // keys, keys)
    some, whole = visible_blocks(ends, queries, keys)
    np.testing.assert_array_equal(some, blocks.any((2, 4)))
    np.testing.assert_array_equal(whole, blocks.all((2, 4)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ways", "on_each"),
    [
        (8, 4, {"context": 4}, (2, 1)),
        (8, 2, {"context": 2, "tensor": 4}, (1, 1)),
        (12, 3, {"tensor": 2}, (6, 3)),
        (9, 3, {"context": 2}, (5, 5)),
    ],
)
def test_devices_that_share_a_row_divide_its_heads(monkeypatch, heads, kv_heads, ways, on_each):
    def spy(q, k, v, ends):
        assert (q.shape[1:3], k.shape[1:3]) == ((32, on_each[0]), (32, on_each[1]))
        return attention.plain_attention(q, k, v, ends)

    monkeypatch.setitem(attention.KERNELS, "spy", spy)
    with jax.set_mesh(make_mesh(jax.devices()[: np.prod(list(ways.values()))], **ways)):
        check(functools.partial(attention.attend, kernel="spy"), 32, heads, kv_heads, 8, 4)
