"""A run's settings. Both roles read the same `RunConfig`, and each setting in it is a flag."""

import dataclasses
import math
from collections.abc import Container

from swe17_jax.agent.config import AgentConfig
from swe17_jax.distributed.config import DeviceConfig, WorldConfig
from swe17_jax.distributed.profiling import ProfileConfig
from swe17_jax.engine.config import EngineConfig
from swe17_jax.errors import require
from swe17_jax.model.config import LoraConfig
from swe17_jax.options import Scope, option, section
from swe17_jax.recipe.length_penalty import LengthConfig
from swe17_jax.recipe.objective import LossConfig
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sync.config import SyncConfig

PRESET_NAMES = ("default", "tiny", "long", "repo")
PRETRAINED_PRESETS = ("default", "repo")
PRESET_HELP = "The agent plays as it does in this preset of `run`."
LORA_RATE = 10  # an adapter's step reaches the weights through A or B, which are small
MISTAKE_RATE = 0.4
MISTAKE_HELP = "With the function tools, the share of demonstrations that first make a wrong edit."


PLUGIN_HELP = "Your own tools and reward: an Environment subclass, as FILE.py:CLASS or MODULE:CLASS."
HARNESS_HELP = "A shell command that plays each episode in the sandbox, in place of our own agent."
OBJECTIVE_HELP = "Your own advantage or loss: an Objective subclass, as FILE.py:CLASS or MODULE:CLASS."


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, and how a step's gradient is computed."""

    name: str = option("muon", "Muon for the matrices, or AdamW for everything.", choices=("muon", "adamw"))
    learning_rate: float = option(
        8e-5,
        f"Muon's update is scaled to the usual size of AdamW's. LoRA: up to {LORA_RATE} times this.",
    )
    schedule: str = option(
        "constant",
        "How the rate falls between the warm-up and --steps.",
        choices=("constant", "linear", "cosine"),
    )
    warmup_steps: int = option(0, "Steps over which the rate first rises. -1: a twentieth of --steps.")
    decay_to: float = option(0.0, "The share of the rate at which a falling schedule ends.")
    momentum: float = option(0.95, "Muon's Nesterov momentum.")
    weight_decay: float = option(0.0, "Decoupled weight decay.")
    max_grad_norm: float = option(1.0, "The gradient is scaled down to at most this norm.")
    microbatch_tokens: int = option(
        512, "Tokens per device in one pass; gradients accumulate over passes.", scope=Scope.CHANGEABLE
    )
    remat: str = option(
        "auto",
        "Recompute each layer in the backward pass: less memory, a third more work. auto: unless on a CPU.",
        choices=("auto", "on", "off"),
        scope=Scope.CHANGEABLE,
    )
    qk_clip: float = option(
        0.0, "Shrink a head's queries and keys if its logits pass this. Kimi used 100. 0: off."
    )

    def __post_init__(self) -> None:
        for name in ("learning_rate", "weight_decay", "qk_clip"):
            require(0 <= getattr(self, name) < math.inf, f"optimizer.{name} must be 0 or more, and finite")
        require(self.warmup_steps >= -1, "optimizer.warmup_steps must be at least 0, or -1")
        require(0 <= self.decay_to <= 1, "optimizer.decay_to must be from 0 to 1")
        require(0 <= self.momentum < 1, "optimizer.momentum must be at least 0 and below 1")
        require(self.max_grad_norm > 0, "optimizer.max_grad_norm must be above 0")
        require(self.microbatch_tokens >= 1, "optimizer.microbatch_tokens must be at least 1")

    def for_sft(self) -> "OptimizerConfig":
        """A copy with the usual schedule of supervised training."""
        return dataclasses.replace(self, schedule="cosine", warmup_steps=-1, decay_to=0.1)


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """Which groups the trainer takes for a step, and what it keeps."""

    groups_per_step: int = option(8, "Groups with signal in each optimizer step.")
    max_staleness: int = option(4, "A group whose oldest token is more optimizer steps behind is dropped.")
    lockstep_lag: int = option(0, "With --lockstep, how many steps the rollouts' weights are behind.")
    checkpoint_every: int = option(
        25, "Steps between checkpoints. The steps since one are redone on resume.", scope=Scope.CHANGEABLE
    )
    keep_checkpoints: int = option(
        2, "The latest checkpoints to keep, besides the first. 0 keeps all.", scope=Scope.CHANGEABLE
    )
    patience: int = option(
        256,
        "Give up after this many groups in a row that are invalid or have no signal.",
        scope=Scope.CHANGEABLE,
    )
    prune: bool = option(
        False,
        "Delete the first checkpoint, and the groups from before those that are kept. Replay starts there.",
        scope=Scope.CHANGEABLE,
    )

    def __post_init__(self) -> None:
        for name, least in [
            ("groups_per_step", 1),
            ("max_staleness", 0),
            ("lockstep_lag", 0),
            ("checkpoint_every", 1),
            ("keep_checkpoints", 0),
            ("patience", 1),
        ]:
            require(getattr(self, name) >= least, f"train.{name} must be at least {least}")


