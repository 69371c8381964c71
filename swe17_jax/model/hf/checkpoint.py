"""Reads parameters from a Hugging Face folder: it checks them all first, and reads slices on demand."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import NamedSharding, Sharding

from swe17_jax.distributed.sharding import local_spans
from swe17_jax.errors import require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.hf.names import ROUTER_BIAS, Source, sources
from swe17_jax.model.hf.shards import Shards
from swe17_jax.model.lora import FROZEN, held_dtype
from swe17_jax.model.moe import BIAS_TERMS
from swe17_jax.model.transformer import Params, param_shapes
from swe17_jax.parallel import in_threads

_UNUSED = re.compile(r"(model\.)?(vision_tower|visual|mm_projector|mtp)\.|.*rotary_emb\.inv_freq$")
_READERS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """A parameter on disk. Indexing it with a slice for each axis reads that part, as float32."""

    shape: tuple[int, ...]
    read: Callable[[tuple[slice, ...]], np.ndarray]

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self.read(
            tuple(slice(*at.indices(size)[:2]) for at, size in zip(index, self.shape, strict=True))
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[(slice(None),) * len(self.shape)], dtype)


def put(array: Any, place: Sharding) -> jax.Array:
    """Puts an array or a `Stored` on devices. This process reads only its own devices' parts, once each."""
    owners: dict[tuple[range, ...], list[jax.Device]] = {}
    for device, spans in local_spans(place, array.shape).items():
        owners.setdefault(spans, []).append(device)
    pieces = []
    for spans, devices in owners.items():
        piece = np.asarray(array[tuple(slice(span.start, span.stop) for span in spans)])
        pieces += [jax.device_put(piece, device).block_until_ready() for device in devices]
    return jax.make_array_from_single_device_arrays(array.shape, place, pieces)


def put_frozen(array: Any, place: NamedSharding) -> jax.Array:
    """`put`, in bfloat16. An array that the devices already hold in this layout is shared, and not copied."""
    dtype = held_dtype(place.mesh)
    if isinstance(array, jax.Array) and array.dtype == dtype:
        return jax.device_put(array, place, may_alias=True)
    return put(Stored(array.shape, lambda index: np.asarray(array[index], FROZEN).view(dtype)), place)


def _terms(bias: np.ndarray) -> np.ndarray:
    """Splits a float32 bias into bfloat16 terms whose sum is exact."""
    terms: list[np.ndarray] = []
    for _ in range(BIAS_TERMS):
        terms.append(bias.astype(ml_dtypes.bfloat16).astype(np.float32))
        bias = bias - terms[-1]
    return np.stack(terms, -2)


def _stored(shards: Shards, source: Source, shape: tuple[int, ...]) -> Stored:
    readers: Any = np.empty(source.tensors.shape, object)
    for at, name in np.ndenumerate(source.tensors):
        readers[at] = shards.reader(name, source.shape)

    def read(index: tuple[slice, ...]) -> np.ndarray:
        chosen, rows = readers[(*index[: readers.ndim], ...)], source.rows[index[readers.ndim]]
        result = np.empty([at.stop - at.start for at in index], np.float32)

        def fill(at: tuple[int, ...]) -> None:
            result[at] = chosen[at](rows, index[-1])

        list(in_threads(fill, np.ndindex(chosen.shape), _READERS))
        return result

    return Stored(shape, read)


def read_params(folder: Path, config: ModelConfig) -> Params:
    """Checks a checkpoint against its config, and returns its parameters as a tree of `Stored`."""
    shards, shapes, params = Shards(folder, config.quantization), flatten_dict(param_shapes(config)), {}
    for path, source in sources(config).items():
        shape = shapes[path].shape
        if path[-1] == ROUTER_BIAS:
            params[path] = Stored(shape, _terms(np.asarray(_stored(shards, source, shape[::2]))).__getitem__)
        else:
            params[path] = _stored(shards, source, shape)
    if "lm_head.weight" in shards.unread:
        table = params["embedding",]
        head = shards.reader("lm_head.weight", table.shape)(
            np.arange(table.shape[0]), slice(0, table.shape[1])
        )
        require(
            np.array_equal(head, table),
            "config.json ties the word embeddings, but lm_head.weight differs from them",
        )
    drafting = tuple(f"model.layers.{config.layers + i}." for i in range(config.draft_layers))
    extra = sorted(name for name in shards.unread if not (_UNUSED.match(name) or name.startswith(drafting)))
    require(not extra, f"{folder} has tensors that config.json does not call for, such as {extra[:1]}")
    return unflatten_dict(params)
