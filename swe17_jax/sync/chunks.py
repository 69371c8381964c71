"""Cuts arrays into logical slices, and hashes them. No mesh has a say in either."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from swe17_jax.store import documents
from swe17_jax.sync.codec import array_hash

CHUNK_ELEMENTS = 1 << 22
PUBLISHED = ml_dtypes.bfloat16

Weights = dict[str, np.ndarray]  # under the parameters' slash-separated paths


@dataclasses.dataclass(frozen=True)
class Spec:
    shape: list[int]
    dtype: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Chunk(NamedTuple):
    """Whole rows of some axis of an array: contiguous in host memory, and a plain slice on a mesh."""

    name: str
    origin: tuple[int, ...]  # of its first element
    box: tuple[Any, ...]  # indexes the array


def is_plain(dtype: Any) -> bool:
    """Whether a delta can hold it, and its name says all of it."""
    try:
        dtype = np.dtype(dtype)
        return dtype.itemsize in (1, 2, 4, 8) and not np.dtype(dtype.name).hasobject
    except (TypeError, ValueError, SyntaxError):
        return False


def specs_of(arrays: Mapping[str, Any], dtype: Any = None) -> dict[str, Spec]:
    return {name: Spec(list(x.shape), np.dtype(dtype or x.dtype).name) for name, x in sorted(arrays.items())}


def chunks(specs: Mapping[str, Spec], elements: int) -> Iterator[Chunk]:
    """In the order of the arrays' names."""
    for name in sorted(specs):
        shape = specs[name].shape
        if math.prod(shape) <= elements:
            yield Chunk(name, (0,) * len(shape), (...,))
            continue
        axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= elements)
        rows = elements // math.prod(shape[axis + 1 :])
        for number in range(math.prod(shape[:axis])):
            outer = tuple(map(int, np.unravel_index(number, shape[:axis])))
            for start in range(0, shape[axis], rows):
                origin = (*outer, start, *[0] * (len(shape) - axis - 1))
                yield Chunk(name, origin, (*outer, slice(start, start + rows)))


def fetch(arrays: Mapping[str, Any], specs: Mapping[str, Spec], chunk: Chunk) -> np.ndarray:
    """A device's array is sliced and cast there, so the host never holds more of it than this."""
    array, dtype = arrays[chunk.name], np.dtype(specs[chunk.name].dtype)
    if isinstance(array, jax.Array) and array.is_fully_addressable and chunk.box != (...,):
        return _from_shards(array, chunk, dtype)
    return _cast(array[chunk.box], dtype)


def _cast(piece: Any, dtype: np.dtype) -> np.ndarray:
    return np.asarray(piece if piece.dtype == dtype else piece.astype(dtype))


def _from_shards(array: jax.Array, chunk: Chunk, dtype: np.dtype) -> np.ndarray:
    """For a slice across shards XLA would gather the whole array on every device, once for each chunk."""

    def within(inner: list[range], outer: list[range]) -> tuple[slice, ...]:
        return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))

    *outer, rows = chunk.box
    whole = [range(size) for size in array.shape[len(outer) :]]
    wanted = [*(range(at, at + 1) for at in outer), whole[0][rows], *whole[1:]]
    piece = np.empty([len(span) for span in wanted], dtype)
    with jax.set_mesh(None):  # a caller's mesh would refuse work on one of its devices
        for shard in array.addressable_shards:
            held = [range(size)[at] for size, at in zip(array.shape, shard.index, strict=True)]
            both = [
                range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(wanted, held, strict=True)
            ]
            if shard.replica_id == 0 and all(both):
                piece[within(both, wanted)] = _cast(shard.data[within(both, held)], dtype)
    return piece.reshape(piece.shape[len(outer) :])


def combine(specs: Mapping[str, Spec], hashes: Iterable[bytes]) -> str:
    """The digest of all the arrays, from their chunks' hashes."""
    header = json.dumps([[name, specs[name].shape, specs[name].dtype] for name in sorted(specs)])
    return documents.content_hash(header.encode() + b"".join(hashes))


def digest(arrays: Mapping[str, Any], dtype: Any = None, elements: int = CHUNK_ELEMENTS) -> str:
    specs = specs_of(arrays, dtype)
    return combine(specs, (array_hash(fetch(arrays, specs, chunk)) for chunk in chunks(specs, elements)))


def to_host(arrays: Mapping[str, Any], dtype: Any = None, elements: int = CHUNK_ELEMENTS) -> Weights:
    specs = specs_of(arrays, dtype)
    copy = {name: np.empty(spec.shape, spec.dtype) for name, spec in specs.items()}
    for chunk in chunks(specs, elements):
        copy[chunk.name][chunk.box] = fetch(arrays, specs, chunk)
    return copy
