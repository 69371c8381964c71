import math
import re

import jax
import numpy as np
import pytest

from swe17_jax.errors import InputError
from swe17_jax.recipe import replay, replay_logprobs
from swe17_jax.recipe.replay import full_logprobs, kept_logprobs
from tests.recipe import reference

TEMPERATURE = 0.7


def problem(count, vocabulary, largest):
    """Hidden states, a head, tokens, and their sets end to end with padding after them."""
    rng = np.random.default_rng(0)
    hidden, head = (rng.standard_normal((rows, 8), np.float32) for rows in (count, vocabulary))
    sizes = [1, 0, largest, *rng.integers(0, largest + 1, count - 3)]  # 0 is a padded position
    sets = [rng.choice(vocabulary, size, replace=False) for size in sizes]
    tokens = np.int32([rng.choice(ids) if len(ids) else 0 for ids in sets])
    ids = np.pad(np.concatenate(sets), (0, 37), constant_values=-1)
    owner = np.pad(np.repeat(np.arange(count), sizes), (0, 37))
    return hidden, head, tokens, np.int32(ids), np.int32(owner)


def masked_softmax(logits, tokens, mask):
    """In float64: each row's log π, and its gradient in the row's logits."""
    chosen = np.arange(logits.shape[1]) == tokens[:, None]
    mask = np.where(mask.any(1, keepdims=True), mask, chosen)
    log_p = reference.log_softmax(np.where(mask, np.float64(logits) / TEMPERATURE, -np.inf))
    return log_p[chosen], (chosen - np.exp(log_p)) / TEMPERATURE


def with_gradients(function, weights, *arguments):
    @jax.jit
    def both(*arguments):
        value, pull = jax.vjp(function, *arguments)
        return value, *pull(np.float32(weights))

    return jax.device_get(both(*arguments))


def assert_matches_dense(function, hidden, head, tokens, mask):
    weights = np.random.default_rng(1).normal(size=len(tokens))
    value, slope = masked_softmax(np.float64(hidden) @ head.T, tokens, mask)
    slope *= weights[:, None]
    found = with_gradients(function, weights, hidden, head)
    for actual, expected in zip(found, (value, slope @ head, slope.T @ hidden), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-5)


@pytest.fixture(params=["gathered", "dense"])
def path(request, monkeypatch):
    """Sizes that choose one way to the logits, with the other taken away."""
    monkeypatch.delattr(replay, "_dense_logits" if request.param == "gathered" else "_gathered_logits")
    return {"vocabulary": 2003 if request.param == "gathered" else 50, "largest": 30}


@pytest.mark.slow
@pytest.mark.parametrize("count", [7, 600])  # 600 is two chunks and a part on either path
def test_kept_logprobs_equal_a_dense_masked_softmax(path, count):
    hidden, head, tokens, ids, owner = problem(count, **path)
    mask = np.zeros((count, len(head)), bool)
    mask[owner[ids >= 0], ids[ids >= 0]] = True
    assert_matches_dense(
        lambda h, w: kept_logprobs(h, w, tokens, ids, owner, TEMPERATURE), hidden, head, tokens, mask
    )


def test_singletons_and_padding_have_a_value_and_gradient_of_exactly_zero(path):
    hidden, head, tokens, ids, owner = problem(40, **path)
    trivial = np.bincount(owner[ids >= 0], minlength=40) <= 1
    value, *gradients = with_gradients(
        lambda h, w: kept_logprobs(h, w, tokens, ids, owner, TEMPERATURE), 0.37 * trivial, 50 * hidden, head
    )
    assert not value[trivial].any() and value[~trivial].any()
    assert not any(gradient.any() for gradient in gradients)


def test_a_batch_with_no_entries_at_all_gives_zero():
    hidden, head, tokens, ids, owner = problem(7, 50, 3)
    found = with_gradients(
        lambda h, w: kept_logprobs(h, w, tokens, ids[:0], owner[:0], 1), np.ones(7), hidden, head
    )
    assert not any(array.any() for array in found)


@pytest.mark.parametrize("count", [7, 600])
def test_full_logprobs_equal_a_dense_softmax(count):
    hidden, head, tokens, _, _ = problem(count, 50, 3)
    everything = np.ones((count, 50), bool)
    assert_matches_dense(
        lambda h, w: full_logprobs(h, w, tokens, TEMPERATURE), hidden, head, tokens, everything
    )


def test_replay_logprobs_equal_a_dense_masked_softmax():
    rng = np.random.default_rng(2)
    logits = np.float32(3 * rng.normal(size=(12, 20)))
    kept = np.stack([rng.permutation(20)[:5] for _ in range(12)])
    kept[np.arange(5) >= np.arange(12)[:, None] % 6] = -1  # sizes 0 to 5
    tokens = np.maximum(kept.max(1), 0)
    value, slope = masked_softmax(logits, tokens, (kept[:, :, None] == np.arange(20)).any(1))
    actual, gradient = with_gradients(
        lambda x: replay_logprobs(x, tokens.reshape(3, 4), kept.reshape(3, 4, 5), temperature=TEMPERATURE),
        np.ones((3, 4)),
        logits.reshape(3, 4, 20),
    )
    np.testing.assert_allclose(actual, value.reshape(3, 4), atol=1e-5)
    np.testing.assert_allclose(gradient, slope.reshape(3, 4, 20), atol=1e-5)
    assert not gradient.reshape(12, 20)[[0, 1, 6, 7]].any()


def test_padding_stays_finite_whatever_its_logits():
    logits = np.float32([[-np.inf, 1], [np.inf, np.nan], [1e30, 1e30]])
    kept = np.int32([[-1, -1], [-1, -1], [0, 1]])
    value, gradient = with_gradients(lambda x: replay_logprobs(x, np.zeros(3, int), kept), np.ones(3), logits)
    np.testing.assert_allclose(value, [0, 0, -math.log(2)])
    np.testing.assert_allclose(gradient, [[0, 0], [0, 0], [0.5, -0.5]])


def test_a_token_outside_its_set_is_impossible():
    assert replay_logprobs([1.0, 2.0, 3.0], 2, [0, 1, -1]) == -np.inf


def test_bad_arguments_are_refused():
    with pytest.raises(InputError, match="temperature"):
        replay_logprobs([1.0, 2.0], 0, [0, 1], temperature=0)
    with pytest.raises(InputError, match=r"tokens \(2,\)"):
        replay_logprobs([1.0, 2.0], [0, 1], [0, 1])


def test_no_compiled_path_holds_a_tokens_by_vocabulary_array():
    count, vocabulary = 2048, 5003
    hidden, head, tokens, ids, owner = problem(count, vocabulary, 4)

    def largest_array(function):
        gradient = jax.jit(jax.grad(lambda h, w: function(h, w).sum(), (0, 1)))
        shapes = re.findall(r"\w\[([\d,]+)\]", gradient.lower(hidden, head).compile().as_text())
        return max(math.prod(map(int, shape.split(","))) for shape in shapes)

    assert largest_array(lambda h, w: jax.nn.logsumexp(h @ w.T, 1)) == count * vocabulary
    assert largest_array(lambda h, w: kept_logprobs(h, w, tokens, ids, owner, 1)) <= head.size
    chunk = count * vocabulary // 8
    assert largest_array(lambda h, w: full_logprobs(h, w, tokens, 1)) <= chunk
    many = np.tile(ids, 40), np.tile(owner, 40)
    assert largest_array(lambda h, w: kept_logprobs(h, w, tokens, *many, 1)) <= chunk
