"""Cuts arrays into chunks, fetches those from the devices, and hashes them. The cuts depend on no mesh."""

import dataclasses
import functools
import itertools
import json
import math
import mmap
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from swe17_jax.distributed import world
from swe17_jax.distributed.sharding import overlap
from swe17_jax.records import Needs
from swe17_jax.store import documents
from swe17_jax.sync.codec import array_hash

CHUNK_ELEMENTS = 1 << 22
PUBLISHED = ml_dtypes.bfloat16
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names MAP_NORESERVE only from 3.13

Weights = dict[str, np.ndarray]  # under the parameters' slash-separated paths


@dataclasses.dataclass(frozen=True)
class Spec:
    """An array's shape and dtype."""

    shape: list[int]
    dtype: str

    @property
    def bytes(self) -> int:
        """The array's size in memory."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Chunk(NamedTuple):
    """Whole rows of some axis of an array: contiguous in host memory, and a plain slice on a mesh."""

    name: str
    spans: tuple[range, ...]
    box: tuple[Any, ...]  # indexes the array
    number: int

    @property
    def origin(self) -> tuple[int, ...]:
        """The index of the chunk's first element."""
        return tuple(span.start for span in self.spans)


def is_plain(dtype: Any) -> bool:
    """Whether a delta can hold this dtype, and the dtype can be stored by its name alone."""
    try:
        dtype = np.dtype(dtype)
        return dtype.itemsize in (1, 2, 4, 8) and not np.dtype(dtype.name).hasobject
    except (TypeError, ValueError, SyntaxError):
        return False


def specs_of(arrays: Mapping[str, Any], dtype: Any = None) -> dict[str, Spec]:
    """The spec of each array, in order of name, as it would be after a cast to `dtype`."""
    return {name: Spec(list(x.shape), np.dtype(dtype or x.dtype).name) for name, x in sorted(arrays.items())}


def chunks(specs: Mapping[str, Spec], elements: int) -> Iterator[Chunk]:
    """Cuts the arrays, in order of name, into chunks of at most `elements`."""
    numbers = itertools.count()
    for name in sorted(specs):
        shape = specs[name].shape
        if math.prod(shape) <= elements:
            yield Chunk(name, tuple(map(range, shape)), (...,), next(numbers))
            continue
        axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= elements)
        rows = elements // math.prod(shape[axis + 1 :])
        for number in range(math.prod(shape[:axis])):
            outer = tuple(map(int, np.unravel_index(number, shape[:axis])))
            for start in range(0, shape[axis], rows):
                own = slice(start, start + rows)
                spans = (
                    *(range(i, i + 1) for i in outer),
                    range(shape[axis])[own],
                    *map(range, shape[axis + 1 :]),
                )
                yield Chunk(name, spans, (*outer, own), next(numbers))


