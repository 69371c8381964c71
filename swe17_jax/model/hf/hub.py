"""Finds a model in a folder or on the Hugging Face hub, and loads it."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.typing import ArrayLike, DTypeLike

from swe17_jax.errors import InputError, require
from swe17_jax.model.config import ModelConfig, read_config
from swe17_jax.model.hf.checkpoint import read_params
from swe17_jax.model.hf.shards import INDEX, WEIGHTS, shard_names
from swe17_jax.model.transformer import Params, Transformer, to_logits
from swe17_jax.parallel import in_threads
from swe17_jax.progress import say
from swe17_jax.tokenizer.files import read_settings

# All of a model but its weights. A run stores these, and an export writes them back.
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tiktoken.model",
)
_CONFIG_BYTES = 1 << 24
_DOWNLOADS = 8  # at once


def _find(name: str | os.PathLike[str], file: str) -> Path | None:
    """Returns a model's file, or None if it has none. It asks by name, as some mirrors serve no listings."""
    folder = Path(name).expanduser()
    if str(name) and folder.is_dir():
        return folder / file if (folder / file).is_file() else None
    require(
        re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)), f"model {str(name)!r} is not a folder or a hub id"
    )
    try:
        return Path(huggingface_hub.hf_hub_download(str(name), file))
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's
        if _is_absent(str(name), error):
            return None
        cause = " ".join(str(error).split())
        raise InputError(
            f"model {str(name)!r} is not a folder, and the hub did not serve its {file}: {cause}"
        ) from None


def _is_absent(name: str, error: Exception) -> bool:
    """Tells a file that the model lacks from one that failed to download."""
    if not isinstance(error, huggingface_hub.errors.EntryNotFoundError):
        return False
    # The client takes a mirror's bare 404 for a failure to connect.
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    # Offline, weights in the cache show that an earlier download got all the small files that there are.
    cached = (huggingface_hub.try_to_load_from_cache(name, file) for file in (WEIGHTS, INDEX))
    return getattr(response, "status_code", None) == 404 or any(isinstance(path, str) for path in cached)


def _config_file(name: str | os.PathLike[str]) -> Path:
    path = _find(name, "config.json")
    if path is None:
        is_folder = Path(name).expanduser().is_dir()
        fault = "has no" if is_folder else "is not a folder, and the hub did not serve its"
        raise InputError(f"model {str(name)!r} {fault} config.json")
    return path


def read_files(name: str | os.PathLike[str]) -> dict[str, bytes]:
    """Reads a model's config and tokenizer, so that it can be refused before its weights are downloaded."""
    _config_file(name)
    return {file: path.read_bytes() for file in MODEL_FILES if (path := _find(name, file))}


def read_shape(name: str | os.PathLike[str]) -> ModelConfig:
    """Reads a model's shape from its config.json alone. `name` may also be that file, under any name."""
    path = Path(name).expanduser()
    path = path if path.is_file() else _config_file(name)
    require(path.stat().st_size <= _CONFIG_BYTES, f"{path} is too large to be a model's config.json")
    return config_of({"config.json": path.read_bytes()})


def config_of(files: dict[str, bytes]) -> ModelConfig:
    """Parses the config.json among a model's files."""
    return read_config(read_settings(files, "config.json"))


def download(name: str | os.PathLike[str]) -> Path:
    """Downloads a model unless it is local already, and returns its folder."""
    read_files(name)
    folder = _config_file(name).parent
    if not _find(name, WEIGHTS) and _find(name, INDEX):
        list(in_threads(functools.partial(_find, name), shard_names(folder), _DOWNLOADS))
    return folder


def fetch_params(name: str | os.PathLike[str], config: ModelConfig) -> Params:
    """Downloads and checks the weights, and returns them unread, as a tree of `checkpoint.Stored`."""
    say(f"Loading the weights of {name}")
    return read_params(download(name), config)


def digest(files: Mapping[str, bytes], weights: Mapping[str, Any]) -> str:
    """Hashes a model's files and weights."""
    state = xxhash.xxh3_128()
    for _, data in sorted(files.items()):
        state.update(data)
    for _, array in sorted(weights.items()):
        for at in np.ndindex(array.shape[:-2]):  # a matrix at a time, since they may still be on disk
            matrix = array[(*(slice(i, i + 1) for i in at), *[slice(None)] * len(array.shape[-2:]))]
            state.update(np.ascontiguousarray(matrix).view(np.uint8).data)
    return state.hexdigest()


@functools.partial(jax.jit, static_argnums=0)
def _logits(config: ModelConfig, params: Params, tokens_BT: jax.Array) -> jax.Array:
    positions_BT = jnp.broadcast_to(jnp.arange(tokens_BT.shape[1]), tokens_BT.shape)
    return to_logits(params, Transformer(config).run(params, tokens_BT, positions_BT).hidden)


@dataclasses.dataclass(frozen=True)
class Model:
    """A loaded model, for computing logits outside a run. `load_model` makes one."""

    config: ModelConfig
    params: Params = dataclasses.field(repr=False)

    def logits(self, tokens: ArrayLike) -> jax.Array:
        """Returns float32 logits [B, T, V] for token ids [B, T]."""
        tokens_BT = jnp.asarray(tokens)
        require(tokens_BT.ndim == 2, f"tokens must be [batch, length], not {tokens_BT.shape}")
        require(
            jnp.issubdtype(tokens_BT.dtype, jnp.integer), f"tokens must be integers, not {tokens_BT.dtype}"
        )
        if not isinstance(tokens_BT, jax.core.Tracer):  # JAX would clamp a bad id silently
            ids, size = np.asarray(tokens_BT), self.config.vocab_size
            require(np.all((ids >= 0) & (ids < size)), f"a token id is outside the vocabulary of {size}")
        return _logits(self.config, self.params, tokens_BT)


def load_model(path_or_hub_id: str | os.PathLike[str], dtype: DTypeLike = "float32") -> Model:
    """Loads a checkpoint in safetensors, of an architecture in docs/models.md. It needs no tokenizer."""
    config = config_of(read_files(path_or_hub_id))
    stored = fetch_params(path_or_hub_id, config)
    return Model(config, jax.tree.map(lambda x: jnp.asarray(np.asarray(x), dtype), stored))
