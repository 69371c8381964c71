import ml_dtypes
import numpy as np
import pytest
import xxhash
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from swe17_jax.errors import InputError
from swe17_jax.sync import DeltaError, apply_delta, encode_delta

BF16 = ml_dtypes.bfloat16


def pair(changed, size=4096, seed=0):
    rng = np.random.default_rng(seed)
    old = rng.normal(0, 0.02, size).astype(BF16)
    return old, (old.view(np.uint16) + (rng.random(size) < changed)).astype(np.uint16).view(BF16)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.sampled_from([BF16, np.float16, np.float32, np.float64, np.int8]),
    st.lists(st.integers(0, 12), max_size=3),
    st.sampled_from([0, 0.02, 0.3, 0.6, 1]),
    st.booleans(),
    st.integers(0, 99),
)
def test_round_trip_of_any_bits(dtype, shape, changed, transposed, seed):
    rng, size = np.random.default_rng(seed), int(np.prod(shape))
    old, other = (
        np.frombuffer(rng.bytes(size * np.dtype(dtype).itemsize), dtype).reshape(shape) for _ in "ab"
    )
    new = np.where(rng.random(shape) < changed, other, old)
    target = np.array(old, order="F" if transposed else "C")
    apply_delta(target, encode_delta(old, new))
    assert target.tobytes() == new.tobytes()


def test_all_bfloat16_patterns_and_negative_zero():
    new = np.arange(65536, dtype=np.uint16).view(BF16)
    for old in (np.zeros(65536, BF16), np.roll(new, 32768), new.copy()):
        apply_delta(old, encode_delta(old, new))
        assert old.tobytes() == new.tobytes()


def test_a_strided_view_is_patched_in_place():
    old, new = pair(0.1)
    whole = np.repeat(old, 2)
    apply_delta(whole[::2], encode_delta(old, new))
    assert (whole[::2].tobytes(), whole[1::2].tobytes()) == (new.tobytes(), old.tobytes())


def test_a_wrong_base_is_refused_and_unchanged():
    old, new = pair(0.05)
    delta = encode_delta(old, new)
    for base in (new, pair(0, seed=1)[0], old[:-1], old.reshape(2, -1), old.view(np.float16)):
        target = base.copy()
        with pytest.raises(DeltaError, match="other weights"):
            apply_delta(target, delta)
        assert target.tobytes() == base.tobytes()


@pytest.mark.parametrize("changed", [0.05, 0.9])
def test_damage_is_refused_and_changes_nothing(changed):
    old, new = pair(changed, size=256)
    delta, target = encode_delta(old, new), old.copy()
    for i in range(len(delta)):
        flipped = delta[:i] + bytes([delta[i] ^ 1]) + delta[i + 1 :]
        for damaged in (delta[:i], flipped):
            with pytest.raises(DeltaError):
                apply_delta(target, damaged)
        assert target.tobytes() == old.tobytes()
        # Damage from before the checksum was taken may be harmless, but is never wrong.
        try:
            apply_delta(target, flipped[:-16] + xxhash.xxh3_128_digest(flipped[:-16]))
        except DeltaError:
            assert target.tobytes() == old.tobytes()
        else:
            assert target.tobytes() == new.tobytes()
            target = old.copy()


def test_a_sparse_delta_beats_plain_xor():
    old, new = pair(0.01, size=1 << 20)
    plain = zstandard.compress((old.view(np.uint16) ^ new.view(np.uint16)).tobytes(), 1)
    assert len(encode_delta(old, new)) < 0.7 * len(plain)


def test_bad_arguments():
    old, new = pair(0.1)
    with pytest.raises(InputError, match="alike"):
        encode_delta(old, new[1:])
    with pytest.raises(InputError, match="unknown codec"):
        encode_delta(old, new, codec="zip")
    old.flags.writeable = False
    with pytest.raises(InputError, match="writable"):
        apply_delta(old, encode_delta(old, new))
