"""What each preset brings besides its settings."""

import dataclasses
from collections.abc import Callable

from swe17_jax.agent import Environment
from swe17_jax.config import RunConfig
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.model.transformer import Params
from swe17_jax.presets import long, repo, tiny
from swe17_jax.presets.default import repair_tasks
from swe17_jax.presets.long_tasks import log_tasks
from swe17_jax.presets.tiny_tasks import arithmetic_tasks
from swe17_jax.records import Task
from swe17_jax.run.plugin import environment_for
from swe17_jax.sandbox import SandboxConfig


@dataclasses.dataclass(frozen=True)
class SmallModel:
    files: Callable[[], dict[str, bytes]]
    warm_start: Callable[[dict[str, bytes], int, DeviceConfig], Params]


_GENERATED: dict[str, Callable[[], tuple[list[Task], list[Task]]]] = {
    "default": repair_tasks,
    "tiny": arithmetic_tasks,
    "long": log_tasks,
}
MODELS = {
    "tiny": SmallModel(tiny.model_files, tiny.warm_start),
    "long": SmallModel(long.model_files, long.warm_start),
}


def preset_tasks(preset: str, sandbox: SandboxConfig, *, held_out: bool) -> list[Task]:
    if preset == "repo":
        return repo.package_tasks(repo.HELD_OUT if held_out else repo.TRAINING, sandbox)
    return _GENERATED[preset]()[held_out]


def environment(config: RunConfig) -> type[Environment]:
    if config.preset == "long" and not (config.tasks or config.plugin):
        return long.LogReader
    return environment_for(config.plugin, config.agent)
