"""The small JSON objects of a run. Each carries the format version."""

import dataclasses
import json
from typing import Any, TypeVar

import xxhash

from swe17_jax.errors import InputError, require
from swe17_jax.protocols import Store

FORMAT = 1

T = TypeVar("T")


def content_hash(data: Any) -> str:
    """Detects damage and mix-ups. It is no defence against someone who can write to the store."""
    return xxhash.xxh3_128_hexdigest(data)


def encode(document: Any) -> bytes:
    """A dataclass whose fields hold JSON values."""
    return json.dumps({"format": FORMAT, **dataclasses.asdict(document)}, allow_nan=False).encode()


def decode(kind: type[T], data: bytes | str, source: str) -> T:
    try:
        fields = dict(json.loads(data))
        found = fields.pop("format", None)
        document = kind(**fields) if found == FORMAT else None
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{source} is damaged: {error}") from None
    require(document is not None, f"{source} has format {found!r}, and this swe17 reads format {FORMAT}")
    assert document is not None
    return document


def read(store: Store, key: str, kind: type[T]) -> T | None:
    data = store.get(key)
    return None if data is None else decode(kind, data, store.url(key))


def need(store: Store, key: str) -> bytes:
    data = store.get(key)
    if data is None:
        raise InputError(f"{store.url(key)} is missing")
    return data
