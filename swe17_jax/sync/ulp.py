"""One bfloat16 block's changes as steps to neighbouring values, classed by the old exponent.

An update is far likelier to move a small weight than a large one, and mostly moves it by one step. The
reader has the old exponents, so it is told only which members of each class changed.

A step is the difference, modulo 2¹⁶, of two patterns' ranks in the order of their values. The format is a
string of bits, the lowest of each byte first:

    for each exponent in the old block, rising:
        the subset of its elements that changed | the subset of those that moved more than one step
    a bit for each change, set if it is downward | |step| − 1 of each longer move, in gamma code

A subset of n things starts with its size, in as many bits as n has. It lists its members, or the others if
those are fewer, by the gaps before them in Rice code: the low k bits of every gap, a bit position at a
time, then the rest of each as that many zeros and a one. `_rice_bits` gives k.

Gamma code goes in rounds: a bit for each number, set if it is above 1, then the lowest bit of each that is.
Those are halved for the next round.

At most half of the block changes. The reader raises ValueError on malformed bytes.
"""

from collections.abc import Iterator

import numpy as np

_POWERS = 1 << np.arange(31, dtype=np.int32)


def encode(old: np.ndarray, changed: np.ndarray, values: np.ndarray) -> bytes:
    """Encodes the changes to a block of uint16 patterns, given their rising indices and XOR values."""
    before = old[changed]
    exponents = _exponents(before)
    order = np.argsort(exponents, kind="stable")
    steps = (_ordered(before ^ values) - _ordered(before))[order]
    changed, lengths = changed.astype(np.uint32)[order], np.abs(steps).view(np.uint16)
    del order
    ends = np.cumsum(np.bincount(exponents, minlength=256))
    bits, start = [], 0
    for exponent, bitmap, upto in _classes(old):
        part, start = slice(start, ends[exponent]), ends[exponent]
        word, bit = changed[part] >> 6, changed[part].astype(np.uint8) & 63
        bits += _subset(upto[word] - np.bitwise_count(bitmap[word] >> bit), int(upto[-1]))
        bits += _subset(np.flatnonzero(lengths[part] > 1), len(word))
    bits += [steps < 0, *_gamma(lengths[lengths > 1] - 1)]
    return np.packbits(np.concatenate(bits), bitorder="little").tobytes()


