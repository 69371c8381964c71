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


def write_adapter(folder: Path, config: ModelConfig, adapters: Params, base: str, version: int) -> None:
    """`base` names the model to which they belong, and `version` marks the folder as that of a run."""
    lora, modules = config.lora, _by_module(config, adapters)
    tensors = {
        f"base_model.model.{module}.lora_{factor}.weight": array
        for module, pair in modules.items()
        for factor, array in zip("AB", pair, strict=True)
    }
    # As the ends of modules' names. With its parent's name, "mlp.up_proj" is not taken for an expert's.
    ends = {module: re.sub(r"^.*\.\d+\.", "", module) for module in modules}
    ranks = {ends[module]: len(a) for module, (a, _) in modules.items() if len(a) != lora.rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base or None,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted({end.rpartition(".")[2] for end in ends.values()}),
        "rank_pattern": ranks,
        "alpha_pattern": {end: rank * lora.scale for end, rank in ranks.items()},
    }
    with replacing(folder / ADAPTER) as partial:
        safetensors.numpy.save_file(tensors, partial, {"format": "pt", "swe17_version": str(version)})
    with replacing(folder / "adapter_config.json") as partial:
        partial.write_text(json.dumps(settings, indent=2))


def _by_module(config: ModelConfig, adapters: Params) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Where a checkpoint fuses several of our matrices, their adapters become one of their total rank."""
    leaves, parts = flatten_dict(adapters), collections.defaultdict(list)
    for path, source in sources(config).items():
        a, b = (leaves.get((*path[:-1], path[-1] + end)) for end in (A, B))
        for at, name in np.ndenumerate(source.tensors) if a is not None else ():
            tall = np.zeros((source.shape[0], config.lora.rank), b.dtype)
            tall[source.rows] = b[at]
            parts[name.removesuffix(".weight")].append((a[at], tall))
    return {
        module: (np.concatenate([a for a, _ in own]), np.concatenate([b for _, b in own], 1))
        for module, own in parts.items()
    }
