"""`swe17 serve`: a model, or a run as it trains, behind OpenAI's and Anthropic's APIs."""

import asyncio
import dataclasses
import os
from typing import Any

from flax.traverse_util import flatten_dict

from swe17_jax.commands.flags import parse
from swe17_jax.config import RunConfig
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native.engine import JaxEngine
from swe17_jax.errors import require
from swe17_jax.model.config import LoraConfig
from swe17_jax.model.hf import hub
from swe17_jax.model.transformer import compute_dtype
from swe17_jax.options import option, override, section
from swe17_jax.progress import say
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.run.devices import check_devices
from swe17_jax.run.engine_layout import lay_out_engine
from swe17_jax.run.load import read_model_files, stored_config
from swe17_jax.run.published import LATEST, VERSION_HELP, fetch_version, read_version
from swe17_jax.run.roles import poll_interval
from swe17_jax.serve.following import RunFollower
from swe17_jax.serve.responder import ChatConfig, StatelessResponder
from swe17_jax.serve.server import KEY_VARIABLE, listen, serve
from swe17_jax.store.backends import open_store
from swe17_jax.store.results import read_run
from swe17_jax.sync.base import read_base
from swe17_jax.sync.parts import host_memory
from swe17_jax.sync.subscriber import Subscriber
from swe17_jax.tokenizer.text import Tokenizer

_DEFAULT_CONTEXT = 32768


@dataclasses.dataclass(frozen=True)
class ServeConfig:
    """The flags of `swe17 serve`."""

    model: str = option("", "A hub id or a folder. Give this or --run_dir.")
    run_dir: str = option("", "A run's folder or gs:// address. Its sampling settings become the defaults.")
    version: str = option("latest", f"With --run_dir: {VERSION_HELP} Only latest follows the run.")
    host: str = option(
        "127.0.0.1", f"The address to listen on. Any but loopback needs a key in {KEY_VARIABLE}."
    )
    port: int = option(8000, "The port to listen on. 0: any that is free.")
    sampling: SamplingConfig = section(SamplingConfig)
    agent: ChatConfig = section(ChatConfig)
    engine: EngineConfig = section(EngineConfig)
    devices: DeviceConfig = section(DeviceConfig)

    def __post_init__(self) -> None:
        require(0 <= self.port <= 65535, f"--port is {self.port}, not from 0 to 65535")
        require(self.engine.kind == "jax", "serve runs our own engine; a vLLM server has these APIs itself")


async def run_server(config: ServeConfig) -> None:
    """Prints its address once it is ready, and serves until it is interrupted."""
    require(bool(config.model) != bool(config.run_dir), "give either --model or --run_dir")
    require(config.run_dir or config.version == "latest", "--version needs --run_dir")
    key = os.environ.get(KEY_VARIABLE, "").strip()
    with listen(config.host, config.port, key) as listener:
        check_devices(config.devices)
        store = open_store(config.run_dir) if config.run_dir else None
        if store:
            record = read_run(store)
            files, lora = read_model_files(store, record), stored_config(record, config.run_dir).lora
        else:
            files, lora = hub.read_files(config.model), LoraConfig()
        model, tokenizer = hub.config_of(files).with_lora(lora), Tokenizer(files)
        context = config.agent.context or min(model.max_positions, _DEFAULT_CONTEXT)
        require(context <= model.max_positions, f"--agent.context is past the model's {model.max_positions}")
        dtype = compute_dtype(config.devices.dtype)
        # A whole context for each slot is far more than a CPU's memory, and than most clients use.
        settings, mesh = lay_out_engine(
            config.engine, model, context, dtype, config.devices, host_memory() // 5
        )
        engine = JaxEngine(settings, model, config.sampling, context, dtype, mesh, serving=True)

        say("Loading the weights, and compiling")
        follower = None
        if store is None:
            await engine.update(flatten_dict(hub.fetch_params(config.model, model), sep="/"), 0)
        elif (version := read_version(store, config.version)) != LATEST:
            fetch_version(subscriber := Subscriber(store), version)
            await engine.update(read_base(store) | subscriber.weights, version)
        else:
            follower = RunFollower(store, engine, poll_interval(RunConfig(run_dir=config.run_dir)))
            await follower.begin()

        chat = dataclasses.replace(config.agent, context=context)
        responder = StatelessResponder(engine, tokenizer, chat, config.sampling)
        await serve(listener, responder, config.model or config.run_dir, key, follower)


def _defaults(given: dict[str, Any]) -> ServeConfig:
    if not given.get("run_dir"):
        return ServeConfig()
    run = stored_config(read_run(open_store(given["run_dir"])), given["run_dir"])
    own = {"sampling": run.sampling, "agent.system": run.agent.system, "agent.thinking": run.agent.thinking}
    return override(ServeConfig(), own)


def main(title: str, argv: list[str]) -> None:
    """Runs the command."""
    config = parse(title, argv, ServeConfig(), _defaults)
    asyncio.run(run_server(config))
    raise KeyboardInterrupt  # nothing else ends it