@dataclasses.dataclass(frozen=True)
class RolloutConfig:
    """What a rollout host plays, and how often it evaluates."""

    group_size: int = option(8, "G: episodes of one task that share a baseline.")
    eval_every: int = option(
        10,
        "Steps between evaluations on the held-out tasks. 0: only the first and last.",
        scope=Scope.CHANGEABLE,
    )
    eval_samples: int = option(4, "Episodes of each held-out task in an evaluation.")
    min_draw: float = option(
        0.1,
        "A task that keeps giving no signal is drawn less often, down to this share. 1: all alike.",
        scope=Scope.CHANGEABLE,
    )

    def __post_init__(self) -> None:
        require(self.group_size >= 2, "rollout.group_size must be at least 2, or no group has signal")
        require(self.eval_every >= 0, "rollout.eval_every must be at least 0")
        require(self.eval_samples >= 1, "rollout.eval_samples must be at least 1")
        require(0.001 <= self.min_draw <= 1, "rollout.min_draw must be from 0.001 to 1")


@dataclasses.dataclass(frozen=True)
class WarmStartConfig:
    """Supervised training before RL, on demonstrations that a script plays."""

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
    """Everything that `swe17 run` can be told. `swe17_jax.run.preset` makes one."""

    preset: str = option("default", "Sets the other defaults, and the built-in tasks.", choices=PRESET_NAMES)
    run_dir: str = option(
        "runs/default",
        "A folder or gs://bucket/prefix. If it holds a run, that is resumed.",
        scope=Scope.LOCAL,
    )
    model: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A hub id or a folder. Empty in the tiny and long presets, which make their own.",
    )
    fork: str = option(
        "",
        "Start from another run's checkpoint, as RUN or RUN@STEP. Flags default to its own.",
        scope=Scope.LOCAL,
    )
    tasks: str = option(
        "",
        "A task file to train on, or a mixture, as a.jsonl:3,b.jsonl:1. Empty: the preset's tasks.",
        scope=Scope.CHANGEABLE,
    )
    eval_tasks: str = option(
        "",
        "Held-out task files, with commas between. Empty: a fifth of each in --tasks, or the preset's.",
        scope=Scope.CHANGEABLE,
    )
    steps: int = option(20, "Optimizer steps. Raising it extends a run.", scope=Scope.CHANGEABLE)
    seed: int = option(0, "Seeds the warm start and evaluations; with --lockstep, training too.")
    lockstep: bool = option(False, "Trainer and rollouts take turns, so that the seed fixes the result.")
    plugin: str = option("", PLUGIN_HELP, scope=Scope.LOCAL)
    plugin_changed: bool = option(
        False, "Resume although the plug-in's code, or the --harness command, has changed.", scope=Scope.LOCAL
    )
    harness: str = option("", HARNESS_HELP, scope=Scope.LOCAL)
    objective: str = option("", OBJECTIVE_HELP, scope=Scope.LOCAL)
    wandb: str = option("", "Also log to this Weights & Biases project.", scope=Scope.LOCAL)
    warm_start: WarmStartConfig = section(WarmStartConfig)
    lora: LoraConfig = section(LoraConfig)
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

    def require_effect(self, names: Container[str]) -> None:
        """Refuses any of these settings that nothing would read, which would make two arms alike.

        A stored run may have such a setting and a fork may inherit one, so `__post_init__` cannot do this.
        """
        if "train.lockstep_lag" in names and self.train.lockstep_lag:
            require(self.lockstep, "--train.lockstep_lag needs --lockstep")
        if "optimizer.decay_to" in names and self.optimizer.decay_to:
            falls = self.optimizer.schedule != "constant"
            require(falls, "--optimizer.decay_to needs --optimizer.schedule=linear or cosine")
