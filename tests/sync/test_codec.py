import struct
import tracemalloc
from functools import partial
from unittest import mock

import numpy as np
import pytest
import xxhash
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16 as BF16

from swe17_jax.errors import InputError
from swe17_jax.sync import codec as framing
from swe17_jax.sync import ulp
from swe17_jax.sync.codec import CODECS, DeltaError, apply_delta, array_hash, delta_hashes, encode_delta
from tests.long.codec_size import CASES, UNIFORM, encode_plain, entropy_bytes, update

HEADER, CHECKSUM = 37, 16
DENSE, SPARSE, ULP = range(3)
each_codec = pytest.mark.parametrize("codec", CODECS)
seeded = settings(derandomize=True, max_examples=200, deadline=None)


def pair(changed, size=4096, seed=0):
    rng = np.random.default_rng(seed)
    old = rng.normal(0, 0.02, size).astype(BF16)
    steps = rng.choice([-40, -2, -1, -1, 1, 1, 3], size) * (rng.random(size) < changed)
    return old, (old.view(np.uint16) + steps).astype(np.uint16).view(BF16)


def blocks_of(size):
    return mock.patch.object(framing, "_BLOCK", size)


def sealed(body):
    return bytes(body) + xxhash.xxh3_128_digest(body)


def first_form(delta):
    return delta[HEADER + 4]


def round_trip(old, new, codec):
    delta, target = encode_delta(old, new, codec=codec), old.copy()
    apply_delta(target, delta)
    assert target.tobytes() == new.tobytes()
    return delta


def assert_right_or_unchanged(old, new, delta):
    target = old.copy()
    try:
        apply_delta(target, delta)
    except DeltaError:
        assert target.tobytes() == old.tobytes()
    else:
        assert target.tobytes() == new.tobytes()


def assert_refused(target, delta):
    with pytest.raises(DeltaError):
        apply_delta(target, delta)


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@each_codec
@seeded
@given(
    st.sampled_from([BF16, np.float16, np.float32, np.float64, np.int8, ">i4", "M8[s]"]),
    st.lists(st.integers(0, 12), max_size=3),
    st.sampled_from([0, 0.02, 0.3, 0.6, 1]),
    st.sampled_from("CF"),
    st.sampled_from([100, 1 << 20]),
    st.integers(0, 99),
)
def test_round_trip_of_any_bits(codec, dtype, shape, changed, order, block, seed):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    old, other = (
        np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), f"u{dtype.itemsize}").reshape(shape)
        for _ in "ab"
    )
    new = np.where(rng.random(shape) < changed, other, old).view(dtype)
    target = np.array(old, order=order).view(dtype)
    with blocks_of(block):
        delta = encode_delta(target, new, codec=codec)
        apply_delta(target, memoryview(delta))
    assert target.tobytes() == new.tobytes()
    assert delta_hashes(memoryview(delta)) == (array_hash(old.view(dtype)), array_hash(new))


