"""The contract of every grouped matmul, against NumPy. The accelerators' kernels run in interpret mode."""

import contextlib
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from swe17_jax.kernels import grouped_matmul as kernels
from swe17_jax.kernels.grouped_matmul import HOPPER, MEGABLOX, REFERENCE, grouped_matmul, kernel_for

ROWS, INPUTS, OUTPUTS = 200, 128, 256
SIZES = {
    "uneven": [3, 130, 1, 66],
    "empty groups, and rows in none": [0, 128, 0, 9],
    "one takes all": [0, 0, ROWS, 0],
    "all empty": [0, 0, 0, 0],
}


def complete_the_interpreter(monkeypatch):
    """Before JAX 0.11, Mosaic GPU's interpreter lacks a hint and cannot multiply by a transposed block."""
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu

    multiply = mosaic_gpu.wgmma

    def wgmma(accumulator, *operands):
        values = [each if isinstance(each, jax.Array) else each[...] for each in operands]

        def through_copies(a, b):
            a[...], b[...] = values
            multiply(accumulator, a, b)

        pallas.run_scoped(through_copies, *(mosaic_gpu.SMEM(x.shape, x.dtype) for x in values))

    monkeypatch.setattr(mosaic_gpu, "layout_cast", lambda x, layout: x)
    monkeypatch.setattr(mosaic_gpu, "transpose_ref", lambda ref, order: ref[...].transpose(order))
    monkeypatch.setattr(mosaic_gpu, "wgmma", wgmma)


@contextlib.contextmanager
def interpreted(kernel, monkeypatch):
    if kernel == HOPPER:
        from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode  # public from 0.11

        if jax.__version_info__ < (0, 11):
            complete_the_interpreter(monkeypatch)
        with force_gpu_interpret_mode():
            yield
    else:
        for name in ("gmm", "tgmm"):
            function = getattr(kernels._megablox(), name)
            monkeypatch.setattr(kernels._megablox(), name, functools.partial(function, interpret=True))
        yield


def value_and_gradients(kernel, x, matrices, sizes, dy):
    y, pull = jax.vjp(lambda x, matrices: grouped_matmul(x, matrices, sizes, kernel), x, matrices)
    return y, *pull(dy)


def by_numpy(x, matrices, sizes, dy):
    x, matrices, dy = (np.asarray(array, np.float64) for array in (x, matrices, dy))
    y, dx, dmatrices = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(matrices)
    for group, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
        rows = slice(end - size, end)
        y[rows], dx[rows] = x[rows] @ matrices[group].T, dy[rows] @ matrices[group]
        dmatrices[group] = dy[rows].T @ x[rows]
    return y, dx, dmatrices


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (REFERENCE, jnp.float32),
        (REFERENCE, jnp.bfloat16),
        (MEGABLOX, jnp.bfloat16),
        pytest.param(HOPPER, jnp.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_values_and_gradients(kernel, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    shapes = (ROWS, INPUTS), (4, OUTPUTS, INPUTS), (ROWS, OUTPUTS)
    x, matrices, dy = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    run = jax.jit(functools.partial(value_and_gradients, kernel))
    rounding = 2**-8 if dtype == jnp.bfloat16 else 0  # of the result alone, since sums are in float32
    with interpreted(kernel, monkeypatch):
        for name, sizes in SIZES.items():
            actual = run(x, matrices, np.int32(sizes), dy)
            for a, b in zip(actual, by_numpy(x, matrices, sizes, dy), strict=True):
                assert a.dtype == dtype
                np.testing.assert_allclose(np.float64(a), b, rtol=rounding, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(("rows", "groups"), [(3, 16), (40, 16), (300, 3)])
def test_the_reference_has_tiles_enough_for_any_sizes(rows, groups):
    rng = np.random.default_rng(0)
    x, matrices, dy = (rng.standard_normal(s, np.float32) for s in ((rows, 4), (groups, 2, 4), (rows, 2)))
    run = jax.jit(functools.partial(value_and_gradients, REFERENCE))
    for _ in range(50):
        sizes = rng.multinomial(rows, rng.dirichlet(np.full(groups + 1, rng.choice([0.1, 10]))))[:-1]
        for a, b in zip(run(x, matrices, sizes, dy), by_numpy(x, matrices, sizes, dy), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-4)


def test_the_references_work_follows_the_rows_and_not_the_groups():
    rows, groups = 8192, 256
    arrays = (
        np.zeros((rows, 256), np.float32),
        np.zeros((groups, 256, 256), np.float32),
        np.zeros(groups, int),
    )
    flops = jax.jit(grouped_matmul).lower(*arrays).cost_analysis()["flops"]
    assert 1 <= flops / (2 * rows * 256 * 256) < 2


@pytest.mark.parametrize(
    ("platform", "kind", "dtype", "width", "expected"),
    [
        ("tpu", "TPU v6 lite", jnp.bfloat16, 768, MEGABLOX),
        ("tpu", "TPU v6 lite", jnp.bfloat16, 192, REFERENCE),
        ("gpu", "NVIDIA H200", jnp.bfloat16, 192, HOPPER),
        ("gpu", "NVIDIA GH200 480GB", jnp.bfloat16, 768, HOPPER),
        ("gpu", "NVIDIA H200", jnp.bfloat16, 96, REFERENCE),
        ("gpu", "NVIDIA H200", jnp.float32, 768, REFERENCE),
        ("gpu", "NVIDIA A100-SXM4-80GB", jnp.bfloat16, 768, REFERENCE),
        ("cpu", "cpu", jnp.bfloat16, 768, REFERENCE),
    ],
)
def test_a_kernel_is_chosen_only_where_it_can_run(platform, kind, dtype, width, expected):
    mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(kind, None, platform))
    with jax.sharding.use_abstract_mesh(mesh):
        assert kernel_for(jax.ShapeDtypeStruct((8, width, 2048), dtype)) == expected


@pytest.mark.slow
def test_loading_the_gpu_kernels_leaves_sigterm_to_the_program():
    script = """
import signal
from swe17_jax.kernels import grouped_matmul
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
grouped_matmul._mosaic_gpu("ragged_dot_mgpu"), grouped_matmul._mosaic_gpu("transposed_ragged_dot_mgpu")
signal.raise_signal(signal.SIGTERM)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (0, "handled\n")
