"""Writes LoRA's adapters as a folder that PEFT loads."""

import collections
import json
import re
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from swe17_jax.model.config import ModelConfig
from swe17_jax.model.hf.export import replacing
from swe17_jax.model.hf.names import sources
from swe17_jax.model.lora import A, B
from swe17_jax.model.transformer import Params

ADAPTER = "adapter_model.safetensors"

_Pairs = dict[str, tuple[np.ndarray, np.ndarray]]  # A and B, by the name of their module


def write_adapter(folder: Path, config: ModelConfig, adapters: Params, base: str, version: int) -> None:
    """`base` names the model to which they belong, and `version` marks the folder as that of a run."""
    lora, pairs = config.lora, _by_module(config, adapters)
    modules = {name: pair for name, pair in pairs.items() if ".experts." not in name}
    ranks = {
        re.sub(r"^.*\.\d+\.", "", name): len(a) for name, (a, _) in modules.items()
    }  # by the names' ends
    targets, parameters = sorted(ranks), []
    if config.experts:
        parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        ranks[parameters[0]] = 2 * lora.rank
        for layer in config.experts.layers:
            modules |= _stacked(pairs, f"model.layers.{layer}.mlp.experts", config.experts.count)
    ranks = {end: rank for end, rank in ranks.items() if rank != lora.rank}
    tensors = {
        f"base_model.model.{module}.lora_{factor}.weight": np.ascontiguousarray(array)
        for module, pair in modules.items()
        for factor, array in zip("AB", pair, strict=True)
    }
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base or None,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": targets,
        "target_parameters": parameters or None,
        "rank_pattern": ranks,
        "alpha_pattern": {end: rank * lora.scale for end, rank in ranks.items()},
    }
    with replacing(folder / ADAPTER) as partial:
        safetensors.numpy.save_file(tensors, partial, {"format": "pt", "swe17_version": str(version)})
    with replacing(folder / "adapter_config.json") as partial:
        partial.write_text(json.dumps(settings, indent=2))


def _by_module(config: ModelConfig, adapters: Params) -> _Pairs:
    """Where a checkpoint fuses several of our matrices, their adapters become one of their total rank."""
    leaves, parts = flatten_dict(adapters), collections.defaultdict(list)
    for path, source in sources(config).items():
        a, b = (leaves.get((*path[:-1], path[-1] + end)) for end in (A, B))
        if a is None or b is None:
            continue
        for at, name in np.ndenumerate(source.tensors):
            tall = np.zeros((source.shape[0], config.lora.rank), b.dtype)
            tall[source.rows] = b[at]
            parts[name.removesuffix(".weight")].append((a[at], tall))
    return {
        module: (np.concatenate([a for a, _ in own]), np.concatenate([b for _, b in own], 1))
        for module, own in parts.items()
    }


def _stacked(pairs: _Pairs, experts: str, count: int) -> _Pairs:
    """transformers holds a layer's experts as two parameters, and PEFT wraps their module once for each."""

    def gate_up(number: int) -> tuple[np.ndarray, np.ndarray]:
        (gate_a, gate_b), (up_a, up_b) = (pairs[f"{experts}.{number}.{name}_proj"] for name in ("gate", "up"))
        zeros = np.zeros_like(gate_b)
        return np.concatenate([gate_a, up_a]), np.block([[gate_b, zeros], [zeros, up_b]])

    def stack(each: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        """A's rows go expert by expert, and B's columns rank by rank."""
        b = np.stack([b for _, b in each], -1)
        return np.concatenate([a for a, _ in each]), b.reshape(len(b), -1)

    return {
        f"{experts}.base_layer": stack([gate_up(number) for number in range(count)]),
        experts: stack([pairs[f"{experts}.{number}.down_proj"] for number in range(count)]),
    }
