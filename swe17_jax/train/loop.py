"""The trainer's loop: choose groups, write the ledger, step, publish, checkpoint."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable

from swe17_jax.distributed import world
from swe17_jax.errors import require
from swe17_jax.model.transformer import Params
from swe17_jax.parallel import in_threads
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout, ledger
from swe17_jax.store.heartbeat import FINISHED, STOPPED, Periodic, TrainerStatus, heartbeat
from swe17_jax.store.results import StepMetrics, read_run
from swe17_jax.store.versions import is_done, pin, unpin
from swe17_jax.sync.publisher import Publisher
from swe17_jax.train.checkpoints import Checkpoints, list_checkpoints
from swe17_jax.train.chooser import Chooser, NoSignal, Solved
from swe17_jax.train.epoch import Epoch
from swe17_jax.train.learner import Learner
from swe17_jax.train.plan import Plan, take_step


class Trainer:
    """Call `restore`, then `train`."""

    def __init__(self, store: Store, plan: Plan, learner: Learner, stop: threading.Event) -> None:
        self._store, self._plan, self._learner, self._stop = store, plan, learner, stop
        self._epoch = Epoch(store)
        self._publisher = Publisher(store, self._epoch.number, plan.sync, self._epoch.check)
        self._checkpoints = Checkpoints(store, self._epoch.number, plan.train.prune)
        self._step = 0  # of the learner's state
        self._budgets: dict[str, float] = {}  # by task, as of that step
        self._chosen = 0  # the length of the ledger
        self._activity = "starting"
        self._threads: list[Periodic] = []
        # All that touches the devices. Everything else is the leader's work.
        self._update, self._send = world.everywhere(self._update_here), world.everywhere(self._send_here)
        self._save, self._close = world.everywhere(self._save_here), world.everywhere(self._checkpoints.close)

    def restore(self, initial_params: Callable[[], Params]) -> None:
        """Loads the latest checkpoint or, in a new run, stores checkpoint 0 and version 0.

        Of several processes, only the leader returns.
        """
        store, latest = self._store, self._publisher.history.latest
        if restored := self._checkpoints.restore_latest(self._learner.abstract_state):
            checkpoint, self._learner.state = restored
            self._step, self._budgets = checkpoint.step, dict(checkpoint.budgets)
        else:
            self._learner.start(initial_params())
            self._checkpoints.save(0, self._learner.state, self._budgets)
        world.follow()
        self._chosen = ledger.count_steps(store)
        # The last step may be published and yet have to be taken again, if its entry was damaged.
        whole = self._chosen >= max(self._step, latest.step - 1 if latest else 0)
        require(whole, f"{store.url(layout.ledger(self._chosen + 1))} is missing")
        if restored:
            redo = self._chosen - self._step
            say(f"Resuming from checkpoint {self._step}" + (f", and redoing {redo} steps" if redo else ""))
        settings = ledger.read_entry(store, self._chosen).settings if self._chosen else self._plan.settings
        if changes := ledger.describe_changes(settings, self._plan.settings):
            say(f"Results may differ in their last bits from those of the last start: {', '.join(changes)}")
        self._publish()
        self._chooser = Chooser(store, self._publisher.history, self._plan, self._chosen, self._budgets)

    def train(self, at: Callable[[int], None] = lambda step: None) -> None:
        """Runs until the last step is evaluated, or `stop` is set. Either way it leaves a checkpoint.

        `at` hears each step's number before the wait for its groups, and 0 after the last.
        """
        plan, sync = self._plan, self._plan.sync
        with (
            heartbeat(self._store, layout.TRAINER_STATUS, self._status, sync.poll_s, sync.beat_s) as beats,
            Periodic(lambda: self._chooser.intake.poll(self._chosen), sync.poll_s) as polls,
            Periodic(lambda: self._publisher.tend(plan.train.max_staleness), sync.poll_s) as tending,
        ):
            self._threads = [beats, polls, tending]
            try:
                try:
                    self._take_steps(at)
                finally:
                    self._close()
                if self._step >= self._plan.steps:
                    self._await_evaluations()
            finally:
                self._activity = FINISHED if self._activity == FINISHED else STOPPED

    def _take_steps(self, at: Callable[[int], None]) -> None:
        plan = self._plan
        while self._step < self._plan.steps and not self._stop.is_set():
            at(self._step + 1)
            started = time.monotonic()
            entry = (
                ledger.read_entry(self._store, self._step + 1)
                if self._step < self._chosen
                else self._choose()
            )
            if entry:
                self._take_step(entry, wait_s=time.monotonic() - started)
                if self._step % plan.train.checkpoint_every == 0:
                    self._checkpoint()
        self._checkpoint()
        at(0)

    def _choose(self) -> ledger.Entry | None:
        """Waits for a step's groups and writes its entry. None if it is stopped, or must redo another's."""
        try:
            entry = self._chooser.choose(self._step, self._epoch.number, self._wait)
        except Solved as reason:
            self._end_early(reason)
            return None
        except NoSignal:
            self._checkpoint()
            raise
        if entry is None:
            return None
        self._check()
        ours = ledger.append(self._store, entry)
        if not ours:
            self._chooser = Chooser(
                self._store, self._publisher.history, self._plan, entry.step, self._budgets
            )
        self._chosen = entry.step
        return entry if ours else None

    def _end_early(self, reason: Solved) -> None:
        """Makes this step the last, for the hosts too."""
        say(f"The tasks are solved, so the run ends at step {self._step}: {reason}. It needs harder tasks")
        self._check()
        self._plan = dataclasses.replace(self._plan, steps=self._step)
        self._publish()
        run = read_run(self._store)
        ended = dataclasses.replace(run, config=run.config | {"steps": self._step})
        self._store.put(layout.RUN, documents.encode(ended))

    def _take_step(self, entry: ledger.Entry, wait_s: float) -> None:
        started, self._activity = time.monotonic(), "training"
        metrics = entry.observed | self._update(entry)
        self._step = entry.step
        self._budgets |= entry.budgets
        if metrics["skipped"]:
            say(f"Step {entry.step} was skipped: its gradient is not finite. The weights are unchanged")
        self._check()
        self._publish()
        if self._publisher.latest.step == entry.step:
            metrics["sync/delta_frac"] = self._publisher.latest.delta_frac
        metrics |= {"time/step_s": time.monotonic() - started, "time/wait_s": wait_s}
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        # Create-only: a redone step keeps the metrics that it had.
        self._store.create(layout.metrics(entry.step), documents.encode(StepMetrics(entry.step, values)))

    def _publish(self) -> None:
        self._activity = "publishing"
        with self._publisher.lock:
            self._send(self._step, self._plan.publishes(self._step), self._plan.pins(self._step))

    def _update_here(self, entry: ledger.Entry) -> dict[str, float]:
        return take_step(self._store, self._plan, self._learner, entry)

    def _send_here(self, step: int, due: bool, pinned: bool) -> None:
        self._publisher.publish(step, self._learner.masters, due=due, pinned=pinned)

    def _save_here(self, step: int, budgets: dict[str, float]) -> None:
        self._checkpoints.save(step, self._learner.state, budgets)

    def _checkpoint(self) -> None:
        self._activity, store, config = "saving a checkpoint", self._store, self._plan.train
        self._epoch.check()
        self._save(self._step, self._budgets)
        if config.prune and (kept := list_checkpoints(store)):
            version = self._publisher.history.first_since(kept[0].step - config.max_staleness)
            needed = layout.numbered(layout.GROUPS, version)
            list(in_threads(store.delete, (key for key in store.list(layout.GROUPS) if key < needed)))

    def _await_evaluations(self) -> None:
        self._activity, latest = "waiting for a host to evaluate", self._publisher.latest
        if self._step:
            documents.need(self._store, layout.metrics(self._step))  # without it the run is never done
        evaluation = layout.evaluation(latest.version)
        if self._store.get(evaluation) is None:
            pin(self._store, latest.version)  # it has no pin if --steps was lowered to it
            if self._store.get(evaluation) is not None:  # the last host may have finished and left meanwhile
                unpin(self._store, latest.version)
        while not is_done(self._store, self._plan.steps, latest):
            if self._wait():
                return
        self._activity = FINISHED

    def _wait(self) -> bool:
        self._check()
        return self._stop.wait(self._plan.sync.poll_s)

    def _check(self) -> None:
        self._epoch.check()
        self._checkpoints.check()
        for thread in self._threads:
            thread.check()

    def _status(self) -> TrainerStatus:
        if self._epoch.deposed:
            self._epoch.check()  # which ends the heartbeat: its key is now the other trainer's
        config, chooser = self._plan.train, self._chooser
        chosen = self._chosen  # the next groups are for the step after the one under way
        enough = chosen >= self._plan.steps or chooser.intake.usable(chosen) >= config.groups_per_step
        # With no slack in the bound, whatever is played during a step would be dropped after it.
        futile = chosen - self._publisher.latest.step > config.max_staleness
        missing = chooser.missing
        activity = f"waiting for {missing} more groups" if missing else self._activity
        full = (enough or futile) and not missing
        return TrainerStatus(self._epoch.number, self._step, activity, full, chooser.wave)
