import math
import re

import jax
import numpy as np
import pytest

from swe17_jax.errors import InputError
from swe17_jax.recipe import kept_set, replay_logprobs
from swe17_jax.recipe.sampling import SamplingConfig, draw, entropy
from tests.recipe import reference

P = np.log(np.float32([0.5, 0.3, 0.15, 0.05]))


def members(kept):
    return [int(i) for i in np.asarray(kept) if i >= 0]


def draws(logits, count, **config):
    keys = jax.random.split(jax.random.key(0), count)
    return jax.device_get(jax.jit(jax.vmap(lambda key: draw(key, logits, SamplingConfig(**config))))(keys))


def reference_set(logits, top_p, temperature, cap):
    """The kept ids in float64, and how near any prefix's mass comes to the threshold."""
    p = reference.softmax(np.float64(logits) / temperature)
    order = np.argsort(-p, kind="stable")
    mass = np.cumsum(p[order])
    return order[: min(np.searchsorted(mass, top_p) + 1, cap)].tolist(), np.abs(mass - top_p).min()


@pytest.mark.slow
def test_the_crossing_token_is_kept_and_the_ratio_at_equal_weights_is_one():
    assert kept_set(P, top_p=0.6).tolist() == [0, 1, -1, -1]
    drawn = draws(P, 32, top_p=0.6)
    assert set(drawn.token) == {0, 1}
    log_pi = replay_logprobs(np.tile(P, (32, 1)), drawn.token, drawn.kept)
    np.testing.assert_allclose(np.exp(log_pi - drawn.logprob), 1, atol=1e-6)
    np.testing.assert_allclose(np.exp(log_pi), np.where(drawn.token == 0, 0.625, 0.375), atol=1e-6)


@pytest.mark.parametrize(("top_p", "size"), [(1e-9, 1), (0.5, 1), (0.8, 2), (0.8001, 3), (0.95, 3), (1, 4)])
def test_a_mass_equal_to_top_p_reaches_it(top_p, size):
    assert members(kept_set(P, top_p=top_p)) == list(range(size))


def test_the_temperature_applies_before_the_cut_in_sampler_and_trainer():
    kept = kept_set(P, top_p=0.9, temperature=0.5)
    assert members(kept) == [0, 1]
    assert replay_logprobs(P, 0, kept, temperature=0.5) == pytest.approx(-0.30748, abs=1e-5)
    drawn = draws(P, 32, top_p=0.9, temperature=0.5)
    assert members(drawn.kept[0]) == [0, 1]
    assert drawn.logprob[drawn.token == 0][0] == pytest.approx(-0.30748, abs=1e-5)


def test_a_tie_at_the_cap_goes_to_the_lower_id():
    logits = [math.log(0.4), math.log(0.3), math.log(0.3), -math.inf]
    assert kept_set(logits, top_p=0.95, max_kept=2).tolist() == [0, 1]
    assert kept_set([-0.0, 0.0, -0.0, 0.0], top_p=0.95, max_kept=2).tolist() == [0, 1]


def test_a_capped_draw_comes_from_the_recorded_set():
    drawn = draws(np.zeros(1000, np.float32), 1000, top_p=0.95, max_kept=512)
    assert (drawn.kept == np.arange(512)).all()
    assert drawn.token.min() >= 0 and 500 < drawn.token.max() < 512
    assert drawn.capped.all()
    np.testing.assert_allclose(drawn.logprob, -math.log(512), rtol=1e-6)


@pytest.mark.parametrize(("top_p", "cap", "capped"), [(0.8, 2, False), (0.81, 2, True), (0.99, 4, False)])
def test_a_set_is_capped_only_if_it_falls_short(top_p, cap, capped):
    assert draws(P, 1, top_p=top_p, max_kept=cap).capped[0] == capped


