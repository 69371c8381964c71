"""The small JSON objects of a run. Each carries the format version."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import xxhash

from swe17_jax.errors import Damaged, InputError, require
from swe17_jax.progress import say_once
from swe17_jax.protocols import OBJECT_BYTES, Store

FORMAT = 1

T = TypeVar("T")


def content_hash(data: Any) -> str:
    """A hash that detects damage and mix-ups. It is no defence against one who can write to the store."""
    return xxhash.xxh3_128_hexdigest(data)


def encode(document: Any) -> bytes:
    """Writes a dataclass as JSON, with the format version."""
    return json.dumps({"format": FORMAT, **dataclasses.asdict(document)}, allow_nan=False).encode()


def decode(kind: type[T], data: bytes | str, source: str) -> T:
    """Reads a dataclass from JSON. Checks the format version, and every field against its annotation."""
    try:
        fields = msgspec.json.decode(data, type=dict)
        found = fields.pop("format", None)
        document = msgspec.convert(fields, kind) if found == FORMAT else None
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise Damaged(f"{source} is damaged: {error}") from None
    require(found is not None, f"{source} was not written by swe17")
    require(document is not None, f"{source} has format {found!r:.20}, and this swe17 reads format {FORMAT}")
    assert document is not None
    return document


def read(store: Store, key: str, kind: type[T]) -> T | None:
    """The document at a key, or None if there is none."""
    data = store.get(key)
    return None if data is None else decode(kind, data, store.url(key))


def read_or_skip(store: Store, key: str, kind: type[T]) -> T | None:
    """Like `read`, but a damaged document gives a warning and None. For one that a run can do without."""
    try:
        return read(store, key, kind)
    except InputError as error:
        say_once(f"Ignoring an object: {error}")
        return None


def need(store: Store, key: str, limit: int = OBJECT_BYTES) -> bytes:
    """The object at a key. Raises InputError if there is none."""
    data = store.get(key, limit)
    if data is None:
        raise InputError(f"{store.url(key)} is missing")
    return data


def count(exists: Callable[[int], object], known: int = 0) -> int:
    """The length of a series that is numbered from 0 without gaps, and has at least `known` objects.

    It calls `exists` once if there is nothing new, and about 2 log n times if there are n more.
    """
    stride = 1
    while exists(known + stride - 1):
        known, stride = known + stride, stride * 2
    while stride := stride // 2:
        if exists(known + stride - 1):
            known += stride
    return known
