"""A model's shape, read from a Hugging Face config.json."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from swe17_jax.errors import InputError, require
from swe17_jax.model.hf.quantization import Quantization, read_quantization
from swe17_jax.model.rope import Rope, read_rope
from swe17_jax.options import option

_LATENT = ("deepseek_v3", "kimi_k2")  # Moonlight is the first
_HYBRID = ("qwen3_5_text", "qwen3_5_moe_text")
# Language models beside a vision tower, and the types that their text_config may have.
_WRAPPED = {"kimi_k25": _LATENT, "qwen3_5": _HYBRID[:1], "qwen3_5_moe": _HYBRID[1:]}
ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3_moe", *_LATENT, *_WRAPPED, *_HYBRID)
_MOST_TAPS = 16


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """The `--lora.*` flags."""

    rank: int = option(0, "Train adapters of this rank, and freeze the rest. 0: train every weight.")
    alpha: float = option(32.0, "An adapter's product is multiplied by alpha / rank.")

    def __post_init__(self) -> None:
        require(0 <= self.rank <= 1024, f"lora.rank is {self.rank}, not from 0 to 1024")
        require(0 < self.alpha < math.inf, "lora.alpha must be above 0, and finite")

    @property
    def scale(self) -> float:
        """What an adapter's product is multiplied by."""
        return self.alpha / self.rank


@dataclasses.dataclass(frozen=True)
class Latent:
    """Multi-head latent attention (arXiv 2405.04434): keys and values come from one small vector a token."""

    rank: int
    query_rank: int | None  # None if queries come straight from the hidden state
    rope_size: int  # a key's rotated channels, which all heads share, beside its `head_size` plain ones
    value_size: int


@dataclasses.dataclass(frozen=True)
class Experts:
    """The shape of a model's mixture-of-experts layers, and how its router chooses."""

    layers: tuple[int, ...]  # those that have them, in place of an MLP
    count: int
    active: int  # for each token
    size: int
    normalised: bool  # a token's weights sum to `scale`
    scale: float = 1.0
    sigmoid: bool = False  # DeepSeek-V3's scores, chosen with a bias; otherwise a softmax
    groups: int = 1
    active_groups: int = 1
    shared_size: int = 0  # of the MLP that every token passes through as well
    shared_gate: bool = False  # a sigmoid scales that MLP's output


@dataclasses.dataclass(frozen=True)
class Recurrent:
    """The shape of a model's Gated DeltaNet layers."""

    layers: tuple[int, ...]  # those that have one, in place of attention
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution


class Stack(NamedTuple):
    """Evenly spaced layers of one kind, whose parameters are stacked along a first axis."""

    first: int
    length: int
    sparse: bool
    recurrent: bool = False
    step: int = 1

    @property
    def layers(self) -> range:
        """Their numbers."""
        return range(self.first, self.first + self.length * self.step, self.step)

    @property
    def name(self) -> str:
        """The stack's key in the tree of parameters."""
        return f"layers_{self.first}" if self.first else "layers"


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Everything about a model that decides its logits, apart from the weights. `read_config` makes one."""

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
    softmax_scale: float
    tied: bool  # the output head is the embedding table
    qk_norm: bool
    biased: frozenset[str]  # the projections that have a bias
    latent: Latent | None
    experts: Experts | None
    quantization: Quantization | None = dataclasses.field(compare=False)  # of the checkpoint
    draft_layers: int = dataclasses.field(compare=False)  # in it too, for multi-token prediction: not loaded
    recurrent: Recurrent | None = None
    gated_attention: bool = False  # a sigmoid scales each channel of attention's output
    centred_norms: bool = False  # a norm multiplies by 1 + its weight
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)

    def with_lora(self, lora: LoraConfig) -> "ModelConfig":
        """The same model, with adapters if their rank is above 0."""
        return dataclasses.replace(self, lora=lora) if lora.rank else self

    @property
    def cycles(self) -> list[list[Stack]]:
        """The model's loops, in order. In each, some stacks of one length take turns.

        Most models have a loop for each run of dense layers, or of mixtures of experts. Where recurrent
        layers and attention alternate, the loop is over their pattern, so that it is compiled once.
        """
        sparse = self.experts.layers if self.experts else ()
        if self.recurrent:
            kinds = [layer in self.recurrent.layers for layer in range(self.layers)]
            step = next(n for n in range(1, self.layers + 1) if kinds == kinds[:n] * (self.layers // n))
            return [[Stack(i, self.layers // step, bool(sparse), kinds[i], step) for i in range(step)]]
        runs = (list(run) for _, run in itertools.groupby(range(self.layers), sparse.__contains__))
        return [[Stack(run[0], len(run), run[0] in sparse)] for run in runs]

    @property
    def stacks(self) -> list[Stack]:
        """The stacks of all the loops."""
        return [stack for cycle in self.cycles for stack in cycle]

    @property
    def attention_layers(self) -> tuple[int, ...]:
        """The layers that are not recurrent."""
        recurrent = self.recurrent.layers if self.recurrent else ()
        return tuple(layer for layer in range(self.layers) if layer not in recurrent)

    @property
    def routing_shape(self) -> tuple[int, int]:
        """The shape of one token's recorded experts: (layers with experts, experts chosen in each)."""
        return (len(self.experts.layers), self.experts.active) if self.experts else (0, 0)


