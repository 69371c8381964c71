"""Lossless deltas between two arrays. Numbers are little-endian, and hashes XXH3-128.

    "S17D" | format byte | array_hash before | array_hash after | records | hash of all that precedes
    record:  block number, 4 bytes | form byte | length, 4 bytes | that many bytes

The flattened array is cut into blocks of 2²⁰ elements, and each block that changed has a record, in order.
Forms 0 and 1 are the dense and sparse ones of `xor.py`; form 2 is that of `ulp.py`.
"""

import io
import struct
from collections.abc import Iterator

import ml_dtypes
import numpy as np
import xxhash

from swe17_jax.errors import Error, require
from swe17_jax.sync import ulp, xor

CODECS = ("xor", "ulp")

_MAGIC, _FORMAT = b"S17D", 1
_HEADER = struct.Struct("<4sB16s16s")
_RECORD = struct.Struct("<IBI")
_HASH_BYTES = 16
_BLOCK = 1 << 20
_DENSE, _SPARSE, _ULP = range(3)


class DeltaError(Error, ValueError):
    """A delta is damaged, or was made from other weights."""


class _Blocks:
    """An array as blocks of unsigned integers, so that -0.0 and NaN payloads count."""

    def __init__(self, array: np.ndarray) -> None:
        require(
            array.itemsize in (1, 2, 4, 8) and not array.dtype.hasobject,
            f"arrays of {array.dtype} have no delta",
        )
        bits = np.asarray(array).view(f"<u{array.itemsize}")
        self._copies = not bits.flags.c_contiguous
        # Reshaping a strided array would copy all of it.
        self._flat = bits.flat if self._copies and bits.ndim > 1 else bits.reshape(-1)
        self._count = -(-bits.size // _BLOCK)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> np.ndarray:
        return np.ascontiguousarray(self._flat[number * _BLOCK : (number + 1) * _BLOCK])

    def flip(self, number: int, changed: np.ndarray | slice, values: np.ndarray) -> None:
        block = self[number]
        block[changed] ^= values
        if self._copies:
            self._flat[number * _BLOCK : (number + 1) * _BLOCK] = block


def array_hash(array: np.ndarray) -> bytes:
    """A hash of an array's dtype, its shape and every bit."""
    state = xxhash.xxh3_128(f"{array.dtype}{array.shape}".encode())
    blocks = _Blocks(array)
    for number in range(len(blocks)):
        state.update(blocks[number].data)
    return state.digest()


def delta_hashes(delta: bytes | memoryview) -> tuple[bytes, bytes]:
    """The `array_hash` of the array before and after a delta, as its header states them."""
    if len(delta) < _HEADER.size + _HASH_BYTES or delta[:4] != _MAGIC:
        raise DeltaError("the delta is damaged, or is not a delta")
    _, version, before, after = _HEADER.unpack_from(delta)
    if version != _FORMAT:
        raise DeltaError(f"the delta has format {version}, which this swe17 cannot read")
    return before, after


def encode_delta(old: np.ndarray, new: np.ndarray, *, codec: str = "xor") -> bytes:
    """The bytes that turn `old` into `new`, bit for bit. `ulp` is slower, and smaller for bfloat16."""
    old, new = np.asarray(old), np.asarray(new)
    require(codec in CODECS, f"unknown codec {codec!r}; there is: {', '.join(CODECS)}")
    require(
        (old.shape, old.dtype) == (new.shape, new.dtype),
        f"a delta needs arrays alike, not {old.dtype}{old.shape} and {new.dtype}{new.shape}",
    )
    olds, news = _Blocks(old), _Blocks(new)
    try_ulp = codec == "ulp" and old.dtype == ml_dtypes.bfloat16
    # BytesIO hands over its buffer, where joining the parts would hold a snapshot twice.
    out = io.BytesIO()
    out.write(_HEADER.pack(_MAGIC, _FORMAT, array_hash(old), array_hash(new)))
    for number in range(len(olds)):
        if record := _encode_block(olds[number], news[number], try_ulp):
            form, data = record
            out.writelines([_RECORD.pack(number, form, len(data)), data])
    out.write(xxhash.xxh3_128_digest(out.getbuffer()))
    return out.getvalue()


def _encode_block(old: np.ndarray, new: np.ndarray, try_ulp: bool) -> tuple[int, bytes] | None:
    differs = old != new
    count = np.count_nonzero(differs)
    if not count:
        return None
    if 2 * count > old.size:
        return _DENSE, xor.encode_dense(old ^ new)
    changed = np.flatnonzero(differs)
    values = old[changed] ^ new[changed]
    sparse = xor.encode_sparse(changed, values)
    # Long steps and runs of changes suit XOR better, and zeros have no exponents to go by.
    if try_ulp and old.max() and len(steps := ulp.encode(old, changed, values)) < len(sparse):
        return _ULP, steps
    return _SPARSE, sparse


def apply_delta(array: np.ndarray, delta: bytes | memoryview) -> None:
    """Patches `array` in place. A wrong base or damaged bytes raise DeltaError and change nothing."""
    require(
        isinstance(array, np.ndarray) and array.flags.writeable, "apply_delta needs a writable NumPy array"
    )
    before, after = delta_hashes(delta)
    body = memoryview(delta)[:-_HASH_BYTES]
    if xxhash.xxh3_128_digest(body) != delta[-_HASH_BYTES:]:
        raise DeltaError("the delta is damaged")
    if array_hash(array) != before:
        raise DeltaError("the delta was made from other weights; was it applied twice, or out of order?")

    blocks = _Blocks(array)
    undo = []
    try:
        for number, form, data in _records(body[_HEADER.size :], len(blocks)):
            changed, values = _decode_block(form, data, blocks[number])
            # An XOR record undoes itself. A ulp record cannot, once the old exponents are gone.
            if form == _ULP:
                assert isinstance(changed, np.ndarray)
                form, data = _SPARSE, memoryview(xor.encode_sparse(changed, values))
            blocks.flip(number, changed, values)
            undo.append((number, form, data))
        if array_hash(array) != after:
            raise DeltaError("the delta does not give the weights that it promises")
    except BaseException:
        for number, form, data in undo:
            blocks.flip(number, *_decode_block(form, data, blocks[number]))
        raise


def _records(data: memoryview, blocks: int) -> Iterator[tuple[int, int, memoryview]]:
    last = -1
    while data:
        if len(data) < _RECORD.size:
            raise DeltaError("the delta is malformed: a record is cut short")
        number, form, length = _RECORD.unpack_from(data)
        end = _RECORD.size + length
        if not last < number < blocks or end > len(data):
            raise DeltaError("the delta is malformed: a record is out of place")
        yield number, form, data[_RECORD.size : end]
        last, data = number, data[end:]


def _decode_block(form: int, data: memoryview, block: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray]:
    """Where the block changes, and the XOR values."""
    try:
        if form == _DENSE:
            return slice(None), xor.decode_dense(data, block)
        if form == _SPARSE:
            return xor.decode_sparse(data, block)
        if form == _ULP and block.itemsize == 2:
            return ulp.decode(data, block)
        raise ValueError(f"there is no form {form} for this array")
    except ValueError as error:
        raise DeltaError(f"the delta is malformed: {error}") from None
