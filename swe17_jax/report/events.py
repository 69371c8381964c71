"""TensorBoard's event files, in a store that cannot append."""

import itertools
import tempfile
import time
from pathlib import Path

from swe17_jax.parallel import in_threads
from swe17_jax.protocols import Store
from swe17_jax.report.metrics import Row
from swe17_jax.store import layout

_PREFIX = f"{layout.TENSORBOARD}/events.out.tfevents."
_FLUSH_S = 30


class EventWriter:
    """Writes metrics for TensorBoard. Each flush is a new file, and they are read in order of name."""

    def __init__(self, store: Store) -> None:
        """Deletes earlier event files. The caller adds all rows again, so a resume leaves no gap."""
        list(in_threads(store.delete, (k for k in store.list(layout.TENSORBOARD) if k.startswith(_PREFIX))))
        self._store = store
        self._flushed = time.monotonic()
        started = int(time.time())
        self._keys = (f"{_PREFIX}{started}.{number:08d}" for number in itertools.count())
        self._events: list[dict] = []

    def add(self, rows: list[Row]) -> None:
        """Buffers these rows, and flushes if it has not done so for a while."""
        for row in rows:
            # Not add_scalar, which would rename pass@1 to pass_1.
            values = [{"tag": n, "simple_value": x} for n, x in row.items() if n != "step" and x is not None]
            self._events.append({"wall_time": time.time(), "step": row["step"], "summary": {"value": values}})
        if time.monotonic() - self._flushed >= _FLUSH_S:
            self.flush()

    def flush(self) -> None:
        """Writes the buffered rows as one file."""
        if not self._events:
            return
        # Imported late: where PyTorch is installed, tensorboardX takes seconds to import it.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        with tempfile.TemporaryDirectory() as folder:
            writer = RecordWriter(f"{folder}/events")
            # Without this version, an evaluation that comes late would be taken for a restart.
            for event in ({"wall_time": time.time(), "file_version": "brain.Event:2"}, *self._events):
                writer.write(Event(**event).SerializeToString())
            writer.close()
            self._store.put(next(self._keys), Path(folder, "events").read_bytes())
        self._events, self._flushed = [], time.monotonic()
