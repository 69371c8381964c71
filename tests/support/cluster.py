"""A trainer and rollout hosts, each a process of its own, as users start them."""

import itertools
import json
import subprocess
import time

from swe17_jax.store import layout
from tests.support.commands import start

PATIENCE_S = 900  # for any one thing to happen; past that it is a hang


class Cluster:
    """A context manager. `store` is the run's, and `roles` maps each live process's name to it."""

    def __init__(self, store, logs, environment=None):
        self.store, self.roles = store, {}
        self._logs, self._environment, self._starts = logs, environment or {}, itertools.count()
        self._all = []
        logs.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._all:
            process.kill()
            process.communicate()

    def start(self, name, command, *flags, environment=None):
        log = self._logs / f"{next(self._starts):03d}-{name}.log"
        environment = self._environment | (environment or {})
        with log.open("w") as file:
            run_dir = f"--run_dir={self.store.url('')}"
            process = start(command, run_dir, *flags, environment=environment, stderr=file)
        process.log, process.again = log, lambda: self.start(name, command, *flags, environment=environment)
        self.roles[name] = process
        self._all.append(process)
        return process

    def wait(self, condition, what):
        """Fails if a role does, or if it takes too long."""
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            for process in self.roles.values():
                assert not process.poll(), f"{process.log} failed:\n{process.log.read_text()[-3000:]}"
            assert time.monotonic() < deadline, f"hung while waiting for {what}; see {self._logs}"
            time.sleep(0.1)

    def wait_for_exit(self, process):
        """Returns its exit status and its log."""
        self.wait(lambda: process.poll() is not None, f"the end of {process.log}")
        return process.returncode, process.log.read_text()

    def wait_for_step(self, step):
        self.wait(lambda: self.store.get(layout.ledger(step)), f"step {step}")

    def finish(self):
        for process in self.roles.values():
            status, log = self.wait_for_exit(process)
            assert status == 0, log[-3000:]

    def ask(self, command):
        """The JSON that a command prints about the run."""
        arguments = command, f"--run_dir={self.store.url('')}", "--json"
        with start(*arguments, environment=self._environment, stderr=subprocess.PIPE) as process:
            out, err = process.communicate()
        assert process.returncode == 0, err
        return [json.loads(line) for line in out.splitlines()]
