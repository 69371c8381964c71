"""Simulated hosts around the real trainer, and a count of the trainer's requests.

How often a polling loop repeats a request depends on the clock. So the count is of distinct requests, and of
the largest listing of each folder: a trainer that looked at more of a longer run would raise one of them.
Orbax writes its checkpoints' files by itself, and those requests are not seen.
"""

import collections
import dataclasses
import itertools
import os
import threading
import time

from swe17_jax.rollout.listener import Listener
from swe17_jax.store import documents, layout
from swe17_jax.store.heartbeat import HostStatus, TrainerStatus
from swe17_jax.store.ledger import read_entry
from swe17_jax.store.results import RunRecord
from swe17_jax.store.versions import History
from swe17_jax.train.checkpoints import list_checkpoints
from tests.support.groups import group
from tests.train.script import HANG_S, Script, trainer, upload, useful, versions

PAGE = 1000  # the keys that GCS lists in one request


class Tally:
    def __init__(self):
        self.requests = collections.Counter()  # how often each was made
        self.listed = collections.Counter()  # the most keys in one listing, by folder

    def summary(self):
        reads = {r: n for r, n in self.requests.items() if r[0] == "get" and r[1].startswith(layout.GROUPS)}
        return {
            "groups_read": len(reads),
            "group_reads": sum(reads.values()),
            "other_distinct_requests": len(self.requests) - len(reads),
            "most_keys_in_a_listing": dict(sorted(self.listed.items())),
            "requests_with_repeats": self.requests.total(),
        }


class Counted:
    """A store that begins a new tally after every `span` steps. A listing is a request for each page."""

    def __init__(self, store, span=None):
        self._store, self._span, self.url = store, span, store.url
        self._lock = threading.Lock()
        self.uploading = threading.Lock()  # so that a listing sees all of a round of uploads, or none
        self.tallies = [Tally()]

    def list(self, prefix, start=""):
        with self.uploading:
            keys = self._store.list(prefix, start)
        with self._lock:
            tally = self.tallies[-1]
            tally.requests.update(("list", prefix, start, page) for page in range(0, len(keys) or 1, PAGE))
            tally.listed[prefix] = max(tally.listed[prefix], len(keys))
        return keys

    def __getattr__(self, method):
        def request(key, *args):
            with self._lock:
                self.tallies[-1].requests[method, key] += 1
                if self._span and (method, key) == ("create", layout.metrics(self._span * len(self.tallies))):
                    self.tallies.append(Tally())
            return getattr(self._store, method)(key, *args)

        return request


def run_with_hosts(store, hosts, at_once, steps, span, **settings):
    """A tally for every `span` steps, and the number of groups uploaded.

    Whenever the trainer waits at a new version, the next `at_once` hosts listen to it, write their
    heartbeats and, unless it pauses them, upload a group each. That is the worst case for back-pressure:
    none of them hears of the backlog before its own group is in it.
    """
    store.create(layout.RUN, documents.encode(RunRecord({"steps": steps}, {}, 64, 64)))
    turns = itertools.cycle(
        [(f"host{i:04d}", Listener(store, HANG_S), itertools.count()) for i in range(hosts)]
    )
    counted, history, played, uploaded = Counted(store, span), History(store), set(), []

    def play():
        latest = history.refresh()
        if latest.version in played or latest.step == steps:
            return
        status = documents.read(store, layout.TRAINER_STATUS, TrainerStatus)
        if not (status and status.step == latest.step and status.activity.startswith("waiting")):
            return  # it also waits for the next batch while a step is under way
        played.add(latest.version)
        stop.deadline = time.monotonic() + HANG_S
        made = group([1, 0], seed=latest.version, version=latest.version)
        with counted.uploading:
            for name, listener, numbers in itertools.islice(turns, at_once):
                listener.listen()
                activity = listener.reason_to_pause or "playing"
                status = HostStatus(name, activity, latest.version, latest.step, heard=listener.trainer.time)
                store.put(layout.host_status(name), documents.encode(status))
                if not listener.reason_to_pause:
                    own = dataclasses.replace(made, task_id=name)
                    uploaded.extend(
                        upload(store, own, first=next(numbers), version=latest.version, host=name)
                    )

    stop = Script(store, play)
    trainer(counted, steps, stop, **settings).train()
    return counted.tallies[:-1], len(uploaded)


def restart(store, steps, **settings):
    """The tally of a trainer that starts, looks for groups, and is stopped."""
    counted, stop = Counted(store), Script(store)
    stop.set()
    trainer(counted, steps + 1, stop, **settings).train()
    return counted.tallies[0]


def lengthen(store, steps):
    """Makes a run look as if it had taken that many steps, by copying its last. An empty store takes one."""
    if not store.list(layout.LEDGER):
        upload(store, *useful(1))
        trainer(store, 1).train()
    last, checkpoint = versions(store)[-1], list_checkpoints(store)[-1]
    entry = read_entry(store, last.step)
    for step in range(last.step + 1, steps + 1):
        (key,) = upload(store, b"never read", version=step - 1)
        taken = [dataclasses.replace(entry.trained[0], key=key)]
        store.create(
            layout.ledger(step), documents.encode(dataclasses.replace(entry, step=step, trained=taken))
        )
        store.create(
            layout.manifest(step), documents.encode(dataclasses.replace(last, version=step, step=step))
        )
    offer = dataclasses.replace(last, version=steps, step=steps, parent=None)  # or a snapshot would be due
    store.create(layout.snapshot(steps, offer.epoch, offer.serial), documents.encode(offer))
    moved = dataclasses.replace(checkpoint, step=steps)
    os.rename(store.url(checkpoint.folder), store.url(moved.folder))
    store.delete(f"{checkpoint.folder}.json")
    store.create(f"{moved.folder}.json", documents.encode(moved))
