"""A run's config, and its presets."""

import dataclasses
import math
import os
from typing import Any, TypeVar

from swe17_jax.agent.config import AgentConfig
from swe17_jax.distributed.processes import WorldConfig
from swe17_jax.distributed.profiling import ProfileConfig
from swe17_jax.engine.config import EngineConfig
from swe17_jax.errors import require
from swe17_jax.options import Scope, flatten, option, override, section
from swe17_jax.recipe.length_penalty import LengthConfig
from swe17_jax.recipe.objective import LossConfig
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.rollout.play import RolloutConfig
from swe17_jax.run.devices import DeviceConfig
from swe17_jax.run.plugin import OBJECTIVE_HELP, PLUGIN_HELP
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sync.config import SyncConfig
from swe17_jax.train.learner import OptimizerConfig
from swe17_jax.train.plan import TrainConfig

T = TypeVar("T")

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "tiny": {
        "model": "",
        "steps": 30,
        "optimizer.learning_rate": 1e-3,
    },
    "long": {
        "model": "",
        "steps": 50,
        "optimizer.learning_rate": 1e-3,
        "train.groups_per_step": 16,
        "rollout.eval_every": 25,
        "rollout.eval_samples": 2,
        "length.penalty": "alternating",
        "agent.max_turns": 10,
        "agent.context": 88,
        "agent.max_tokens": 10,
        "agent.observation_tokens": 6,
        "agent.summary_tokens": 5,
    },
    "repo": {
        "steps": 16,
        "warm_start.tasks": 40,
        "train.checkpoint_every": 5,
        "rollout.group_size": 4,
        "rollout.eval_every": 0,
        "rollout.eval_samples": 2,
        "engine.slots": 32,
        "length.penalty": "alternating",
        "length.kept_reward": 0.8,
        "length.second_cost": 0.0,  # on two cores, that time is mostly the wait for one
        "agent.tools": "functions",
        "agent.system": "You fix bugs.",
        "agent.max_turns": 6,
        "agent.context": 672,
        "agent.max_tokens": 80,
        "agent.observation_tokens": 80,
        "agent.summary_tokens": 32,
    },
}
PRETRAINED_PRESETS = ("default", "repo")
PRESET_HELP = "The agent plays as it does in this preset of `run`."
MISTAKE_RATE = 0.4
MISTAKE_HELP = "With the function tools, the share of demonstrations that first make a wrong edit."


@dataclasses.dataclass(frozen=True)
class WarmStartConfig:
    tasks: int = option(0, "Before RL, fine-tune on a script's demonstrations of this many training tasks.")
    mistake_rate: float = option(MISTAKE_RATE, MISTAKE_HELP)
    learning_rate: float = option(3e-4, "AdamW's peak rate, over one pass.")
    batch_size: int = option(4, "Sequences in each step.")

    def __post_init__(self) -> None:
        require(self.tasks >= 0, "warm_start.tasks must be at least 0")
        require(0 <= self.mistake_rate <= 1, "warm_start.mistake_rate must be from 0 to 1")
        require(0 <= self.learning_rate < math.inf, "warm_start.learning_rate must be 0 or more, and finite")
        require(self.batch_size >= 1, "warm_start.batch_size must be at least 1")


@dataclasses.dataclass(frozen=True)
class RunConfig:
    preset: str = option(
        "default", "Sets the other defaults, and the built-in tasks.", choices=tuple(PRESETS)
    )
    run_dir: str = option(
        "runs/default",
        "A folder or gs://bucket/prefix. If it holds a run, that is resumed.",
        scope=Scope.LOCAL,
    )
    model: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A hub id or a folder. Empty in the tiny and long presets, which make their own.",
    )
    tasks: str = option("", "A task file to train on. Empty: the preset's tasks.", scope=Scope.CHANGEABLE)
    eval_tasks: str = option(
        "", "A held-out task file. Empty: a fifth of --tasks, or the preset's.", scope=Scope.CHANGEABLE
    )
    steps: int = option(20, "Optimizer steps. Raising it extends a run.", scope=Scope.CHANGEABLE)
    seed: int = option(0, "Seeds the warm start and evaluations; with --lockstep, training too.")
    lockstep: bool = option(False, "Trainer and rollouts take turns, so that the seed fixes the result.")
    plugin: str = option("", PLUGIN_HELP, scope=Scope.LOCAL)
    plugin_changed: bool = option(
        False, "Resume although the plug-in's code has been edited.", scope=Scope.LOCAL
    )
    objective: str = option("", OBJECTIVE_HELP, scope=Scope.LOCAL)
    warm_start: WarmStartConfig = section(WarmStartConfig)
    sampling: SamplingConfig = section(SamplingConfig)
    loss: LossConfig = section(LossConfig)
    length: LengthConfig = section(LengthConfig)
    optimizer: OptimizerConfig = section(OptimizerConfig)
    train: TrainConfig = section(TrainConfig)
    sync: SyncConfig = section(SyncConfig)
    rollout: RolloutConfig = section(RolloutConfig)
    agent: AgentConfig = section(AgentConfig)
    engine: EngineConfig = section(EngineConfig)
    sandbox: SandboxConfig = section(SandboxConfig, scope=Scope.LOCAL)
    devices: DeviceConfig = section(DeviceConfig)
    world: WorldConfig = section(WorldConfig, scope=Scope.LOCAL)
    profile: ProfileConfig = section(ProfileConfig, scope=Scope.LOCAL)

    def __post_init__(self) -> None:
        require(self.model or self.preset in ("tiny", "long"), "--model is empty")
        require(self.model or not self.warm_start.tasks, "--warm_start.tasks needs a --model to start from")
        require(self.steps >= 0 and self.seed >= 0, "steps and seed must be at least 0")
        behind = self.sync.publish_every - 1 + (self.train.lockstep_lag if self.lockstep else 0)
        require(
            self.train.max_staleness >= behind,
            f"train.max_staleness is {self.train.max_staleness}, but sync.publish_every and any lockstep lag "
            f"leave the rollouts up to {behind} steps behind, so the trainer would wait for ever",
        )


def with_preset(config: T, given: dict[str, Any]) -> T:
    """Another command's config, with the agent and the engine of the preset among the flags given."""
    settings, own = PRESETS.get(given.get("preset", ""), {}), flatten(config)
    return override(
        config, {k: v for k, v in settings.items() if k.startswith(("agent.", "engine.")) and k in own}
    )


def preset(name: str = "default", **settings: Any) -> RunConfig:
    """A preset with some settings changed. They are named as the flags are: `**{"sampling.top_p": 1}`."""
    require(name in PRESETS, f"unknown preset {name!r}; there are: {', '.join(PRESETS)}")
    settings = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in settings.items()}
    return override(RunConfig(), {"preset": name, "run_dir": f"runs/{name}", **PRESETS[name], **settings})
