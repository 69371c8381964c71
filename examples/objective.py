"""GRPO's advantage and DAPO's uneven clip, written out as an objective of your own.

swe17 run --preset=tiny --run_dir=runs/grpo --objective=examples/objective.py:Grpo
"""

import jax.numpy as jnp

from swe17_jax.recipe import Objective


class Grpo(Objective):
    def advantages(self, rewards, lengths):
        return (rewards - rewards.mean()) / rewards.std()

    def loss(self, log_pi, log_mu, advantage):
        ratio = jnp.exp(log_pi - log_mu)
        return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.28) * advantage)
