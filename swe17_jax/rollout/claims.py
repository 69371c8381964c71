"""Which host evaluates a pinned version: the first to claim it or, once that one is gone, the next."""

import dataclasses
import math
import time

from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout
from swe17_jax.store.heartbeat import STOPPED, HostStatus
from swe17_jax.store.pins import Note, pinned, unpin
from swe17_jax.sync.config import SyncConfig


@dataclasses.dataclass
class _Watch:
    """What this host has seen of another's claim."""

    attempt: int = 0
    beat: HostStatus | None = None
    since: float = dataclasses.field(default_factory=time.monotonic)  # when `beat` was new


class Claims:
    """Shares out the evaluations among the hosts, with no word between them but the store."""

    def __init__(self, store: Store, host: str, config: SyncConfig) -> None:
        self._store, self._host, self._config = store, host, config
        self._watches: dict[tuple[int, int], _Watch] = {}
        self._idle = (-1, -1), -math.inf  # what was last asked in vain, and when

    def take(self, newest: int, epoch: int) -> int | None:
        """Claims and returns the earliest version up to `newest` that needs an evaluation, if there is one.

        A new trainer's epoch voids all claims, since the hosts may well have died with the last trainer.
        """
        asked, when = self._idle
        if asked == (newest, epoch) and time.monotonic() - when < self._config.beat_s:
            return None
        versions = [version for version in pinned(self._store) if version <= newest]
        self._watches = {(v, epoch): self._watches.get((v, epoch), _Watch()) for v in versions}
        for version in versions:
            if self._claim(version, epoch):
                if self._store.get(layout.evaluation(version)) is None:
                    return version
                unpin(self._store, version)
        self._idle = (newest, epoch), time.monotonic()
        return None

    def _claim(self, version: int, epoch: int) -> bool:
        while True:
            watch = self._watches[version, epoch]
            key = layout.claim(version, epoch, watch.attempt)
            claim = documents.read_or_skip(self._store, key, Note)
            if claim is None and self._store.create(key, documents.encode(Note(self._host))):
                return True
            if claim and claim.author == self._host:
                return True
            owner = layout.host_status(claim.author if claim else "unknown")
            beat = documents.read_or_skip(self._store, owner, HostStatus)
            if beat != watch.beat:
                watch.beat, watch.since = beat, time.monotonic()
            if (
                not (beat and beat.activity == STOPPED)
                and time.monotonic() - watch.since < self._config.silence_s
            ):
                return False
            self._watches[version, epoch] = _Watch(watch.attempt + 1)
