"""Where a run stands."""

import time
from typing import Any

from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout
from swe17_jax.store.heartbeat import TrainerStatus, read_hosts
from swe17_jax.store.results import read_run
from swe17_jax.sync.manifest import History, Manifest


def is_done(store: Store, steps: int, manifests: list[Manifest]) -> bool:
    """The last step is published, recorded and evaluated."""
    if not manifests or manifests[-1].step < steps:
        return False
    keys = [layout.evaluation(manifests[-1].version), *([layout.metrics(steps)] if steps else [])]
    return all(store.get(key) is not None for key in keys)


def read_status(store: Store) -> dict[str, Any]:
    steps = read_run(store).config["steps"]
    trainer = documents.read(store, layout.TRAINER_STATUS, TrainerStatus)
    hosts = read_hosts(store, trainer.epoch) if trainer else []
    manifests = History(store).refresh()  # read last, so that no host is ahead of it
    latest = manifests[-1] if manifests else None
    return {
        "step": max(trainer.step if trainer else 0, latest.step if latest else 0),
        "steps": steps,
        "version": latest.version if latest else None,
        "digest": latest.digest if latest else None,
        "done": is_done(store, steps, manifests),
        "trainer": trainer
        and {"activity": trainer.activity, "heard_s_ago": round(time.time() - trainer.time, 1)},
        "hosts": [{"name": host.name, "version": host.version, "digest": host.digest} for host in hosts],
    }
