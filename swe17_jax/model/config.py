"""A model's shape, read from a Hugging Face config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from swe17_jax.errors import InputError, require
from swe17_jax.model.rope import Rope, read_rope

ARCHITECTURES = ("llama", "qwen2", "qwen3")


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    rope: Rope
    tied: bool  # the output head is the embedding table
    qk_norm: bool
    biased: frozenset[str]  # the projections that have a bias


def read_config(settings: Mapping[str, Any]) -> ModelConfig:
    """Refuses, by name, whatever would change the logits and is not implemented."""
    kind = settings.get("model_type")
    require(kind in ARCHITECTURES, f"unknown architecture {kind!r}; supported: {', '.join(ARCHITECTURES)}")
    require(not settings.get("quantization_config"), "quantized checkpoints are not supported")
    activation = settings.get("hidden_act", "silu")
    require(activation == "silu", f"the activation {activation!r} is not supported")
    sliding = settings.get("use_sliding_window") or "sliding_attention" in (settings.get("layer_types") or ())
    require(not sliding, "sliding-window attention is not supported")

    def size(name: str, default: int | None = None) -> int:
        value = default if settings.get(name) is None else settings[name]
        if not isinstance(value, int) or value < 1:
            raise InputError(f"the model's config.json needs a positive integer for {name}, not {value!r}")
        return value

    biased: set[str] = set()
    if kind == "qwen2":
        biased |= {"q", "k", "v"}
    elif settings.get("attention_bias"):
        biased |= {"q", "k", "v", "o"}
    if kind == "llama" and settings.get("mlp_bias"):
        biased |= {"gate", "up", "down"}
    heads = size("num_attention_heads")
    kv_heads = size("num_key_value_heads", heads)
    require(heads % kv_heads == 0, f"{kv_heads} key-value heads do not divide {heads} attention heads")
    head_size = size("head_dim", 128 if kind == "qwen3" else size("hidden_size") // heads)
    require(head_size % 2 == 0, f"RoPE needs an even head size, not {head_size}")
    norm_eps = settings.get("rms_norm_eps", 1e-6)
    require(isinstance(norm_eps, int | float), f"rms_norm_eps must be a number, not {norm_eps!r}")
    max_positions = size("max_position_embeddings", 2048 if kind == "llama" else 32768)
    rope = read_rope(settings, head_size, max_positions)
    return ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        mlp_size=size("intermediate_size"),
        layers=size("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_positions=max(max_positions, rope.reach),
        norm_eps=norm_eps,
        rope=rope,
        tied=settings.get("tie_word_embeddings", False),
        qk_norm=kind == "qwen3",
        biased=frozenset(biased),
    )
