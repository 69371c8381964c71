"""Logits against transformers', for checkpoints that it writes and checkpoints that it reads."""

import copy
import itertools
import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from swe17_jax.kernels.paged_attention import Runs
from swe17_jax.model import load_model
from swe17_jax.model.hf import export
from swe17_jax.model.hf.export import write_model
from swe17_jax.model.hf.hub import Model, config_of, read_files
from swe17_jax.model.kv_cache import Cache, Cells
from swe17_jax.model.transformer import Transformer, to_logits
from swe17_jax.tokenizer.text import Tokenizer
from tests.support.checkpoints import (
    KIMI,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_MOE,
    SIZES,
    SMOLLM2,
    large_weights,
    settings,
    smollm2_files,
)
from tests.support.groups import one_device

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = np.random.default_rng(0).integers(0, SIZES["vocab_size"], (2, 300))
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
CHECKPOINTS = {
    "llama3": {"head_dim": 32, "rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "llama-biases": {
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 4,
        "rms_norm_eps": 0.01,
    },
    "llama-linear": {"rope_scaling": {"type": "linear", "factor": 3.0}, "tie_word_embeddings": True},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6, "tie_word_embeddings": True},
    "qwen2-yarn": {"model_type": "qwen2", "hidden_size": 64, "rope_scaling": YARN},
    "qwen2-yarn-equal-betas": {
        "model_type": "qwen2",
        "rope_scaling": YARN
        | {"beta_fast": 2.0, "beta_slow": 2.0, "truncate": False, "mscale": 2.0, "mscale_all_dim": 1.0},
    },
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 24,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    },
    "kimi": KIMI,
    "kimi-k2": KIMI | {"rope_scaling": KIMI["rope_scaling"] | {"beta_fast": 1.0, "beta_slow": 1.0}},
    "deepseek-v3": KIMI
    | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}
    | {"first_k_dense_replace": 2, "attention_bias": True, "norm_topk_prob": False, "rope_interleave": False},
    "moonlight": KIMI
    | {"q_lora_rank": None, "rope_scaling": None, "n_shared_experts": 2, "first_k_dense_replace": 0},
    "qwen3-moe": QWEN3_MOE,
    "qwen3-moe-mixed": QWEN3_MOE
    | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False},
    "qwen3.5": QWEN3_5 | {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3.5-moe": QWEN3_5_MOE | {"num_hidden_layers": 6, "layer_types": None, "full_attention_interval": 3},
}


def save(folder, name, dtype="float32", **options):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings(**CHECKPOINTS[name])))
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.to(getattr(torch, dtype)).save_pretrained(folder, **options)


def randomised(model):
    rng = np.random.default_rng(0)
    for key, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(large_weights(rng, key, tuple(parameter.shape)))
    for module in model.modules():
        # These multiply by 1 + their weight. At twice the scale of the other models' norms, float32's own
        # rounding grows to about 1e-3 over six layers.
        if type(module).__name__ in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"):
            module.weight.data -= 1
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):  # bfloat16 could not tell these apart
            buffer.data = torch.from_numpy(4 + 0.05 * rng.standard_normal(len(buffer), np.float32))
    return model


def cached_logits(model, prompt=200, steps=40):
    """Both prompts are prefilled in one pass, and then they are decoded together, in shuffled pages."""
    table = np.random.default_rng(0).permutation(30).reshape(2, 15)

    @jax.jit
    def feed(params, cache, tokens, end):
        runs = Runs(jnp.full(2, tokens.shape[1]), jnp.full(2, end), jnp.array(table))
        cache, positions = cache.during(runs, tokens.size, Cells(jnp.array([2, 0]), jnp.array([2, 0]), None))
        output = Transformer(model.config).run(params, tokens.reshape(-1, 1), positions[:, None], cache=cache)
        return output.cache.after(), to_logits(params, output.hidden).reshape(*tokens.shape, -1)

    cache, columns = Cache.abstract(model.config, 30, 16, "float32", one_device(), "cpu", 3).zeros(), []
    with jax.set_mesh(one_device()):
        for start, end in itertools.pairwise([0, *range(prompt, prompt + steps + 1)]):
            cache, logits = feed(model.params, cache, TOKENS[:, start:end], end)
            columns.append(logits)
    return np.concatenate(columns, 1)


def their_logits(name, tokens=TOKENS):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        return model(torch.from_numpy(tokens)).logits.numpy()


