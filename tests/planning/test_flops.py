"""Counts of FLOPs, against published figures and the traced programs."""

import math

import pytest
from jax.extend.core import jaxprs_in_params

from swe17_jax.config import OptimizerConfig
from swe17_jax.model.config import LoraConfig, read_config
from swe17_jax.planning.flops import kl_flops, muon_flops, training_flops, weights_per_token
from swe17_jax.recipe.objective import LossConfig, Objective
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.train.learner import Learner
from swe17_jax.train.losses import RlLoss
from tests.support.checkpoints import settings
from tests.support.groups import one_device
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


def products(jaxpr):
    """The FLOPs of a program's matrix products. A `while` loop counts once, which is one micro-batch."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        trips = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += trips * sum(map(products, jaxprs_in_params(equation.params)))
    return total


@pytest.mark.parametrize("rank", [0, 4])
def test_a_kl_term_adds_what_the_traced_gradient_gains(rank):
    model = read_config(settings(vocab_size=1024)).with_lora(LoraConfig(rank))
    teacher = read_config(settings(vocab_size=1024, hidden_size=64, intermediate_size=1024))

    def traced(config):
        loss, optimizer = RlLoss(SamplingConfig(), Objective(config)), OptimizerConfig(microbatch_tokens=1)
        learner = Learner(optimizer, model, loss, 256, "float32", one_device(), teacher=teacher)
        return products(learner.trace()["gradient"].jaxpr.jaxpr)

    gained = traced(LossConfig(teacher="teacher", teacher_share=0.5)) - traced(LossConfig())
    # A CPU takes the queries in two halves, so they meet 192 keys on average: as in a causal row of 383.
    assert gained == 256 * kl_flops(model, teacher, 383)


def test_muon_counts_each_matrix_by_its_short_side():
    model = read_config(settings(num_hidden_layers=1, intermediate_size=32, num_key_value_heads=1))
    square, narrow = 3 * 2 * 32**3, 2 * 2 * 8 * 8 * 32 + 2 * 8**3
    assert muon_flops(model) == 5 * (5 * square + 2 * narrow)
