"""The processes that make up one role. Process 0 leads: it alone decides, and the others do as it does.

Messages go through jax.distributed's key-value service. Unlike a collective, that may be used from any
thread, and waited on for hours. With one process, every function here is a plain call.
"""

import concurrent.futures
import functools
import itertools
import threading
import time
import traceback
import typing
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import msgspec
from jax._src import distributed  # the service has no public accessor; Orbax reaches it the same way

from swe17_jax.errors import Error

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

NOTICES = "swe17/notice/"
STOP, END = f"{NOTICES}stop", f"{NOTICES}end"

_WAIT_MS = 1000  # of one request: Python handles no signal during it
_POLL_S = 0.1
_functions: list[Callable[..., Any]] = []
_orders, _messages = itertools.count(), itertools.count()


def service() -> Any:
    return distributed.global_state.client


def size() -> int:
    return distributed.global_state.num_processes if service() else 1


def rank() -> int:
    return distributed.global_state.process_id if service() else 0


def _send(key: str, value: object) -> None:
    service().key_value_set_bytes(key, msgspec.msgpack.encode(value), allow_overwrite=True)


def _receive(key: str, kind: Any) -> Any:
    """Waits once, and then polls: the service keeps 35 kB for each expired wait, until the key is set."""
    ask = functools.partial(service().blocking_key_value_get_bytes, key, _WAIT_MS)
    while True:
        try:
            return msgspec.msgpack.decode(ask(), type=kind)
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith(("DEADLINE_EXCEEDED", "NOT_FOUND")):
                raise
        ask = functools.partial(service().key_value_try_get_bytes, key)
        time.sleep(_POLL_S)


def _receive_all(folder: str, kind: Any) -> list[Any]:
    values = [_receive(f"{folder}/{other}", kind) for other in range(1, size())]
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
        return _receive(key, kind)
    _send(key, value := decide())
    return value


def collect(value: T, kind: Any) -> list[T]:
    """Every process's value, in the leader. The others get only their own."""
    if size() == 1:
        return [value]
    folder = f"swe17/message/{next(_messages)}"
    if rank():
        _send(f"{folder}/{rank()}", value)
        return [value]
    return [value, *_receive_all(folder, kind)]


def first_failure(own: T | None, kind: Any) -> T | None:
    """The same in every process: that of the lowest one which has one."""
    failures = collect(own, kind | None)
    return from_leader(lambda: next((each for each in failures if each), None), kind | None)


def everywhere(function: F) -> F:
    """When the leader calls the result, every process calls its own `function`, with the same arguments.

    Those are positional, annotated and plain data. The call returns the leader's result once all are done.
    Every process must wrap the same functions in the same order, before `follow`.
    """
    if size() == 1:
        return function
    _functions.append(function)
    number = len(_functions) - 1

    def call(*args: Any) -> Any:
        serial = next(_orders)
        _send(f"swe17/order/{serial}", (number, args))
        result = _attempt(function, args)
        _receive_all(f"swe17/done/{serial}", None)
        service().key_value_delete(f"swe17/order/{serial}")
        return result

    return typing.cast(F, call)


def follow() -> None:
    """Returns only in the leader. The others carry out its calls until the role ends."""
    if not rank():
        return

    def obey(serial: int, number: int, args: msgspec.Raw) -> None:
        hints = typing.get_type_hints(_functions[number])
        kinds = tuple(kind for name, kind in hints.items() if name != "return")
        _functions[number](*msgspec.msgpack.decode(args, type=tuple[kinds]))  # type: ignore[valid-type]
        _send(f"swe17/done/{serial}/{rank()}", None)

    # In threads, because the leader's own calls overlap: an upload with a step, a download with decoding.
    pool = concurrent.futures.ThreadPoolExecutor(8)
    for serial in itertools.count():
        pool.submit(_attempt, obey, (serial, *_receive(f"swe17/order/{serial}", tuple[int, msgspec.Raw])))


def _attempt(function: Callable[..., T], args: tuple) -> T:
    try:
        return function(*args)
    except Exception as error:  # the others may be in a collective that this process will never join
        fail(error)


def fail(error: Exception) -> NoReturn:
    if not isinstance(error, Error | OSError):
        traceback.print_exception(error)
    end(1, f"process {rank()}: {error}")


def end(status: int, message: str = "") -> NoReturn:
    """Tells every process to exit. `run.pod` listens for it."""
    _send(END, (status, message))
    while True:
        threading.Event().wait()
