"""Keeps an engine at a published version, and asks the trainer for a snapshot when it cannot."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from swe17_jax.distributed import world
from swe17_jax.distributed.operations import Operation, on_all_processes
from swe17_jax.errors import Error
from swe17_jax.progress import say
from swe17_jax.protocols import Engine, Store
from swe17_jax.store import documents, layout
from swe17_jax.store.pins import Note
from swe17_jax.store.versions import Manifest
from swe17_jax.sync.base import read_base
from swe17_jax.sync.cache import Cache
from swe17_jax.sync.codec import DeltaError
from swe17_jax.sync.subscriber import Subscriber

_REQUESTS_IN_A_ROW = 3  # after that the fault is this host's, and more snapshots would be wasted


class Follower:
    """Downloads versions and hands them to an engine."""

    def __init__(
        self,
        store: Store,
        engine: Engine,
        host: str,
        cache: Cache | None = None,
        base: Mapping[str, Any] | None = None,
    ) -> None:
        """Under LoRA, `base` may be the frozen weights of a trainer in this process, which saves a copy."""
        self._store, self._engine, self._host = store, engine, host
        self._cache, self._base = cache, base
        self._subscriber = Subscriber(store, cache, needs=engine.needs)
        self._fetch = on_all_processes(Operation.FETCH_WEIGHTS, self._fetch_here)
        self._requests: set[str] = set()  # since it last reached the latest version
        self.history = self._subscriber.history
        self.held: Manifest | None = None  # by the engine
        self.fetch_s = self.pause_s = 0.0  # of the last update
        self.stuck = ""  # why it cannot reach the latest version

    async def move_to(self, version: int) -> bool:
        """Brings the engine to a version, or returns False and leaves it as it was.

        The engine goes on generating until everything is fetched and verified.
        """
        if self.held and self.held.version == version:
            return True
        started, subscriber = time.monotonic(), self._subscriber
        is_latest = version == len(self.history) - 1
        if failure := await asyncio.to_thread(self._fetch, version):
            if is_latest:
                await asyncio.to_thread(self._ask_for_a_snapshot, *failure)
            return False
        pause_s = await self._engine.switch(version)
        self.pause_s = pause_s if self.held else 0.0  # the first load holds nothing up
        self.held, self.fetch_s = subscriber.held, time.monotonic() - started
        if is_latest:
            self._requests, self.stuck = set(), ""
        return True

    def _fetch_here(self, version: int) -> tuple[str, str] | None:
        """Stages this process's slices, if every process gets its own. Else returns why, and the culprit."""
        subscriber, failure = self._subscriber, None
        if version >= len(self.history):
            self.history.refresh()
        try:
            subscriber.advance(version)
        except DeltaError as error:
            # With no folder at fault, it is a manifest.
            failure = str(error), next(reversed(subscriber.broken), layout.weights(version, 0, 0))
        if not (failure := world.first_failure(failure, tuple[str, str])):
            if self._base is None:
                self._base = read_base(self._store, self._engine.needs, self._cache)
            self._engine.stage({**self._base, **subscriber.weights}, subscriber.take_changes())
            self._base = {}  # the engine keeps it
        return failure

    def _ask_for_a_snapshot(self, error: str, culprit: str) -> None:
        self.stuck, key = error, layout.request(culprit)
        if key not in self._requests:
            if len(self._requests) == _REQUESTS_IN_A_ROW:
                raise Error(f"{_REQUESTS_IN_A_ROW} new snapshots have not helped this host: {error}")
            self._requests.add(key)
            say(f"Waiting for the trainer to publish a snapshot, since {error}")
            self._store.create(key, documents.encode(Note(self._host)))
