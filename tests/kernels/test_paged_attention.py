"""One contract for every kernel of paged attention, against NumPy on contexts that were never paged."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as ragged

from swe17_jax.kernels.paged import tpu
from swe17_jax.kernels.paged.gpu import GpuKernel
from swe17_jax.kernels.paged.plain import PlainKernel
from swe17_jax.kernels.paged_attention import Runs, kernel_for

PAGE, PAGES, COLUMNS, TOKENS, FIRST = 16, 24, 6, 64, 24
KERNELS = {"plain": PlainKernel, "gpu": functools.partial(GpuKernel, interpret=True), "tpu": tpu.TpuKernel}
# Each run's number of new tokens, and its context's length with them. The first two share two pages.
PASSES = {
    "decoding": [(1, 33), (1, 40), (1, 1), (1, 96)],
    "mixed": [(1, 48), (5, 37), (37, 37), (17, 81)],
    "full": [(32, 64), (32, 64)],
    "empty": [],
}


def ragged_reference(q, *others, **_):
    """No CPU can run the TPU's kernel, so JAX's own reference for it checks how we call it."""
    ragged.dynamic_validate_inputs(q, *others)
    mixed = ragged.ref_ragged_paged_attention(q, *others)
    return jnp.pad(mixed, [(0, len(q) - len(mixed)), (0, 0), (0, 0)], constant_values=np.nan)


def by_numpy(queries, keys, values):
    """For the last tokens of one context."""
    logits = sum(np.einsum("thgc,shc->thgs", q, x) for q, x in zip(queries, (keys, values), strict=False))
    seen = np.arange(len(keys)) <= np.arange(len(keys) - len(logits), len(keys))[:, None]
    weights = np.exp(logits) * seen[:, None, None]
    return np.einsum("thgs,shc->thgc", weights / weights.sum(-1, keepdims=True), values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("plain", "float32"), ("plain", "bfloat16"), ("gpu", "bfloat16"), ("tpu", "bfloat16")]
)
@pytest.mark.parametrize(
    ("heads", "group", "key_size", "value_size", "latent"),
    [(2, 4, 32, 32, False), (3, 3, 16, 16, False), (1, 4, 16, 64, True)],
    ids=["grouped", "odd", "latent"],
)
def test_a_token_sees_its_context_up_to_itself(
    monkeypatch, name, dtype, heads, group, key_size, value_size, latent
):
    monkeypatch.setattr(tpu, "ragged_paged_attention", ragged_reference)
    kernel, rng = KERNELS[name](PAGE, heads, group, key_size, value_size, latent), np.random.default_rng(0)

    def random(*shape, scale=1):
        return (scale * rng.standard_normal(shape)).astype(jnp.dtype(dtype))

    def attend(pages, runs, *queries):
        return kernel.attend(pages, jnp.int32(FIRST), kernel.prepare(runs, TOKENS), *queries)

    table = rng.permutation(PAGES).reshape(4, COLUMNS).astype(np.int32)
    keys, values = (random(4, COLUMNS * PAGE, heads, size) for size in (key_size, value_size))
    table[1, :2], keys[1, :32], values[1, :32] = table[0, :2], keys[0, :32], values[0, :32]
    places = FIRST + table.repeat(PAGE), np.tile(np.arange(PAGE), PAGES)
    pages = tuple(jnp.asarray(random(FIRST + PAGES, *shape)) for shape in kernel.page_shapes())
    pages = jax.jit(kernel.write)(pages, *places, np.concatenate(keys), np.concatenate(values))
    queries = [random(TOKENS, heads, group, size, scale=size**-0.5) for size in (key_size, value_size)]
    queries = queries[: 1 + latent]

    attend = attend if name == "tpu" else jax.jit(attend)
    for case, runs in PASSES.items():
        sizes, lengths = np.int32([*runs, *[(0, 0)] * (4 - len(runs))]).T
        expected, end = np.zeros((TOKENS, heads, group, value_size)), 0
        for number, (size, length) in enumerate(runs):
            own = [np.float64(q[end : end + size]) for q in queries]
            context = (np.float64(x[number, :length]) for x in (keys, values))
            expected[end : end + size], end = by_numpy(own, *context), end + size
        found = attend(pages, Runs(*map(jnp.asarray, (sizes, lengths, table))), *queries)
        tolerance = 1e-5 if dtype == "float32" else 2e-2
        np.testing.assert_allclose(np.float64(found), expected, atol=tolerance, err_msg=case)


@pytest.mark.parametrize("name", KERNELS)
def test_a_token_past_the_last_page_is_not_written(name):
    kernel = KERNELS[name](PAGE, 2, 2, 16, 16)
    pages = tuple(jnp.zeros((3, *shape)) for shape in kernel.page_shapes())
    new = jnp.ones((2, 2, 16))
    written = kernel.write(pages, jnp.array([3, 1]), jnp.array([0, 5]), new, new)
    assert sum(x.reshape(3, -1).sum(1) for x in written).tolist() == [0, 64, 0]


@pytest.mark.parametrize(
    ("platform", "dtype", "size", "expected"),
    [
        ("tpu", "bfloat16", 96, tpu.TpuKernel),
        ("gpu", "bfloat16", 128, GpuKernel),
        ("gpu", "bfloat16", 96, PlainKernel),
        ("gpu", "float32", 128, PlainKernel),
        ("cpu", "bfloat16", 128, PlainKernel),
    ],
)
def test_a_kernel_is_chosen_only_where_it_can_run(platform, dtype, size, expected):
    assert kernel_for(platform, dtype, 64, size, size) is expected
