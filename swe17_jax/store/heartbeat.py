"""What each role says about itself, and the thread that keeps saying it."""

import dataclasses
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout

INTERVAL_S = 5.0
SILENCE_S = 60.0  # a role that has not been heard from for this long is taken to be gone
FINISHED = "finished"  # the activity of a trainer that will publish nothing more


@dataclasses.dataclass(frozen=True)
class TrainerStatus:
    epoch: int
    step: int
    activity: str
    backlog_full: bool  # it has enough groups for its next step, and is not waiting
    wave: list[int] | None  # in lockstep: the version to play with, the first group's number, and how many
    time: float = 0.0


@dataclasses.dataclass(frozen=True)
class HostStatus:
    name: str
    epoch: int  # of the trainer that it last heard
    version: int | None
    digest: str | None
    pause_s: float  # of its last update
    time: float = 0.0


def read_hosts(store: Store, epoch: int) -> list[HostStatus]:
    """The hosts that have served this start of the trainer."""
    hosts = (documents.read(store, key, HostStatus) for key in store.list(layout.HOST_STATUS))
    return [host for host in hosts if host and host.epoch == epoch]


class Periodic:
    """Calls a function from its own thread, at once and then every `interval_s`, and a last time on exit."""

    def __init__(self, call: Callable[[], None], interval_s: float) -> None:
        self._call, self._interval_s = call, interval_s
        self._closed = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._repeat, daemon=True)

    def _repeat(self) -> None:
        try:
            while not self._closed.is_set():
                self._call()
                self._closed.wait(self._interval_s)
            self._call()
        except Exception as error:
            self._error = error

    def check(self) -> None:
        """Raises here what the thread raised."""
        if self._error:
            raise self._error

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._closed.set()
        self._thread.join()
        if error is None:
            self.check()


def heartbeat(store: Store, key: str, status: Callable[[], Any], poll_s: float) -> Periodic:
    """Writes `status()` whenever it changes, and every INTERVAL_S, even while its owner compiles."""
    written, written_at = None, 0.0

    def beat() -> None:
        nonlocal written, written_at
        current = status()
        if current != written or time.monotonic() - written_at > INTERVAL_S:
            store.put(key, documents.encode(dataclasses.replace(current, time=time.time())))
            written, written_at = current, time.monotonic()

    return Periodic(beat, poll_s)
