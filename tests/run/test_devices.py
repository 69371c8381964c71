"""The default mesh, and the estimate of memory that it is chosen by."""

import types

import pytest

from swe17_jax.config import OptimizerConfig, RunConfig
from swe17_jax.distributed.chips import GIB
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.errors import InputError
from swe17_jax.model.config import read_config
from swe17_jax.run import devices
from swe17_jax.run.devices import choose_mesh, mesh_for
from swe17_jax.run.footprint import Workload, bytes_on_a_chip, training_memory
from swe17_jax.run.roles import rl_learner
from tests.support.checkpoints import KIMI, QWEN3_MOE, settings
from tests.support.published_shapes import QWEN3_8B, QWEN3_30B_A3B


def split(mesh):
    return {axis: size for axis, size in mesh.shape.items() if size > 1}


def workload(context):
    return Workload(context, OptimizerConfig(), "bfloat16", 64)


def needed(model, context, mesh):
    return max(sum(spent.values()) for spent in training_memory(model, workload(context), mesh).values())


@pytest.mark.parametrize(
    ("changes", "ways", "cause"),
    [
        (
            {},
            {"tensor_parallel": 8},
            "tensor_parallel is 8, which does not divide the model's 4 attention heads",
        ),
        (KIMI, {"tensor_parallel": 8}, "4 attention heads"),
        (KIMI | {"moe_intermediate_size": 15}, {"tensor_parallel": 2}, "15 channels of an expert"),
        (QWEN3_MOE | {"num_experts": 6}, {"expert_parallel": 4}, "expert_parallel is 4.* 6 experts"),
        ({}, {"expert_parallel": 2}, "the model has no experts"),
        ({"hidden_size": 36, "head_dim": 8}, {}, "FSDP is left 8 devices.*hidden size of 36"),
        ({}, {"data_parallel": 3}, "3 × 1 × 1 × 1, which does not divide the 8 devices"),
    ],
)
def test_a_mesh_that_does_not_divide_the_model_is_refused_by_name(changes, ways, cause):
    with pytest.raises(InputError, match=cause):
        mesh_for(read_config(settings(**changes)), DeviceConfig(**ways))


@pytest.mark.parametrize(
    ("size", "ways", "shape"),
    [
        (2**10, {}, {"fsdp": 8}),
        (2**22, {}, {"expert": 8}),
        (2**22, {"expert_parallel": 2}, {"expert": 2, "tensor": 4}),
    ],
)
def test_a_layer_too_large_to_gather_is_split_by_default(size, ways, shape):
    model = read_config(settings(**KIMI | {"moe_intermediate_size": 3 * size}))
    assert split(mesh_for(model, DeviceConfig(**ways))) == shape


def test_slices_are_spanned_by_data_and_then_fsdp_and_never_by_experts_or_tensors():
    class Chip:
        platform, device_kind, core_on_chip, process_index = "tpu", "TPU v5p", 0, 0

        def __init__(self, number):
            self.id, self.slice_index = number, number // 8
            self.coords = [number % 2, number // 2 % 2, number // 4 % 2]

    chips = [Chip(number) for number in range(32)]
    grid = make_mesh(chips, data=2, expert=2, tensor=2).devices
    assert [[{chip.slice_index for chip in part.flat} for part in replica] for replica in grid] == [
        [{0}, {0}, {1}, {1}],
        [{2}, {2}, {3}, {3}],
    ]


def test_a_cpu_gets_the_same_mesh_however_long_the_context():
    assert split(mesh_for(read_config(QWEN3_8B), DeviceConfig(), workload=workload(1 << 20))) == {"fsdp": 8}


def test_a_row_is_shared_by_as_few_devices_as_let_it_fit():
    model, memory = read_config(QWEN3_8B), 59 * GIB
    short, long = (
        choose_mesh(model, DeviceConfig(), 8, 1, memory, workload(size)) for size in (4096, 1 << 17)
    )
    assert split(short) == {"fsdp": 8}
    assert needed(model, 1 << 17, long) <= memory < needed(model, 1 << 17, short)
    assert set(split(long)) == {"fsdp", "context"}
    half = DeviceConfig(context_parallel=long.shape["context"] // 2)
    assert needed(model, 1 << 17, choose_mesh(model, half, 8, 1, 0)) > memory


def test_a_trainer_reads_the_memory_of_its_own_devices(monkeypatch):
    def card(process):
        def memory_stats():
            assert process == 0, "another process's device cannot be asked"
            return {"bytes_limit": 63_771_869_184}

        return types.SimpleNamespace(platform="gpu", process_index=process, memory_stats=memory_stats)

    monkeypatch.setattr(devices, "on_devices", lambda mesh, _: mesh)
    model, cards = read_config(QWEN3_8B), [card(1 - number // 4) for number in range(8)]
    expected = choose_mesh(model, DeviceConfig(), 8, 1, 59 * GIB, workload(1 << 17))
    assert mesh_for(model, DeviceConfig(), cards, workload(1 << 17)) == expected
    assert split(mesh_for(model, DeviceConfig(), cards)) == {"fsdp": 8} != split(expected)


def test_a_size_that_is_given_is_kept_and_what_cannot_fit_comes_as_near_as_it_can():
    model, given = read_config(QWEN3_30B_A3B), DeviceConfig(expert_parallel=2)
    mesh = choose_mesh(model, given, 8, 1, GIB, workload(1 << 17))
    assert mesh.shape["expert"] == 2
    assert needed(model, 1 << 17, mesh) < needed(model, 1 << 17, choose_mesh(model, given, 8, 1, 0))


def test_accelerators_that_fsdp_cannot_use_go_to_an_axis_that_can():
    model = read_config(QWEN3_30B_A3B | {"num_experts": 96})
    assert split(choose_mesh(model, DeviceConfig(), 24, 1, 59 * GIB)) == {"fsdp": 8, "expert": 3}


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_the_estimate_counts_the_arrays_that_a_learner_holds(name):
    model, config = read_config(settings(**KIMI)), RunConfig(optimizer=OptimizerConfig(name=name))
    mesh = make_mesh(expert=2, tensor=2)
    learner = rl_learner(config, model, 200, "bfloat16", mesh, 3)
    spent = training_memory(model, Workload(200, config.optimizer, "bfloat16", 3), mesh.abstract_mesh)[
        "train"
    ]
    assert spent["masters"] == bytes_on_a_chip(learner.abstract_state.params)
    assert spent["optimizer"] == pytest.approx(bytes_on_a_chip(learner.abstract_state.optimizer), abs=16)
    assert spent["batch"] == bytes_on_a_chip(learner.abstract_batch().rows)
