"""Where each of our parameters lies among a Hugging Face checkpoint's tensors."""

from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from swe17_jax.model.config import ModelConfig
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
}


class Source(NamedTuple):
    """Where one parameter is stored. A stacked parameter has a tensor for each layer, or each expert."""

    tensors: np.ndarray  # their names: [], [layers] or [layers, experts]
    shape: tuple[int, ...]  # of each tensor
    rows: np.ndarray  # the parameter's rows in each tensor, which are all of them unless the tensor is fused


def _fused(config: ModelConfig) -> dict[str, tuple[str, np.ndarray]]:
    """For each parameter that shares a tensor with another, returns its module and a mask of its rows."""
    if not (m := config.latent):
        return {}
    queries = "q_b_proj" if m.query_rank else "q_proj"
    # A tensor's module, how often its pattern of rows repeats, and the rows of each parameter in the pattern.
    tensors = [
        (queries, config.heads, {"q": config.head_size, "q_rope": m.rope_size}),
        ("kv_a_proj_with_mqa", 1, {"kv_down": m.rank, "k_rope": m.rope_size}),
        ("kv_b_proj", config.heads, {"k": config.head_size, "v": m.value_size}),
    ]
    fused = {}
    for module, repeats, parts in tensors:
        owners = np.tile(np.repeat(list(parts), list(parts.values())), repeats)
        for name in parts:
            fused[name] = f"self_attn.{module}", owners == name
    return fused


def sources(config: ModelConfig) -> dict[tuple[str, ...], Source]:
    """Returns each parameter's `Source`, by the parameter's path."""
    stacks, fused, found = {stack.name: stack for stack in config.stacks}, _fused(config), {}
    for path, leaf in flatten_dict(param_shapes(config)).items():
        own = path[-1].removesuffix("_bias")
        module, mine = fused.get(own) or (_MODULES[own], None)
        name = f"{module}.{'weight' if own == path[-1] else 'bias'}"
        if stack := stacks.get(path[0]):
            outer = leaf.shape[:2] if "{expert}" in name else leaf.shape[:1]
            name = f"model.layers.{{layer}}.{name}"
            names = [name.format(layer=stack.first + at[0], expert=at[-1]) for at in np.ndindex(outer)]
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
