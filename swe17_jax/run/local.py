"""The trainer, alone or with a rollout host in a thread beside it: an accelerator belongs to one process."""

import asyncio
import shlex
import threading
from collections.abc import Callable

from swe17_jax.config import RunConfig
from swe17_jax.distributed import world
from swe17_jax.distributed.profiling import Profiler
from swe17_jax.errors import require
from swe17_jax.progress import say
from swe17_jax.report.metrics import Row, read_metrics
from swe17_jax.report.monitor import Monitor
from swe17_jax.run.devices import check_devices
from swe17_jax.run.opening import create_or_open
from swe17_jax.run.roles import make_host, make_trainer, polling
from swe17_jax.run.threads import supervise
from swe17_jax.sandbox import check_sandbox
from swe17_jax.store.backends import open_store
from swe17_jax.store.versions import History, is_done


def run(config: RunConfig, *, watch: Callable[[list[Row]], object] | None = None) -> list[Row]:
    """Trains until the last step is published and evaluated, and returns the metrics, a row a step.

    If the run exists it is resumed. KeyboardInterrupt finishes the step under way and saves a checkpoint.
    `watch` is given all the rows so far, in this thread, whenever there is news.
    """
    require(not config.world.coordinator, "`swe17 run` is one process; on a pod, use `train` and `rollout`")
    check_sandbox(config.sandbox)
    return _drive(config, with_host=True, watch=watch)


def train(config: RunConfig) -> list[Row]:
    """As `run`, with the groups and evaluations left to hosts that are started apart."""
    return _drive(config, with_host=False)


def _drive(
    config: RunConfig, with_host: bool, watch: Callable[[list[Row]], object] | None = None
) -> list[Row]:
    store = open_store(config.run_dir)
    check_devices(config.devices)
    profiler = Profiler(config.profile)
    stored, initial_params = create_or_open(store, config)
    if world.from_leader(lambda: is_done(store, config.steps, History(store).refresh()), bool):
        say(f"The run in {config.run_dir} has finished its {config.steps} steps; raise --steps to extend it")
        return read_metrics(store)

    say(f"{config.run_dir}: {len(stored.tasks)} training and {len(stored.eval_tasks)} held-out tasks")
    stop = threading.Event()
    if with_host:
        stored.chat()  # refuses a missing plug-in before the trainer claims the run
    trainer = make_trainer(store, stored, stop)
    trainer.restore(initial_params)
    roles = [lambda: trainer.train(profiler.at)]
    if with_host:
        roles.append(lambda: asyncio.run(make_host(store, stored).serve(stop)))
    else:
        say(f"Ready for hosts: swe17 rollout --run_dir={shlex.quote(config.run_dir)}")
    farewell = "Stopping: finishing the step under way and saving a checkpoint. Interrupt again to skip that"
    with profiler, Monitor(store, config.steps, watch) as monitor:
        supervise(roles, monitor.refresh, max(polling(config).poll_s, 0.25), stop, farewell)
    return monitor.rows
