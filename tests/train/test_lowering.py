"""The gradient step, lowered for each accelerator. No compiler of theirs is needed, and none is run."""

import re

import jax
import pytest

from swe17_jax.config import OptimizerConfig
from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.kernels import attention, grouped_matmul
from swe17_jax.model.config import LoraConfig, read_config
from swe17_jax.recipe.objective import Objective
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.train.learner import Learner
from swe17_jax.train.losses import RlLoss
from tests.support.checkpoints import SMALL_KIMI, SMALL_QWEN3_5

MODEL = read_config(SMALL_KIMI | {"num_hidden_layers": 1, "first_k_dense_replace": 0})
LENGTH = 4096


@pytest.mark.parametrize(("platform", "kernel"), [("tpu", attention.TPU), ("cuda", attention.GPU)])
def test_the_step_lowers_with_flash_attention_and_no_scores(monkeypatch, platform, kernel):
    if platform == "tpu":  # Hopper's kernels need the compiler, and tests/planning has it
        monkeypatch.setattr(grouped_matmul, "kernel_for", lambda _: grouped_matmul.MEGABLOX)
    elif jax.__version_info__ >= (0, 11):  # it asks the mesh which GPU Triton is for, and ours is of CPUs
        monkeypatch.setattr("jax._src.pallas.triton.gpu_info.get_device_kind", lambda: "NVIDIA H100")
    mesh, loss = make_mesh(expert=2, context=2, tensor=2), RlLoss(SamplingConfig(), Objective())
    optimizer = OptimizerConfig(remat="on", qk_clip=100)
    learner = Learner(optimizer, MODEL, loss, LENGTH, "bfloat16", mesh, kernel=kernel)
    with jax.set_mesh(mesh):
        text = "".join(x.lower(lowering_platforms=(platform,)).as_text() for x in learner.trace().values())
    assert ("@tgmm" in text) == (platform == "tpu")
    calls = re.findall(r'name = "flash_attention_(\w+)_kernel"', text)
    assert sorted(calls) == ["forward", "forward", "keys", "queries"]  # the second forward is remat's
    shapes = {tuple(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)x[a-z]", text)}
    assert any(LENGTH in shape for shape in shapes)
    assert not [shape for shape in shapes if sum(size >= LENGTH // 4 for size in shape) > 1]


def test_recurrent_layers_and_adapters_lower_for_a_tpu(monkeypatch):
    ranks = set()
    monkeypatch.setattr(
        grouped_matmul, "kernel_for", lambda x: ranks.update(x.shape[1:]) or grouped_matmul.MEGABLOX
    )
    model, mesh = read_config(SMALL_QWEN3_5).with_lora(LoraConfig(rank=8)), make_mesh(expert=2)
    loss = RlLoss(SamplingConfig(), Objective())
    learner = Learner(OptimizerConfig(remat="on"), model, loss, 512, "bfloat16", mesh, kernel=attention.TPU)
    with jax.set_mesh(mesh):
        assert "@tgmm" in learner.trace()["gradient"].lower(lowering_platforms=("tpu",)).as_text()
    assert ranks == {128, 256}  # the adapters' 8 are padded to what the kernel takes
