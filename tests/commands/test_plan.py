"""`swe17 plan`, without the GPU compiler."""

import importlib.util
import json
import subprocess
import types

import jax
import pytest

from swe17_jax.commands.plan import describe
from swe17_jax.distributed.topology import read_topology
from swe17_jax.errors import Error, InputError
from swe17_jax.options import override
from swe17_jax.planning import compiled
from swe17_jax.planning import plan as planning
from swe17_jax.planning.config import PlanConfig
from tests.support.bucket import NoNamespace, loopback_only
from tests.support.checkpoints import SMALL_KIMI, settings
from tests.support.commands import call, json_lines, start
from tests.support.published_shapes import QWEN3_8B


@pytest.mark.slow
def test_a_plan_counts_what_each_chip_holds(tmp_path):
    (tmp_path / "any name").write_text(json.dumps(settings(num_hidden_layers=1)), "utf-8-sig")
    flags = {"model": str(tmp_path / "any name"), "topology": "v5e:2x4", "seq_len": 512, "agent.max_turns": 2}
    result = planning.plan(override(PlanConfig(), flags | {"kept_per_token": 3}), jax.devices())
    parameters = 2 * 96 * 32 + 3 * 32 + 32 * (32 + 16 + 16 + 32 + 3 * 48)
    train, decode = result["programs"]["train"], result["programs"]["decode"]
    assert (result["parameters"], train["masters"], decode["weights"]) == (
        parameters,
        parameters / 2,
        2 * parameters,  # each chip has a copy, so that none is gathered
    )
    assert (decode["cache"], result["cache_tokens"]) == (64 / 8 * 2 * 512 * 8 * 2 * 2, 64 * 512)
    token = 2 * 2 * 128 * 2  # a TPU pads each of the two keys and two values to 128 numbers
    assert result["max_cache_tokens"] == pytest.approx(8 * 0.9 * 15.75 * 2**30 / token, rel=0.001)
    assert (result["microbatch_tokens"], result["kept_capacity"]) == (8 * 512, 3 * 512)
    assert result["fits"] and result["bytes_per_chip"] >= sum(train.values()) > train["temporaries"] > 0
    assert "Fits: " in describe(result) and not result["estimate"]
    assert result["collective_bytes"]["train"]["all-gather"] > train["masters"]


def test_without_its_compiler_a_tpu_gets_an_estimate_that_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(planning, "has_tpu_compiler", lambda: False)
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    flags = "plan", f"--model={tmp_path}", "--seq_len=16384", "--engine.slots=16"
    (result,) = json_lines(capsys, *flags, "--topology=v6e:4x4", "--slices=2")
    assert result["estimate"] and result["fits"] and result["mesh"]["data"] == 2
    assert set(result["programs"]) == {"train", "update", "decode", "prefill"}
    assert result["programs"]["train"]["masters"] == pytest.approx(4 * result["parameters"] / 16, rel=0.01)
    # The slices add their gradients over the slow network, which one slice of that size need not do.
    (single,) = json_lines(capsys, *flags, "--topology=v6e:4x8")
    times = [each["roofline"]["programs"]["train"]["collectives_s"] for each in (single, result)]
    assert 0 < times[0] < times[1]
    status, out, _ = call(capsys, *flags, "--topology=v5e:1x1")
    assert status == 0 and out.startswith("This is an estimate") and "Does not fit, by estimate" in out


def test_only_the_trainer_has_a_context_axis(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(planning, "has_tpu_compiler", lambda: False)
    (tmp_path / "config.json").write_text(json.dumps(settings()))
    flags = f"--model={tmp_path}", "--topology=v5e:2x4", "--devices.context_parallel=2"
    (result,) = json_lines(capsys, "plan", *flags)
    assert (result["mesh"]["context"], result["rollout_mesh"]["context"]) == (2, 1)


def test_the_roofline_of_a_step_that_arithmetic_bounds(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(planning, "has_tpu_compiler", lambda: False)
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    flags = "--seq_len=32768", "--topology=v5p:2x2x2", "--role=train", "--train.groups_per_step=3"
    (result,) = json_lines(capsys, "plan", f"--model={tmp_path}", *flags)
    step, flops = result["roofline"], result["flops"]
    assert step["estimate"] and step["step_tokens"] == 3 * 8 * 32768
    assert step["step_s"] == pytest.approx((3 * flops["train"] + flops["update"]) / 8 / 459e12)


def test_further_forward_passes_are_counted(tmp_path, capsys, monkeypatch):
    """Without recomputation, a forward pass is a third of a token's work."""
    monkeypatch.setattr(planning, "has_tpu_compiler", lambda: False)
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    flags = f"--model={tmp_path}", "--topology=v5p:2x2x2", "--role=train", "--optimizer.remat=off"
    plain, gspo, kl, distil = (
        json_lines(capsys, "plan", *flags, flag)[0]["flops"]["train"]
        for flag in ("--loss.kind=ppo", "--loss.kind=gspo", "--loss.kl=0.1", f"--loss.teacher={tmp_path}")
    )
    assert 4 * plain == 3 * gspo and gspo < kl == distil


@pytest.mark.parametrize(
    ("variables", "share"),
    [({}, 0.75), ({"XLA_CLIENT_MEM_FRACTION": ".9"}, 0.9), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, 0.5)],
)
def test_a_gpu_has_only_the_share_of_its_memory_that_jax_takes(monkeypatch, variables, share):
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert read_topology("h100:8").chip.usable_memory() == int(share * 79 * 2**30)
    assert read_topology("v6e:2x4").chip.usable_memory() == 31.25 * 2**30
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "90")
    with pytest.raises(InputError, match="XLA_CLIENT_MEM_FRACTION is '90'"):
        read_topology("h100:8").chip.usable_memory()


@pytest.mark.skipif(importlib.util.find_spec("jax_plugins"), reason="JAX has a plug-in here")
def test_without_their_compiler_gpus_are_refused_and_the_extra_is_named(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(settings()))
    status, _, err = call(capsys, "plan", f"--model={tmp_path}", "--topology=h100:8")
    assert status == 1 and "[cuda-plan]" in err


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

    program = compiled.Program(
        "train", types.SimpleNamespace(compile=refuse), {"held": jax.numpy.zeros(100)}, {}
    )
    if total:
        assert sum(compiled.measure(program, read_topology("v5e:2x4")).memory.values()) == total
    else:
        with pytest.raises(Error, match="vmem"):
            compiled.measure(program, read_topology("v5e:2x4"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--topology=v9:2x2", "v9:2x2"),
        ("", "--topology"),
        ("--topology=v5e:2x4 --seq_len=9999", "9999"),
        ("--topology=h100:0", "h100:0"),
        ("--topology=h100:2x4", "h100:2x4"),
        ("--topology=h200:12", "whole machines of 8"),
        ("--topology=h100:8 --slices=2", "h100:16"),
    ],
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
