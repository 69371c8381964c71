"""How often weights are published, how they are encoded, and how long they are kept."""

import dataclasses
import math

from swe17_jax.errors import require
from swe17_jax.options import Scope, option
from swe17_jax.sync.codec import CODECS


@dataclasses.dataclass(frozen=True)
class SyncConfig:
    """The `--sync.*` flags."""

    publish_every: int = option(1, "K: optimizer steps between published versions.")
    codec: str = option(
        "xor", "ulp is smaller and slower: for slow links.", choices=CODECS, scope=Scope.CHANGEABLE
    )
    snapshot_every: int = option(
        50, "Versions between snapshots, from which a late host starts.", scope=Scope.CHANGEABLE
    )
    keep_snapshots: int = option(
        2,
        "Weights from before this many snapshots are deleted, except version 0. 0 keeps every version.",
        scope=Scope.CHANGEABLE,
    )
    poll_s: float = option(
        0.0, "Seconds between looks at the store. 0: 0.03 for a folder, 1 for a bucket.", scope=Scope.LOCAL
    )
    silence_s: float = option(
        60.0, "A trainer or host that is not heard for this long is taken to be gone.", scope=Scope.CHANGEABLE
    )

    def __post_init__(self) -> None:
        for name, least in [("publish_every", 1), ("snapshot_every", 1), ("keep_snapshots", 0)]:
            require(getattr(self, name) >= least, f"sync.{name} must be at least {least}")
        require(1 <= self.silence_s < math.inf, "sync.silence_s must be at least 1, and finite")
        require(0 <= self.poll_s <= self.silence_s / 4, "sync.poll_s must be from 0 to sync.silence_s / 4")

    @property
    def beat_s(self) -> float:
        """The seconds between two heartbeats."""
        return max(self.silence_s / 12, self.poll_s)
