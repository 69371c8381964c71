"""Assembles the two roles from a stored run. They are handed the store, and never each other."""

import asyncio
import importlib.metadata
import os
import threading

import jax

from swe17_jax.agent.episode import Agent, AgentConfig
from swe17_jax.engine.jax_engine import EngineConfig, JaxEngine
from swe17_jax.model.hub import config_of
from swe17_jax.model.transformer import compute_dtype
from swe17_jax.protocols import Engine, Store
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.rollout.grader import Grader
from swe17_jax.rollout.host import Assignment, Host
from swe17_jax.run.config import DeviceConfig
from swe17_jax.run.stored import StoredRun, shared_settings
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sharding import make_mesh
from swe17_jax.tokenizer import Tokenizer
from swe17_jax.train.learner import Learner
from swe17_jax.train.loop import Plan, Trainer
from swe17_jax.train.step import rl_loss

_DECIDE_A_STEP = ("sampling.", "loss.", "optimizer.")


def make_trainer(store: Store, run: StoredRun, stop: threading.Event) -> Trainer:
    config, model = run.config, config_of(run.files)
    mesh, dtype = make_mesh(config.devices.model_parallel), compute_dtype(config.devices.dtype)
    # In lockstep the engine's shapes decide the bits of the groups, too.
    deciding = (*_DECIDE_A_STEP, "engine.") if config.lockstep else _DECIDE_A_STEP
    settings = {
        **{name: value for name, value in shared_settings(config).items() if name.startswith(deciding)},
        **{name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax")},
        "dtype": dtype.name,
        "mesh": list(mesh.devices.shape),
        "device": jax.devices()[0].device_kind,
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
    }
    plan = Plan(
        steps=config.steps,
        lockstep=config.lockstep,
        train=config.train,
        sync=config.sync,
        sampling=config.sampling,
        loss=config.loss,
        vocab_size=model.vocab_size,
        context=run.limits.context,
        settings=settings,
    )
    learner = Learner(
        config.optimizer, model, rl_loss(config.sampling, config.loss), plan.context, dtype, mesh
    )
    return Trainer(store, plan, learner, stop)


def make_player(
    files: dict[str, bytes],
    limits: AgentConfig,
    sampling: SamplingConfig,
    engine_config: EngineConfig,
    sandbox: SandboxConfig,
    devices: DeviceConfig,
) -> tuple[Engine, Agent]:
    mesh, dtype = make_mesh(devices.model_parallel), compute_dtype(devices.dtype)
    engine = JaxEngine(engine_config, config_of(files), sampling, limits.context, dtype, mesh)
    return engine, Agent(limits, Tokenizer(files), engine, Grader(sandbox))


def serve_rollouts(store: Store, run: StoredRun, stop: threading.Event) -> None:
    config = run.config
    assignment = Assignment(
        steps=config.steps,
        seed=config.seed,
        lockstep=config.lockstep,
        slots=config.engine.slots,
        rollout=config.rollout,
        sync=config.sync,
        tasks=run.tasks,
        eval_tasks=run.eval_tasks,
    )
    player = make_player(
        run.files, run.limits, config.sampling, config.engine, config.sandbox, config.devices
    )
    asyncio.run(Host(store, assignment, *player).serve(stop))
