"""Times an episode's tools without the time that they spent waiting for a busy machine."""

import contextlib
import contextvars
import time
from collections.abc import Iterator


class Stopwatch:
    """Wall-clock time, less what the commands that ran under it spent waiting for a busy machine."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._since: float | None = None

    @property
    def seconds(self) -> float:
        """The time so far. Any thread may read it."""
        since, seconds = self._since, self._seconds
        return max(0.0, seconds + (time.monotonic() - since if since else 0.0))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Times a block of code. Within it, the function `excuse` applies to this stopwatch."""
        token = _stopwatch.set(self)
        self._since = time.monotonic()
        try:
            yield
        finally:
            self._seconds, self._since = self.seconds, None
            _stopwatch.reset(token)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out a block of code that runs within `running`."""
        self._seconds, self._since = self.seconds, None
        token = _stopwatch.set(None)
        try:
            yield
        finally:
            _stopwatch.reset(token)
            self._since = time.monotonic()

    def excuse(self, seconds: float) -> None:
        """Takes some seconds off the time."""
        self._seconds -= seconds


_stopwatch: contextvars.ContextVar[Stopwatch | None] = contextvars.ContextVar("stopwatch", default=None)


def excuse(seconds: float) -> None:
    """Takes some seconds off the stopwatch that this thread is running, if there is one."""
    if stopwatch := _stopwatch.get():
        stopwatch.excuse(seconds)


def paused() -> contextlib.AbstractContextManager[None]:
    """Stops this thread's stopwatch, if it has one, for a block of code."""
    stopwatch = _stopwatch.get()
    return stopwatch.paused() if stopwatch else contextlib.nullcontext()
