"""A real host's generation rate while it takes updates over 100 Mbit/s with a round trip of 150 ms.

    python -m tests.long.slow_link FINISHED_RUN experiments/results/slow_link.json [SECONDS_A_PERIOD]

The run's own versions are published again on an emulated bucket. Periods that begin with an update alternate
with periods that have none, so that a drift in the machine's speed cancels.
"""

import asyncio
import dataclasses
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np

from swe17_jax.engine.native.scheduler import Scheduler
from swe17_jax.options import override
from swe17_jax.presets import PRESETS
from swe17_jax.progress import bar
from swe17_jax.rollout.host import Host
from swe17_jax.run.load import read_stored
from swe17_jax.run.roles import make_host
from swe17_jax.store import layout
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.gcs import GcsStore
from swe17_jax.store.heartbeat import TrainerStatus, heartbeat
from swe17_jax.store.versions import History, Manifest
from tests.support.bucket import Bucket

BITS_PER_S, ROUND_TRIP_S = 100e6, 0.15
WARM_UP = 2  # updates, which compile the patches
SETTINGS = {"lockstep": False, "engine.slots": 64}


def measure(source: FolderStore, near: GcsStore, host: Host, period_s: float) -> dict:
    def update(manifest: Manifest) -> tuple[float, float]:
        """When its manifest was stored, and when the engine had it."""
        for key in [*source.list(manifest.folder), layout.manifest(manifest.version)]:
            near.put(key, source.get(key))
        published = time.monotonic()
        while host.status().version != manifest.version:
            assert time.monotonic() < published + 300, "the host has not followed"
            time.sleep(0.01)
        return published, time.monotonic()

    history, spans, pauses = History(source), [], []
    history.refresh()
    first, *manifests = history
    start, end = update(first)
    with bar("Updating", len(manifests)) as progress:
        for manifest in manifests:
            spans.append(update(manifest))
            pauses.append(host.status().pause_s)
            time.sleep(max(spans[-1][0] + 2 * period_s - time.monotonic(), 0))
            progress.update()
    time.sleep(5)
    return {
        "snapshot": {"MB": round(first.stored_bytes / 1e6, 1), "seconds": round(end - start, 1)},
        "delta_MB": round(np.median([m.stored_bytes for m in manifests[WARM_UP:]]) / 1e6, 2),
        "spans": np.array(spans[WARM_UP:]),
        "pauses": pauses[WARM_UP:],
    }


def summarise(found: dict, steps: list[tuple[float, int]], period_s: float) -> dict:
    (published, applied), pauses = found.pop("spans").T, found.pop("pauses")
    times, counts = np.transpose(steps)

    def tokens(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return np.interp(end, times, counts.cumsum()) - np.interp(start, times, counts.cumsum())

    updating = tokens(published, published + period_s) / period_s
    quiet = tokens(published + period_s, published + 2 * period_s) / period_s
    until_applied = tokens(published, applied).sum() / (applied - published).sum()
    error = np.std(updating - quiet, ddof=1) / np.sqrt(len(quiet)) / quiet.mean()
    return found | {
        "updates": len(pauses),
        "period_s": period_s,
        "quiet_tokens_per_s": round(quiet.mean(), 1),
        "kept_over_a_period": round(updating.mean() / quiet.mean(), 3),
        "its_standard_error": round(error, 3),
        "kept_from_published_to_applied": round(until_applied / quiet.mean(), 3),
        "lag_s": {
            "median": round(np.median(applied - published), 2),
            "most": round(max(applied - published), 2),
        },
        "pause_s": {"median": round(np.median(pauses), 3), "most": max(pauses)},
    }


def main(run_dir: str, out: str, period: str = "15") -> None:
    source, stop, steps, record = FolderStore(run_dir), threading.Event(), [], Scheduler.record

    def counted(self: Scheduler, *args: object) -> object:
        steps.append((time.monotonic(), sum(run.draws for run in self._runs.values())))
        return record(self, *args)

    with tempfile.TemporaryDirectory() as folder, Bucket(folder) as bucket:
        url, link = f"{bucket.url}/run", bucket.another_proxy()
        link.shape(BITS_PER_S, ROUND_TRIP_S)
        os.environ.update(bucket.environment)
        near = GcsStore(url)
        os.environ.update(link.environment)
        far = GcsStore(url)
        for key in [layout.RUN, *source.list(layout.MODEL), layout.TRAIN_TASKS, layout.EVAL_TASKS]:
            near.put(key, source.get(key))
        run = read_stored(near, url)
        host = make_host(
            far, dataclasses.replace(run, config=override(run.config, SETTINGS)), PRESETS[run.config.preset]
        )
        hungry = TrainerStatus(0, 0, "waiting", backlog_full=False, wave=None)
        serving = threading.Thread(target=lambda: asyncio.run(host.serve(stop)), daemon=True)
        with heartbeat(near, layout.TRAINER_STATUS, lambda: hungry, 5, 5):
            with mock.patch.object(Scheduler, "record", counted):
                serving.start()
                found = measure(source, near, host, float(period))
            stop.set()
            serving.join()
    Path(out).write_text(json.dumps(summarise(found, steps, float(period)), indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
