"""Where a run stands."""

import time
from typing import Any

from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout
from swe17_jax.store.done import is_done
from swe17_jax.store.heartbeat import FINISHED, STOPPED, HostStatus, TrainerStatus, read_hosts
from swe17_jax.store.results import read_run
from swe17_jax.store.versions import History
from swe17_jax.sync.config import SyncConfig

_OF_A_HOST = ("name", "version", "digest", "tokens_per_s", "fetch_s", "pause_s", "activity")


def read_status(store: Store) -> dict[str, Any]:
    """What `swe17 status` shows: the step, the latest version, and each role's last heartbeat."""
    config = read_run(store).config
    steps, silence_s = config["steps"], config.get("sync.silence_s", SyncConfig.silence_s)
    trainer = documents.read_or_skip(store, layout.TRAINER_STATUS, TrainerStatus)
    hosts = read_hosts(store, trainer.time - silence_s if trainer else 0.0)
    latest = History(store).refresh()  # read last, so that no host is ahead of it

    def has_left(host: HostStatus) -> bool:  # those that saw the run to its end stay on the list
        return host.activity == STOPPED or (host.activity == FINISHED and host.step != steps)

    def describe(host: HostStatus) -> dict[str, Any]:
        lag = None if latest is None or host.version is None else latest.version - host.version
        return {name: getattr(host, name) for name in _OF_A_HOST} | {"lag": lag} | _heard(host.time)

    return {
        "step": max(trainer.step if trainer else 0, latest.step if latest else 0),
        "steps": steps,
        "version": latest.version if latest else None,
        "digest": latest.digest if latest else None,
        "done": is_done(store, steps, latest),
        "trainer": trainer and {"activity": trainer.activity} | _heard(trainer.time),
        "hosts": [describe(host) for host in hosts if not has_left(host)],
    }


def _heard(when: float) -> dict[str, float]:
    return {"heard_s_ago": round(time.time() - when, 1)}
