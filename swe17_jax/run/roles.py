"""Assembles the two roles from a stored run. They are handed the store, and never each other."""

import dataclasses
import functools
import importlib.metadata
import os
import threading

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.episode import Agent
from swe17_jax.agent.limits import fit
from swe17_jax.config import RunConfig
from swe17_jax.distributed import world
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native.engine import JaxEngine
from swe17_jax.engine.vllm.engine import VllmEngine
from swe17_jax.errors import require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.hf.hub import config_of
from swe17_jax.model.transformer import compute_dtype
from swe17_jax.progress import say
from swe17_jax.protocols import Engine, Store
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.rollout.grader import Grader
from swe17_jax.rollout.host import Assignment, Host
from swe17_jax.rollout.play import groups_in_flight
from swe17_jax.rollout.soundness import Soundness
from swe17_jax.run.devices import mesh_for
from swe17_jax.run.plugin import load_objective
from swe17_jax.run.stored import StoredRun, check_objective, check_plugin, shared_settings
from swe17_jax.sandbox import SandboxConfig, open_sandbox, usable_cores
from swe17_jax.store.backends import is_bucket
from swe17_jax.sync.cache import Cache
from swe17_jax.sync.config import SyncConfig
from swe17_jax.train.gradient import replays, rl_loss
from swe17_jax.train.learner import Learner
from swe17_jax.train.loop import Trainer
from swe17_jax.train.plan import Plan

_DECIDE_A_STEP = ("sampling.", "loss.", "optimizer.")
_MOST_KEPT = 64  # rows have room for every set to reach the cap, unless the cap is above this


def polling(config: RunConfig) -> SyncConfig:
    """With the interval that suits the store, unless one is given."""
    suited = min(1.0 if is_bucket(config.run_dir) else 0.03, config.sync.silence_s / 4)
    return dataclasses.replace(config.sync, poll_s=config.sync.poll_s or suited)


def make_trainer(store: Store, run: StoredRun, stop: threading.Event) -> Trainer:
    return Trainer(store, *make_learner(run, mesh_for(config_of(run.files), run.config.devices)), stop)


def rl_learner(
    config: RunConfig, model: ModelConfig, context: int, dtype: DTypeLike, mesh: Mesh, kept: int = 0
) -> Learner:
    loss = rl_loss(config.sampling, load_objective(config.objective, config.loss))
    kept = kept or (min(config.sampling.max_kept, _MOST_KEPT) if replays(config.sampling, config.loss) else 1)
    return Learner(
        config.optimizer,
        model,
        loss,
        context,
        dtype,
        mesh,
        replay_routing=config.loss.replay_routing,
        kept_per_token=kept,
    )


def parking_rows(slots: int, group_size: int, max_turns: int) -> int:
    """Every episode in flight has a row of the cache, whether it is decoding or waiting for a tool."""
    return groups_in_flight(slots, group_size) * group_size - slots if max_turns > 1 else 0


def make_learner(run: StoredRun, mesh: Mesh) -> tuple[Plan, Learner]:
    config, model, dtype = run.config, config_of(run.files), compute_dtype(run.config.devices.dtype)
    # In lockstep the engine's shapes decide the bits of the groups, too.
    deciding = (*_DECIDE_A_STEP, "engine.") if config.lockstep else _DECIDE_A_STEP
    settings = {
        **{name: value for name, value in shared_settings(config).items() if name.startswith(deciding)},
        **{name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax")},
        "dtype": dtype.name,
        "mesh": list(mesh.devices.shape),
        "processes": world.size(),
        "device": jax.devices()[0].device_kind,
        **{name: os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")},
        # XLA splits some sums among a CPU's threads.
        **({"cores": usable_cores()} if jax.default_backend() == "cpu" else {}),
        **(
            {"runtime": mesh.devices.flat[0].client.platform_version}
            if jax.default_backend() != "cpu"
            else {}
        ),
    }
    plan = Plan(
        steps=config.steps,
        eval_every=config.rollout.eval_every,
        lockstep=config.lockstep,
        train=config.train,
        sync=polling(config),
        sampling=config.sampling,
        objective=check_objective(run.fingerprints, config),
        vocab_size=model.vocab_size,
        context=run.limits.context,
        settings=settings,
        length=dataclasses.replace(config.length, second_cost=0.0) if config.lockstep else config.length,
        run=run.id,
        experts=model.experts.count if model.experts else 0,
        routing_shape=model.routing_shape,
    )
    return plan, rl_learner(config, model, plan.context, dtype, mesh)


def make_player(
    files: dict[str, bytes],
    chat: Chat,
    limits: AgentConfig,
    group_size: int,
    sampling: SamplingConfig,
    engine_config: EngineConfig,
    sandbox: SandboxConfig,
    devices: DeviceConfig,
    store: Store | None = None,
) -> tuple[Engine, Agent]:
    """Servers are brought to a run's versions only if its `store` is given."""
    model, dtype = config_of(files), compute_dtype(devices.dtype)
    parking = parking_rows(engine_config.slots, group_size, limits.max_turns)
    engine: Engine
    if engine_config.kind == "vllm":
        require(world.size() == 1, "a host that drives servers is one process")
        engine = VllmEngine(engine_config, model, chat.tokenizer, sampling, limits.context, store)
    else:
        engine = JaxEngine(
            engine_config, model, sampling, limits.context, dtype, mesh_for(model, devices), parking
        )
    return engine, Agent(limits, chat, engine, functools.partial(open_sandbox, sandbox), Grader(sandbox))


def make_host(store: Store, run: StoredRun, cache: Cache | None = None) -> Host:
    config = run.config
    assignment = Assignment(
        seed=config.seed,
        lockstep=config.lockstep,
        slots=config.engine.slots,
        rollout=config.rollout,
        sync=polling(config),
        tasks=run.tasks,
        eval_tasks=run.eval_tasks,
        length_penalty=config.length.penalty != "off",
        is_sound=Soundness(config.sandbox, len(run.tasks)) if config.tasks else None,
    )
    chat = run.chat()
    check_plugin(run.fingerprints, config)
    if not chat.has_tools and chat.environment.tools != tuple(chat.tools):
        say("Warning: with --agent.max_turns=1 the model is offered none of the plug-in's tools")
    if config.plugin and chat.has_tools:  # the trainer may have measured the prompts without it
        fit(run.limits, chat, run.tasks + run.eval_tasks, config_of(run.files).max_positions)
    player = make_player(
        run.files,
        chat,
        run.limits,
        config.rollout.group_size,
        config.sampling,
        config.engine,
        config.sandbox,
        config.devices,
        store,
    )
    return Host(store, assignment, *player, cache)
