"""Shows a run as it goes: a progress bar, and TensorBoard events."""

import tensorboardX
from tensorboardX.proto.summary_pb2 import Summary

from swe17_jax.progress import bar, say
from swe17_jax.protocols import Store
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
    def __init__(self, store: Store, steps: int) -> None:
        self._store, self._reader = store, MetricsReader(store)
        self._shown: dict[str, str] = {}
        # Written afresh from the stored metrics, the events have no gap or repeat after a resume.
        for key in store.list(layout.TENSORBOARD):
            if key.startswith(f"{layout.TENSORBOARD}/events.out.tfevents."):
                store.delete(key)
        self._writer = tensorboardX.FileWriter(store.url(layout.TENSORBOARD), flush_secs=10)
        self._record(self._reader.refresh())
        self._bar = bar("Training", steps, initial=self._reader.step, unit="step", miniters=0, smoothing=0)

    def refresh(self) -> None:
        self._record(self._reader.refresh())
        trainer = documents.read(self._store, layout.TRAINER_STATUS, TrainerStatus)
        parts = [f"{label} {text}" for label, text in self._shown.items()]
        self._bar.set_postfix_str(", ".join([*parts, trainer.activity] if trainer else parts), refresh=False)
        self._bar.update(self._reader.step - self._bar.n)

    def _record(self, rows: list[Row]) -> None:
        for row in rows:
            # Not add_scalar, which would rename pass@1 to pass_1.
            values = [
                {"tag": name, "simple_value": x}
                for name, x in row.items()
                if name != "step" and x is not None
            ]
            self._writer.add_summary(Summary(value=values), row["step"])
            self._shown |= {
                label: format(row[n], form) for label, (n, form) in _SHOWN.items() if row.get(n) is not None
            }
            if "eval/errors" in row:
                say(describe_evaluation(row))

    def close(self) -> None:
        self.refresh()
        self._bar.close()
        self._writer.close()
