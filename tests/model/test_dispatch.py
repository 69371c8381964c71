"""The experts across devices, against every expert applied to every token."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from swe17_jax.distributed.sharding import AXES, make_mesh
from swe17_jax.distributed.topology import read_topology
from swe17_jax.model import dispatch
from swe17_jax.planning import hlo
from swe17_jax.planning.traffic import bytes_by_kind, compiled_collectives

COUNT = 8


def routings(rows, length):
    rng = np.random.default_rng(0)
    even = np.sort(rng.random((rows, length, COUNT)).argsort()[..., :2])
    padded = even.copy()
    padded[0, length // 2 :] = padded[1:2] = -1
    return {
        "even": even,
        "padded": padded,
        "all to two neighbours": np.broadcast_to([6, 7], even.shape),
        "all twice to one": np.zeros_like(even),
        "one row to the first and last": np.where(np.arange(rows)[:, None, None] == 0, [0, 7], even),
        "nothing": np.full_like(even, -1),
    }


def inputs(rows, length):
    rng = np.random.default_rng(1)
    shapes = [(rows, length, 16), (rows, length, 2), (COUNT, 12, 16), (COUNT, 12, 16), (COUNT, 16, 12)]
    x, weights, *matrices = (0.4 * rng.standard_normal(shape, np.float32) for shape in shapes)
    return x, weights, tuple(matrices)


def dense(x, chosen, weights, matrices):
    gate, up = (jnp.einsum("btd,efd->btef", x, matrix) for matrix in matrices[:2])
    every = jnp.einsum("btef,edf->bted", jax.nn.silu(gate) * up, matrices[2])
    return jnp.einsum("btk,btke,bted->btd", weights, jax.nn.one_hot(chosen, COUNT), every)


def gradients_and_value(function):
    def total(chosen, x, weights, matrices):
        y = function(x, chosen, weights, matrices)
        return jnp.sin(y).sum(), y

    return jax.jit(jax.grad(total, (1, 2, 3), has_aux=True))


EXPECTED = gradients_and_value(dense)


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(dispatch, "_MOST_ROWS", 80)
    monkeypatch.setattr(dispatch, "_FEW_ROWS", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "rows", "length"),
    [
        (None, 4, 92),
        ({"expert": 4}, 8, 92),  # and FSDP, whose two halves need different numbers of rounds
        ({"expert": 2, "context": 2, "tensor": 2}, 4, 92),
        ({"expert": 4, "tensor": 2}, 3, 1),  # decoding, with fewer tokens than devices
    ],
)
def test_no_token_is_dropped(small_buffers, mesh, rows, length):
    arrays, run = inputs(rows, length), gradients_and_value(dispatch.dispatch)
    for name, chosen in routings(rows, length).items():
        expected = EXPECTED(chosen, *arrays)
        with jax.set_mesh(mesh and make_mesh(**mesh)):
            actual = run(chosen, *arrays)
        for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(a, b, atol=2e-5, rtol=1e-5, err_msg=name)


def test_skew_takes_more_rounds_and_changes_no_bit_of_another_token(small_buffers, monkeypatch):
    apply_experts, calls = dispatch.apply_experts, []

    def counted(*args):
        jax.debug.callback(lambda: calls.append(None))
        return apply_experts(*args)

    monkeypatch.setattr(dispatch, "apply_experts", counted)
    (x, weights, matrices), run = inputs(4, 120), jax.jit(lambda *args: dispatch.dispatch(*args))
    watched = np.arange(120) % 10 == 9
    choices, rounds, results = routings(4, 120), {}, {}
    for name in ("even", "all twice to one", "nothing"):
        chosen = np.where(watched[:, None], choices["even"], choices[name])
        with jax.set_mesh(make_mesh(jax.devices()[:4], expert=4)):
            results[name] = np.asarray(run(x, chosen, weights, matrices))[:, watched]
        jax.effects_barrier()
        rounds[name] = len(calls) // 4
        calls.clear()
    # A device has 240 assignments, in 3 rounds of 80. It has room for 45 of them in each shard.
    assert rounds == {"even": 3, "all twice to one": 6, "nothing": 3}
    np.testing.assert_array_equal(results["all twice to one"], results["even"])
    np.testing.assert_array_equal(results["nothing"], results["even"])


def shapes(rows, length, width, active, count, channels):
    array = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    gate = array((count, channels, width))
    chosen, weights = (array((rows, length, active), dtype=dtype) for dtype in (jnp.int32, jnp.float32))
    return chosen, array((rows, length, width)), weights, (gate, gate, array((count, width, channels)))


def test_a_token_is_sent_only_to_the_shards_that_it_needs():
    chosen, x, weights, matrices = shapes(8, 1 << 17, 256, 2, COUNT, 8)
    with jax.set_mesh(make_mesh(expert=8)):
        x = x.update(dtype=jnp.float32)  # a CPU would widen bfloat16 for a collective
        text = jax.jit(dispatch.dispatch).lower(x, chosen, weights, matrices).compile().as_text()
    sent = bytes_by_kind(compiled_collectives(hlo.instructions(text), read_topology("h100:8")))
    needed = 2 * 2 * (1 << 17) * 256 * 4 * 7 / 8  # out and back, for two choices, to the seven other devices
    assert needed < sent.pop("all-to-all") < 1.25 * needed
    assert sum(sent.values()) < 100


@pytest.mark.parametrize(
    ("platform", "kind", "call"),
    [("tpu", "TPU v5 lite", "tpu_custom_call"), ("gpu", "NVIDIA H100 80GB HBM3", "mosaic_gpu")],
)
def test_accelerators_get_the_librarys_kernels_and_no_scatter(platform, kind, call):
    device = AbstractDevice(kind, None, platform)
    mesh = AbstractMesh((1, 2, 4, 1, 1), AXES, (AxisType.Auto,) * 5, abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = gradients_and_value(dispatch.dispatch).trace(*shapes(8, 4096, 128, 2, COUNT, 128))
        text = traced.lower(lowering_platforms=("cuda" if platform == "gpu" else platform,)).as_text()
    assert len(re.findall(f"custom_call @{call}", text)) >= 3  # a product, and its two gradients
    assert "all_to_all" in text and "dot_general" not in text
    assert not re.search(r"\}\) : \(tensor<\d+x128x\w+>, tensor<\S+xi32>, tensor<", text)  # a scatter of rows
