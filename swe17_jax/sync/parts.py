"""A folder of weights: each chunk's delta, packed into parts of a few MB, and an index written last.

A part is deltas end to end, each after its length in 8 bytes. A snapshot's are deltas from zeros.
Each process of a role writes the parts of its own chunks, and reads only those that it needs.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np

from swe17_jax.distributed import world
from swe17_jax.errors import InputError, require
from swe17_jax.parallel import in_threads, usable_cores
from swe17_jax.progress import bar
from swe17_jax.protocols import OBJECT_BYTES
from swe17_jax.records import Needs, WeightChange
from swe17_jax.store import documents
from swe17_jax.sync.cache import Cache
from swe17_jax.sync.chunks import (
    CHUNK_ELEMENTS,
    Chunk,
    Spec,
    Weights,
    chunks,
    combine,
    is_plain,
    own_pieces,
    specs_of,
    zeros,
)
from swe17_jax.sync.codec import DeltaError, apply_delta, delta_hashes, encode_delta

T = TypeVar("T")
R = TypeVar("R")

_INDEX = "index"
_LENGTH = struct.Struct("<Q")
_PART_BYTES = 2 << 20  # a part is closed once it has this many, so that sparse chunks share a request
SPARSE = 1 / 8  # with more of its elements changed, a list of them is no cheaper than the array


class Folder(Protocol):
    """The part of a store that is needed here."""

    def get(self, key: str, limit: int = OBJECT_BYTES) -> bytes | None:
        """The object, or None if there is none."""

    def put(self, key: str, data: bytes) -> None:
        """Writes or replaces an object."""

    def url(self, key: str) -> str:
        """The key's address, for messages."""


@dataclasses.dataclass(frozen=True)
class Part:
    """One stored object, which holds the deltas of some chunks."""

    hash: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    bytes: Annotated[int, msgspec.Meta(ge=0, le=OBJECT_BYTES)]
    chunks: Annotated[list[int], msgspec.Meta(min_length=1)]  # the numbers of those that it holds

    @property
    def key(self) -> str:
        """Its name in the folder."""
        return f"{self.chunks[0]:08d}"


@dataclasses.dataclass(frozen=True)
class Index:
    """Describes a folder of weights: its arrays, its parts, and what it applies to."""

    arrays: dict[str, Spec]
    chunk_elements: Annotated[int, msgspec.Meta(ge=1, le=CHUNK_ELEMENTS)]
    base: str | None  # the digest of the weights that it applies to; None for a snapshot
    digest: str
    parts: list[Part]

    @property
    def stored_bytes(self) -> int:
        """The size of all the parts."""
        return sum(part.bytes for part in self.parts)

    @property
    def raw_bytes(self) -> int:
        """The size of the arrays in memory."""
        return sum(spec.bytes for spec in self.arrays.values())


def _on_all_cores(call: Callable[[T], R], chunks: Iterable[T]) -> Iterator[R]:
    """NumPy, zstd and xxhash release the interpreter's lock, so threads are enough."""
    return in_threads(call, chunks, usable_cores(), ahead=2 * usable_cores())


def _transfer(call: Callable[[T], R], parts: Iterable[T]) -> Iterator[R]:
    """A distant bucket needs many requests at once to keep the cores busy. Each holds a part in memory."""
    return in_threads(call, parts, min(max(4, usable_cores()), 64))


def _progress(action: str, total: int) -> Any:
    return bar(f"{action} weights", total, unit="B", unit_scale=True, leave=False, delay=5)


