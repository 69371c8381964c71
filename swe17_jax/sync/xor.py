"""One block's changes as the XOR of its bit patterns, under zstd.

    sparse:  a frame of gaps | the planes of the changed elements' XOR values
    dense:   the planes of every element's XOR value

A frame is its length in 4 bytes, then a zstd frame that states its content's size. A plane is a frame with
one byte of every value, lowest first. A gap byte skips that many unchanged elements, and the next element
is a changed one, unless the byte is 255. The sparse form changes at most half of the block.

The readers raise ValueError on malformed bytes.
"""

import numpy as np
import zstandard

_SKIP = 255
# Matches in these bytes are chance, and cost more than Huffman codes do. So look for little but runs.
_ZSTD = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7)


def encode_dense(values: np.ndarray) -> bytes:
    """Compresses the XOR value of every element of a block."""
    return _frames(_planes(values))


def decode_dense(data: memoryview, block: np.ndarray) -> np.ndarray:
    """The XOR value of every element of the block."""
    return _read_planes(data, block.size, block.dtype)


def encode_sparse(changed: np.ndarray, values: np.ndarray) -> bytes:
    """Compresses the changed elements' indices, which rise, and their XOR values. There must be some."""
    gaps = changed.astype(np.int32)
    gaps[1:] -= gaps[:-1] + 1
    skips = gaps // _SKIP
    ends = np.cumsum(skips + 1, dtype=np.int32) - 1
    codes = np.full(ends[-1] + 1, _SKIP, np.uint8)
    codes[ends] = gaps - skips * _SKIP
    return _frames([codes, *_planes(values)])


def decode_sparse(data: memoryview, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rising indices of the changed elements, and their XOR values."""
    codes, data = _read_frame(data, block.size)
    is_change = codes != _SKIP
    if not 0 < np.count_nonzero(is_change) <= block.size // 2:
        raise ValueError("the changes are not sparse")
    changed = np.compress(is_change, np.cumsum(codes + is_change, dtype=np.int32)) - np.intp(1)
    if changed[-1] >= block.size:
        raise ValueError("the gaps do not fit the block")
    return changed, _read_planes(data, len(changed), block.dtype)


def _planes(values: np.ndarray) -> list[np.ndarray]:
    return [(values >> 8 * byte).astype(np.uint8) for byte in range(values.itemsize)]


def _frames(contents: list[np.ndarray]) -> bytes:
    compressor = zstandard.ZstdCompressor(compression_params=_ZSTD)
    frames = (compressor.compress(content.data) for content in contents)
    return b"".join(len(frame).to_bytes(4, "little") + frame for frame in frames)


def _read_frame(data: memoryview, limit: int) -> tuple[np.ndarray, memoryview]:
    """At most `limit` bytes of content, and the rest of the data."""
    end = 4 + int.from_bytes(data[:4], "little")
    try:
        # zstd allocates whatever size the frame states.
        if not 0 <= zstandard.frame_content_size(data[4:end]) <= limit:
            raise ValueError("a frame is too large")
        return np.frombuffer(zstandard.decompress(data[4:end]), np.uint8), data[end:]
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None


def _read_planes(data: memoryview, count: int, dtype: np.dtype) -> np.ndarray:
    values = np.zeros(count, dtype)
    for byte in range(dtype.itemsize):
        plane, data = _read_frame(data, count)
        if len(plane) != count:
            raise ValueError("a plane is too short")
        values |= np.left_shift(plane, 8 * byte, dtype=dtype)
    return values