def language_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the language model's part of a config.json, and refuses an unknown architecture."""
    kind = settings.get("model_type")
    require(kind in ARCHITECTURES, f"unknown architecture {kind!r}; supported: {', '.join(ARCHITECTURES)}")
    if kind not in _WRAPPED:
        return dict(settings)
    inner, kinds = settings.get("text_config"), _WRAPPED[kind]
    if not isinstance(inner, dict) or inner.get("model_type", kinds[0]) not in kinds:
        raise InputError(f"a {kind} model needs a text_config of type {' or '.join(kinds)}")
    quantization = inner.get("quantization_config") or settings.get("quantization_config")
    found = {"model_type": kinds[0], **inner, "quantization_config": quantization}
    if kinds[0] in _HYBRID and settings.get("tie_word_embeddings"):  # the head belongs to the outer model
        found["tie_word_embeddings"] = True
    return found


def _size(settings: Mapping[str, Any], name: str, default: int | None = None, least: int = 1) -> int:
    value = default if settings.get(name) is None else settings[name]
    if not isinstance(value, int) or value < least:
        wanted = "a positive integer" if least else "a count"
        raise InputError(f"the model's config.json needs {wanted} for {name}, not {value!r}")
    return value


def _number(settings: Mapping[str, Any], name: str, default: float) -> float:
    value = settings.get(name, default)
    require(
        isinstance(value, int | float) and math.isfinite(value), f"{name} must be a number, not {value!r}"
    )
    return value


def read_config(settings: Mapping[str, Any]) -> ModelConfig:
    """Parses a config.json. Any setting that would change the logits and is not implemented is refused."""
    settings = language_settings(settings)
    kind, quantization = settings["model_type"], read_quantization(settings.get("quantization_config"))
    activation = settings.get("hidden_act", "silu")
    require(activation == "silu", f"the activation {activation!r} is not supported")
    sliding = settings.get("use_sliding_window") or "sliding_attention" in (settings.get("layer_types") or ())
    require(not sliding, "sliding-window attention is not supported")

    hidden_size, heads = _size(settings, "hidden_size"), _size(settings, "num_attention_heads")
    latent, hybrid = _read_latent(settings) if kind in _LATENT else None, kind in _HYBRID
    require(not hybrid or settings.get("attn_output_gate", True), "attn_output_gate must be true")
    if latent:
        kv_heads, head_size = heads, _size(settings, "qk_nope_head_dim")
    else:
        kv_heads = _size(settings, "num_key_value_heads", heads)
        head_size = _size(
            settings, "head_dim", 256 if hybrid else 128 if kind == "qwen3" else hidden_size // heads
        )
    require(heads % kv_heads == 0, f"{kv_heads} key-value heads do not divide {heads} attention heads")
    rotated = latent.rope_size if latent else head_size
    max_positions = _size(settings, "max_position_embeddings", 2048 if kind == "llama" else 32768)
    rope = read_rope(settings, rotated, max_positions, latent=bool(latent), partial=hybrid)
    layers = _size(settings, "num_hidden_layers")
    return ModelConfig(
        vocab_size=_size(settings, "vocab_size"),
        hidden_size=hidden_size,
        mlp_size=_size(settings, "intermediate_size", 1 if kind == _HYBRID[1] else None),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_positions=max(max_positions, rope.reach),
        norm_eps=_number(settings, "rms_norm_eps", 1e-6),
        rope=rope,
        softmax_scale=rope.sharpening * (head_size + (rotated if latent else 0)) ** -0.5,
        tied=settings.get("tie_word_embeddings", False),
        qk_norm=kind in ("qwen3", "qwen3_moe", *_HYBRID),
        biased=_read_biases(settings),
        latent=latent,
        experts=_read_experts(settings, layers),
        quantization=quantization,
        draft_layers=_size(settings, "num_nextn_predict_layers", 0, least=0),
        recurrent=_read_recurrent(settings, layers) if hybrid else None,
        gated_attention=hybrid,
        centred_norms=hybrid,
    )


