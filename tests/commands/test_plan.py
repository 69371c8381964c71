"""Meshes for a model, and `swe17 plan`."""

import importlib.util
import json
import subprocess
import types

import jax
import pytest

from swe17_jax.commands import plan
from swe17_jax.config import OptimizerConfig
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.errors import Error, InputError
from swe17_jax.kernels.attention import SPLASH
from swe17_jax.model.config import read_config
from swe17_jax.options import override
from swe17_jax.recipe.objective import Objective
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.run.devices import mesh_for
from swe17_jax.train.gradient import rl_loss
from swe17_jax.train.learner import Learner
from tests.support.bucket import NoNamespace, loopback_only
from tests.support.checkpoints import KIMI, QWEN3_MOE, settings
from tests.support.commands import call, start

# Kimi's head sizes, which decide whether the kernel takes it.
SMALL_KIMI = settings(**KIMI) | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
SMALL_KIMI |= {"hidden_size": 256, "moe_intermediate_size": 256, "vocab_size": 1024}


@pytest.mark.parametrize(
    ("changes", "ways", "cause"),
    [
        (
            {},
            {"tensor_parallel": 4},
            "tensor_parallel is 4, which does not divide the model's 2 key-value heads",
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
        (2**10, {}, (1, 8, 1, 1, 1)),
        (2**22, {}, (1, 1, 8, 1, 1)),
        (2**22, {"expert_parallel": 2}, (1, 1, 2, 1, 4)),
    ],
)
def test_a_layer_too_large_to_gather_is_split_by_default(size, ways, shape):
    model = read_config(settings(**KIMI | {"moe_intermediate_size": 3 * size}))
    assert mesh_for(model, DeviceConfig(**ways)).devices.shape == shape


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


def test_the_step_with_its_kernels_lowers_for_a_tpu():
    """This needs no TPU compiler, and stops short of what one would check."""
    mesh, loss = make_mesh(expert=2, tensor=2), rl_loss(SamplingConfig(), Objective())
    model, optimizer = read_config(SMALL_KIMI), OptimizerConfig(remat="on")
    learner = Learner(optimizer, model, loss, 4096, "bfloat16", mesh, kernel=SPLASH)
    with jax.set_mesh(mesh):
        text = "".join(each.lower(lowering_platforms=("tpu",)).as_text() for each in learner.trace().values())
    assert all(f"splash_mha_{name}" in text for name in ("fwd", "dq", "dkv"))


def test_a_plan_counts_what_each_chip_holds(tmp_path):
    (tmp_path / "any name").write_text(json.dumps(settings(num_hidden_layers=1)), "utf-8-sig")
    flags = {"model": str(tmp_path / "any name"), "topology": "v5e:2x4", "seq_len": 512, "agent.max_turns": 2}
    result = plan.plan(override(plan.PlanConfig(), flags | {"kept_per_token": 3}), jax.devices())
    parameters = 2 * 96 * 32 + 3 * 32 + 32 * (32 + 16 + 16 + 32 + 3 * 48)
    train, decode = result["programs"]["train"], result["programs"]["decode"]
    assert (result["parameters"], train["masters"], decode["weights"]) == (
        parameters,
        parameters / 2,
        parameters / 4,
    )
    assert decode["cache"] == decode["parked"] == 64 / 8 * 2 * 512 * 8 * 2 * 2
    assert (result["microbatch_tokens"], result["kept_capacity"]) == (8 * 512, 3 * 512)
    assert result["fits"] and result["bytes_per_chip"] >= sum(train.values()) > train["temporaries"] > 0
    assert "Fits: " in plan.describe(result)


@pytest.mark.parametrize(
    ("message", "total"),
    [
        ("Ran out of memory in memory space hbm. Used 20.50G of 15.75G hbm.", 20.5 * 2**30),
        ("the total memory required for HLO temporaries (21.00G) exceeds available HBM", 21 * 2**30 + 400),
        ("Allocation (size=34359738368) would exceed memory (size=17179869184)", 2**35),
        ("Ran out of memory in memory space vmem. Used 32.42M of 16.00M vmem.", None),
    ],
)
def test_a_program_that_the_compiler_finds_too_large_is_reported_with_its_size(message, total):
    def refuse():
        raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {message}")

    arguments = "train", types.SimpleNamespace(compile=refuse), {"held": jax.numpy.zeros(100)}, {}, 2**34
    if total:
        assert sum(plan._measure(*arguments).values()) == total
    else:
        with pytest.raises(Error, match="vmem"):
            plan._measure(*arguments)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--topology=v9:2x2", "v9:2x2"), ("", "--topology"), ("--topology=v5e:2x4 --seq_len=9999", "9999")],
)
def test_a_bad_plan_is_refused(tmp_path, capsys, flags, cause):
    (tmp_path / "config.json").write_text(json.dumps(settings()))
    status, _, err = call(capsys, "plan", f"--model={tmp_path}", *flags.split())
    assert status == 1 and cause in err


@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="the TPU compiler is not installed")
def test_a_small_kimi_compiles_for_a_tpu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_KIMI))
    flags = "--topology=v5p:2x2x2", "--devices.expert_parallel=2", "--devices.tensor_parallel=2", "--json"
    try:
        with loopback_only(), start("plan", f"--model={tmp_path}", *flags, stderr=subprocess.PIPE) as process:
            out, err = process.communicate()
    except NoNamespace as error:
        pytest.skip(str(error))
    assert process.returncode == 0, err
    assert json.loads(out)["fits"] and set(json.loads(out)["programs"]) == {
        "train",
        "update",
        "decode",
        "prefill",
    }