def _slabs(specs: Mapping[str, Spec], elements: int) -> Iterator[tuple[str, tuple[int, ...], list[Chunk]]]:
    """Each array, or each layer of a large one, with this process's share of its chunks.

    A process gets the same place in every layer, so its parts hold few experts, and few hosts need them.
    """
    slabs = itertools.groupby(chunks(specs, elements), lambda chunk: (chunk.name, chunk.box[:-1][:1]))
    for turn, ((name, layer), group) in enumerate(slabs):
        slab, size = list(group), world.size()
        shift = turn if len(slab) < size else 0
        own = [c for i, c in enumerate(slab) if (i * size // len(slab) + shift) % size == world.rank()]
        yield name, layer, own


def own_chunks(specs: Mapping[str, Spec], elements: int) -> Needs:
    """A test of whether this process publishes a chunk."""
    own = {(chunk.name, chunk.spans) for _, _, slab in _slabs(specs, elements) for chunk in slab}
    return lambda name, spans: (name, spans) in own


def own_pieces(
    trees: Sequence[Mapping[str, Any]], specs: Mapping[str, Spec], elements: int
) -> Iterator[tuple[Chunk, list[np.ndarray]]]:
    """This process's chunks, each with its values in every tree. All processes must iterate to the end.

    An array that spans processes is gathered a slab at a time, over the devices' links.
    """
    for name, layer, slab in _slabs(specs, elements):
        dtype = np.dtype(specs[name].dtype)
        gathered = [_gather_slab(tree[name], layer, dtype) for tree in trees]
        for chunk in slab:
            box = chunk.box[len(layer) :]
            pieces = [
                fetch(tree, specs, chunk) if held is None else np.asarray(held[box])
                for tree, held in zip(trees, gathered, strict=True)
            ]
            yield chunk, pieces
        del gathered  # before the next: a layer of Kimi's experts is 11 GB a chip


def _gather_slab(array: Any, layer: tuple[int, ...], dtype: np.dtype) -> jax.Array | None:
    """A slab on one of this process's devices. None if the process already has all of the array."""
    if getattr(array, "is_fully_addressable", True):
        return None
    return _gather(array.sharding.mesh, dtype)(array, layer).block_until_ready().addressable_data(0)


@functools.cache
def _gather(mesh: jax.sharding.Mesh, dtype: np.dtype) -> Any:
    return jax.jit(lambda x, at: x[at].astype(dtype), out_shardings=NamedSharding(mesh, PartitionSpec()))


def fetch(arrays: Mapping[str, Any], specs: Mapping[str, Spec], chunk: Chunk) -> np.ndarray:
    """One chunk's values. A device's array is sliced and cast there, so the host holds only the chunk."""
    array, dtype = arrays[chunk.name], np.dtype(specs[chunk.name].dtype)
    if isinstance(array, jax.Array) and array.is_fully_addressable and chunk.box != (...,):
        return _from_shards(array, chunk, dtype)
    return _cast(array[chunk.box], dtype)


def _cast(piece: Any, dtype: np.dtype) -> np.ndarray:
    return np.asarray(piece if piece.dtype == dtype else piece.astype(dtype))


def _from_shards(array: jax.Array, chunk: Chunk, dtype: np.dtype) -> np.ndarray:
    """For a slice across shards XLA would gather the whole array on every device, once for each chunk."""

    def within(inner: Sequence[range], outer: Sequence[range]) -> tuple[slice, ...]:
        return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))

    piece = np.empty([len(span) for span in chunk.spans], dtype)
    with jax.set_mesh(None):  # a caller's mesh would refuse work on one of its devices
        for shard in array.addressable_shards:
            held = [range(size)[at] for size, at in zip(array.shape, shard.index, strict=True)]
            both = overlap(chunk.spans, held)
            if shard.replica_id == 0 and all(both):
                piece[within(both, chunk.spans)] = _cast(shard.data[within(both, held)], dtype)
    return piece.reshape(piece.shape[len(chunk.box) - 1 :])


def combine(specs: Mapping[str, Spec], hashes: Iterable[bytes]) -> str:
    """The digest of all the arrays, from their chunks' hashes."""
    header = json.dumps([[name, specs[name].shape, specs[name].dtype] for name in sorted(specs)])
    return documents.content_hash(header.encode() + b"".join(hashes))


def digest(arrays: Mapping[str, Any], dtype: Any = None, elements: int = CHUNK_ELEMENTS) -> str:
    """The digest of all the arrays. Every process must call it, and hashes its share."""
    specs = specs_of(arrays, dtype)
    own = [(chunk.number, array_hash(piece)) for chunk, (piece,) in own_pieces([arrays], specs, elements)]
    hashes = sorted(itertools.chain(*world.collect(own, list[tuple[int, bytes]])))
    return world.from_leader(lambda: combine(specs, (found for _, found in hashes)), str)


def zeros(specs: Mapping[str, Spec], whole: bool) -> Weights:
    """Arrays of zeros. Unless they will be filled `whole`, a page takes memory only once it is written."""

    def sparse(spec: Spec) -> np.ndarray:
        pages = mmap.mmap(-1, max(spec.bytes, 1), mmap.MAP_PRIVATE | _NO_RESERVE)
        return np.ndarray(spec.shape, spec.dtype, pages)

    return {name: np.zeros(s.shape, s.dtype) if whole else sparse(s) for name, s in specs.items()}


def share_to_host(arrays: Mapping[str, Any], dtype: Any, elements: int) -> Weights:
    """Copies this process's chunks to host memory, into arrays of full shape that are otherwise zero."""
    specs = specs_of(arrays, dtype)
    copy = zeros(specs, whole=world.size() == 1)
    for chunk, (piece,) in own_pieces([arrays], specs, elements):
        copy[chunk.name][chunk.box] = piece
    return copy


def to_host(arrays: Mapping[str, Any], dtype: Any = None, elements: int = CHUNK_ELEMENTS) -> Weights:
    """Copies whole arrays to host memory, a chunk at a time."""
    specs = specs_of(arrays, dtype)
    copy = {name: np.empty(spec.shape, spec.dtype) for name, spec in specs.items()}
    for chunk in chunks(specs, elements):
        copy[chunk.name][chunk.box] = fetch(arrays, specs, chunk)
    return copy
