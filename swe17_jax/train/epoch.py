"""Each start of the trainer claims the next epoch, which deposes every earlier trainer."""

import dataclasses
import time

from swe17_jax.distributed import world
from swe17_jax.errors import Error
from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout


@dataclasses.dataclass(frozen=True)
class _Claim:
    time: float


class Epoch:
    """This trainer's number among all that have started on the run. Only the highest may write."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.deposed = False  # as far as `check` has seen
        self.number: int = world.from_leader(self._claim, int)

    def _claim(self) -> int:
        number = documents.count(self._is_claimed)
        while not self._store.create(layout.trainer(number), documents.encode(_Claim(time.time()))):
            number += 1
        return number

    def check(self) -> None:
        """Raises if a later trainer has started."""
        self.deposed = self.deposed or self._is_claimed(self.number + 1)
        if self.deposed:
            raise Error("another trainer has taken over this run")

    def _is_claimed(self, number: int) -> bool:
        return self._store.get(layout.trainer(number)) is not None
