"""The queue in which sandboxed commands wait for one of this machine's cores."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from swe17_jax.parallel import usable_cores
from swe17_jax.progress import say_once
from swe17_jax.sandbox import procfs, stopwatch

_RETRY_S = 0.1


class CoreQueue:
    """Runs at most one command on each core, in order of arrival. One that sleeps may give up its core."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[object] = []  # in order of arrival
        self._on_cores: set[object] = set()
        self._running = 0

    @contextlib.contextmanager
    def take(self, memory_mb: int) -> Iterator[Callable[[], None]]:
        """Waits for a core and for that much free memory. Yields a function that gives up the core."""
        ticket = object()

        def may_start() -> bool:
            if self._waiting[0] is not ticket or len(self._on_cores) >= usable_cores():
                return False
            if self._running and procfs.available_mb() < memory_mb:
                say_once("Commands are waiting for free memory; fewer --engine.slots would need less")
                return False
            return True

        def give_up_core() -> None:
            with self._changed:
                self._on_cores.discard(ticket)
                self._changed.notify_all()

        with self._changed:
            self._waiting.append(ticket)
            try:
                while not may_start():
                    started = time.monotonic()
                    self._changed.wait(_RETRY_S)
                    stopwatch.excuse(time.monotonic() - started)
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
            self._on_cores.add(ticket)
            self._running += 1
        try:
            yield give_up_core
        finally:
            with self._changed:
                self._running -= 1
                give_up_core()


CORES = CoreQueue()
