"""From a group's rewards to its episodes' advantages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def has_signal(rewards: Sequence[float]) -> bool:
    """Whether a group can teach anything. If its rewards are all equal, every advantage is zero."""
    return len(set(rewards)) > 1


def advantages(rewards: ArrayLike, lengths: ArrayLike, baseline: str = "length") -> np.ndarray:
    """A = R − b, with b = Σ RᵢLᵢ / Σ Lᵢ (Cognition's length-weighted baseline) or the plain mean."""
    # Measured from the first reward, equal rewards give exactly zero.
    shifted = np.array(rewards, np.float64)
    shifted -= shifted[0]
    return shifted - np.average(shifted, weights=np.asarray(lengths) if baseline == "length" else None)
