"""The receiving end of weight sync: one copy of the published weights, in host memory."""

import math

from flax.traverse_util import flatten_dict

from swe17_jax.errors import InputError
from swe17_jax.progress import bar, say, say_once
from swe17_jax.protocols import Store
from swe17_jax.records import Needs, WeightChange
from swe17_jax.store.versions import History, Manifest
from swe17_jax.sync.cache import Cache
from swe17_jax.sync.chunks import Weights
from swe17_jax.sync.codec import DeltaError
from swe17_jax.sync.handler import DeltaCheckpointHandler, DeltaRestore
from swe17_jax.sync.parts import SPARSE, host_memory


class Subscriber:
    """Holds one version of a run's weights, and moves to another by snapshots and deltas."""

    def __init__(
        self,
        store: Store,
        cache: Cache | None = None,
        history: History | None = None,
        needs: Needs | None = None,
    ) -> None:
        """With `needs`, only those chunks of `weights` are fetched and held."""
        self._needs = needs
        self._handler = DeltaCheckpointHandler(store=store, cache=cache)
        self._changes: list[WeightChange] | None = None
        self.history = History(store) if history is None else history
        self.held: Manifest | None = None
        self.weights: Weights = {}
        self.broken: dict[str, str] = {}  # the folders of weights that have failed, in order, and why

    def advance(self, version: int) -> None:
        """Moves to a version in `history` by the cheapest route that works, or raises DeltaError.

        Either way `weights` are those of `held`, whole.
        """
        while self.held is None or self.held.version != version:
            route = self._route(version)
            with bar(f"Fetching version {version}", len(route), leave=False, delay=5) as progress:
                for manifest in route:
                    try:
                        self._apply(manifest)
                    except DeltaError as error:
                        say(f"Version {manifest.version} cannot be applied: {error}")
                        self.broken[manifest.folder] = str(error)
                        break
                    progress.update()

    def take_changes(self) -> list[WeightChange] | None:
        """Where `weights` have changed since the last call. None stands for everywhere."""
        changes, self._changes = self._changes, []
        return changes

    def _route(self, version: int) -> list[Manifest]:
        """Deltas from the version held, or a snapshot and the deltas after it: whichever has fewer bytes."""
        try:
            target = self.history[version]
        except InputError as error:
            raise DeltaError(f"version {version} cannot be reached: {error}") from None
        held, cause = self.held.version if self.held else None, ""
        if held is not None and target.parent == held and target.folder not in self.broken:
            return [target]
        offers = self.history.snapshots()
        best, least = None, math.inf
        chain: list[Manifest] = []  # the deltas after `link`, last first
        link, cost = version, 0
        while cost < least:
            if link == held:
                return chain[::-1]
            try:
                own = [self.history[link]]
            except InputError as error:
                say_once(f"Version {link} cannot be applied: {error}")
                own, cause = [], str(error)
            ways = [m for m in (*own, *offers) if m.version == link and m.folder not in self.broken]
            for snapshot in (way for way in ways if way.parent is None):
                if cost + snapshot.stored_bytes < least:
                    best, least = [snapshot, *chain[::-1]], cost + snapshot.stored_bytes
            delta = next((way for way in ways if way.parent is not None), None)
            if delta is None or delta.parent is None or (best and (held is None or held > link)):
                break
            chain.append(delta)
            link, cost = delta.parent, cost + delta.stored_bytes
        if best is None:
            cause = cause or next(reversed(self.broken.values()), f"version {link} has no weights")
            raise DeltaError(f"version {version} cannot be reached: {cause}")
        return best

    def _apply(self, manifest: Manifest) -> None:
        if manifest.parent is None:
            self.held, self.weights, self._changes = None, {}, None  # first, or there would be two copies
        args = DeltaRestore(
            self.weights or None, digest=manifest.digest, changes=self._changes, needs=self._needs
        )
        self.weights = flatten_dict(self._handler.restore(manifest.folder, args), sep="/")
        self.held = manifest
        listed = sum(len(change.offsets) for change in self._changes or () if change.offsets is not None)
        # An engine takes up to 18 bytes to stage each, and a process may hold only a share of the weights.
        if listed > min(SPARSE * sum(array.size for array in self.weights.values()), host_memory() / 128):
            self._changes = None
