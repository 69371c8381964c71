"""Our parameters to and from a Hugging Face folder of safetensors."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from swe17_jax.errors import InputError, require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.transformer import Params, param_shapes
from swe17_jax.tokenizer import read_settings

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DTYPES = ("BF16", "F16", "F32", "F64")
_MODULES = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "final_norm": "model.norm",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")},
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def _tensor_names(path: tuple[str, ...], config: ModelConfig) -> list[str]:
    """The checkpoint's tensors that make up one parameter: one a layer, if it is stacked."""
    name = _MODULES[path[-1].removesuffix("_bias")] + (".bias" if path[-1].endswith("_bias") else ".weight")
    return [f"model.layers.{i}.{name}" for i in range(config.layers)] if path[0] == "layers" else [name]


def _shards(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).is_file():
        return [_WEIGHTS]
    require((folder / _INDEX).is_file(), f"{folder} has no {_WEIGHTS}; only safetensors are read")
    index = read_settings({_INDEX: (folder / _INDEX).read_bytes()}, _INDEX)
    return sorted(set(index.get("weight_map", {}).values()))


def read_params(folder: Path, config: ModelConfig) -> Params:
    with contextlib.ExitStack() as stack:
        unread: dict[str, Any] = {}
        for shard in _shards(folder):
            try:
                file = stack.enter_context(safetensors.safe_open(folder / shard, "numpy"))
            except (safetensors.SafetensorError, OSError) as error:
                raise InputError(f"{folder / shard} cannot be read: {error}") from None
            unread |= dict.fromkeys(file.keys(), file)

        def take(name: str, shape: tuple[int, ...]) -> np.ndarray:
            require(name in unread, f"{folder} lacks the tensor {name}")
            dtype = unread[name].get_slice(name).get_dtype()
            require(dtype in _DTYPES, f"{name} is stored as {dtype}; quantized checkpoints are not supported")
            tensor = unread.pop(name).get_tensor(name)
            require(tensor.shape == shape, f"{name} is {tensor.shape}, but config.json implies {shape}")
            return tensor

        params = {}
        for path, leaf in flatten_dict(param_shapes(config)).items():
            shape = leaf.shape[1:] if path[0] == "layers" else leaf.shape
            params[path] = np.stack([take(name, shape) for name in _tensor_names(path, config)]).reshape(
                leaf.shape
            )
        if "lm_head.weight" in unread:
            table = params["embedding",]
            same = np.array_equal(take("lm_head.weight", table.shape), table)
            require(same, "config.json ties the word embeddings, but lm_head.weight differs from them")
    extra = sorted(name for name in unread if not name.endswith("rotary_emb.inv_freq"))
    require(not extra, f"{folder} has tensors that config.json does not call for, such as {extra[:1]}")
    return unflatten_dict(params)


def check_destination(folder: Path) -> None:
    """Refuses a place where writing a model would lose something. An earlier export may be replaced."""
    require(not folder.is_file(), f"{folder} is a file, not a folder")
    if (folder / _WEIGHTS).is_file():
        with (
            contextlib.suppress(safetensors.SafetensorError),
            safetensors.safe_open(folder / _WEIGHTS, "numpy") as f,
        ):
            if "swe17_version" in (f.metadata() or {}):
                return
    require(not any(folder.glob("*")), f"{folder} is not empty; choose another --out")


def write_model(
    folder: Path, files: Mapping[str, bytes], config: ModelConfig, params: Params, version: int | None = None
) -> None:
    """Writes a folder that transformers loads. `version` marks it as a copy of a run's published weights."""
    tensors: dict[str, np.ndarray] = {}
    for path, leaf in flatten_dict(params).items():
        array = np.ascontiguousarray(leaf)
        tensors |= dict(
            zip(_tensor_names(path, config), array if path[0] == "layers" else [array], strict=True)
        )
    settings = read_settings(files, "config.json")
    settings |= dict.fromkeys({"dtype", "torch_dtype"}.intersection(settings) or ["dtype"], str(array.dtype))
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / ".partial"  # a server that watches the folder never reads half a file
    metadata = {"format": "pt"} | ({} if version is None else {"swe17_version": str(version)})
    partial.unlink(missing_ok=True)
    partial.touch()
    mode = partial.stat().st_mode
    safetensors.numpy.save_file(tensors, partial, metadata)
    partial.chmod(mode)  # safetensors lets only the owner read, whatever the umask
    os.replace(partial, folder / _WEIGHTS)
    for name, data in {**files, "config.json": json.dumps(settings, indent=2).encode()}.items():
        partial.write_bytes(data)
        os.replace(partial, folder / name)
