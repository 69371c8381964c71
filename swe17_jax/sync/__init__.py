"""Weights from the trainer to the rollout hosts: snapshots and lossless deltas."""

import importlib
from typing import TYPE_CHECKING, Any

from swe17_jax.sync.codec import DeltaError, apply_delta, encode_delta

if TYPE_CHECKING:
    from swe17_jax.sync.handler import DeltaCheckpointHandler, DeltaRestore, DeltaSave

__all__ = ["DeltaCheckpointHandler", "DeltaError", "DeltaRestore", "DeltaSave", "apply_delta", "encode_delta"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `swe17 status` does not wait for Orbax.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".handler", __name__), name)