def _read_biases(settings: Mapping[str, Any]) -> frozenset[str]:
    kind, biased = settings["model_type"], set()
    if kind == "qwen2":
        biased |= {"q", "k", "v"}
    elif settings.get("attention_bias"):
        biased |= {"q_down", "kv_down", "k_rope", "o"} if kind in _LATENT else {"q", "k", "v", "o"}
        biased |= {"q_gate"} if kind in _HYBRID else set()
    if kind == "llama" and settings.get("mlp_bias"):
        biased |= {"gate", "up", "down"}
    return frozenset(biased)


def _read_latent(settings: Mapping[str, Any]) -> Latent:
    return Latent(
        rank=_size(settings, "kv_lora_rank"),
        query_rank=None if settings.get("q_lora_rank", 1) is None else _size(settings, "q_lora_rank"),
        rope_size=_size(settings, "qk_rope_head_dim"),
        value_size=_size(settings, "v_head_dim"),
    )


def _read_recurrent(settings: Mapping[str, Any], layers: int) -> Recurrent | None:
    names, interval = ("linear_attention", "full_attention"), _size(settings, "full_attention_interval", 4)
    kinds = settings.get("layer_types") or [names[(layer + 1) % interval == 0] for layer in range(layers)]
    require(
        isinstance(kinds, list) and len(kinds) == layers and all(kind in names for kind in kinds),
        f"layer_types must give {' or '.join(names)} for each of the {layers} layers",
    )
    require(names[1] in kinds, f"a model with no {names[1]} layer is not supported")
    found = Recurrent(
        layers=tuple(layer for layer, kind in enumerate(kinds) if kind == names[0]),
        key_heads=_size(settings, "linear_num_key_heads", 16),
        value_heads=_size(settings, "linear_num_value_heads", 32),
        key_size=_size(settings, "linear_key_head_dim", 128),
        value_size=_size(settings, "linear_value_head_dim", 128),
        taps=_size(settings, "linear_conv_kernel_dim", 4),
    )
    require(
        found.value_heads % found.key_heads == 0,
        f"{found.key_heads} linear key heads do not divide {found.value_heads} value heads",
    )
    require(2 <= found.taps <= _MOST_TAPS, f"linear_conv_kernel_dim must be from 2 to {_MOST_TAPS}")
    return found if found.layers else None


def _read_experts(settings: Mapping[str, Any], layers: int) -> Experts | None:
    kind = settings["model_type"]
    if kind not in ("qwen3_moe", _HYBRID[1], *_LATENT):
        return None
    active, size = _size(settings, "num_experts_per_tok"), _size(settings, "moe_intermediate_size")
    if kind == _HYBRID[1]:
        count, shared = _size(settings, "num_experts"), _size(settings, "shared_expert_intermediate_size")
        experts = Experts(
            tuple(range(layers)), count, active, size, True, shared_size=shared, shared_gate=True
        )
    elif kind == "qwen3_moe":
        step, dense = _size(settings, "decoder_sparse_step", 1), settings.get("mlp_only_layers") or []
        require(isinstance(dense, list), f"mlp_only_layers must be a list, not {dense!r}")
        sparse = tuple(layer for layer in range(step - 1, layers, step) if layer not in dense)
        count = _size(settings, "num_experts", settings.get("num_local_experts"))
        experts = Experts(sparse, count, active, size, bool(settings.get("norm_topk_prob")))
    else:
        for name, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
            require(settings.get(name, only) == only, f"{name} {settings.get(name)!r} is not supported")
        experts = Experts(
            layers=tuple(range(_size(settings, "first_k_dense_replace", least=0), layers)),
            count=_size(settings, "n_routed_experts"),
            active=active,
            size=size,
            normalised=bool(settings.get("norm_topk_prob", True)),
            scale=_number(settings, "routed_scaling_factor", 2.5),
            sigmoid=True,
            groups=_size(settings, "n_group"),
            active_groups=_size(settings, "topk_group"),
            shared_size=size
            * _size(settings, "n_shared_experts", int("n_shared_experts" not in settings), least=0),
        )
    per_group, rest = divmod(experts.count, experts.groups)
    require(not rest, f"{experts.groups} groups do not divide {experts.count} experts")
    require(
        experts.active_groups <= experts.groups and active <= experts.active_groups * per_group,
        f"{active} experts do not fit {experts.active_groups} of {experts.groups} groups of {per_group}",
    )
    require(experts.count < 2**15, f"{experts.count} experts are more than the limit of {2**15 - 1:,}")
    return experts if experts.layers else None
