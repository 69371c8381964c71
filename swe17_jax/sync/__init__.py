"""Weights from the trainer to the rollout hosts: a snapshot, then lossless deltas."""

from swe17_jax.sync.codec import DeltaError, apply_delta, encode_delta

__all__ = ["DeltaError", "apply_delta", "encode_delta"]