# Directly, as encode_delta would pick XOR's form for the longest steps.
@seeded
@given(st.integers(2, 700), st.sampled_from([1, 300, 2000]), st.integers(0, 16), st.integers(0, 99))
def test_ulp_form_holds_any_steps(size, spread, step_bits, seed):
    rng = np.random.default_rng(seed)
    old = (rng.choice([0, 0x3C00, 0x7F80, 0x8000]) + rng.integers(-spread, spread, size)).astype(np.uint16)
    changed = np.sort(rng.choice(size, rng.integers(1, size // 2 + 1), replace=False))
    values = rng.integers(1, max(2, 1 << step_bits), len(changed)).astype(np.uint16)
    decoded = ulp.decode(memoryview(ulp.encode(old, changed, values)), old)
    np.testing.assert_array_equal(decoded, (changed, values))


def test_ulp_form_holds_every_step_and_every_pattern():
    every, changed = np.arange(65536, dtype=np.uint16), np.arange(1, 65536)
    for old in (np.zeros(1 << 17, np.uint16), np.tile(every[::-1], 2)):
        decoded = ulp.decode(memoryview(ulp.encode(old, changed, every[1:])), old)
        np.testing.assert_array_equal(decoded, (changed, every[1:]))


@each_codec
def test_all_bfloat16_patterns_and_negative_zero(codec):
    new = np.arange(65536, dtype=np.uint16).view(BF16)
    for old in (np.zeros(65536, BF16), np.roll(new, 32768), np.roll(new, 1)):
        round_trip(old, new, codec)
        round_trip(np.concatenate([old, old]), np.concatenate([new, old]), codec)


@each_codec
@pytest.mark.parametrize("gap", [0, 254, 255, 256, 510, 70_000])
def test_gaps_of_any_length(codec, gap):
    old = np.ones(2 * gap + 4, BF16)
    new = old.copy()
    new[[gap, -1]] = 1.01
    round_trip(old, new, codec)


@each_codec
def test_a_strided_view_is_patched_in_place(codec):
    old, new = pair(0.1)
    whole = np.repeat(old, 2)
    with blocks_of(1000):
        apply_delta(whole[::2], encode_delta(old, new, codec=codec))
    assert (whole[::2].tobytes(), whole[1::2].tobytes()) == (new.tobytes(), old.tobytes())


@each_codec
def test_a_wrong_base_is_refused_and_unchanged(codec):
    old, new = pair(0.05)
    delta = encode_delta(old, new, codec=codec)
    for base in (new, pair(0, seed=1)[0], old[:-1], old.reshape(2, -1), old.view(np.float16)):
        target = base.copy()
        with pytest.raises(DeltaError, match="other weights"):
            apply_delta(target, delta)
        assert target.tobytes() == base.tobytes()


@pytest.mark.parametrize(
    ("codec", "changed", "form"), [("xor", 0.9, DENSE), ("xor", 0.1, SPARSE), ("ulp", 0.1, ULP)]
)
def test_damage_is_refused_and_changes_nothing(codec, changed, form):
    old, new = pair(changed, size=256)
    delta, target = encode_delta(old, new, codec=codec), old.copy()
    assert first_form(delta) == form
    for i in range(len(delta)):
        flipped = delta[:i] + bytes([delta[i] ^ 1]) + delta[i + 1 :]
        for damaged in (delta[:i], flipped):
            assert_refused(target, damaged)
        assert target.tobytes() == old.tobytes()
        # Damage from before the checksum was taken may be harmless, but is never wrong.
        assert_right_or_unchanged(old, new, sealed(flipped[:-CHECKSUM]))
        assert_right_or_unchanged(old, new, sealed(delta[:i]))


@each_codec
@seeded
@given(
    st.sampled_from([0.02, 0.3, 0.6]),
    st.lists(st.tuples(st.integers(0, 9999), st.binary(min_size=1, max_size=4)), min_size=1, max_size=3),
)
def test_mutations_under_a_valid_checksum_are_undone(codec, changed, edits):
    old, new = pair(changed, size=900)
    with blocks_of(300):
        body = bytearray(encode_delta(old, new, codec=codec)[:-CHECKSUM])
        for place, data in edits:
            start = HEADER + place % (len(body) - HEADER)
            body[start : start + len(data)] = data
        assert_right_or_unchanged(old, new, sealed(body))


def test_malformed_records_allocate_little():
    old, new = pair(0.01, size=1 << 18)
    header, size = encode_delta(old, new)[:HEADER], old.size

    def frame(content, **options):
        data = zstandard.ZstdCompressor(**options).compress(content)
        return struct.pack("<I", len(data)) + data

    def record(form, data, number=0):
        return struct.pack("<IBI", number, form, len(data)) + data

    for records in (
        record(DENSE, frame(bytes(100 * size))),
        record(DENSE, frame(bytes(100 * size), write_content_size=False)),
        record(DENSE, frame(b"\1") * 2),
        record(DENSE, frame(b"\1" * size) * 2) * 1001,
        record(DENSE, frame(b"\1" * size) * 2, number=1),
        record(SPARSE, frame(b"")),
        record(SPARSE, frame(bytes(size)) * 3),
        record(SPARSE, frame(b"\xfe" * (size // 2)) * 3),
        record(ULP, b"\xff" * 20 * size),
        record(ULP, bytes(20 * size)),
        record(3, b""),
    ):
        delta, target = sealed(header + records), old.copy()
        _, peak = peak_bytes(partial(assert_refused, target, delta))
        assert peak < 8 * old.nbytes
        assert target.tobytes() == old.tobytes()


def test_foreign_bytes_have_no_hashes():
    delta = encode_delta(*pair(0.1))
    for foreign in (b"", delta[:HEADER], b"PK" + delta[2:], delta[:4] + b"\2" + delta[5:]):
        with pytest.raises(DeltaError):
            delta_hashes(foreign)


@pytest.mark.parametrize("changed", [0.005, 0.025])
@pytest.mark.parametrize("case", CASES)
def test_sizes_against_plain_xor(case, changed):
    old, new = update(case, changed, 1 << 22)
    plain = len(encode_plain(old, new))
    assert plain / len(round_trip(old, new, "xor")) > 1.5
    assert plain / len(round_trip(old, new, "ulp")) > 2.7


@pytest.mark.parametrize("case", [CASES[0], UNIFORM])
def test_ulp_is_near_the_entropy(case):
    old, new = update(case, 0.01, 1 << 20)
    assert len(round_trip(old, new, "ulp")) < 1.08 * entropy_bytes(old, new)


@each_codec
def test_sizes_at_the_extremes(codec):
    weights, _ = pair(0, size=1 << 18)
    assert len(round_trip(weights, weights, codec)) == HEADER + CHECKSUM
    planes = sum(len(zstandard.compress(weights.view(np.uint8)[byte::2].tobytes(), 1)) for byte in (0, 1))
    assert len(round_trip(np.zeros_like(weights), weights, codec)) < 1.01 * planes
    rng = np.random.default_rng(0)
    for changed in (0.49, 1):
        noise = rng.integers(0, 65536, weights.size, np.uint16) * (rng.random(weights.size) < changed)
        new = (weights.view(np.uint16) ^ noise).view(BF16)
        assert len(round_trip(weights, new, codec)) < 1.001 * weights.nbytes


@each_codec
@pytest.mark.parametrize(("blocks", "changed", "limit_mb"), [(4, 1, 16), (4, 0.49, 32), (24, 0.01, 10)])
def test_memory_stays_at_a_few_blocks(codec, blocks, changed, limit_mb):
    old, new = (np.tile(array, blocks) for array in pair(changed, size=1 << 20))
    delta, encoding = peak_bytes(lambda: encode_delta(old, new, codec=codec))
    _, applying = peak_bytes(lambda: apply_delta(old, delta))
    assert max(encoding, applying) < limit_mb << 20


def test_a_strided_array_is_not_copied_whole():
    old, new = (np.tile(array, (256, 1)).T for array in pair(0.01))
    with blocks_of(1 << 14):
        _, peak = peak_bytes(lambda: apply_delta(old, encode_delta(old, new)))
    assert peak < old.nbytes / 4


GOLDEN = {
    DENSE: (
        "533137440183cf6506341dda05fc6c0919f35c0739d33ca947452bcbf8a83c1645d33b72a20000000000220000000d00"
        "000028b52ffd2004210000000303000d00000028b52ffd200421000080800000600d1978b7eeaa0cb428ff9f48e213de"
    ),
    SPARSE: (
        "53313744012e0268c83484308dc5e21de661b97d78da3c9e2f88430ba54873700bfbc8248200000000013b0000001100"
        "000028b52ffd20084100000000002500ffff2f0f00000028b52ffd20063100000003030f1b070f00000028b52ffd2006"
        "31000080800000000060752874af326625b626f39fdda59e87"
    ),
    ULP: (
        "53313744012e0268c83484308dc5e21de661b97d78da3c9e2f88430ba54873700bfbc8248200000000020b0000003640"
        "404500021570a79c02054ff199280a3800452b75386460b1a5"
    ),
}


def golden_pair():
    old = (0x3B00 + np.arange(600) * 37 % 512).astype(np.uint16)
    old[:3] = 0x8000, 0x0001, 0x7FC1
    new = old.copy()
    new[[0, 1, 2, 40, 41, 599]] = 0x0000, 0x8002, 0x7FC2, old[40] - 1, old[41] + 9, old[599] + 1
    return old.view(BF16), new.view(BF16)


@pytest.mark.parametrize("form", GOLDEN)
def test_stored_deltas_still_decode(form):
    old, new = golden_pair()
    if form == DENSE:
        old, new = old[:4], new[:4]
    delta = bytes.fromhex(GOLDEN[form])
    apply_delta(old, delta)
    assert (first_form(delta), old.tobytes()) == (form, new.tobytes())


def test_bad_arguments():
    old, new = pair(0.1)
    with pytest.raises(InputError, match="alike"):
        encode_delta(old, new[1:])
    with pytest.raises(InputError, match="unknown codec"):
        encode_delta(old, new, codec="zip")
    with pytest.raises(InputError, match="no delta"):
        encode_delta(old.astype(object), new.astype(object))
    old.flags.writeable = False
    with pytest.raises(InputError, match="writable"):
        apply_delta(old, encode_delta(old, new))
