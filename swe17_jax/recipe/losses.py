"""Policy-gradient losses. Each takes arrays of one shape, with an element for each token, and returns one.

π is the policy that is being trained, μ is the one that sampled the token, and A is the episode's advantage.
"""

import math

import jax
import jax.numpy as jnp


def masked_ratio_loss(log_pi: jax.Array, log_mu: jax.Array, advantage: jax.Array, limit: float) -> jax.Array:
    """−A·ρ·[1/c ≤ ρ ≤ c], with ρ = π/μ and c = `limit`.

    This is the importance-sampled policy gradient, without the tokens on which π and μ disagree most.
    Cognition publishes no loss, so the choice is ours.
    """
    log_ratio = log_pi - log_mu
    masked = jnp.abs(log_ratio) > math.log(limit)
    # Masking before exp keeps an overflow out of the gradient, where 0 × inf would be NaN.
    return jnp.where(masked, 0, -advantage * jnp.exp(jnp.where(masked, 0, log_ratio)))
