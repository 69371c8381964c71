"""What each role says about itself, and the thread that keeps saying it."""

import dataclasses
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from swe17_jax.parallel import in_threads
from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout

FINISHED = "finished"  # the activity of a role whose run is done
STOPPED = "stopped"  # and of one that has left before then


@dataclasses.dataclass(frozen=True)
class TrainerStatus:
    """The trainer's heartbeat."""

    epoch: int
    step: int
    activity: str
    backlog_full: bool  # it has enough groups for its next step, and is not waiting
    wave: tuple[int, int, int] | None  # in lockstep: the version, the first group's number, and how many
    time: float = 0.0


@dataclasses.dataclass(frozen=True)
class HostStatus:
    """A rollout host's heartbeat."""

    name: str
    activity: str = "starting"
    version: int | None = None
    step: int | None = None
    digest: str | None = None
    fetch_s: float = 0.0  # from finding its latest version to holding it
    pause_s: float = 0.0  # the part of that in which it could not decode
    tokens_per_s: float = 0.0
    heard: float = 0.0  # the time in the trainer's last heartbeat, so that no two clocks are compared
    time: float = 0.0


def read_hosts(store: Store, since: float) -> list[HostStatus]:
    """The hosts that have read a heartbeat which the trainer wrote at `since` or later."""
    hosts = in_threads(
        lambda key: documents.read_or_skip(store, key, HostStatus), store.list(layout.HOST_STATUS)
    )
    return [host for host in hosts if host and host.heard >= since]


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
        """Raises the thread's error, if it had one, in the caller's thread."""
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


def heartbeat(store: Store, key: str, status: Callable[[], Any], poll_s: float, beat_s: float) -> Periodic:
    """Writes `status()` within `poll_s` of a change, and every `beat_s`, even while its owner compiles."""
    written, written_at = None, 0.0

    def beat() -> None:
        nonlocal written, written_at
        current = status()
        if current != written or time.monotonic() - written_at >= beat_s:
            store.put(key, documents.encode(dataclasses.replace(current, time=time.time())))
            written, written_at = current, time.monotonic()

    return Periodic(beat, poll_s)
