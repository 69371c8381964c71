"""A tiny run on an emulated bucket, with a trainer and three hosts, under faults that a seed chooses.

The seed fixes which faults come at which steps. What a process is doing at that moment is chance.
"""

import collections
import json
import random
import re
import signal
import time

from swe17_jax.store import layout
from swe17_jax.store.gcs import GcsStore
from swe17_jax.store.heartbeat import read_hosts
from tests.support.cluster import Cluster

HOSTS = ("host0", "host1", "host2")
_WRITES = [f"write run/{x}" for x in ("ledger/", "versions/", "weights/", "groups/", "metrics/", "check")]
_READS = ["get run/weights/", "get run/groups/", "get run/versions/", "list run/groups/"]
LINK_FAULTS = {"429": _WRITES + _READS, "503": _WRITES + _READS, "cut": _READS, "lost": _WRITES}
PROCESS_FAULTS = ("kill trainer", "kill host", "rival", "zombie", "kill all", "preempt trainer")
KINDS = (*LINK_FAULTS, *PROCESS_FAULTS)
_CALM_STEPS = 8  # at the end, for the last faults to fire in


class Soak:
    def __init__(self, bucket, folder, seed):
        self._proxy, self._folder, self._rng = bucket.proxy, folder, random.Random(seed)
        self.store = GcsStore(f"{bucket.url}/run")
        # Compiled programs are kept, so that a restart costs seconds.
        compiled = {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
        compiled["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        self.cluster = Cluster(self.store, folder / "logs", bucket.environment | compiled)
        self.fired = {}  # by number, the faults that took effect
        self.held = set()  # each version and digest that a host has reported

    def run(self, faults, steps, *flags):
        """Spreads the faults over the steps, in a seeded order, and waits for the run's end."""
        cluster, faults = self.cluster, self._rng.sample(faults, len(faults))
        shared = f"--cache_dir={self._folder / 'cache'}", "--poll_s=0.2"
        mesh = "--devices.tensor_parallel=2", "--engine.slots=32", "--poll_s=0.2"
        often = "--train.checkpoint_every=4", "--sync.snapshot_every=5", "--sync.silence_s=12"
        with cluster:
            cluster.start("host0", "rollout", *shared)  # before there is a run
            cluster.start("trainer", "train", "--preset=tiny", f"--steps={steps}", *often, *flags)
            cluster.wait(lambda: self.store.get(layout.RUN), "the run")
            cluster.start("host1", "rollout", *shared)
            cluster.start("host2", "rollout", *mesh, environment={"JAX_NUM_CPU_DEVICES": "2"})
            due = collections.defaultdict(list)
            for number, kind in enumerate(faults):
                due[1 + number * (steps - _CALM_STEPS) // len(faults)].append((number, kind))
            for step in range(1, steps + 1):
                cluster.wait_for_step(step)
                self.held |= {(host.version, host.digest) for host in read_hosts(self.store, 0)}
                for number, kind in due[step]:
                    (self._spoil if kind in LINK_FAULTS else self._disturb)(number, kind)
            cluster.finish()

    def check(self, steps):
        """Reads the stored JSON itself. Returns what `replay` says."""

        def objects(folder):
            return [json.loads(self.store.get(key)) for key in self.store.list(folder)]

        entries, versions = objects("ledger"), objects("versions")
        assert [entry["step"] for entry in entries] == list(range(1, steps + 1))
        taken = [group for entry in entries for group in entry["trained"]]
        assert len(taken) == len({group["key"] for group in taken}) == len({group["hash"] for group in taken})
        # One version a step: every restarted trainer arrived at the weights that had been published.
        assert [version["step"] for version in versions] == list(range(steps + 1))
        assert self.held - {(None, None)} <= {(version["version"], version["digest"]) for version in versions}

        (status,), (replay,) = self.cluster.ask("status"), self.cluster.ask("replay")
        assert status["done"]
        finished = [host["digest"] for host in status["hosts"] if host["activity"] == "finished"]
        assert finished == [versions[-1]["digest"]] * len(HOSTS)
        assert (replay["from_step"], replay["to_step"], replay["matches"]) == (0, steps, True)
        assert replay["digest"] == versions[-1]["digest"]
        return replay

    def _spoil(self, number, kind):
        target = self._rng.choice(LINK_FAULTS[kind])

        def match(request):
            if found := re.match(target, str(request)):
                self.fired[number] = kind
            return found

        self._proxy.inject(kind, self._rng.randint(1, 3), match)

    def _disturb(self, number, kind):
        cluster, host = self.cluster, self._rng.choice(HOSTS)
        time.sleep(self._rng.random())  # or it would always strike just after a ledger entry
        if kind in ("rival", "zombie"):
            self._depose(kind)
        else:
            names = {"kill host": [host], "kill all": [*cluster.roles]}.get(kind, ["trainer"])
            stop = signal.SIGTERM if kind == "preempt trainer" else signal.SIGKILL
            victims = [cluster.roles.pop(name) for name in names]
            for process in victims:
                process.send_signal(stop)
            for process in victims:
                status, log = cluster.wait_for_exit(process)
                assert status == (130 if stop == signal.SIGTERM else -stop), log
                process.again()
            if "trainer" in names:
                self._await_successor()
        self.fired[number] = kind

    def _await_successor(self, until_it_steps=True):
        """So that the next fault strikes a trainer at work, and not one that is still importing JAX."""
        epoch = len(self.store.list(layout.TRAINERS))
        self.cluster.wait(lambda: self.store.get(layout.trainer(epoch)), "a new trainer")
        if until_it_steps:
            self.cluster.wait_for_step(len(self.store.list(layout.LEDGER)) + 1)

    def _depose(self, kind):
        """The first trainer is frozen until a rival has claimed the run. A zombie wakes a step later."""
        old = self.cluster.roles.pop("trainer")
        old.send_signal(signal.SIGSTOP)
        old.again()
        self._await_successor(until_it_steps=kind == "zombie")
        old.send_signal(signal.SIGCONT)
        status, log = self.cluster.wait_for_exit(old)
        assert (status, "another trainer" in log.splitlines()[-1], "Traceback" in log) == (1, True, False), (
            log
        )
        if kind == "rival":
            self.cluster.wait_for_step(len(self.store.list(layout.LEDGER)) + 1)
