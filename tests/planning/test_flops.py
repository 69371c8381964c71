"""Counts of FLOPs, against published figures."""

import pytest

from swe17_jax.model.config import read_config
from swe17_jax.planning.flops import muon_flops, training_flops, weights_per_token
from tests.support.checkpoints import settings
from tests.support.published_shapes import QWEN3_0_6B, QWEN3_30B_A3B


def test_a_token_meets_the_weights_that_the_model_card_calls_activated():
    model = read_config(QWEN3_30B_A3B)
    assert weights_per_token(model) + 2 * 151936 * 2048 == pytest.approx(3.3e9, abs=0.06e9)


def test_prime_rls_speed_is_the_share_of_an_h100_that_it_publishes():
    flops = training_flops(read_config(QWEN3_0_6B), 16384, head_rows=151936)
    assert 11_900 * flops / 989e12 == pytest.approx(0.111, abs=0.001)


def test_recomputing_adds_a_forward_pass_of_the_layers():
    model = read_config(QWEN3_0_6B)
    assert 3 * training_flops(model, 512, 0, remat=True) == 4 * training_flops(model, 512, 0)


def test_muon_counts_each_matrix_by_its_short_side():
    model = read_config(settings(num_hidden_layers=1, intermediate_size=32, num_key_value_heads=1))
    square, narrow = 3 * 2 * 32**3, 2 * 2 * 8 * 8 * 32 + 2 * 8**3
    assert muon_flops(model) == 5 * (5 * square + 2 * narrow)
