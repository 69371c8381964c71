"""What a preset supplies to a run. The presets themselves are in `swe17_jax.presets`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from swe17_jax.agent import Environment
from swe17_jax.config import RunConfig
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.model.transformer import Params
from swe17_jax.records import Task
from swe17_jax.run.plugin import environment_for
from swe17_jax.sandbox import SandboxConfig


@dataclasses.dataclass(frozen=True)
class SmallModel:
    """A model that a preset makes on the spot."""

    files: Callable[[], dict[str, bytes]]  # its config and tokenizer
    warm_start: Callable[[dict[str, bytes], int, DeviceConfig], Params]  # from those files and a seed
    warm_start_for_harness: Callable[[dict[str, bytes], int, DeviceConfig], Params] | None = None


@dataclasses.dataclass(frozen=True)
class Preset:
    """Settings, and the tasks, model and tools that a run uses unless it is given others."""

    settings: Mapping[str, Any]  # by flag name
    training_tasks: Callable[[SandboxConfig], list[Task]]
    held_out_tasks: Callable[[SandboxConfig], list[Task]]
    model: SmallModel | None = None
    tools: type[Environment] | None = None  # for its own tasks only

    def environment(self, config: RunConfig) -> type[Environment]:
        """The tools and reward that a run with this config plays with."""
        if self.tools and not (config.tasks or config.plugin):
            return self.tools
        return environment_for(config.plugin, config.agent)
