"""Runs roles in threads, so that the main thread is free to show progress and to be interrupted."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence

from swe17_jax.progress import say

SAVING = "Stopping: finishing the step under way and saving a checkpoint. Interrupt again to skip that"


def supervise(
    roles: Sequence[Callable[[], None]],
    watch: Callable[[], None],
    interval_s: float,
    stop: threading.Event,
    farewell: str,
) -> None:
    """Runs each role in a thread, and calls `watch` every `interval_s` until all have ended.

    If a role fails or this thread is interrupted, `stop` is set and the roles are awaited before the
    exception goes on. `farewell` is printed on an interrupt.
    """
    pool = concurrent.futures.ThreadPoolExecutor(len(roles))
    futures = [pool.submit(role) for role in roles]
    try:
        running = set(futures)
        while running:
            done, running = concurrent.futures.wait(running, timeout=interval_s)
            for future in done:
                future.result()
            watch()
    except KeyboardInterrupt:
        say(farewell)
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
