import json
from pathlib import Path

import numpy as np
import pytest

from swe17_jax.errors import InputError
from swe17_jax.model.config import read_config
from swe17_jax.model.transformer import count_parameters
from tests.support.checkpoints import KIMI, QWEN3_MOE, settings

PUBLISHED = Path(__file__).parents[3] / "shared" / "data" / "configs"


def published(name):
    if not PUBLISHED.is_dir():
        pytest.skip("the published configs are not beside the repository")
    return read_config(json.loads((PUBLISHED / f"{name}.json").read_bytes()))


@pytest.mark.parametrize(
    ("changes", "factor"),
    [
        ({"rope_theta": 16}, 1),
        ({"rope_parameters": {"rope_theta": 16}, "rope_scaling": None}, 1),
        ({"rope_theta": 16, "rope_scaling": {"type": "linear", "factor": 2}}, 2),
        ({"rope_parameters": {"rope_theta": 16, "rope_type": "linear", "factor": 2}}, 2),
        ({"rope_parameters": {"rope_theta": 16}, "rope_scaling": {"rope_type": "linear", "factor": 2}}, 2),
    ],
)
def test_spellings_of_rope(changes, factor):
    frequencies = read_config(settings(**changes)).rope.frequencies
    np.testing.assert_allclose(frequencies, np.array([1, 0.5, 0.25, 0.125]) / factor)


def test_yarn_extends_the_context():
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
    assert read_config(settings(rope_scaling=yarn)).max_positions == 4096


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "unknown architecture 'mamba'"),
        ({"rope_scaling": {"type": "longrope"}}, "unknown RoPE type 'longrope'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "unknown RoPE type 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": "linear"}, "RoPE"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ({"rope_theta": "big"}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"head_dim": 7}, "head size"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "sliding"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization 'awq'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "block or group size"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "e5m2"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "mxfp4"}}, "mxfp4"),
        (KIMI | {"rope_scaling": KIMI["rope_scaling"] | {"beta_fast": 0}}, "beta_fast"),
        (KIMI | {"rope_scaling": KIMI["rope_scaling"] | {"mscale_all_dim": "1"}}, "mscale_all_dim"),
        (KIMI | {"rope_theta": 1}, "rope_theta"),
        (KIMI | {"routed_scaling_factor": float("nan")}, "routed_scaling_factor"),
        ({"model_type": "kimi_k25"}, "text_config"),
        (KIMI | {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        (KIMI | {"moe_layer_freq": 2}, "moe_layer_freq"),
        (KIMI | {"n_group": 3}, "3 groups do not divide 8 experts"),
        (KIMI | {"kv_lora_rank": None}, "kv_lora_rank"),
        (QWEN3_MOE | {"num_experts_per_tok": 9}, "9 experts do not fit"),
        ({"num_key_value_heads": 3}, "3 key-value heads"),
        ({"vocab_size": None}, "vocab_size"),
        ({"hidden_size": "32"}, "hidden_size"),
    ],
)
def test_a_refusal_names_its_cause(changes, cause):
    with pytest.raises(InputError, match=cause):
        read_config(settings(**changes))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Meta-Llama-3.1-8B", 8_030_261_248),
        ("Qwen3-0.6B", 596_049_920),
        ("Qwen3-8B", 8_190_735_360),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("Qwen3-Coder-480B-A35B-Instruct", 480_154_875_392),
        ("Qwen3.5-35B-A3B", 34_660_610_688),  # the language model alone
        ("DeepSeek-V3", 671_026_419_200),  # without its layer for multi-token prediction
        ("Kimi-K2-Instruct", 1_026_408_232_448),
        ("Kimi-K2.5", 1_026_408_232_448),  # without the vision tower
        ("Kimi-K2.7-Code", 1_026_408_232_448),
    ],
)
def test_published_configs_give_the_published_sizes(name, parameters):
    assert count_parameters(published(name)) == parameters


def test_a_published_quantization_that_we_lack_is_refused_by_name():
    with pytest.raises(InputError, match="NVFP4"):
        published("Kimi-K2.7-Code-NVFP4")


@pytest.mark.parametrize(("factor", "scale"), [(64, 0.144680), (32, 0.130861), (40, 0.135234)])
def test_yarn_sharpens_latent_attention_as_in_kimi_k27_k2_and_deepseek_v3(factor, scale):
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    config = read_config(
        settings(**KIMI | sizes | {"rope_scaling": KIMI["rope_scaling"] | {"factor": factor}})
    )
    assert (config.softmax_scale, config.rope.scale) == pytest.approx((scale, 1), abs=1e-6)
