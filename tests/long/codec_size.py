"""Each codec's size and speed against plain XOR + zstd level 1, on synthetic bfloat16 updates.

python -m tests.long.codec_size experiments/results/codec_size.json
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import zstandard
from ml_dtypes import bfloat16

from swe17_jax.sync.codec import CODECS, apply_delta, array_hash, encode_delta

# The tails of the masters, their median magnitude, and the update.
CASES = [("normal", 0.015, "gaussian"), ("normal", 0.015, "sign"), ("heavy", 0.1, "gaussian")]
UNIFORM = ("normal", 0.015, "uniform")
SEEDS = 5


def update(case: tuple, changed: float, size: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Weights before and after a step that changes about that share of them."""
    (tails, median, kind), rng = case, np.random.default_rng(seed)
    masters = (rng.standard_t(3, size) if tails == "heavy" else rng.normal(size=size)).astype(np.float32)
    masters *= median / np.median(np.abs(masters))
    old, step = masters.astype(bfloat16), rng.standard_normal(size, np.float32)
    if kind == "uniform":  # one-step changes that the exponent says nothing about
        moves = np.sign(step).astype(np.int16) * (rng.random(size) < changed)
        return old, (old.view(np.int16) + moves).view(bfloat16)
    step, rate = np.sign(step) if kind == "sign" else step, 1e-6
    for _ in range(5):
        new = (masters + rate * step).astype(bfloat16)
        rate *= changed / float(np.mean(new.view(np.uint16) != old.view(np.uint16)))
    return old, new


def encode_plain(old: np.ndarray, new: np.ndarray) -> bytes:
    array_hash(old), array_hash(new)  # as the codecs do
    return zstandard.compress((old.view(np.uint16) ^ new.view(np.uint16)).data, 1)


def apply_plain(array: np.ndarray, delta: bytes) -> None:
    array_hash(array)
    array.view(np.uint16)[:] ^= np.frombuffer(zstandard.decompress(delta), np.uint16)
    array_hash(array)


def entropy_bytes(old: np.ndarray, new: np.ndarray) -> float:
    """Of the differences between the patterns, given the old sign and exponent."""

    def bits(symbols: np.ndarray) -> float:
        counts = np.unique(symbols, return_counts=True)[1]
        return -float(counts @ np.log2(counts / len(symbols)))

    known = (old.view(np.uint16) >> 7).astype(np.uint32)
    return (bits(known << 16 | (new.view(np.uint16) - old.view(np.uint16))) - bits(known)) / 8


def ratios(case: tuple, changed: float, size: int) -> dict:
    """Plain's size over each other's: the least and the median, as plain's own size swings with the seed."""
    rows = []
    for seed in range(SEEDS):
        old, new = update(case, changed, size, seed)
        sizes = [len(encode_delta(old, new, codec=codec)) for codec in CODECS] + [entropy_bytes(old, new)]
        rows.append(len(encode_plain(old, new)) / np.array(sizes))
    columns = zip([*CODECS, "entropy"], np.transpose(rows), strict=True)
    return {name: {"least": round(min(x), 2), "median": round(np.median(x), 2)} for name, x in columns}


def speeds(old: np.ndarray, new: np.ndarray, encode: Callable, apply: Callable) -> dict:
    """Gigabytes of weights for each CPU second, at best."""
    seconds = []
    for _ in range(15):
        target, start = old.copy(), time.process_time()
        delta, middle = encode(old, new), time.process_time()
        apply(target, delta)
        seconds.append((middle - start, time.process_time() - middle))
    return dict(zip(("encode", "apply"), (old.nbytes / 1e9 / np.min(seconds, 0)).round(2), strict=True))


def main(out: str) -> None:
    rows = []

    def report(**row: object) -> None:
        rows.append(json.dumps(row))
        print(rows[-1], flush=True)

    for size in (1 << 22, 1 << 18):
        for case in [*CASES, UNIFORM]:
            for changed in (0.005, 0.01, 0.025):
                report(elements=size, case=case, changed=changed, times_smaller=ratios(case, changed, size))
    old, new = update(CASES[0], 0.01, 1 << 22)
    ways = {codec: (partial(encode_delta, codec=codec), apply_delta) for codec in CODECS}
    for name, way in {"plain": (encode_plain, apply_plain), **ways}.items():
        for changed, base in ((0.01, old), (1, np.zeros_like(old))):
            report(elements=old.size, codec=name, changed=changed, gb_per_s=speeds(base, new, *way))
    Path(out).write_text("[\n" + ",\n".join(rows) + "\n]\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
