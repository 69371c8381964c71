"""What a host knows of the trainer."""

import time

from swe17_jax.errors import require
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout
from swe17_jax.store.heartbeat import FINISHED, STOPPED, TrainerStatus
from swe17_jax.store.results import read_run


class Listener:
    """Reads the trainer's heartbeat and the run's record."""

    def __init__(self, store: Store, silence_s: float) -> None:
        self._store, self._silence_s = store, silence_s
        self._heard_at = time.monotonic()  # by our own clock, which need not agree with the trainer's
        self._silent = False
        self.trainer: TrainerStatus | None = None
        self.run = read_run(store)

    @property
    def steps(self) -> int:
        """The run's last step, which a resumed trainer may have changed."""
        return self.run.config["steps"]

    @property
    def is_gone(self) -> bool:
        """Whether the trainer has left or fallen silent."""
        return self._silent or (self.trainer is not None and self.trainer.activity in (STOPPED, FINISHED))

    @property
    def reason_to_pause(self) -> str:
        """Why hosts should not play just now, or an empty string."""
        if self.is_gone or self.trainer is None:
            return "waiting for a trainer"
        return "paused: the trainer has enough groups" if self.trainer.backlog_full else ""

    def listen(self) -> None:
        """Reads the store again."""
        heard, known = documents.read_or_skip(self._store, layout.TRAINER_STATUS, TrainerStatus), self.trainer
        run = read_run(self._store)  # second, so that it is no older than the trainer that was heard
        require(run.id == self.run.id, f"the run in {self._store.url('')} was replaced by another")
        self.run, self._silence_s = run, run.config.get("sync.silence_s", self._silence_s)
        # A deposed trainer may overwrite the heartbeat before it finds out.
        if heard and heard != known and (known is None or heard.epoch >= known.epoch):
            self.trainer, self._heard_at = heard, time.monotonic()
        was_silent, self._silent = self._silent, time.monotonic() - self._heard_at > self._silence_s
        if self._silent and not was_silent:
            say(f"No word from the trainer for {self._silence_s:.0f} s; waiting for it")
