"""`swe17 rollout`: a rollout host as a process of its own."""

import asyncio
import dataclasses
import threading
import time

from swe17_jax.commands.flags import parse
from swe17_jax.config import HARNESS_HELP, PLUGIN_HELP
from swe17_jax.distributed.config import DeviceConfig, WorldConfig
from swe17_jax.distributed.operations import follow
from swe17_jax.distributed.processes import joined
from swe17_jax.distributed.profiling import ProfileConfig, Profiler
from swe17_jax.engine.config import EngineConfig
from swe17_jax.errors import require
from swe17_jax.options import option, override, section
from swe17_jax.presets import PRESETS
from swe17_jax.progress import bar, say
from swe17_jax.protocols import Store
from swe17_jax.run.devices import check_devices
from swe17_jax.run.load import read_stored, stored_config
from swe17_jax.run.plugin import load_plugin
from swe17_jax.run.roles import has_finished, make_host
from swe17_jax.run.threads import supervise
from swe17_jax.sandbox import SandboxConfig, check_sandbox
from swe17_jax.store import documents, layout
from swe17_jax.store.backends import RUN_DIR_HELP, open_store
from swe17_jax.store.results import RunRecord
from swe17_jax.sync.cache import Cache

_REMIND_S = 60


@dataclasses.dataclass(frozen=True)
class HostConfig:
    """The flags of `swe17 rollout`: what belongs to this machine. The rest is read from the run."""

    run_dir: str = option("", RUN_DIR_HELP)
    cache_dir: str = option("", "A folder that nearby hosts share, so that one of them downloads each delta.")
    cache_gb: float = option(50.0, "The cache's oldest entries are deleted beyond this size.")
    plugin: str = option("", PLUGIN_HELP)
    harness: str = option("", HARNESS_HELP)
    poll_s: float = option(0.0, "Seconds between looks at the store. 0: 0.03 for a folder, 1 for a bucket.")
    engine: EngineConfig = section(EngineConfig)
    sandbox: SandboxConfig = section(SandboxConfig)
    devices: DeviceConfig = section(DeviceConfig)
    world: WorldConfig = section(WorldConfig)
    profile: ProfileConfig = section(ProfileConfig)

    def __post_init__(self) -> None:
        require(self.cache_gb > 0, "cache_gb must be above 0")
        require(self.poll_s >= 0, "poll_s must be at least 0")


def await_run(config: HostConfig) -> HostConfig:
    """Checks this machine, waits for the run, and returns the defaults that the run sets."""
    store = open_store(config.run_dir)
    check_sandbox(config.sandbox)
    check_devices(config.devices)
    _open_cache(config)
    if config.plugin:
        load_plugin(config.plugin)
    run = stored_config(_await_record(store), config.run_dir)
    return HostConfig(engine=run.engine, devices=DeviceConfig(run.devices.dtype))


def rollout(config: HostConfig) -> None:
    """Plays for a run that exists, until it is done."""
    store, stop = open_store(config.run_dir), threading.Event()
    run = read_stored(store, config.run_dir)
    if has_finished(store, run.config.steps):
        say(f"The run in {config.run_dir} has finished its {run.config.steps} steps")
        return
    own = {
        "engine": config.engine,
        "sandbox": config.sandbox,
        "devices": config.devices,
        "plugin": config.plugin,
        "harness": config.harness,
    }
    run = dataclasses.replace(run, config=override(run.config, own | {"sync.poll_s": config.poll_s}))
    host = make_host(store, run, PRESETS[run.config.preset], _open_cache(config))
    follow()
    with (
        Profiler(config.profile) as profiler,
        bar(
            f"Host {host.name}", run.config.steps, bar_format="{desc}: step {n}{postfix}", miniters=0
        ) as line,
    ):

        def show() -> None:
            status = host.status()
            profiler.at(0 if status.step is None else status.step + 1)  # the step that it plays for
            line.set_postfix_str(f"{status.tokens_per_s:.0f} tokens/s, {status.activity}", refresh=False)
            line.update((status.step or 0) - line.n)

        supervise([lambda: asyncio.run(host.serve(stop))], show, 0.25, stop, "Leaving the run")


def _open_cache(config: HostConfig) -> Cache | None:
    return Cache(config.cache_dir, config.cache_gb * 1e9) if config.cache_dir else None


def _await_record(store: Store) -> RunRecord:
    waited = 0
    while (record := documents.read(store, layout.RUN, RunRecord)) is None:
        if waited % _REMIND_S == 0:
            say(f"Waiting for a trainer to start a run in {store.url('')}")
        time.sleep(1)
        waited += 1
    return record


def main(title: str, argv: list[str]) -> None:
    """Runs the command."""
    title += " --engine.slots, --engine.steps_per_call and --devices.dtype default to the run's."
    # Bad flags are refused before the wait; after it, they are laid over the run's defaults.
    config = parse(title, argv, HostConfig())
    with joined(config.world):
        rollout(parse(title, argv, await_run(config)))
