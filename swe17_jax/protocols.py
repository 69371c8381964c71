"""The three seams at which back ends are swapped."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from swe17_jax.records import Kind, Node, Request, Samples, Submission, WeightChange

OBJECT_BYTES = 64 << 20  # the most that a reader accepts, unless it names another limit


class Store(Protocol):
    """Whole objects under slash-separated keys. A reader never sees part of one.

    Any number of threads may call it at once. Its methods raise StoreError if it is full or out of reach.
    """

    def get(self, key: str, limit: int = OBJECT_BYTES) -> bytes | None:
        """The object, or None if there is none. One over `limit` bytes raises TooLarge, and is not held."""

    def put(self, key: str, data: bytes) -> None:
        """Writes or replaces."""

    def create(self, key: str, data: bytes) -> bool:
        """Writes unless the key exists; says whether it wrote. Of several racing writers, one wins."""

    def list(self, prefix: str, start: str = "") -> Sequence[str]:
        """The keys under the folder `prefix` that sort at or after `start`, in order."""

    def delete(self, key: str) -> None:
        """Removes the object if there is one."""

    def url(self, key: str) -> str:
        """Where libraries with their own I/O, such as Orbax, find the key."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a command in a sandbox ended."""

    exit_code: int  # not 0 if it was killed
    stdout: str  # past the limit, its head and tail
    stderr: str
    timed_out: bool
    over: str = ""  # if it was stopped for its memory, processes or files: what it used


class Link(Protocol):
    """A two-way line to a running command, in place of its stdin and stdout."""

    timeout_s: float  # replaces the sandbox's own limit
    spent_s: float  # how much of that the command has used; the sandbox keeps it current
    is_waiting: bool  # while this is set, the command waits for us, and its time is not counted
    should_stop: bool  # set it, from any thread, to end the command

    def hear(self, data: bytes) -> None:
        """Takes a piece of the command's output."""

    def lines_to_send(self) -> list[bytes]:
        """New lines for its input, without their ends."""


class Sandbox(Protocol):
    """A workspace in which untrusted code runs. Its methods raise SandboxError if it breaks itself."""

    python: str  # the interpreter's path inside

    def run(self, argv: Sequence[str], *, stdin: str = "", link: Link | None = None) -> Outcome:
        """Runs a command in the workspace, under the limits. Only in a container do processes outlive it."""

    def read(self, path: str) -> str:
        """The text of a regular file in the workspace."""

    def write(self, path: str, text: str) -> None:
        """Writes a file in the workspace, and the folders above it."""

    def files(self) -> Sequence[str]:
        """The paths of the workspace's regular files, in order. No link is followed."""

    def walk(self, skips: Callable[[str, list[str]], bool]) -> Mapping[str, Kind]:
        """Every file, link and folder, but the folders that `skips` chooses by their paths and contents."""

    def nodes(self, paths: Iterable[str]) -> Iterator[tuple[str, Node]]:
        """The file, link or folder itself at each path, where one can be read. No link is followed."""

    def digests(self, paths: Iterable[str]) -> Mapping[str, Hashable]:
        """For each path that `nodes` would give, a value that changes when its node does."""

    def put(self, changes: Submission) -> None:
        """Replaces whatever is at each path."""

    def settle(self) -> None:
        """Says that the task's starting files are in place."""

    def hand_to_verifier(self, output_kb: int) -> None:
        """Gives later commands the verifier's network, and that much room for their output."""

    def close(self) -> None:
        """Removes the workspace."""


class Sampler(Protocol):
    """Tokens in, tokens out."""

    async def generate(self, request: Request) -> Samples:
        """Samples up to and including a stop id, or `max_tokens`."""

    def release(self, context: Hashable) -> None:
        """Says that no more requests will name this context."""


class Engine(Sampler, Protocol):
    """A sampler whose weights follow a run."""

    def needs(self, name: str, spans: tuple[range, ...]) -> bool:
        """Whether this process's part of the engine reads any of that box of a parameter."""

    def stage(self, weights: Mapping[str, np.ndarray], changes: Sequence[WeightChange] | None = None) -> None:
        """Prepares new weights, in each of the engine's processes, while it goes on generating.

        `changes`, if given, lists every place where they differ from the last ones.
        """

    async def switch(self, version: int) -> float:
        """Takes up the staged weights between decode steps; requests go on. Returns the seconds paused."""

    def pause(self, paused: bool) -> None:
        """Holds or releases all requests, those in flight included."""
