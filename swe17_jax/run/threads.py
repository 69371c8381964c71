"""Runs roles in threads, so that the main thread is free to show progress and to be interrupted."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence

from swe17_jax.progress import say


def supervise(
    roles: Sequence[Callable[[], None]],
    watch: Callable[[], None],
    interval_s: float,
    stop: threading.Event,
    farewell: str,
) -> None:
    """If a role fails, or this thread is interrupted, all are stopped before the exception goes on."""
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
