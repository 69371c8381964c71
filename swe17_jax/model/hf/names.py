"""Where each of our parameters lies among a Hugging Face checkpoint's tensors."""

from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from swe17_jax.model.config import ModelConfig
from swe17_jax.model.lora import is_adapter
from swe17_jax.model.transformer import param_shapes

ROUTER_BIAS = "router_bias"

_MLP = ("gate", "up", "down")
_MODULES = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "final_norm": "model.norm",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")},
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    "q_down": "self_attn.q_a_proj",
    "q_down_norm": "self_attn.q_a_layernorm",
    "kv_down_norm": "self_attn.kv_a_layernorm",
    **{name: f"mlp.{name}_proj" for name in _MLP},
    **{f"shared_{name}": f"mlp.shared_experts.{name}_proj" for name in _MLP},
    **{f"expert_{name}": f"mlp.experts.{{expert}}.{name}_proj" for name in _MLP},
    "router": "mlp.gate",
    "shared_switch": "mlp.shared_expert_gate",
    "linear_gate": "linear_attn.in_proj_z",
    "linear_norm": "linear_attn.norm",
    "linear_o": "linear_attn.out_proj",
    "beta": "linear_attn.in_proj_b",
    "decay": "linear_attn.in_proj_a",
}
_BARE = {"decay_log_rate": "linear_attn.A_log", "decay_shift": "linear_attn.dt_bias"}  # with no ".weight"
CONVOLUTION = "linear_attn.conv1d.weight"  # stored as [channels, 1, taps]


class Source(NamedTuple):
    """Where one parameter is stored. A stacked parameter has a tensor for each layer, or each expert."""

    tensors: np.ndarray  # their names: [], [layers] or [layers, experts]
    shape: tuple[int, ...]  # of each tensor
    rows: np.ndarray  # the parameter's rows in each tensor, which are all of them unless the tensor is fused


def _fused(config: ModelConfig) -> dict[str, tuple[str, np.ndarray]]:
    """For each parameter that shares a tensor with another, returns its module and a mask of its rows."""
    # A tensor's module, how often its pattern of rows repeats, and the rows of each parameter in the pattern.
    tensors: list[tuple[str, int, dict[str, int]]] = []
    if m := config.latent:
        queries = "q_b_proj" if m.query_rank else "q_proj"
        tensors += [
            (f"self_attn.{queries}", config.heads, {"q": config.head_size, "q_rope": m.rope_size}),
            ("self_attn.kv_a_proj_with_mqa", 1, {"kv_down": m.rank, "k_rope": m.rope_size}),
            ("self_attn.kv_b_proj", config.heads, {"k": config.head_size, "v": m.value_size}),
        ]
    if config.gated_attention:
        tensors.append(("self_attn.q_proj", config.heads, dict.fromkeys(("q", "q_gate"), config.head_size)))
    if r := config.recurrent:
        keys, values = r.key_heads * r.key_size, r.value_heads * r.value_size
        rows = {"linear_q": keys, "linear_k": keys, "linear_v": values}
        tensors.append(("linear_attn.in_proj_qkv", 1, rows))
        tensors.append(("linear_attn.conv1d", 1, {f"{name}_taps": size for name, size in rows.items()}))
    fused = {}
    for module, repeats, parts in tensors:
        owners = np.tile(np.repeat(list(parts), list(parts.values())), repeats)
        for name in parts:
            fused[name] = module, owners == name
    return fused


def sources(config: ModelConfig) -> dict[tuple[str, ...], Source]:
    """Returns each parameter's `Source`, by the parameter's path. An adapter has none."""
    stacks, fused, found = {stack.name: stack for stack in config.stacks}, _fused(config), {}
    for path, leaf in flatten_dict(param_shapes(config)).items():
        if is_adapter(path[-1]):
            continue
        own = path[-1].removesuffix("_bias")
        module, mine = fused.get(own) or (_MODULES.get(own), None)
        name = f"{module}.{'weight' if own == path[-1] else 'bias'}" if module else _BARE[own]
        if config.experts and config.experts.shared_gate:
            name = name.replace(".shared_experts.", ".shared_expert.")
        if stack := stacks.get(path[0]):
            outer = leaf.shape[:2] if "{expert}" in name else leaf.shape[:1]
            name = f"model.layers.{{layer}}.{name}"
            names = [name.format(layer=stack.layers[at[0]], expert=at[-1]) for at in np.ndindex(outer)]
        else:
            outer, names = (), [name]
        shape = leaf.shape[len(outer) :]
        if path[-1] == ROUTER_BIAS:
            names, shape = [name.replace(".bias", ".e_score_correction_bias") for name in names], shape[1:]
        mine = np.ones(shape[0], bool) if mine is None else mine
        found[path] = Source(
            np.array(names, object).reshape(outer), (len(mine), *shape[1:]), np.flatnonzero(mine)
        )
    return found