def write(
    folder: Folder,
    arrays: Mapping[str, Any],
    base: Mapping[str, Any] | None,
    *,
    codec: str,
    dtype: Any,
    update_base: bool,
    elements: int,
) -> Index | None:
    """Stores `arrays` as a delta from `base`, or as a snapshot if that is None.

    Every process of the role must call it. Process 0 writes the index and returns it; the others get None.
    """
    require(1 <= elements <= CHUNK_ELEMENTS, f"chunk_elements must be from 1 to {CHUNK_ELEMENTS:,}")
    specs = specs_of(arrays, dtype)
    if base is not None:
        check_alike(specs_of(base, dtype), specs)
    hashes: list[tuple[int, bytes, bytes]] = []

    def pairs() -> Iterator[tuple[Chunk, np.ndarray, np.ndarray]]:
        # In the caller's thread: it alone talks to the devices.
        for chunk, (new, *old) in own_pieces([arrays] if base is None else [arrays, base], specs, elements):
            yield chunk, old[0] if old else np.zeros_like(new), new
            progress.update(new.nbytes)

    def encode(pair: tuple[Chunk, np.ndarray, np.ndarray]) -> tuple[int, bytes]:
        chunk, old, new = pair
        delta = encode_delta(old, new, codec=codec)
        if update_base and base is not None:
            base[chunk.name][chunk.box] = new
        return chunk.number, delta

    def pack(deltas: Iterable[tuple[int, bytes]]) -> Iterator[tuple[list[int], bytes]]:
        numbers, pieces, size = [], [], 0
        for number, delta in deltas:
            hashes.append((number, *delta_hashes(delta)))
            numbers.append(number)
            pieces += [_LENGTH.pack(len(delta)), delta]
            size += len(delta)
            if size >= _PART_BYTES:
                yield numbers, b"".join(pieces)
                numbers, pieces, size = [], [], 0
        if pieces:
            yield numbers, b"".join(pieces)

    def upload(packed: tuple[list[int], bytes]) -> Part:
        numbers, data = packed
        part = Part(documents.content_hash(data), len(data), numbers)
        folder.put(part.key, data)
        return part

    with _progress("Publishing", sum(spec.bytes for spec in specs.values()) // world.size()) as progress:
        own = list(_transfer(upload, pack(_on_all_cores(encode, pairs()))))
    parts = sorted(itertools.chain(*world.collect(own, list[Part])), key=lambda part: part.chunks)
    hashes = sorted(itertools.chain(*world.collect(hashes, list[tuple[int, bytes, bytes]])))
    if world.rank():
        return None
    before, after = combine(specs, (h for _, h, _ in hashes)), combine(specs, (h for _, _, h in hashes))
    index = Index(specs, elements, None if base is None else before, after, parts)
    folder.put(_INDEX, documents.encode(index))
    return index


def read_index(folder: Folder) -> Index:
    """Reads a folder's index. Raises DeltaError if it is missing or damaged."""
    url = folder.url(_INDEX)
    with _as_delta_error():
        index = documents.decode(Index, _need(folder, _INDEX, OBJECT_BYTES), url)
    try:
        for spec in index.arrays.values():
            require(is_plain(spec.dtype), f"arrays of {spec.dtype:.40} have no delta")
            np.broadcast_to(np.zeros((), spec.dtype), spec.shape)
    except ValueError as error:
        raise DeltaError(f"{url} is damaged: {error}") from None
    return index


def host_memory() -> int:
    """This machine's memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _wanted(folder: Folder, index: Index, needs: Needs | None) -> list[Chunk | None]:
    """Each chunk by number, or None where it is not needed. Refuses what this machine could not hold."""

    def check(size: int) -> None:
        if size > (memory := host_memory()):
            raise DeltaError(
                f"{folder.url(_INDEX)} lists {size:,} bytes, and this machine has {memory:,} of memory"
            )

    check(0 if needs else index.raw_bytes)
    listed = sorted(number for part in index.parts for number in part.chunks)
    table = list(itertools.islice(chunks(index.arrays, index.chunk_elements), len(listed) + 1))
    if listed != [chunk.number for chunk in table]:
        raise _mismatch(folder)
    wanted = [chunk if needs is None or needs(chunk.name, chunk.spans) else None for chunk in table]
    itemsizes = {name: np.dtype(spec.dtype).itemsize for name, spec in index.arrays.items()}
    check(sum(math.prod(map(len, chunk.spans)) * itemsizes[chunk.name] for chunk in wanted if chunk))
    return wanted


def _mismatch(folder: Folder) -> DeltaError:
    return DeltaError(f"the parts in {folder.url('')} do not give the weights that their index promises")


def load(folder: Folder, index: Index, cache: Cache | None, needs: Needs | None) -> Weights:
    """Reads a snapshot. Chunks that are not needed are left as zeros, which take no memory."""
    wanted = _wanted(folder, index, needs)
    weights = zeros(index.arrays, whole=all(wanted))

    def fill(pair: tuple[Chunk, memoryview]) -> None:
        chunk, delta = pair
        apply_delta(weights[chunk.name][chunk.box], delta)

    list(_on_all_cores(fill, _deltas(folder, index, wanted, cache)))
    return weights


class _Verified(NamedTuple):
    """A chunk's change that has been tried on a copy, and the call that makes it in place."""

    change: WeightChange
    write: Callable[[], None]


def patch(
    folder: Folder, index: Index, weights: Weights, cache: Cache | None, needs: Needs | None
) -> list[WeightChange]:
    """Applies a delta in place, and returns where it changed the weights.

    Every chunk is first tried on a copy, so a failure changes nothing.
    """

    def verify(pair: tuple[Chunk, memoryview]) -> _Verified | None:
        chunk, delta = pair
        old = weights[chunk.name][chunk.box]
        new, bits = old.copy(), f"u{old.itemsize}"
        apply_delta(new, delta)
        differs = (old.view(bits) != new.view(bits)).ravel()
        if np.count_nonzero(differs) > SPARSE * old.size:
            change = WeightChange(chunk.name, chunk.origin, None)
            return _Verified(change, functools.partial(apply_delta, old, bytes(delta)))
        offsets = np.flatnonzero(differs).astype(np.int32)
        write = functools.partial(old.view(bits).put, offsets, new.view(bits).take(offsets))
        return _Verified(WeightChange(chunk.name, chunk.origin, offsets), write) if len(offsets) else None

    deltas = _deltas(folder, index, _wanted(folder, index, needs), cache)
    verified = [each for each in _on_all_cores(verify, deltas) if each]
    list(_on_all_cores(lambda each: each.write(), verified))
    return [each.change for each in verified]


def _deltas(
    folder: Folder, index: Index, wanted: list[Chunk | None], cache: Cache | None
) -> Iterator[tuple[Chunk, memoryview]]:
    """Each wanted chunk with its delta, as the parts arrive.

    A part's hash ties it to the index. A reader of them all also checks the digest, at the end.
    """

    def download(part: Part) -> bytes:
        def verified() -> bytes:
            with _as_delta_error():
                data = _need(folder, part.key, part.bytes)
            if documents.content_hash(data) != part.hash:
                raise DeltaError(f"{folder.url(part.key)} is damaged")
            return data

        return cache.fetch(part.hash, part.bytes, verified) if cache else verified()

    parts = [part for part in index.parts if any(wanted[n] for n in part.chunks)]
    hashes = {}
    with _progress("Fetching", sum(part.bytes for part in parts)) as progress:
        for part, data in zip(parts, _transfer(download, parts), strict=True):
            rest = memoryview(data)
            for number in part.chunks:
                if len(rest) < _LENGTH.size:
                    raise _mismatch(folder)
                end = _LENGTH.size + _LENGTH.unpack_from(rest)[0]
                delta, rest = rest[_LENGTH.size : end], rest[end:]
                hashes[number] = delta_hashes(delta)[1]  # which apply_delta checks against the result
                if chunk := wanted[number]:
                    yield chunk, delta
            if rest:
                raise _mismatch(folder)
            progress.update(len(data))
    has_all = len(hashes) == len(wanted)
    if has_all and combine(index.arrays, (hashes[n] for n in sorted(hashes))) != index.digest:
        raise _mismatch(folder)


def _need(folder: Folder, key: str, limit: int) -> bytes:
    data = folder.get(key, limit)
    if data is None:
        raise DeltaError(f"{folder.url(key)} is missing")
    return data


def check_alike(base: Mapping[str, Spec], specs: Mapping[str, Spec]) -> None:
    """Raises DeltaError unless both have the same names, shapes and dtypes."""
    for name in sorted({*base, *specs}):
        if base.get(name) != specs.get(name):
            old, new = (f"{s.dtype}{s.shape}" if s else "absent" for s in (base.get(name), specs.get(name)))
            raise DeltaError(f"{name!r} is {old} in the base, and {new} in the new weights")


@contextlib.contextmanager
def _as_delta_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise DeltaError(str(error)) from None
