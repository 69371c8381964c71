"""One Flax transformer, and Hugging Face checkpoints in and out.

Shapes are in names: B batch, T query tokens, S key tokens, L layers, D hidden size, H key-value heads,
G query heads per key-value head, C head size, V vocabulary.
"""

from swe17_jax.model.hf.hub import load_model

__all__ = ["load_model"]
