"""A folder of weights: each chunk's delta, packed into parts of a few MB, and an index written last.

A part is deltas end to end, each after its length in 8 bytes. A snapshot's are deltas from zeros.
"""

import contextlib
import dataclasses
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Protocol

import msgspec
import numpy as np

from swe17_jax.errors import InputError, require
from swe17_jax.parallel import in_threads
from swe17_jax.progress import bar
from swe17_jax.protocols import OBJECT_BYTES
from swe17_jax.records import Change
from swe17_jax.store import documents
from swe17_jax.sync.cache import Cache
from swe17_jax.sync.chunks import (
    CHUNK_ELEMENTS,
    Chunk,
    Spec,
    Weights,
    chunks,
    combine,
    fetch,
    is_plain,
    specs_of,
)
from swe17_jax.sync.codec import DeltaError, apply_delta, delta_hashes, encode_delta

_INDEX = "index"
_LENGTH = struct.Struct("<Q")
_PART_BYTES = 2 << 20  # a part is closed once it has this many, so that sparse chunks share a request
_ENCODERS, _TRANSFERS = 2, 4  # each holds a chunk, or a part
SPARSE = 1 / 8  # with more of its elements changed, a list of them is no cheaper than the array


class Folder(Protocol):
    """The part of a store that is needed here."""

    def get(self, key: str, limit: int = OBJECT_BYTES) -> bytes | None: ...
    def put(self, key: str, data: bytes) -> None: ...
    def url(self, key: str) -> str: ...


@dataclasses.dataclass(frozen=True)
class Part:
    hash: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    bytes: Annotated[int, msgspec.Meta(ge=0, le=OBJECT_BYTES)]


@dataclasses.dataclass(frozen=True)
class Index:
    arrays: dict[str, Spec]
    chunk_elements: Annotated[int, msgspec.Meta(ge=1, le=CHUNK_ELEMENTS)]
    base: str | None  # the digest of the weights that it applies to; None for a snapshot
    digest: str
    parts: list[Part]

    @property
    def stored_bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    @property
    def raw_bytes(self) -> int:
        return sum(spec.bytes for spec in self.arrays.values())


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
) -> Index:
    require(1 <= elements <= CHUNK_ELEMENTS, f"chunk_elements must be from 1 to {CHUNK_ELEMENTS:,}")
    specs = specs_of(arrays, dtype)
    if base is not None:
        check_alike(specs_of(base, dtype), specs)
    hashes: list[tuple[bytes, bytes]] = []

    def pairs() -> Iterator[tuple[Chunk, np.ndarray, np.ndarray]]:
        for chunk in chunks(specs, elements):  # in the caller's thread: it alone talks to the devices
            new = fetch(arrays, specs, chunk)
            yield chunk, np.zeros_like(new) if base is None else fetch(base, specs, chunk), new
            progress.update(new.nbytes)

    def encode(pair: tuple[Chunk, np.ndarray, np.ndarray]) -> bytes:
        chunk, old, new = pair
        delta = encode_delta(old, new, codec=codec)
        if update_base and base is not None:
            base[chunk.name][chunk.box] = new
        return delta

    def pack(deltas: Iterable[bytes]) -> Iterator[bytes]:
        pieces, size = [], 0
        for delta in deltas:
            hashes.append(delta_hashes(delta))
            pieces += [_LENGTH.pack(len(delta)), delta]
            if (size := size + len(delta)) >= _PART_BYTES:
                yield b"".join(pieces)
                pieces, size = [], 0
        if pieces:
            yield b"".join(pieces)

    def upload(numbered: tuple[int, bytes]) -> Part:
        number, data = numbered
        folder.put(f"{number:08d}", data)
        return Part(documents.content_hash(data), len(data))

    with _progress("Publishing", sum(spec.bytes for spec in specs.values())) as progress:
        parts = list(in_threads(upload, enumerate(pack(in_threads(encode, pairs(), _ENCODERS))), _TRANSFERS))
    before, after = (combine(specs, (pair[side] for pair in hashes)) for side in (0, 1))
    index = Index(specs, elements, None if base is None else before, after, parts)
    folder.put(_INDEX, documents.encode(index))
    return index