def decode(data: memoryview, old: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rising indices of the changed elements, and their XOR values."""
    reader = _Reader(data)
    changed, longer = _read_changes(reader, old)
    down, steps = reader.bits(len(changed)), np.ones(len(changed), np.int16)
    steps[longer] += reader.gamma(len(longer))
    before = old[changed]
    after = _ordered(_ordered(before) + steps * (1 - 2 * down.view(np.int8))).view(np.uint16)
    order = np.argsort(changed, kind="stable")
    return changed[order], (before ^ after)[order]


def _read_changes(reader: "_Reader", old: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The changed indices, class by class, and which of them move more than one step."""
    parts, count = [], 0
    for _, bitmap, upto in _classes(old):
        members = reader.subset(int(upto[-1]), limit=old.size // 2 - count)
        word = np.searchsorted(upto, members, side="right").astype(np.int32)
        onward = (upto[word] - members).astype(np.uint8)
        parts.append((word, bitmap[word], onward, count + reader.subset(len(members), limit=len(members))))
        count += len(members)
    if not count:
        raise ValueError("nothing changes")
    word, bitmap, onward, longer = map(np.concatenate, zip(*parts, strict=True))
    del parts
    # Each member is at the highest bit that has `onward` members from itself to the end of its word.
    bit = np.zeros(count, np.uint8)
    for half in np.array([32, 16, 8, 4, 2, 1], np.uint8):
        bit += half * (np.bitwise_count(bitmap >> (bit + half)) >= onward)
    return word << 6 | bit, longer


def _exponents(patterns: np.ndarray) -> np.ndarray:
    return (patterns >> 7).astype(np.uint8)


def _classes(old: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each exponent present, a bitmap of its members in 64-bit words, and their count up to each word's end.

    Counting in bitmaps is several times faster than sorting the block by exponent.
    """

    def pack(flags: np.ndarray) -> np.ndarray:
        return np.append(np.packbits(flags, bitorder="little"), padding).view("<u8")

    exponents, padding = _exponents(old), np.zeros(-old.size % 64 // 8, np.uint8)
    planes = [pack(exponents & (1 << bit)) for bit in range(8)]
    # Split on one bit of the exponent after another, dropping the empty halves.
    stack = [(0, 7, pack(np.ones(old.size, bool)))]
    while stack:
        exponent, bit, bitmap = stack.pop()
        if bit < 0:
            yield exponent, bitmap, np.cumsum(np.bitwise_count(bitmap), dtype=np.int32)
        else:
            ones = bitmap & planes[bit]
            halves = (exponent | 1 << bit, bit - 1, ones), (exponent, bit - 1, bitmap ^ ones)
            stack += [half for half in halves if half[2].max()]


def _ordered(patterns: np.ndarray) -> np.ndarray:
    """Integers that rise with the values: -0.0 is -1 and 0.0 is 0. It is its own inverse."""
    signed = patterns.view(np.int16)
    return signed ^ ((signed >> 15) & 0x7FFF)


def _rice_bits(listed: int, total: int) -> int:
    """About log2 of the mean gap, which is best for members that fall at random."""
    return ((total - listed // 2) // listed).bit_length() - 1


def _others(members: np.ndarray, total: int) -> np.ndarray:
    mask = np.ones(total, bool)
    mask[members] = False
    return np.flatnonzero(mask)


def _subset(members: np.ndarray, total: int) -> list[np.ndarray]:
    bits = [len(members) & _POWERS[: total.bit_length()] != 0]
    if 0 < len(members) < total:
        gaps = (_others(members, total) if 2 * len(members) > total else members).astype(np.int32)
        gaps[1:] -= gaps[:-1] + 1
        k = _rice_bits(len(gaps), total)
        ends = ((gaps >> k) + 1).cumsum()
        unary = np.zeros(ends[-1], bool)
        unary[ends - 1] = True
        bits += [(gaps & _POWERS[:k, None] != 0).ravel(), unary]
    return bits


def _gamma(numbers: np.ndarray) -> Iterator[np.ndarray]:
    while len(numbers):
        yield numbers > 1
        numbers = numbers[numbers > 1]
        yield numbers & 1 != 0
        numbers = numbers >> 1


class _Reader:
    """Reads a string of bits. The block bounds every read, so malformed data cannot exhaust memory."""

    def __init__(self, data: memoryview) -> None:
        self._bytes, self._at = np.frombuffer(data, np.uint8), 0

    def _peek(self, count: int) -> np.ndarray:
        """The next `count` bits, or fewer where the data ends."""
        byte, bit = divmod(self._at, 8)
        bits = np.unpackbits(self._bytes[byte : byte + count // 8 + 2], bitorder="little")
        return bits[bit : bit + count].view(bool)

    def bits(self, count: int) -> np.ndarray:
        bits = self._peek(count)
        if len(bits) < count:
            raise ValueError("the bits end early")
        self._at += count
        return bits

    def subset(self, total: int, limit: int) -> np.ndarray:
        width = total.bit_length()
        count = int(_POWERS[:width] @ self.bits(width))
        if count > min(total, limit):
            raise ValueError("a subset is too large")
        listed = min(count, total - count)
        members = earlier = np.arange(listed)
        if listed:
            k = _rice_bits(listed, total)
            low = (_POWERS[:k, None] * self.bits(k * listed).reshape(k, listed)).sum(0, np.int32)
            ends = self._peek(listed + (total >> k)).nonzero()[0][:listed]
            if len(ends) < listed:
                raise ValueError("the gaps end early")
            self._at += int(ends[-1]) + 1
            members = ((ends - earlier) << k) + low.cumsum() + earlier
            if members[-1] >= total:
                raise ValueError("the gaps do not fit their set")
        return members if listed == count else _others(members, total)

    def gamma(self, count: int, rounds: int = 15) -> np.ndarray:
        numbers = np.ones(count, np.int16)
        if count:
            if not rounds:
                raise ValueError("a step is too long")
            above = self.bits(count)
            low = self.bits(int(np.count_nonzero(above)))
            numbers[above] = self.gamma(len(low), rounds - 1) << 1 | low
        return numbers
