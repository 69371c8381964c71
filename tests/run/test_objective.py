"""A user's own advantage and loss. tests/presets/test_tiny.py trains with them."""

from pathlib import Path

import numpy as np
import pytest

from swe17_jax.errors import InputError
from swe17_jax.recipe import Objective
from swe17_jax.recipe.objective import LossConfig
from swe17_jax.run import preset, run
from swe17_jax.run.plugin import load_objective
from swe17_jax.train.step import make_examples
from tests.support.groups import group

ROOT = Path(__file__).parents[2]


class Summed(Objective):
    def loss(self, log_pi, log_mu, advantage):
        return log_pi.sum()


class InNumpy(Objective):
    def loss(self, log_pi, log_mu, advantage):
        return np.exp(log_pi)


class Whitened(Objective):
    def loss(self, log_pi, log_mu, advantage):
        return -log_pi * (advantage - advantage.mean())


class Unstable(Objective):
    def advantages(self, rewards, lengths):
        return np.where(rewards > 0, 1, np.inf)


class Misspelt(Objective):
    def episode_losses(self, log_pi, log_mu, advantage, sampled):
        return log_pi.sum()


class Unsummed(Objective):
    def episode_loss(self, log_pi, log_mu, advantage, sampled):
        return -advantage * log_pi


class Padded(Objective):
    def episode_loss(self, log_pi, log_mu, advantage, sampled):
        return -advantage * log_pi.mean()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"{__file__}:Summed", "a loss for each token"),
        (f"{__file__}:InNumpy", "fails: TracerArrayConversionError"),
        (f"{__file__}:Whitened", "must not depend on the others"),
        (f"{__file__}:Unstable", "not finite"),
        (f"{__file__}:Unsummed", "must give one number"),
        (f"{__file__}:Padded", "must not depend on the padding"),
        (f"{__file__}:Misspelt", "would change nothing"),
        (f"{__file__}:Absent", "cannot be loaded"),
        ("pathlib:Path", "not a subclass of swe17_jax.recipe.Objective"),
    ],
)
def test_a_slip_is_named_before_anything_is_written(name, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        run(preset("tiny", run_dir=tmp_path / "run", objective=name))
    assert not (tmp_path / "run").exists()


def test_gspo_does_not_silently_pass_over_a_users_loss_on_tokens():
    with pytest.raises(InputError, match="would never call its `loss`"):
        load_objective(f"{ROOT}/examples/objective.py:Grpo", LossConfig("gspo"))


def test_advantages_that_are_not_finite_are_refused():
    with pytest.raises(InputError, match=r"Unstable.advantages gave \[ 1. inf\]"):
        make_examples([group([1.0, 0.0])], [[1.0, 0.0]], Unstable(), True)


def test_the_example_is_grpo():
    grpo = load_objective(f"{ROOT}/examples/objective.py:Grpo", LossConfig())
    assert grpo.advantages(np.array([1.0, 0.0]), np.array([9, 1])).tolist() == [1, -1]
    terms = grpo.loss(np.log([2, 2, 0.5, 0.5]), np.zeros(4), np.array([1, -1, 1, -1]))
    np.testing.assert_allclose(terms, [-1.28, 2, -0.5, 0.8], rtol=1e-6)