def test_top_p_next_to_one_gives_no_id_outside_the_vocabulary():
    logits = np.random.default_rng(0).normal(size=(8, 50)).astype(np.float32)
    kept = np.asarray(kept_set(logits, top_p=1 - 1e-8, max_kept=64))
    assert (np.sort(kept[:, :50]) == np.arange(50)).all() and (kept[:, 50:] == -1).all()
    drawn = draws(logits[0], 500, top_p=1 - 1e-8)
    assert drawn.token.min() >= 0 and drawn.token.max() < 50 and not drawn.capped.any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_p", 0),
        ("top_p", 1.1),
        ("top_p", math.nan),
        ("temperature", 0),
        ("temperature", -1),
        ("max_kept", 0),
    ],
)
def test_impossible_settings_are_refused(name, value):
    with pytest.raises(InputError, match=name):
        SamplingConfig(**{name: value})
    with pytest.raises(InputError, match=name):
        kept_set(P, **{"top_p": 0.9, name: value})


@pytest.mark.slow
def test_an_impossible_token_adds_no_entropy_and_is_never_kept():
    logits = np.float32([0, 0, -np.inf])
    value, gradient = jax.value_and_grad(entropy)(logits)
    assert value == pytest.approx(math.log(2))
    np.testing.assert_allclose(gradient, 0, atol=1e-7)
    assert kept_set(logits, top_p=1).tolist() == [0, 1, -1]
    np.testing.assert_allclose(jax.grad(replay_logprobs)(logits, 0, np.arange(3)), [0.5, -0.5, 0])


@pytest.mark.parametrize(
    ("top_p", "temperature", "cap"), [(0.3, 1, 200), (0.95, 1, 16), (0.9, 0.6, 300), (0.999, 1.7, 200)]
)
def test_kept_sets_equal_a_float64_reference(top_p, temperature, cap):
    rng = np.random.default_rng(1)
    logits = np.float32(rng.normal(size=(2, 150, 200)) * rng.uniform(0.2, 8, (2, 150, 1)))
    logits[1] = logits[1].round()  # ties, also across the cut
    logits[rng.random(logits.shape) < 0.05] = -np.inf
    kept = np.asarray(kept_set(logits, top_p=top_p, temperature=temperature, max_kept=cap))
    assert kept.shape == (2, 150, cap) and kept.dtype == np.int32
    decided = 0
    for index in np.ndindex(2, 150):
        expected, margin = reference_set(logits[index], top_p, temperature, cap)
        if margin > 2e-6:  # nearer than this, float32 cannot tell
            assert kept[index].tolist() == expected + [-1] * (cap - len(expected))
            decided += 1
    assert decided > 270


@pytest.mark.parametrize(("top_p", "temperature", "cap"), [(0.8, 1, 64), (0.95, 0.7, 5), (1, 1.3, 5)])
def test_frequencies_match_the_renormalised_distribution(top_p, temperature, cap):
    logits, count = np.random.default_rng(2).normal(size=30).astype(np.float32), 40_000
    kept = list(range(30)) if top_p == 1 else reference_set(logits, top_p, temperature, cap)[0]
    scaled = np.float64(logits) / temperature
    drawn = draws(logits, count, top_p=top_p, temperature=temperature, max_kept=cap)
    counts = np.bincount(drawn.token, minlength=30)[kept]
    assert counts.sum() == count
    assert reference.chi_square(counts, reference.softmax(scaled[kept])) > 1e-3
    np.testing.assert_allclose(
        drawn.logprob, scaled[drawn.token] - reference.logsumexp(scaled[kept]), atol=2e-6
    )
    np.testing.assert_allclose(drawn.entropy, reference.entropy(reference.softmax(scaled)), atol=2e-6)
    assert members(drawn.kept[0]) == ([] if top_p == 1 else kept)


def test_the_compiled_draw_does_not_sort_the_vocabulary():
    def sorts(function):
        keys, logits = jax.random.split(jax.random.key(0), 4), np.zeros((4, 5003), np.float32)
        return re.findall(
            r"5003.* sort\(", jax.jit(jax.vmap(function)).lower(keys, logits).compile().as_text()
        )

    assert sorts(lambda key, logits: logits.sort())
    assert not sorts(lambda key, logits: draw(key, logits, SamplingConfig()))
