"""Writes parameters as a Hugging Face folder that transformers loads without `trust_remote_code`."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict

from swe17_jax.errors import require
from swe17_jax.model.config import ModelConfig, language_settings
from swe17_jax.model.hf.names import CONVOLUTION, ROUTER_BIAS, Source, sources
from swe17_jax.model.hf.shards import INDEX, WEIGHTS
from swe17_jax.model.lora import A, B, merged
from swe17_jax.model.transformer import Params, count_parameters
from swe17_jax.progress import bar
from swe17_jax.records import Needs
from swe17_jax.tokenizer.files import portable_files, read_settings

ONE_FILE = 2_500_000_000  # parameters; a larger model gets a file for each layer
MODEL = "model*.safetensors"
_PARTIAL = ".partial"
_TEXT_ONLY = {"qwen3_5_text": "Qwen3_5ForCausalLM", "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"}


def check_destination(folder: Path, pattern: str = MODEL) -> None:
    """Refuses a folder that holds anything but an earlier export of such files, whole or interrupted."""
    require(not folder.is_file(), f"{folder} is a file, not a folder")
    weights = list(folder.glob(pattern))
    empty = {path.name for path in folder.glob("*")} <= {_PARTIAL}
    exported = weights and all(map(_is_exported, weights))
    require(empty or exported, f"{folder} is not empty; choose another --out")


def _is_exported(path: Path) -> bool:
    with (
        contextlib.suppress(OSError, safetensors.SafetensorError),
        safetensors.safe_open(path, "numpy") as file,
    ):
        return "swe17_version" in (file.metadata() or {})
    return False


def write_model(
    folder: Path,
    files: Mapping[str, bytes],
    config: ModelConfig,
    params: Params | Callable[[Needs], Params],
    version: int | None = None,
) -> None:
    """Writes the weights, and the config and tokenizer in `files`, to a folder. Any adapters are merged.

    `version` marks the folder as a copy of that version of a run's published weights. For a model that does
    not fit in memory, pass as `params` a function that returns at least the parts that one file needs.
    """
    metadata = {"format": "pt"} | ({} if version is None else {"swe17_version": str(version)})
    where, size = sources(config), 0
    places: dict[str, str] = {}
    pieces = {WEIGHTS: _everything}
    if count_parameters(config) > ONE_FILE:
        # Named by version, so that the index switches a reader from one whole model to the next.
        pieces = {
            f"model-{version or 0}-{i:05d}.safetensors": _layer(config, i) for i in range(config.layers + 1)
        }
    with bar("Writing", len(pieces), unit="file", leave=False, delay=5) as progress:
        for name, needs in pieces.items():
            own = params(needs) if callable(params) else params
            tensors, dtype = _tensors(config, where, own, needs), own["final_norm"].dtype
            with replacing(folder / name) as partial:
                safetensors.numpy.save_file(tensors, partial, metadata)
            places |= dict.fromkeys(tensors, name)
            size += sum(tensor.nbytes for tensor in tensors.values())
            del own, tensors
            progress.update()
    documents = {"config.json": _settings(files, str(dtype))}
    if WEIGHTS not in pieces:
        documents[INDEX] = {"metadata": {"total_size": size}, "weight_map": places}
    encoded = {name: json.dumps(document, indent=2).encode() for name, document in documents.items()}
    for name, data in {**portable_files(files), **encoded}.items():
        with replacing(folder / name) as partial:
            partial.write_bytes(data)
    for path in (*folder.glob(MODEL), folder / INDEX):
        if path.name not in pieces | documents:
            path.unlink(missing_ok=True)


def _everything(name: str, spans: tuple[range, ...]) -> bool:
    return True


def _layer(config: ModelConfig, layer: int) -> Any:
    """Selects one layer's parameters. The number after the last layer selects those outside the layers."""
    stacks = {stack.name: stack.layers for stack in config.stacks}

    def needs(name: str, spans: tuple[range, ...]) -> bool:
        layers = stacks.get(name.partition("/")[0])
        return layer == config.layers if layers is None else layer in layers[spans[0].start : spans[0].stop]

    return needs


def _tensors(
    config: ModelConfig, where: dict[tuple[str, ...], Source], params: Params, needs: Needs
) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    leaves = flatten_dict(params)
    for path, source in where.items():
        array = np.asarray(leaves[path])
        a, b = (leaves.get((*path[:-1], path[-1] + end)) for end in (A, B))
        for at, name in np.ndenumerate(source.tensors):
            if not needs("/".join(path), tuple(range(i, i + 1) for i in at)):
                continue
            own = array[at]
            if a is not None and b is not None:
                own = merged(own, np.asarray(a[at]), np.asarray(b[at]), config.lora.scale, name + path[-1])
            if path[-1] == ROUTER_BIAS:
                tensors[name] = own.astype(np.float32).sum(0)
            elif len(source.rows) == source.shape[0]:
                tensors[name] = np.ascontiguousarray(own)
            else:
                tensors.setdefault(name, np.empty(source.shape, array.dtype))[source.rows] = own
    return {name: x[:, None] if name.endswith(CONVOLUTION) else x for name, x in tensors.items()}


def _settings(files: Mapping[str, bytes], dtype: str) -> dict[str, Any]:
    """Returns config.json for the language model alone, unquantized, with a type that transformers knows."""
    settings = language_settings(read_settings(files, "config.json"))
    for name in ("quantization_config", "auto_map"):
        settings.pop(name, None)
    if "kv_lora_rank" in settings:
        settings |= {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
        settings["num_nextn_predict_layers"] = 0
    if architecture := _TEXT_ONLY.get(settings["model_type"]):
        settings |= {"architectures": [architecture], "mtp_num_hidden_layers": 0}
    spellings = {"dtype", "torch_dtype"}.intersection(settings) or {"dtype"}
    return settings | dict.fromkeys(spellings, dtype)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path that then replaces `path`, so that a server never reads half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(_PARTIAL)
    partial.unlink(missing_ok=True)
    partial.touch()
    mode = partial.stat().st_mode
    yield partial
    partial.chmod(mode)  # safetensors lets only the owner read, whatever the umask
    os.replace(partial, path)
