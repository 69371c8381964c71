"""Configs, presets and the choice of back ends: what the commands do, for a notebook to call."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from swe17_jax.config import preset
    from swe17_jax.run.local import run

__all__ = ["preset", "run"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `swe17 status` does not wait for JAX.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module({"preset": "..config", "run": ".local"}[name], __name__), name)
