"""The gated delta rule, against its three equations in NumPy."""

import jax
import numpy as np

from swe17_jax.kernels.delta_rule import CHUNK, Carried, Inputs, continue_runs, within_rows
from swe17_jax.train.packing import arrange, fill, from_sequence

HEADS, GROUP, KEYS, VALUES, TAPS = 2, 2, 4, 3, 4
RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((HEADS, 2 * KEYS + GROUP * VALUES, TAPS), np.float32)
# Each of 50 token ids has inputs of its own. A state lasts for hundreds of tokens.
TABLE = Inputs(
    RNG.standard_normal((50, *WEIGHTS.shape[:2]), np.float32),
    -RNG.random((50, HEADS, GROUP), np.float32) / 50,
    RNG.random((50, HEADS, GROUP), np.float32) / 5,
)


def inputs_of(tokens):
    return Inputs(*(x[np.asarray(tokens)] for x in TABLE))


def plain(tokens):
    x, log_alpha, beta = inputs_of(tokens)
    x, state, outputs = np.pad(x, [(TAPS - 1, 0), (0, 0), (0, 0)]), np.zeros((HEADS, GROUP, KEYS, VALUES)), []
    for t in range(len(tokens)):
        mixed = np.einsum("whx,hxw->hx", x[t : t + TAPS], WEIGHTS)
        q, k, v = np.split(mixed / (1 + np.exp(-mixed)), [KEYS, 2 * KEYS], -1)
        q, k = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
        state = state * np.exp(log_alpha[t])[..., None, None]
        u = beta[t][..., None] * (v.reshape(HEADS, GROUP, VALUES) - np.einsum("hgkv,hk->hgv", state, k))
        state = state + np.einsum("hk,hgv->hgkv", k, u)
        outputs.append(np.einsum("hgkv,hk->hgv", state, q) / KEYS**0.5)
    return np.array(outputs)


def branching(rng, vocabulary=50):
    """Sequences that part inside a chunk, at its edge, twice over, and not at all; and a short stranger."""
    trunk = rng.integers(vocabulary, size=200)
    parted = [
        np.append(trunk[:at], rng.integers(vocabulary, size=more))
        for at, more in ((70, 90), (128, 5), (3, 9))
    ]
    twice = np.append(parted[0][:140], rng.integers(vocabulary, size=30))
    return [trunk, *parted, twice, trunk[:100], rng.integers(vocabulary, size=6)]


def test_packed_trees_equal_separate_sequences():
    sequences = branching(np.random.default_rng(1))
    examples = [from_sequence(tokens, range(1, len(tokens))) for tokens in sequences]
    layout = arrange(examples, 1, 512, CHUNK)
    rows = jax.tree.map(lambda x: x[0], fill(layout, examples, 512, 2, range(2), (0, 0), 1).rows)
    assert len(layout.rows) == 2 and (rows.positions >= 0).sum() < sum(map(len, sequences)) - 3 * CHUNK
    found = jax.jit(within_rows, static_argnums=4)(
        inputs_of(rows.tokens), WEIGHTS, rows.positions, rows.ends, KEYS
    )
    for outputs, sources, numbers in zip(np.asarray(found), rows.sources, layout.rows, strict=True):
        expected = np.concatenate([plain(sequences[number][:-1]) for number in numbers])
        np.testing.assert_allclose(outputs[sources[sources >= 0]], expected, atol=1e-5)


def test_runs_of_any_size_continue_their_contexts_and_a_guess_is_not_carried():
    rng, contexts, run = np.random.default_rng(2), [[], [], [], []], jax.jit(continue_runs)
    carried = Carried(
        np.zeros((4, HEADS, TAPS - 1, WEIGHTS.shape[1])), np.zeros((4, HEADS, GROUP, KEYS, VALUES))
    )
    for sizes, guessed in [
        ([130, 1, 9, 0], [0, 0, 0, 0]),
        ([1, 5, 70, 2], [0, 3, 2, 1]),
        ([2, 1, 1, 8], [0] * 4),
    ]:
        runs = [rng.integers(50, size=size).tolist() for size in sizes]
        tokens = np.resize(np.concatenate(runs).astype(int), 150)
        outputs, carried = run(inputs_of(tokens), WEIGHTS, carried, np.array(sizes), np.array(guessed))
        expected = [plain(old + new)[len(old) :] for old, new in zip(contexts, runs, strict=True) if new]
        np.testing.assert_allclose(outputs[: sum(sizes)], np.concatenate(expected), atol=1e-5)
        for context, new, count in zip(contexts, runs, guessed, strict=True):
            context += new[: len(new) - count]
