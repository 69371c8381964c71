"""A small model with experts, through the real GPU compiler. `make test-slow` installs that."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.commands import finish
from tests.support.programs import contents
from tests.support.published_shapes import QWEN3_30B_A3B

COMPILER = Path(sys.prefix, "share/cuda")
LENGTH, EXPERTS, VOCABULARY = 32768, 24, 151936  # an eighth of the length is wider than any layer
MODEL = QWEN3_30B_A3B | {"hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8}
MODEL |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 384}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (COMPILER.exists() or importlib.util.find_spec("jax_plugins")), reason="it is not installed"
    ),
]


def plan(folder, monkeypatch, *flags):
    monkeypatch.setenv("PYTHONPATH", str(COMPILER), prepend=os.pathsep)
    (folder / "config.json").write_text(json.dumps(MODEL))
    given = f"--model={folder}", "--topology=h100:8", f"--seq_len={LENGTH}", "--devices.expert_parallel=2"
    result = json.loads(finish("plan", *given, *flags, f"--hlo={folder}", "--json")[0])
    assert result["fits"] and not result["estimate"]
    return result, {name: contents(folder / f"{name}.hlo") for name in result["programs"]}


def test_the_trainer_has_no_scores_no_loop_over_experts_and_only_library_matmuls(tmp_path, monkeypatch):
    result, programs = plan(tmp_path, monkeypatch, "--role=train", "--devices.context_parallel=2")
    train = programs["train"]
    assert any(LENGTH in shape for shape in train["shapes"])
    assert not [shape for shape in train["shapes"] if sum(size >= LENGTH // 8 for size in shape) > 1]
    assert 2 in train["loops"] and not {EXPERTS, EXPERTS // 2} & train["loops"]
    assert set(train["kernels"]) == {"__cublas$lt$matmul", "__gpu$xla.gpu.triton", "mosaic_gpu_v2"}
    assert set(programs["update"]["kernels"]) == {"__cublas$lt$matmul"}
    assert any("all-to-all" in kind for kind in result["collective_bytes"]["train"])


def test_decoding_moves_no_weights_copies_no_cache_and_sorts_no_vocabulary(tmp_path, monkeypatch):
    result, programs = plan(tmp_path, monkeypatch, "--role=rollout")
    one_matrix = 2 * MODEL["hidden_size"] * MODEL["moe_intermediate_size"]
    assert programs["decode"]["collective"].bytes < one_matrix
    for name, program in programs.items():
        assert result["programs"][name]["temporaries"] < result["programs"][name]["cache"] / 4
        assert "__gpu$xla.gpu.triton" in program["kernels"]
        assert not program["sorted"] or program["sorted"].shape[-1] < VOCABULARY / 8
