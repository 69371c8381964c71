"""The work that the leader of a role has all of its processes do together.

Process 0 runs the role's loop. The others wait in `follow` until it asks for one of these operations.
"""

import concurrent.futures
import enum
import itertools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from swe17_jax.distributed import world

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Operation(enum.StrEnum):
    """Work that needs every process, because it uses the devices or a process's share of the weights."""

    # The trainer's.
    PACK = enum.auto()
    GRADIENT = enum.auto()
    UPDATE = enum.auto()
    COPY_WEIGHTS = enum.auto()
    PUBLISH = enum.auto()
    SNAPSHOT = enum.auto()
    SAVE_CHECKPOINT = enum.auto()
    CLOSE_CHECKPOINTS = enum.auto()
    # A rollout host's.
    FETCH_WEIGHTS = enum.auto()
    SWITCH_WEIGHTS = enum.auto()
    DECODE = enum.auto()


_functions: dict[Operation, Callable[..., Any]] = {}
_serials = itertools.count()


def on_all_processes(operation: Operation, function: F) -> F:
    """Makes `function` this process's part of an operation, and returns the function that the leader calls.

    That call passes its arguments to every process, and returns the leader's own result once all are done.
    The arguments must be positional, annotated and plain data.
    """
    if world.size() == 1:
        return function
    _functions[operation] = function

    def lead(*args: Any) -> Any:
        serial = next(_serials)
        world.send(f"swe17/order/{serial}", (operation, args))
        result = _attempt(function, *args)
        world.receive_all(f"swe17/done/{serial}", None)
        world.service().key_value_delete(f"swe17/order/{serial}")
        return result

    return typing.cast(F, lead)


def follow() -> None:
    """Returns at once in the leader. The others carry out its operations until the role ends."""
    if world.rank() == 0:
        return
    # In threads, because the leader's operations overlap: an upload with a step, a download with decoding.
    pool = concurrent.futures.ThreadPoolExecutor(len(Operation))
    for serial in itertools.count():
        operation, args = world.receive(f"swe17/order/{serial}", tuple[Operation, msgspec.Raw])
        pool.submit(_attempt, _carry_out, serial, operation, args)


def _carry_out(serial: int, operation: Operation, args: msgspec.Raw) -> None:
    function = _functions[operation]
    kinds = tuple(kind for name, kind in typing.get_type_hints(function).items() if name != "return")
    function(*msgspec.msgpack.decode(args, type=tuple[kinds]))  # type: ignore[valid-type]
    world.send(f"swe17/done/{serial}/{world.rank()}", None)


def _attempt(function: Callable[..., T], *args: Any) -> T:
    try:
        return function(*args)
    except Exception as error:  # the others may be in a collective that this process will never join
        world.fail(error)
