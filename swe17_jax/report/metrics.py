"""A run's metrics, a row a step: the trainer's values merged with the hosts' evaluations."""

from typing import Any

from swe17_jax.protocols import Store
from swe17_jax.report.scores import paired_gain, summarise
from swe17_jax.store import documents, layout
from swe17_jax.store.results import Evaluation, StepMetrics

Row = dict[str, Any]


class MetricsReader:
    """Follows a run as it goes, reading each object once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rows: dict[int, Row] = {}
        self._first: Evaluation | None = None
        self._evaluated: set[str] = set()
        self.step = 0

    @property
    def rows(self) -> list[Row]:
        return [self._rows[step] for step in sorted(self._rows)]

    def refresh(self) -> list[Row]:
        """Returns what is new. An evaluation comes as a row of its own, some time after its step."""
        news: list[Row] = []
        while found := documents.read(self._store, layout.metrics(self.step + 1), StepMetrics):
            self.step += 1
            news.append({"step": self.step, **found.values})
        for key in self._store.list(layout.EVALS):
            if key not in self._evaluated and (evaluation := documents.read(self._store, key, Evaluation)):
                self._evaluated.add(key)
                if evaluation.step == 0:
                    self._first = evaluation
                values = summarise(evaluation)
                if self._first and evaluation.step > 0:
                    values |= paired_gain(self._first, evaluation)
                news.append({"step": evaluation.step, **{f"eval/{name}": x for name, x in values.items()}})
        for row in news:
            self._rows.setdefault(row["step"], {}).update(row)
        return news


def read_metrics(store: Store) -> list[Row]:
    reader = MetricsReader(store)
    reader.refresh()
    return reader.rows


def describe_evaluation(row: Row) -> str:
    if "eval/pass@1" not in row:
        return f"Step {row['step']}: the sandbox broke in every held-out episode"
    text = f"Step {row['step']}: held-out pass@1 {row['eval/pass@1']:.1%}"
    if "eval/gain" in row:
        gain, low, high = (100 * row[f"eval/gain{end}"] for end in ("", "/low", "/high"))
        text += f", {gain:+.1f} points since step 0 (paired 95% interval {low:+.1f} to {high:+.1f})"
    return f"{text}; {row['eval/unparseable_frac']:.1%} of replies unparseable"
