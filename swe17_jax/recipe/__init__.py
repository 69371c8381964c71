"""The method's maths, with no I/O. `train/step.py` puts these parts together.

Shapes are in names: N tokens, V vocabulary, D hidden size, K kept-set width, E kept entries laid end to end.
"""

from swe17_jax.recipe.muon import muon
from swe17_jax.recipe.objective import Objective
from swe17_jax.recipe.replay import replay_logprobs
from swe17_jax.recipe.sampling import kept_set

__all__ = ["Objective", "kept_set", "muon", "replay_logprobs"]
