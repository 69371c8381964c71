"""Lossless deltas between two arrays: the XOR of their bit patterns, under zstd.

    header | byte planes of the gaps between changes | byte planes of the XOR values | checksum

A plane holds one byte of every number, and is compressed alone: high bytes are nearly all zero.
When most elements change the gaps are left out, and there is a value for every element.
"""

import struct

import numpy as np
import xxhash
import zstandard

from swe17_jax.errors import Error, require

_MAGIC, _FORMAT = b"S17D", 1
CODECS = ("xor", "ulp")
_HEADER = struct.Struct("<4sBBQ16s16s")  # magic, format, codec, values, hash before, hash after
_LENGTH = struct.Struct("<Q")
_HASH_BYTES = 16
_DENSE_ABOVE = 0.5


class DeltaError(Error, ValueError):
    """A delta is damaged, or was made from other weights."""


def array_hash(array: np.ndarray) -> bytes:
    """Of the dtype, the shape and every bit."""
    state = xxhash.xxh3_128(f"{array.dtype}{array.shape}".encode())
    state.update(_bits(array).data)
    return state.digest()


def delta_hashes(delta: bytes | memoryview) -> tuple[bytes, bytes]:
    """The `array_hash` before and after, as the header claims them."""
    if len(delta) < _HEADER.size + _HASH_BYTES or delta[:4] != _MAGIC:
        raise DeltaError("the delta is damaged, or is not a delta")
    *_, before, after = _HEADER.unpack_from(delta)
    return before, after


def _bits(array: np.ndarray) -> np.ndarray:
    """Flat unsigned integers, so that -0.0 and NaN payloads count. A view, if the array is contiguous."""
    require(
        array.itemsize in (1, 2, 4, 8) and not array.dtype.hasobject, f"arrays of {array.dtype} have no delta"
    )
    return array.ravel().view(f"<u{array.itemsize}")


def _gap_dtype(size: int) -> np.dtype:
    return np.dtype("<u4" if size <= 2**32 else "<u8")


def _pack(numbers: np.ndarray) -> bytes:
    planes = numbers.view(np.uint8).reshape(-1, numbers.itemsize).T
    frames = (zstandard.compress(plane.tobytes(), 1) for plane in planes)
    return b"".join(_LENGTH.pack(len(frame)) + frame for frame in frames)


def _unpack(data: memoryview, count: int, dtype: np.dtype) -> tuple[np.ndarray, memoryview]:
    """`count` numbers, and the rest of the data."""
    planes = np.empty((count, dtype.itemsize), np.uint8)
    for plane in planes.T:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        frame, data = data[_LENGTH.size : end], data[end:]
        # The array's own size bounds what a frame can make us allocate.
        if zstandard.frame_content_size(frame) != count:
            raise ValueError("a plane has the wrong length")
        plane[:] = np.frombuffer(zstandard.decompress(frame), np.uint8)
    return planes.view(dtype).ravel(), data


def encode_delta(old: np.ndarray, new: np.ndarray, *, codec: str = "xor") -> bytes:
    """The bytes that turn `old` into `new`, bit for bit."""
    old, new = np.asarray(old), np.asarray(new)
    require(codec in CODECS, f"unknown codec {codec!r}; there is: {', '.join(CODECS)}")
    require(
        (old.shape, old.dtype) == (new.shape, new.dtype),
        f"a delta needs arrays alike, not {old.dtype}{old.shape} and {new.dtype}{new.shape}",
    )
    values, gaps = _bits(old) ^ _bits(new), b""
    if np.count_nonzero(values) < _DENSE_ABOVE * values.size:
        changed = np.flatnonzero(values != 0)
        values, gaps = values[changed], _pack(np.diff(changed, prepend=0).astype(_gap_dtype(old.size)))
    header = _HEADER.pack(_MAGIC, _FORMAT, CODECS.index(codec), len(values), array_hash(old), array_hash(new))
    body = header + gaps + _pack(values)
    return body + xxhash.xxh3_128_digest(body)


def apply_delta(array: np.ndarray, delta: bytes | memoryview) -> None:
    """Patches `array` in place. A wrong base or damaged bytes raise DeltaError and change nothing."""
    require(
        isinstance(array, np.ndarray) and array.flags.writeable, "apply_delta needs a writable NumPy array"
    )
    body, checksum = memoryview(delta)[:-_HASH_BYTES], delta[-_HASH_BYTES:]
    if len(body) < _HEADER.size or body[:4] != _MAGIC or xxhash.xxh3_128_digest(body) != checksum:
        raise DeltaError("the delta is damaged, or is not a delta")
    _, version, codec, count, before, after = _HEADER.unpack_from(body)
    if version != _FORMAT or codec >= len(CODECS):
        raise DeltaError(f"the delta has format {version} and codec {codec}, which this swe17 cannot read")
    if array_hash(array) != before or count > array.size:
        raise DeltaError("the delta was made from other weights; was it applied twice, or out of order?")

    bits, rest = _bits(array), body[_HEADER.size :]
    changed: slice | np.ndarray = slice(None)
    try:
        if count < array.size:
            gaps, rest = _unpack(rest, count, _gap_dtype(array.size))
            changed = np.cumsum(gaps, dtype=np.int64)
        values, _ = _unpack(rest, count, bits.dtype)
        bits[changed] ^= values
    except (ValueError, IndexError, struct.error, zstandard.ZstdError) as error:
        raise DeltaError(f"the delta is malformed: {error}") from None
    if array_hash(bits.view(array.dtype).reshape(array.shape)) != after:
        bits[changed] ^= values  # XOR undoes itself
        raise DeltaError("the delta does not give the weights that it promises")
    if not array.flags.c_contiguous:
        array.view(bits.dtype)[...] = bits.reshape(array.shape)
