"""The trainer's end of weight sync."""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from swe17_jax.distributed import world
from swe17_jax.distributed.operations import Operation, on_all_processes
from swe17_jax.errors import Error
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout
from swe17_jax.store.pins import pin
from swe17_jax.store.results import Ranking
from swe17_jax.store.versions import History, Manifest
from swe17_jax.sync.chunks import (
    CHUNK_ELEMENTS,
    PUBLISHED,
    Weights,
    digest,
    own_chunks,
    share_to_host,
    specs_of,
)
from swe17_jax.sync.cleanup import clean_up
from swe17_jax.sync.codec import DeltaError
from swe17_jax.sync.config import SyncConfig
from swe17_jax.sync.handler import DeltaCheckpointHandler, DeltaSave
from swe17_jax.sync.subscriber import Subscriber


class Publisher:
    """Publishes the trainer's weights as deltas, and keeps the latest version in host memory as their base.

    `fence` raises if another trainer has taken over. With several processes, each holds and writes a share:
    all call `publish` while the leader holds `lock`, and only the leader calls `tend`.
    """

    def __init__(
        self,
        store: Store,
        epoch: int,
        config: SyncConfig,
        fence: Callable[[], None] = lambda: None,
        chunk_elements: int = CHUNK_ELEMENTS,
    ) -> None:
        self._store, self._epoch, self._config, self._fence = store, epoch, config, fence
        self._chunk_elements = chunk_elements
        self._handler = DeltaCheckpointHandler(store=store)
        self.lock = threading.RLock()
        self._snapshot = on_all_processes(Operation.SNAPSHOT, self._snapshot_here)
        self._serials = itertools.count(1)
        self._base: Weights | None = None  # the weights of `_latest`, once this trainer has reached them
        self.history, self._ranking = History(store), Ranking(store)
        self._latest: Manifest | None = world.from_leader(self.history.refresh, Manifest | None)
        self._last_snapshot = max((offer.version for offer in self.history.snapshots()), default=0)

    @property
    def latest(self) -> Manifest:
        """The manifest of the newest version."""
        assert self._latest is not None, "nothing is published yet"
        return self._latest

    def stage(self, step: int, params: Mapping[str, Any], due: bool) -> Weights | None:
        """Copies this process's share of the weights off the devices, unless `publish` has no use for them.

        Given that copy, `publish` touches no device, so the next step can run meanwhile.
        """
        latest = self._latest
        if latest and (latest.step > step or (latest.step < step and self._base and not due)):
            return None
        return share_to_host(params, PUBLISHED, self._chunk_elements)

    def publish(self, step: int, params: Mapping[str, Any], due: bool = True, pinned: bool = False) -> None:
        """Makes the rounding of the weights after `step` the latest version, unless the store is that far.

        A restarted trainer passes through steps that it has published. If it arrives at other weights than
        it had then, they go out as a snapshot under a new number, so that no host mixes the two lineages.
        At a step that is not `due` it only makes sure that it holds the latest version, for `tend`.
        """
        with self.lock:
            while not self._try(step, params, due, pinned):
                # A trainer that this one deposed has got a last write in.
                self._base, self._latest = None, world.from_leader(self.history.refresh, Manifest)
                if self.latest.epoch >= self._epoch:
                    raise Error(f"another trainer has published version {self.latest.version} of this run")

    def tend(self, window: int) -> None:
        """Offers a snapshot if one is due or a host has asked, and cleans up all but `window` versions.

        It is for a thread of its own: the trainer steps meanwhile, and hosts already have the delta.
        """
        requests = self._store.list(layout.REQUESTS)
        with self.lock:
            if self._base is None:
                return
            latest = self.latest
            if not requests and latest.version - self._last_snapshot < self._config.snapshot_every:
                return
            if requests:
                say(f"A host cannot apply what is published; adding a snapshot of version {latest.version}")
            self._offer(self._snapshot(next(self._serials)))
        for key in requests:
            self._store.delete(key)
        clean_up(
            self._store, self.history, self._ranking, self._config.keep_snapshots, latest.version - window
        )

    def _snapshot_here(self, serial: int) -> Manifest:
        return self._save(self.latest.version, self.latest.step, serial, DeltaSave(self._base))

    def _try(self, step: int, params: Mapping[str, Any], due: bool, pinned: bool) -> bool:
        latest = self._latest
        if latest and latest.step > step:
            return True
        if latest and latest.step == step:
            self._base = None
            weights = share_to_host(params, PUBLISHED, self._chunk_elements)
            if digest(weights, elements=self._chunk_elements) == latest.digest:
                self._base = weights
                return True
            say(f"Step {step} now gives other weights than were published; publishing a snapshot of them")
            base = None
        else:
            self._base = self._base or self._fetch_latest(params)
            if self._base and not due:
                return True
            base, self._base = self._base, None  # it is not whole until the end
            weights = base or share_to_host(params, PUBLISHED, self._chunk_elements)

        version = latest.version + 1 if latest else 0
        args = DeltaSave(params if base else weights, base, dtype=PUBLISHED, update_base=True)
        manifest = self._save(version, step, 0, args)
        if not world.from_leader(lambda: self._commit(manifest, pinned), bool):
            return False
        self._base, self._latest = weights, manifest
        return True

    def _commit(self, manifest: Manifest, pinned: bool) -> bool:
        if pinned:
            pin(self._store, manifest.version)
        if not self._store.create(layout.manifest(manifest.version), documents.encode(manifest)):
            return False
        self.history.refresh()
        if manifest.parent is None:
            self._offer(manifest)
        return True

    def _fetch_latest(self, params: Mapping[str, Any]) -> Weights | None:
        """For a run that resumes between two versions. One download spares every host a snapshot."""
        if self._latest is None:
            return None
        own = own_chunks(specs_of(params, PUBLISHED), self._chunk_elements)
        subscriber = Subscriber(self._store, history=self.history, needs=own if world.size() > 1 else None)
        self.history.refresh()
        failure = None
        try:
            subscriber.advance(self._latest.version)
        except DeltaError as error:
            failure = str(error)
        return None if world.first_failure(failure, str) else subscriber.weights

    def _save(self, version: int, step: int, serial: int, args: DeltaSave) -> Manifest:
        args = dataclasses.replace(args, codec=self._config.codec, chunk_elements=self._chunk_elements)
        index = self._handler.save(layout.weights(version, self._epoch, serial), args)

        def describe() -> Manifest:
            assert index
            self._fence()
            parent = None if index.base is None else version - 1
            return Manifest(
                version, step, self._epoch, serial, parent, index.digest, index.stored_bytes, index.raw_bytes
            )

        return world.from_leader(describe, Manifest)

    def _offer(self, snapshot: Manifest) -> None:
        key = layout.snapshot(snapshot.version, snapshot.epoch, snapshot.serial)
        self._store.create(key, documents.encode(snapshot))
        self._last_snapshot = snapshot.version
