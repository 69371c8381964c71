"""Commands take turns at this machine's cores, and nobody is charged for the wait."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator

from swe17_jax.sandbox import census
from swe17_jax.sandbox.config import usable_cores

_RETRY_S = 0.1


class Stopwatch:
    """Wall-clock time, less what the commands that ran under it spent waiting for a busy machine."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._since: float | None = None

    @property
    def seconds(self) -> float:
        """Any thread may read it."""
        since, seconds = self._since, self._seconds
        return max(0.0, seconds + (time.monotonic() - since if since else 0.0))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token, started = _stopwatch.set(self), time.monotonic()
        self._since = started
        try:
            yield
        finally:
            self._since = None
            self._seconds += time.monotonic() - started
            _stopwatch.reset(token)

    def excuse(self, seconds: float) -> None:
        self._seconds -= seconds


_stopwatch: contextvars.ContextVar[Stopwatch | None] = contextvars.ContextVar("stopwatch", default=None)


def excuse(seconds: float) -> None:
    """Takes them off the stopwatch that this thread is running, if there is one."""
    if stopwatch := _stopwatch.get():
        stopwatch.excuse(seconds)


class Turns:
    """At most one command for each core. One that sleeps can give its core to the next."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[object] = []  # in order of arrival
        self._on_cores: set[object] = set()
        self._running = 0

    @contextlib.contextmanager
    def take(self, memory_mb: int) -> Iterator[Callable[[], None]]:
        """Waits for a core, and for that much free memory. Gives a function that gives up the core."""
        ticket = object()

        def may_start() -> bool:
            if self._waiting[0] is not ticket or len(self._on_cores) >= usable_cores():
                return False
            return not self._running or census.available_mb() >= memory_mb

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
                    excuse(time.monotonic() - started)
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


TURNS = Turns()
