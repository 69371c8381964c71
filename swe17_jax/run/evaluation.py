"""Evaluates a model, or a run's published version, with the engine and agent that train it."""

import asyncio
import dataclasses
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from swe17_jax.agent import Environment
from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.limits import fit
from swe17_jax.engine.jax_engine import EngineConfig
from swe17_jax.errors import require
from swe17_jax.model import hub
from swe17_jax.options import option, override
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.report.scores import summarise
from swe17_jax.rollout.play import evaluate
from swe17_jax.run.config import DeviceConfig
from swe17_jax.run.plugin import PLUGIN_HELP, load_plugin
from swe17_jax.run.published import LATEST, fetch_version
from swe17_jax.run.roles import make_player
from swe17_jax.run.stored import read_stored
from swe17_jax.run.stores import open_store
from swe17_jax.sandbox import SandboxConfig, check_sandbox
from swe17_jax.store.results import Evaluation
from swe17_jax.sync.subscriber import Subscriber
from swe17_jax.tasks.builtin import repair_tasks
from swe17_jax.tasks.files import load_tasks
from swe17_jax.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    model: str = option("", "A hub id or a folder. Give this or --run_dir.")
    run_dir: str = option("", "A run's folder or gs:// address. Its sampling settings become the defaults.")
    version: int = option(LATEST, "With --run_dir, the published version. -1 is the latest.")
    tasks: str = option("", "A task file. Empty: the run's held-out tasks, or the built-in ones.")
    samples: int = option(4, "Episodes of each task.")
    seed: int = option(0, "Seeds the sampling.")
    plugin: str = option("", PLUGIN_HELP)
    json: bool = option(False, "Print one JSON object.")
    sampling: SamplingConfig = dataclasses.field(default_factory=SamplingConfig)
    agent: AgentConfig = dataclasses.field(default_factory=AgentConfig)
    engine: EngineConfig = dataclasses.field(default_factory=EngineConfig)
    sandbox: SandboxConfig = dataclasses.field(default_factory=SandboxConfig)
    devices: DeviceConfig = dataclasses.field(default_factory=DeviceConfig)


def evaluate_model(config: EvalConfig) -> dict[str, Any]:
    require(bool(config.model) != bool(config.run_dir), "give either --model or --run_dir")
    require(config.run_dir or config.version == LATEST, "--version needs --run_dir")
    require(config.samples >= 1, "--samples must be at least 1")
    tasks = load_tasks(config.tasks) if config.tasks else None
    check_sandbox(config.sandbox)
    if config.run_dir:
        store = open_store(config.run_dir)
        run = read_stored(store, config.run_dir)
        files, tasks = run.files, tasks or run.eval_tasks
        kind = (
            dataclasses.replace(run, config=override(run.config, {"plugin": config.plugin}))
            .chat()
            .environment
        )
    else:
        files, tasks = hub.read_files(config.model), tasks or repair_tasks()[1]
        kind = load_plugin(config.plugin) if config.plugin else Environment
    model, chat = hub.config_of(files), Chat(Tokenizer(files), kind, config.agent.max_turns == 1)
    if config.run_dir and tasks == run.eval_tasks and config.agent == run.config.agent and not config.plugin:
        limits = run.limits  # which were fitted to its training tasks too
    else:
        limits = fit(config.agent, chat, tasks, model.max_positions)
    slots = min(config.engine.slots, len(tasks) * config.samples)
    engine_config = dataclasses.replace(config.engine, slots=slots)
    engine, agent = make_player(
        files, chat, limits, config.samples, config.sampling, engine_config, config.sandbox, config.devices
    )

    weights: dict[str, np.ndarray]
    if config.run_dir:
        subscriber = Subscriber(store)
        manifest = fetch_version(subscriber, config.version)
        weights, version, step = subscriber.weights, manifest.version, manifest.step
    else:
        weights, version, step = flatten_dict(hub.fetch_params(config.model, model), sep="/"), 0, 0

    async def play() -> Evaluation:
        await engine.update(weights, version)
        return await evaluate(
            agent, tasks, samples=config.samples, seed=config.seed, slots=slots, version=version, step=step
        )

    facts = {"tasks": len(tasks), "samples": config.samples, "max_tokens": limits.max_tokens}
    return facts | summarise(asyncio.run(play()))
