"""The published versions: their manifests, the snapshots on offer, and the pins that ask for evaluation."""

import dataclasses
import threading

from swe17_jax.errors import Damaged, InputError, require
from swe17_jax.progress import say_once
from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Written after the folder of weights that it names, so a version exists whole or not at all."""

    version: int
    step: int
    epoch: int  # of the trainer that wrote the folder
    serial: int  # 0 for the version's own folder; a later snapshot of it has another
    parent: int | None  # None for a snapshot
    digest: str
    stored_bytes: int
    raw_bytes: int

    def __post_init__(self) -> None:
        require(
            self.parent is None or 0 <= self.parent < self.version, "its parent is not an earlier version"
        )

    @property
    def folder(self) -> str:
        return layout.weights(self.version, self.epoch, self.serial)

    @property
    def delta_frac(self) -> float:
        """Bytes sent ÷ the bfloat16 size."""
        return self.stored_bytes / self.raw_bytes


class History:
    """Versions are numbered from 0 without gaps and their manifests are never deleted or changed.

    So one request says whether there is a new one, and each is read at most once, when it is needed.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._read: dict[str, Manifest] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, version: int) -> Manifest:
        if not 0 <= version < self._count:
            raise IndexError(version)
        found = self._get(layout.manifest(version))
        if found is None:
            raise InputError(f"{self._store.url(layout.manifest(version))} is missing")
        return found

    @property
    def latest(self) -> Manifest | None:
        """As of the last `refresh`."""
        return self[self._count - 1] if self._count else None

    def refresh(self) -> Manifest | None:
        self.count()
        try:
            return self.latest
        except Damaged as error:
            earlier = f", or give --version={self._count - 2}" * (self._count > 1)
            raise Damaged(f"{error}. Resume the run to publish that version again{earlier}") from None

    def count(self) -> int:
        """Looks for new versions, without needing the latest to be intact."""
        with self._lock:
            self._count = documents.count(self._exists, self._count)
        return self._count

    def first_since(self, step: int, version: int | None = None) -> int:
        """Looking back from `version` or the latest, the earliest version at or after `step`, or that one."""
        version = max(self._count - 1, 0) if version is None else version
        while version > 0 and self[version - 1].step >= step:
            version -= 1
        return version

    def snapshots(self) -> list[Manifest]:
        """Those on offer, oldest first."""
        found = []
        for key in self._store.list(layout.SNAPSHOTS):
            try:
                offer = self._get(key)
            except InputError as error:
                say_once(f"Ignoring a snapshot: {error}")
            else:
                found += [offer] if offer else []
        return found

    def _exists(self, version: int) -> bool:
        try:
            return self._get(layout.manifest(version)) is not None
        except InputError:  # a damaged one stops only those who need it
            return True

    def _get(self, key: str) -> Manifest | None:
        if key not in self._read and (found := documents.read(self._store, key, Manifest)):
            require(found.version == layout.number_of(key), f"{self._store.url(key)} is of another version")
            self._read[key] = found
        return self._read.get(key)


@dataclasses.dataclass(frozen=True)
class Note:
    """A pin, a claim or a request. Its key says what it is about."""

    author: str


def pin(store: Store, version: int) -> None:
    """Asks for an evaluation. Clean-up spares the version until it has one."""
    store.create(layout.pin(version), documents.encode(Note("trainer")))


def pinned(store: Store) -> list[int]:
    versions = ((key, layout.number_of(key)) for key in store.list(layout.PINS))
    return [version for key, version in versions if version is not None and key == layout.pin(version)]


def unpin(store: Store, version: int) -> None:
    """With its claims. The pin goes first, so that nobody claims it again."""
    for key in store.list(layout.PINS, layout.pin(version)):
        if layout.number_of(key) == version:
            store.delete(key)


def is_done(store: Store, steps: int, latest: Manifest | None) -> bool:
    """The last step is published, recorded and evaluated, and no other evaluation is owed."""
    if latest is None or latest.step < steps:
        return False
    keys = [layout.evaluation(latest.version), *([layout.metrics(steps)] if steps else [])]
    owed = (version for version in pinned(store) if version <= latest.version)
    return all(store.get(key) is not None for key in keys) and next(owed, None) is None
