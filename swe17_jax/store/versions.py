"""The published versions of the weights: their manifests, and the snapshots on offer."""

import dataclasses
import threading

from swe17_jax.errors import Damaged, InputError, require
from swe17_jax.progress import say_once
from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Describes one version. It is written after the weights, so a version exists whole or not at all."""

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
        """The key of the folder that holds the snapshot or delta."""
        return layout.weights(self.version, self.epoch, self.serial)

    @property
    def delta_frac(self) -> float:
        """Bytes sent ÷ the bfloat16 size."""
        return self.stored_bytes / self.raw_bytes


class History:
    """A run's manifests, as a sequence indexed by version.

    Versions are numbered from 0 without gaps, and a manifest never changes. So one request says whether there
    is a new one, and each is read at most once.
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
        """The newest version that the last `refresh` saw."""
        return self[self._count - 1] if self._count else None

    def refresh(self) -> Manifest | None:
        """Looks for new versions, and returns the newest."""
        self.count()
        try:
            return self.latest
        except Damaged as error:
            earlier = f", or give --version={self._count - 2}" if self._count > 1 else ""
            raise Damaged(f"{error}. Resume the run to publish that version again{earlier}") from None

    def count(self) -> int:
        """Looks for new versions, without needing the latest to be intact."""
        with self._lock:
            self._count = documents.count(self._exists, self._count)
        return self._count

    def first_since(self, step: int, version: int | None = None) -> int:
        """The earliest version at or after `step`, searching back from `version` or from the latest."""
        version = max(self._count - 1, 0) if version is None else version
        while version > 0 and self[version - 1].step >= step:
            version -= 1
        return version

    def snapshots(self) -> list[Manifest]:
        """The snapshots from which a host can start, oldest first."""
        found = []
        for key in self._store.list(layout.SNAPSHOTS):
            try:
                offer = self._get(key)
            except InputError as error:
                say_once(f"Ignoring a snapshot: {error}")
            else:
                if offer:
                    found.append(offer)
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
