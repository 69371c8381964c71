"""Starts and ends a role that spans processes. They stop together, and fail together."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import msgspec

from swe17_jax.caches import compiled_folder
from swe17_jax.distributed import world
from swe17_jax.distributed.config import WorldConfig
from swe17_jax.distributed.operations import follow
from swe17_jax.errors import InputError
from swe17_jax.progress import say

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_JOIN_S = 1800  # a pod's machines may start many minutes apart


@contextlib.contextmanager
def joined(config: WorldConfig) -> Iterator[None]:
    """Connects this process to the others of its role. When the block ends, all of them exit.

    Enter it in the main thread, before JAX is first used.
    """
    # Python's handlers would not run while the others are awaited, and a TPU's runtime installs its own.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in _SIGNALS}
    try:
        if config.coordinator:
            if os.environ.get("JAX_COMPILATION_CACHE_DIR") == str(compiled_folder()):
                # Only process 0 writes to a cache, so a machine's own would set the processes apart.
                jax.config.update("jax_compilation_cache_dir", None)
            _connect(config)
        jax.devices()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if world.size() == 1:
        yield
        return
    # Gloo, which links CPU processes, greets on descriptor 1. Results keep the real stdout to themselves.
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for number in _SIGNALS:
        signal.signal(number, _ask_to_stop)
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=_watch, daemon=True).start()
    try:
        yield
        follow()
    except KeyboardInterrupt:
        world.end(130, "interrupted. The same command resumes.")
    except Exception as error:
        world.fail(error)
    world.end(0)


def _connect(config: WorldConfig) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    given: dict[str, Any] = {}
    if config.coordinator != "auto":
        given = {
            "coordinator_address": config.coordinator,
            "num_processes": config.processes,
            "process_id": config.process,
            "cluster_detection_method": "deactivate",
        }
    say(f"Waiting for the other processes of this role (--world.coordinator={config.coordinator})")
    try:
        jax.distributed.initialize(
            **given, initialization_timeout=_JOIN_S, heartbeat_timeout_seconds=config.timeout_s
        )
    except ValueError as error:
        raise InputError(f"no TPU pod was found ({error}); give --world.coordinator=HOST:PORT") from None


def _ask_to_stop(*_: object) -> None:
    """A preemption may signal any of the processes, or all. The leader is interrupted once."""
    for number in _SIGNALS:
        signal.signal(number, signal.default_int_handler)
    world.service().key_value_set_bytes(world.STOP, b"!", allow_overwrite=True)


def _watch() -> None:
    interrupted = False
    while world.END not in (notices := dict(world.service().key_value_dir_get_bytes(world.NOTICES))):
        if world.STOP in notices and not interrupted and not world.rank():
            interrupted = True
            os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.25)
    status, message = msgspec.msgpack.decode(notices[world.END])
    if message:
        say(f"swe17: {message}")
    with contextlib.suppress(OSError, jax.errors.JaxRuntimeError):
        sys.stdout.flush()
        world.service().wait_at_barrier("swe17/ended", 30_000)
    # The leader holds the service, and whoever outlives that is aborted.
    time.sleep(0 if world.rank() else 1)
    os._exit(status)  # other threads may be in collectives that will never finish
