"""The engine's step, lowered for each accelerator. No compiler of theirs is needed, and none is run."""

import jax
import pytest

from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native import steps
from swe17_jax.engine.native.passes import Sizes
from swe17_jax.engine.native.weights import abstract_weights
from swe17_jax.model.config import read_config
from swe17_jax.recipe.sampling import SamplingConfig
from tests.support.checkpoints import SMALL_KIMI, SMALL_QWEN3_5
from tests.support.compiling import imagined_mesh
from tests.support.published_shapes import QWEN3_8B


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [QWEN3_8B, SMALL_KIMI, SMALL_QWEN3_5], ids=["grouped", "latent", "recurrent"]
)
@pytest.mark.parametrize(
    ("platform", "target", "kernel"),
    [("tpu", "tpu", "ragged_paged_attention_kernel"), ("gpu", "cuda", "paged_attention_by_tiles")],
)
def test_the_step_lowers_with_a_paged_kernel(settings, platform, target, kernel):
    model, mesh = read_config(settings), imagined_mesh(platform, data=4, tensor=2)
    sizes = Sizes.of(EngineConfig(draft_tokens=3), 4096, 4, platform, bool(model.recurrent))
    weights = abstract_weights(model, "bfloat16", mesh)
    cache = steps.abstract_cache(model, sizes, "bfloat16", mesh, platform)
    with jax.sharding.use_abstract_mesh(mesh):
        for traced in steps.trace(model, SamplingConfig(), sizes, weights, cache).values():
            assert kernel in traced.lower(lowering_platforms=(target,)).as_text()
