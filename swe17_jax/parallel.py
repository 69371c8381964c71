"""Work in threads, with a bound on how much of it is in memory."""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS = 16  # in flight at once, for small objects


def usable_cores() -> int:
    """The number of cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(
    call: Callable[[T], R], items: Iterable[T], workers: int = REQUESTS, ahead: int = 0
) -> Iterator[R]:
    """`map`, in order. Unlike an executor's, it draws only `workers`, or `ahead`, items before its reader."""
    running: collections.deque[concurrent.futures.Future[R]] = collections.deque()
    pool = concurrent.futures.ThreadPoolExecutor(workers)
    try:
        for item in items:
            running.append(pool.submit(call, item))
            if len(running) >= max(workers, ahead):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=bool(ahead))
