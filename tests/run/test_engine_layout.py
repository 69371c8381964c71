"""The engine's default mesh and cache."""

import pytest

from swe17_jax.distributed.chips import GIB
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.engine.config import EngineConfig
from swe17_jax.errors import InputError
from swe17_jax.model.config import read_config
from swe17_jax.run.engine_layout import choose_engine_mesh, fit_cache
from tests.support.published_shapes import QWEN3_0_6B, QWEN3_8B, QWEN3_30B_A3B


def mesh_for(settings, gib, **given):
    return choose_engine_mesh(read_config(settings), DeviceConfig(**given), 8, gib * GIB, "bfloat16")


@pytest.mark.parametrize(
    ("settings", "gib", "given", "expected"),
    [
        (QWEN3_8B, 59, {}, {"data": 8}),
        (QWEN3_8B, 15, {}, {"data": 2, "tensor": 4}),
        (QWEN3_30B_A3B, 59, {}, {"data": 2, "expert": 4}),
        (QWEN3_30B_A3B, 0, {}, {"data": 8}),
        (QWEN3_8B, 59, {"tensor_parallel": 2, "context_parallel": 2}, {"data": 4, "tensor": 2}),
    ],
)
def test_the_fewest_devices_share_a_copy_and_none_gathers_weights(settings, gib, given, expected):
    assert {
        axis: size for axis, size in mesh_for(settings, gib, **given).shape.items() if size > 1
    } == expected


def test_a_given_size_that_cannot_work_is_refused():
    with pytest.raises(InputError, match="no experts"):
        mesh_for(QWEN3_8B, 59, expert_parallel=2)


def test_the_default_cache_shrinks_to_fit_and_a_given_one_is_left_alone():
    def tokens(length, **given):
        model, mesh = read_config(QWEN3_0_6B), mesh_for(QWEN3_0_6B, 15)
        return fit_cache(EngineConfig(**given), model, length, "bfloat16", mesh, "tpu", 15 * GIB).cache_tokens

    on_a_chip = tokens(32768) / 8 * (28 * 2 * 8 * 128 * 2) / GIB
    assert tokens(1024) == 64 * 1024 and 11 < on_a_chip < 15 - 1.2
    assert tokens(32768, cache_tokens=10**7) == 10**7
