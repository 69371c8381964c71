"""A run's metrics, a row a step: the trainer's values merged with the hosts' evaluations."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from swe17_jax.parallel import in_threads
from swe17_jax.protocols import Store
from swe17_jax.report.scores import paired_gain, summarise
from swe17_jax.store import documents, layout
from swe17_jax.store.pins import pinned
from swe17_jax.store.results import Evaluation, StepMetrics

T = TypeVar("T")
Row = dict[str, Any]


class MetricsReader:
    """Follows a run as it goes, reading each object once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rows: dict[int, Row] = {}
        self._first: Evaluation | None = None
        self._unpaired: list[Evaluation] = []
        self._evaluated: set[int] = set()
        self._owed = 0  # no earlier version can still be evaluated
        self.step = 0

    @property
    def rows(self) -> list[Row]:
        """Every row read so far, in order of step."""
        return [self._rows[step] for step in sorted(self._rows)]

    def refresh(self) -> list[Row]:
        """Returns what is new. An evaluation comes as a row of its own, some time after its step."""
        last = documents.count(
            lambda index: self._store.get(layout.metrics(index + 1)) is not None, self.step
        )
        keys = map(layout.metrics, range(self.step + 1, last + 1))
        news: list[Row] = [{"step": found.step, **found.values} for found in self._read(keys, StepMetrics)]
        self.step = last

        fresh = list(self._new_evaluations())
        if first := next((evaluation for evaluation in reversed(fresh) if evaluation.step == 0), None):
            # Another host may have finished a later version sooner.
            self._first, fresh, self._unpaired = first, self._unpaired + fresh, []
        for evaluation in fresh:
            values = summarise(evaluation)
            if self._first is None:
                self._unpaired.append(evaluation)
            elif evaluation.step > 0:
                values |= paired_gain(self._first, evaluation)
            news.append({"step": evaluation.step, **{f"eval/{name}": x for name, x in values.items()}})
        for row in news:
            self._rows.setdefault(row["step"], {}).update(row)
        return news

    def _new_evaluations(self) -> Iterator[Evaluation]:
        pins = pinned(self._store)  # first: a pin goes only after its evaluation is written
        listed = map(layout.number_of, self._store.list(layout.EVALS, layout.evaluation(self._owed)))
        versions = sorted({version for version in listed if version is not None} - self._evaluated)
        self._evaluated.update(versions)
        self._owed = min([*pins, max(self._evaluated, default=0)])
        return self._read(map(layout.evaluation, versions), Evaluation)

    def _read(self, keys: Iterable[str], kind: type[T]) -> Iterator[T]:
        return filter(None, in_threads(lambda key: documents.read_or_skip(self._store, key, kind), keys))


def read_metrics(store: Store) -> list[Row]:
    """All of a run's metrics, a row for each step."""
    reader = MetricsReader(store)
    reader.refresh()
    return reader.rows


def describe_evaluation(row: Row) -> str:
    """A sentence that gives a row's held-out pass@1, and its gain since step 0."""
    if "eval/pass@1" not in row:
        return f"Step {row['step']}: every held-out episode ended in an error"
    text = f"Step {row['step']}: held-out pass@1 {row['eval/pass@1']:.1%}"
    if "eval/gain" in row:
        gain, low, high = (100 * row[f"eval/gain{end}"] for end in ("", "/low", "/high"))
        text += f", {gain:+.1f} points since step 0 (paired 95% interval {low:+.1f} to {high:+.1f})"
    return f"{text}; {row['eval/unparseable_frac']:.1%} of replies unparseable"