def assert_close(actual, expected):
    assert actual.dtype == np.float32 and expected.std() > 1
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_equal_transformers_in_both_directions(tmp_path, name):
    save(tmp_path / "theirs", name)
    expected, model = their_logits(tmp_path / "theirs"), load_model(tmp_path / "theirs")
    assert_close(model.logits(TOKENS), expected)
    assert_close(cached_logits(model), expected[:, :240])
    # transformers rewrites the settings as it saves them; older checkpoints spell them as they are above.
    assert config_of({"config.json": json.dumps(settings(**CHECKPOINTS[name])).encode()}) == model.config
    write_model(tmp_path / "ours", read_files(tmp_path / "theirs"), model.config, model.params)
    np.testing.assert_array_equal(their_logits(tmp_path / "ours"), expected)


def test_kimis_language_model_is_read_from_beside_its_vision_tower_and_exported_alone(tmp_path):
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "kimi_k25",
        text_config=copy.deepcopy(settings(**KIMI)),
        vision_config=vision,
        projection_hidden_size=16,
        tie_word_embeddings=False,
    )
    theirs = randomised(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    with torch.no_grad():
        expected = theirs(torch.from_numpy(TOKENS)).logits.numpy()
    saved = json.loads((tmp_path / "theirs/config.json").read_text())
    saved["text_config"] |= {"model_type": "kimi_k2", "top_k": 50, "auto_map": {"AutoModel": "code.Model"}}
    (tmp_path / "theirs/config.json").write_text(json.dumps(saved))
    (tmp_path / "theirs/code.py").write_text("raise SystemExit('it ran')")
    model = load_model(tmp_path / "theirs")
    assert_close(model.logits(TOKENS), expected)
    tensors = safetensors.numpy.load_file(tmp_path / "theirs/model.safetensors")
    as_published = {name.replace("model.blocks.", "model.layers."): x for name, x in tensors.items()}
    assert "language_model.model.layers.1.mlp.experts.7.up_proj.weight" in as_published
    safetensors.numpy.save_file(as_published, tmp_path / "theirs/model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, load_model(tmp_path / "theirs").params, model.params)
    write_model(tmp_path / "ours", read_files(tmp_path / "theirs"), model.config, model.params)
    assert_close(their_logits(tmp_path / "ours"), expected)
    assert "auto_map" not in (tmp_path / "ours/config.json").read_text()


def test_a_large_model_is_exported_a_layer_at_a_time_and_its_routers_bias_stays_exact(tmp_path, monkeypatch):
    save(tmp_path / "theirs", "kimi")
    files, model = read_files(tmp_path / "theirs"), load_model(tmp_path / "theirs")
    rounded = jax.tree.map(lambda x: np.asarray(x).astype(ml_dtypes.bfloat16), model.params)
    write_model(tmp_path / "ours", files, model.config, rounded, version=1)
    expected = their_logits(tmp_path / "ours")
    monkeypatch.setattr(export, "ONE_FILE", 0)
    for version in (2, 3):
        (tmp_path / "ours/model.safetensors.index.json").unlink(missing_ok=True)  # as if it was interrupted
        export.check_destination(tmp_path / "ours")
        write_model(tmp_path / "ours", files, model.config, rounded, version)
    shards = sorted((tmp_path / "ours").glob("*.safetensors"))
    assert [shard.name for shard in shards] == [f"model-3-0000{i}.safetensors" for i in range(4)]
    np.testing.assert_array_equal(their_logits(tmp_path / "ours"), expected)
    name = "model.layers.2.mlp.gate.e_score_correction_bias"
    original = safetensors.numpy.load_file(tmp_path / "theirs/model.safetensors")[name]
    np.testing.assert_array_equal(safetensors.numpy.load_file(shards[2])[name], original)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_shards_of_half_precision(tmp_path, dtype):
    save(tmp_path, "qwen3", dtype, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_close(load_model(tmp_path).logits(TOKENS), their_logits(tmp_path))


def test_a_bfloat16_export_loads_as_bfloat16(tmp_path):
    save(tmp_path / "theirs", "qwen2")
    model = load_model(tmp_path / "theirs")
    rounded = jax.tree.map(lambda x: np.asarray(x).astype(ml_dtypes.bfloat16), model.params)
    write_model(tmp_path / "ours", read_files(tmp_path / "theirs"), model.config, rounded, version=3)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours").dtype == torch.bfloat16
    widened = Model(model.config, jax.tree.map(lambda x: x.astype(np.float32), rounded))
    assert_close(widened.logits(TOKENS), their_logits(tmp_path / "ours"))


@pytest.mark.slow
def test_smollm2():
    message = {
        "role": "user",
        "content": "def add(a, b):\n    return a - b\n\nWhat is wrong with this function?",
    }
    tokens = np.array([Tokenizer(smollm2_files()).prompt([message])])
    expected = their_logits(SMOLLM2, tokens)
    assert_close(load_model(SMOLLM2).logits(tokens), expected)
