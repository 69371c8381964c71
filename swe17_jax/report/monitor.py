"""Shows a run as it goes: a progress bar, and TensorBoard events."""

import contextlib
from collections.abc import Callable
from typing import Self

from swe17_jax.errors import StoreError
from swe17_jax.progress import bar, say
from swe17_jax.protocols import Store
from swe17_jax.report.events import EventWriter
from swe17_jax.report.metrics import MetricsReader, Row, describe_evaluation
from swe17_jax.store import documents, layout
from swe17_jax.store.heartbeat import TrainerStatus

_SHOWN = {
    "reward": ("reward/mean", ".2f"),
    "entropy": ("entropy", ".3f"),
    "mismatch": ("mismatch_kl", ".1e"),
    "delta": ("sync/delta_frac", ".1%"),
}


class Monitor:
    """Follows a run from its store. `watch` is called with all the rows whenever there are new ones."""

    def __init__(self, store: Store, steps: int, watch: Callable[[list[Row]], object] | None = None) -> None:
        self._watch = watch
        self._store = store
        self._reader = MetricsReader(store)
        self._events = EventWriter(store)
        self._shown: dict[str, str] = {}
        self._record(self._reader.refresh())
        self._bar = bar("Training", steps, initial=self._reader.step, unit="step", miniters=0, smoothing=0)

    @property
    def rows(self) -> list[Row]:
        """The run's metrics so far."""
        return self._reader.rows

    def refresh(self) -> None:
        """Reads what is new, and updates the bar and TensorBoard."""
        self._record(self._reader.refresh())
        trainer = documents.read_or_skip(self._store, layout.TRAINER_STATUS, TrainerStatus)
        parts = [f"{label} {text}" for label, text in self._shown.items()]
        self._bar.set_postfix_str(", ".join([*parts, trainer.activity] if trainer else parts), refresh=False)
        self._bar.update(self._reader.step - self._bar.n)

    def _record(self, rows: list[Row]) -> None:
        self._events.add(rows)
        for row in rows:
            self._shown |= {
                label: format(row[n], form) for label, (n, form) in _SHOWN.items() if row.get(n) is not None
            }
            if "eval/errors" in row:
                say(describe_evaluation(row))
        if rows and self._watch:
            self._watch([dict(row) for row in self.rows])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with contextlib.closing(self._bar):
            if not isinstance(error, StoreError):  # or it would wait out another round of retries
                self.refresh()
                self._events.flush()