def read_index(folder: Folder) -> Index:
    """Refuses weights that this machine could not hold, before anything is allocated for them."""
    url = folder.url(_INDEX)
    with _as_delta_error():
        index = documents.decode(Index, _need(folder, _INDEX, OBJECT_BYTES), url)
    try:
        for spec in index.arrays.values():
            require(is_plain(spec.dtype), f"arrays of {spec.dtype:.40} have no delta")
            np.broadcast_to(np.zeros((), spec.dtype), spec.shape)
    except ValueError as error:
        raise DeltaError(f"{url} is damaged: {error}") from None
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if index.raw_bytes > memory:
        raise DeltaError(f"{url} lists {index.raw_bytes:,} bytes, and this machine has {memory:,} of memory")
    return index


def load(folder: Folder, index: Index, cache: Cache | None) -> Weights:
    """A snapshot."""
    weights = {name: np.zeros(spec.shape, spec.dtype) for name, spec in index.arrays.items()}
    for chunk, delta in _deltas(folder, index, cache):
        apply_delta(weights[chunk.name][chunk.box], delta)
    return weights


def patch(folder: Folder, index: Index, weights: Weights, cache: Cache | None) -> list[Change]:
    """A delta, in place. Every chunk is first tried on a copy, so a failure changes nothing."""
    changes: list[Change] = []
    staged: list[tuple[np.ndarray, Any]] = []  # a chunk; its new values or, if they are many, its delta
    for chunk, delta in _deltas(folder, index, cache):
        old = weights[chunk.name][chunk.box]
        new, bits = old.copy(), f"u{old.itemsize}"
        apply_delta(new, delta)
        differs = (old.view(bits) != new.view(bits)).ravel()
        if np.count_nonzero(differs) > SPARSE * old.size:
            changes.append(Change(chunk.name, chunk.origin, None))
            staged.append((old, bytes(delta)))
        elif len(offsets := np.flatnonzero(differs).astype(np.int32)):
            changes.append(Change(chunk.name, chunk.origin, offsets))
            staged.append((old.view(bits), new.view(bits).take(offsets)))
    for change, (old, news) in zip(changes, staged, strict=True):
        if change.offsets is None:
            apply_delta(old, news)
        else:
            old.put(change.offsets, news)
    return changes


def _deltas(folder: Folder, index: Index, cache: Cache | None) -> Iterator[tuple[Chunk, memoryview]]:
    """Each chunk with its delta, as the parts arrive. Raises at the end unless they give the digest."""

    def download(numbered: tuple[int, Part]) -> bytes:
        key, part = f"{numbered[0]:08d}", numbered[1]

        def verified() -> bytes:
            with _as_delta_error():
                data = _need(folder, key, part.bytes)
            if documents.content_hash(data) != part.hash:
                raise DeltaError(f"{folder.url(key)} is damaged")
            return data

        return cache.fetch(part.hash, part.bytes, verified) if cache else verified()

    remaining, hashes = chunks(index.arrays, index.chunk_elements), []
    mismatch = f"the parts in {folder.url('')} do not give the weights that their index promises"
    with _progress("Fetching", index.stored_bytes) as progress:
        for data in in_threads(download, enumerate(index.parts), _TRANSFERS):
            rest = memoryview(data)
            while rest:
                if len(rest) < _LENGTH.size or (chunk := next(remaining, None)) is None:
                    raise DeltaError(mismatch)
                end = _LENGTH.size + _LENGTH.unpack_from(rest)[0]
                delta, rest = rest[_LENGTH.size : end], rest[end:]
                hashes.append(delta_hashes(delta)[1])  # which apply_delta checks against the result
                yield chunk, delta
            progress.update(len(data))
    if next(remaining, None) or combine(index.arrays, hashes) != index.digest:
        raise DeltaError(mismatch)


def _need(folder: Folder, key: str, limit: int) -> bytes:
    data = folder.get(key, limit)
    if data is None:
        raise DeltaError(f"{folder.url(key)} is missing")
    return data


def check_alike(base: Mapping[str, Spec], specs: Mapping[str, Spec]) -> None:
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
