"""Both roles on this machine: threads of one process, since an accelerator belongs to one process."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable

from swe17_jax.progress import say
from swe17_jax.report.metrics import Row, read_metrics
from swe17_jax.report.monitor import Monitor
from swe17_jax.report.status import read_status
from swe17_jax.run.config import RunConfig
from swe17_jax.run.roles import make_trainer, serve_rollouts
from swe17_jax.run.stored import create_or_open
from swe17_jax.run.stores import open_store
from swe17_jax.sandbox import check_sandbox
from swe17_jax.sharding import make_mesh


def run(config: RunConfig) -> list[Row]:
    """Trains until the last step is published and evaluated, and returns the metrics, a row a step.

    If the run exists it is resumed. KeyboardInterrupt finishes the step under way and saves a checkpoint.
    """
    store = open_store(config.run_dir)
    check_sandbox(config.sandbox)
    make_mesh(config.devices.model_parallel)  # refuses a bad one before a model is downloaded
    stored, initial_params = create_or_open(store, config)
    if read_status(store)["done"]:
        say(f"The run in {config.run_dir} has finished its {config.steps} steps; raise --steps to extend it")
        return read_metrics(store)

    say(f"{config.run_dir}: {len(stored.tasks)} training and {len(stored.eval_tasks)} held-out tasks")
    stop = threading.Event()
    trainer = make_trainer(store, stored, stop)
    trainer.restore(initial_params)
    with contextlib.closing(Monitor(store, config.steps)) as monitor:
        _side_by_side([trainer.train, lambda: serve_rollouts(store, stored, stop)], monitor.refresh, stop)
    return read_metrics(store)


def _side_by_side(roles: list[Callable[[], None]], watch: Callable[[], None], stop: threading.Event) -> None:
    """If a role fails, or this thread is interrupted, all are stopped before the exception goes on."""
    pool = concurrent.futures.ThreadPoolExecutor(len(roles))
    futures = [pool.submit(role) for role in roles]
    try:
        running = set(futures)
        while running:
            done, running = concurrent.futures.wait(running, timeout=0.25)
            for future in done:
                future.result()
            watch()
    except KeyboardInterrupt:
        say("Stopping: finishing the step under way and saving a checkpoint. Interrupt again to skip that")
        stop.set()
        for future in futures:
            future.result()
        raise
    except Exception:
        stop.set()
        concurrent.futures.wait(futures)
        raise
    finally:
        pool.shutdown(wait=False)
