"""The trainer's writes to the store, made in the background and in order."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Outbox:
    """Runs jobs one after another in a thread. Once one has failed, the rest fail with its error unrun.

    So the store sees the same writes, in the same order, as if the trainer had waited for each.
    """

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._error: Exception | None = None

    def submit(self, job: Callable[..., T], *args: Any) -> concurrent.futures.Future[T]:
        """Queues a job behind all the earlier ones."""

        def run() -> T:
            self.check()
            try:
                return job(*args)
            except Exception as error:
                self._error = error
                raise

        return self._thread.submit(run)

    def check(self) -> None:
        """Raises the error of a job that has failed."""
        if self._error:
            raise self._error

    def flush(self) -> None:
        """Waits for every queued job, and raises if one failed."""
        self.submit(lambda: None).result()

    def close(self) -> None:
        """Waits for every queued job, whatever comes of it."""
        self._thread.shutdown()
