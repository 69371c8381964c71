"""Tiny models and tokenizers for tests, and the real one that they are checked against."""

import functools
import json

import jax
import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from swe17_jax.errors import InputError
from swe17_jax.model.config import LoraConfig, read_config
from swe17_jax.model.hf.export import write_model
from swe17_jax.model.hf.hub import Model, read_files
from swe17_jax.model.transformer import param_shapes

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}

# Changes to a tiny Llama that give it Kimi K2.7's shape, and Qwen3-MoE's.
KIMI = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 8.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 128,
    },
}
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "head_dim": 16,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
}
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
QWEN3_5_MOE = QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INST = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content + ' ' + eos_token }}{% endif %}{% endfor %}"
)


def settings(**changes):
    """The config.json of a tiny Llama."""
    return {"model_type": "llama", **SIZES, **changes}


# Kimi's head sizes, which decide whether a kernel takes it.
SMALL_KIMI = settings(**KIMI) | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
SMALL_KIMI |= {"hidden_size": 256, "moe_intermediate_size": 256, "vocab_size": 1024}
SMALL_QWEN3_5 = settings(**QWEN3_5_MOE) | {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 256}
SMALL_QWEN3_5 |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def large_weights(rng, name, shape):
    """At the usual initialisation attention is flat, norms are 1 and biases 0, and mistakes in them hide."""
    noise = rng.standard_normal(shape, np.float32)
    if name.endswith(("A_log", "decay_log_rate")):  # so that a state lasts for several chunks
        return noise - 5
    if name.endswith("_lora_b"):
        return noise / 32
    if "norm" in name:
        return 1 + 0.3 * noise
    return 0.5 * noise if "bias" in name else noise * (2 / shape[-1] ** 0.5)


@functools.cache
def _shapes(config):
    return param_shapes(config)


def tiny_model(seed=0, rank=0, **changes):
    """A random model whose parameters are NumPy arrays. With a `rank`, it has adapters."""
    config, rng = read_config(settings(**changes)).with_lora(LoraConfig(rank)), np.random.default_rng(seed)
    params = jax.tree.map_with_path(
        lambda path, x: large_weights(rng, path[-1].key, x.shape), _shapes(config)
    )
    for stack in params.values():
        if isinstance(stack, dict) and "router_bias" in stack:
            stack["router_bias"] *= 0.1  # or it alone would choose the experts
    return Model(config, params)


def write_tiny_model(folder, seed=0, files=None, **changes):
    """Writes `tiny_model` as a Hugging Face folder, with any further `files`, and returns it."""
    model = tiny_model(seed, **changes)
    files = {**(files or {}), "config.json": json.dumps(settings(**changes)).encode()}
    write_model(folder, files, model.config, model.params)
    return model


def _vocabulary(alphabet, merges):
    return {piece: i for i, piece in enumerate([*alphabet, *(a + b for a, b in merges)])}


def _tokenizer_files(tokenizer, **config):
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }


def byte_tokenizer_files(template=CHATML, **config):
    """A byte-level BPE in Qwen's style: <think> and </think> are added tokens, but not special ones."""
    merges = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo"), ("`", "`"), ("``", "`"), ("Ċ", "Ċ")]
    vocabulary = _vocabulary(sorted(pre_tokenizers.ByteLevel.alphabet()), merges)
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    return _tokenizer_files(tokenizer, chat_template=template, **{"eos_token": "<|im_end|>"} | config)


def metaspace_tokenizer_files(legacy=False):
    """A BPE in Llama 2's style, which puts a space before the text; if `legacy`, after control tokens too."""
    special = ["<unk>", "<s>", "</s>"]
    alphabet = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    merges = [("▁", "d"), ("▁", "["), ("▁", "h"), ("e", "f"), ("`", "`"), ("``", "`"), ("▁", "▁")]
    bpe = models.BPE(_vocabulary(alphabet, merges), merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(bpe)
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(special)
    return _tokenizer_files(tokenizer, chat_template=INST, bos_token="<s>", eos_token="</s>")


def smollm2_files():
    """SmolLM2's small files. Skips the test if the hub does not serve them."""
    try:
        return read_files(SMOLLM2)
    except InputError as error:
        if "the hub did not serve" not in str(error):
            raise
        pytest.skip(str(error))
