"""Ready-made runs: settings, tasks and, for the small ones, a model."""

import math
import os
from typing import Any, TypeVar

from swe17_jax.agent.config import HARNESS_TURNS
from swe17_jax.config import LORA_RATE, RunConfig
from swe17_jax.engine.config import EngineConfig
from swe17_jax.errors import require
from swe17_jax.options import flatten, override
from swe17_jax.parallel import usable_cores
from swe17_jax.presets import default, long, repo, tiny

T = TypeVar("T")

PRESETS = {"default": default.PRESET, "tiny": tiny.PRESET, "long": long.PRESET, "repo": repo.PRESET}


def configure(name: str, settings: dict[str, Any]) -> RunConfig:
    """A preset's config, with some settings changed."""
    require(name in PRESETS, f"unknown preset {name!r}; there are: {', '.join(PRESETS)}")
    settings = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in settings.items()}
    defaults = {"preset": name, "run_dir": f"runs/{name}", **PRESETS[name].settings}
    defaults = _for_harness(settings) | defaults
    return override(RunConfig(), defaults | _for_lora(flatten(RunConfig()) | defaults, settings) | settings)


def with_preset(config: T, given: dict[str, Any]) -> T:
    """Gives another command's config the agent and engine settings of the --preset among the flags given."""
    config = override(config, _for_harness(given) | _for_lora(flatten(config), given))
    if given.get("preset") not in PRESETS:
        return config
    settings, own = PRESETS[given["preset"]].settings, flatten(config)
    shared = [name for name in settings if name.startswith(("agent.", "engine.")) and name in own]
    return override(config, {name: settings[name] for name in shared})


def _for_harness(given: dict[str, Any]) -> dict[str, Any]:
    """One turn would cut a harness short. And each episode in play is a process of its own."""
    slots = min(EngineConfig().slots, 4 * usable_cores())
    return {"agent.max_turns": HARNESS_TURNS, "engine.slots": slots} if given.get("harness") else {}


def _for_lora(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """An adapter's step moves the weights by about alpha / √(rank × width) of a full step of the same rate.

    So a pretrained model needs a higher rate, less so at a low rank. A preset's own narrow model does not.
    """
    rank = max(given.get("lora.rank", 0), 0)
    factor = (1 if PRESETS[defaults["preset"]].model else LORA_RATE) * min(1, math.sqrt(rank / 8))
    rates = [name for name in defaults if name.endswith(".learning_rate") and rank]
    return {name: round(factor * defaults[name], 12) for name in rates}
