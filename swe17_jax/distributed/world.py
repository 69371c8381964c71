"""Messages between the processes of one role. Process 0 is the leader, and makes every decision.

They go through jax.distributed's key-value service. Unlike a collective, that may be used from any thread,
and waited on for hours. With one process, nothing is sent.
"""

import functools
import itertools
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import msgspec
from jax._src import distributed  # the service has no public accessor; Orbax reaches it the same way

from swe17_jax.errors import Error

T = TypeVar("T")

NOTICES = "swe17/notice/"
STOP, END = f"{NOTICES}stop", f"{NOTICES}end"

_WAIT_MS = 1000  # of one request: Python handles no signal during it
_POLL_S = 0.1
_messages = itertools.count()


def service() -> Any:
    """The client of the key-value service, or None if this process is alone."""
    return distributed.global_state.client


def size() -> int:
    """The number of processes in this role."""
    return distributed.global_state.num_processes if service() else 1


def rank() -> int:
    """This process's number. The leader is 0."""
    return distributed.global_state.process_id if service() else 0


def send(key: str, value: object) -> None:
    """Leaves a value for another process to receive."""
    service().key_value_set_bytes(key, msgspec.msgpack.encode(value), allow_overwrite=True)


def receive(key: str, kind: Any) -> Any:
    """Waits for the value under a key, and decodes it as the type `kind`.

    It blocks once and then polls, because the service keeps 35 kB for each wait that times out.
    """
    ask = functools.partial(service().blocking_key_value_get_bytes, key, _WAIT_MS)
    while True:
        try:
            return msgspec.msgpack.decode(ask(), type=kind)
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith(("DEADLINE_EXCEEDED", "NOT_FOUND")):
                raise
        ask = functools.partial(service().key_value_try_get_bytes, key)
        time.sleep(_POLL_S)


def receive_all(folder: str, kind: Any) -> list[Any]:
    """In the leader: waits for a value from each other process, under `folder/RANK`."""
    values = [receive(f"{folder}/{other}", kind) for other in range(1, size())]
    service().key_value_delete(folder)
    return values


def from_leader(decide: Callable[[], T], kind: Any) -> T:
    """Calls `decide` in the leader, and returns its result, of type `kind`, in every process.

    All must call this and `collect` in the same order, so only one thread at a time may.
    """
    if size() == 1:
        return decide()
    key = f"swe17/message/{next(_messages)}"
    if rank():
        return receive(key, kind)
    send(key, value := decide())
    return value


def collect(value: T, kind: Any) -> list[T]:
    """Every process's value, in the leader. The others get only their own."""
    if size() == 1:
        return [value]
    folder = f"swe17/message/{next(_messages)}"
    if rank():
        send(f"{folder}/{rank()}", value)
        return [value]
    return [value, *receive_all(folder, kind)]


def first_failure(own: T | None, kind: Any) -> T | None:
    """Gives every process the failure of the lowest-numbered one that has failed, or None."""
    failures = collect(own, kind | None)
    return from_leader(lambda: next((each for each in failures if each), None), kind | None)


def fail(error: Exception) -> NoReturn:
    """Ends the whole role because of an error in this process."""
    if not isinstance(error, Error | OSError):
        traceback.print_exception(error)
    end(1, f"process {rank()}: {error}")


def end(status: int, message: str = "") -> NoReturn:
    """Tells every process to exit. `processes.joined` listens for it."""
    send(END, (status, message))
    while True:
        threading.Event().wait()
