"""The trainer's loop: choose groups, write the ledger, step, publish, checkpoint."""

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from swe17_jax.errors import Error, require
from swe17_jax.model.transformer import Params
from swe17_jax.options import option
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.recipe.objective import LossConfig
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.store import documents, layout
from swe17_jax.store.groups import check_group
from swe17_jax.store.heartbeat import FINISHED, Periodic, TrainerStatus, heartbeat, read_hosts
from swe17_jax.store.results import StepMetrics
from swe17_jax.sync.manifest import SyncConfig
from swe17_jax.sync.publisher import Publisher
from swe17_jax.train import ledger
from swe17_jax.train.checkpoints import Checkpoints
from swe17_jax.train.intake import INVALID, NO_SIGNAL, STALE, TRAINED, Arrival, Intake
from swe17_jax.train.learner import Learner
from swe17_jax.train.observe import observe
from swe17_jax.train.step import replays


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    groups_per_step: int = option(8, "Groups with signal in each optimizer step.")
    max_staleness: int = option(4, "A group whose oldest token is more optimizer steps behind is dropped.")
    lockstep_lag: int = option(0, "With --lockstep, how many steps the rollouts' weights are behind.")
    checkpoint_every: int = option(25, "Steps between checkpoints. The steps since one are redone on resume.")
    patience: int = option(256, "Give up after this many groups in a row that cannot be trained on.")

    def __post_init__(self) -> None:
        for name, least in [
            ("groups_per_step", 1),
            ("max_staleness", 0),
            ("lockstep_lag", 0),
            ("checkpoint_every", 1),
            ("patience", 1),
        ]:
            require(getattr(self, name) >= least, f"train.{name} must be at least {least}")


@dataclasses.dataclass(frozen=True)
class Plan:
    """The part of a run's config that the trainer needs."""

    steps: int
    lockstep: bool
    train: TrainConfig
    sync: SyncConfig
    sampling: SamplingConfig
    loss: LossConfig
    vocab_size: int
    context: int
    settings: dict[str, Any]  # for the ledger


def claim_epoch(store: Store) -> int:
    @dataclasses.dataclass
    class Claim:
        time: float

    epoch = len(store.list(layout.TRAINERS))
    while not store.create(layout.trainer(epoch), documents.encode(Claim(time.time()))):
        epoch += 1
    return epoch


class Trainer:
    def __init__(self, store: Store, plan: Plan, learner: Learner, stop: threading.Event) -> None:
        self._store, self._plan, self._learner, self._stop = store, plan, learner, stop
        self._epoch = claim_epoch(store)
        self._publisher = Publisher(store, self._epoch)
        self._ledger = ledger.read_ledger(store)
        consumed = {key for entry in self._ledger for key in entry.keys}
        self._cursor = len(consumed)  # in lockstep, the next group's number
        max_kept = plan.sampling.max_kept if plan.sampling.top_p < 1 else 0
        check = functools.partial(
            check_group, vocab_size=plan.vocab_size, context=plan.context, max_kept=max_kept
        )
        self._intake = Intake(store, self._publisher.history, check, plan.train.max_staleness, consumed)
        self._step = 0
        self._activity = "starting"
        self._waiting = False
        self._wave: list[int] | None = None
        self._checkpoints = Checkpoints(store)

    def restore(self, initial_params: Callable[[], Params]) -> None:
        """Loads the latest checkpoint or, in a new run, stores checkpoint 0 and version 0."""
        latest = self._checkpoints.latest
        if latest is None:
            self._learner.start(initial_params())
            self._checkpoints.save(0, self._learner.state)
        else:
            self._step, redo = latest, len(self._ledger) - latest
            require(redo >= 0, f"{self._store.url(layout.ledger(latest))} is missing")
            say(f"Resuming from checkpoint {latest}" + (f", and redoing {redo} steps" if redo else ""))
            self._learner.state = self._checkpoints.restore(latest, self._learner.abstract_state)
        if self._ledger and (changes := _changes(self._ledger[-1].settings, self._plan.settings)):
            say(f"Results may differ in their last bits from those of the last start: {changes}")
        self._publish()

    def train(self) -> None:
        """Runs to the last step, or until `stop` is set. Either way it leaves a checkpoint."""
        plan, poll_s = self._plan, self._plan.sync.poll_s
        with (
            heartbeat(self._store, layout.TRAINER_STATUS, self._status, poll_s) as beats,
            Periodic(lambda: self._intake.poll(len(self._ledger)), poll_s) as polls,
        ):
            self._threads = (beats, polls)
            with contextlib.closing(self._checkpoints):
                while self._step < plan.steps and not self._stop.is_set():
                    started = time.monotonic()
                    if self._step == len(self._ledger) and not self._choose():
                        break
                    self._take_step(self._ledger[self._step], wait_s=time.monotonic() - started)
                    if self._step % plan.train.checkpoint_every == 0:
                        self._checkpoints.save(self._step, self._learner.state)
                self._check()
                self._activity = "saving a checkpoint"
                self._checkpoints.save(self._step, self._learner.state)
            self._activity = FINISHED if self._step >= plan.steps else "stopped"

    def _status(self) -> TrainerStatus:
        chosen = len(self._ledger)  # the next groups are for the step after the one under way
        enough = chosen >= self._plan.steps or self._intake.usable(chosen) >= self._plan.train.groups_per_step
        # With no slack in the bound, whatever is played during a step would be dropped after it.
        futile = chosen - self._publisher.latest.step > self._plan.train.max_staleness
        full = (enough or futile) and not self._waiting
        return TrainerStatus(self._epoch, self._step, self._activity, full, self._wave)

    def _check(self) -> None:
        for thread in self._threads:
            thread.check()
        if self._store.get(layout.trainer(self._epoch + 1)) is not None:
            raise Error("another trainer has taken over this run")

    def _publish(self) -> None:
        published = any(manifest.step == self._step for manifest in self._publisher.history.manifests[-1:])
        if published or self._step % self._plan.sync.publish_every == 0 or self._step == self._plan.steps:
            self._activity = "publishing"
            self._publisher.publish(self._step, self._learner.weights)

    def _choose(self) -> bool:
        """Waits for a step's groups and writes its ledger entry. False if told to stop first."""
        config = self._plan.train
        judged: dict[str, list[Arrival]] = {TRAINED: [], STALE: [], NO_SIGNAL: [], INVALID: []}
        fruitless: list[Arrival] = []
        while missing := config.groups_per_step - len(judged[TRAINED]):
            self._activity = f"waiting for {missing} more groups"
            keys = self._order_wave(missing) if self._plan.lockstep else None
            while not (arrivals := self._intake.take(keys)):
                self._waiting = True
                self._check()
                if self._stop.wait(self._plan.sync.poll_s):
                    return False
            for arrival in arrivals:
                verdict = self._intake.verdict(arrival, self._step)
                judged[verdict].append(arrival)
                fruitless = [] if verdict == TRAINED else [*fruitless, arrival]
            if len(fruitless) >= config.patience:
                self._checkpoints.save(self._step, self._learner.state)
                raise Error(self._explain(fruitless))
        self._check()
        entry = ledger.Entry(
            step=self._step + 1,
            epoch=self._epoch,
            trained=[{"key": a.key, "hash": a.hash, "rewards": a.rewards} for a in judged[TRAINED]],
            dropped=[
                {
                    "key": a.key,
                    "reason": verdict,
                    "lengths": [e.length for e in a.group.episodes] if a.group else [],
                }
                for verdict in (STALE, NO_SIGNAL, INVALID)
                for a in judged[verdict]
            ],
            settings=self._plan.settings,
            observed=observe(judged, self._step, self._publisher.history.manifests, self._plan.vocab_size),
        )
        ledger.append(self._store, entry)
        self._ledger.append(entry)
        self._waiting, self._wave = False, None
        return True

    def _order_wave(self, count: int) -> list[str]:
        """Asks for exactly the groups that are missing, so that none is left over to go stale."""
        every = self._plan.sync.publish_every
        step = max(self._step - self._plan.train.lockstep_lag, 0) // every * every
        version = next(m.version for m in reversed(self._publisher.history.manifests) if m.step <= step)
        first, self._cursor = self._cursor, self._cursor + count
        self._wave = [version, first, count]
        return [layout.group(version, layout.LOCKSTEP_HOST, first + i) for i in range(count)]

    def _explain(self, fruitless: list[Arrival]) -> str:
        verdicts = [self._intake.verdict(arrival, self._step) for arrival in fruitless]
        counts = ", ".join(f"{verdicts.count(v)} {v}" for v in (NO_SIGNAL, STALE, INVALID) if v in verdicts)
        rewards = [reward for arrival in fruitless for reward in arrival.rewards]
        mean = f"; their mean reward is {sum(rewards) / len(rewards):.2f}" if rewards else ""
        return (
            f"none of the last {len(fruitless)} groups could be trained on ({counts}{mean}). A group has no "
            "signal when its episodes all score alike: the tasks may be too hard or too easy for this model. "
            f"--steps={self._step} ends the run here, and a larger --train.patience goes on"
        )

    def _take_step(self, entry: ledger.Entry, wait_s: float) -> None:
        plan, started = self._plan, time.monotonic()
        self._activity = "training"
        # A new step reads its groups back as a redone one does, so the two cannot differ.
        groups, rewards = (
            ledger.load_groups(self._store, entry),
            [group["rewards"] for group in entry.trained],
        )
        examples = ledger.examples(groups, rewards, plan.loss.baseline, replays(plan.sampling, plan.loss))
        metrics = entry.observed | self._learner.step(self._learner.pack(*examples))
        self._step = entry.step
        if metrics["skipped"]:
            say(f"Step {entry.step} was skipped: its gradient is not finite. The weights are unchanged")
        self._check()
        self._publish()
        if self._publisher.latest.step == entry.step:
            metrics["sync/delta_frac"] = self._publisher.latest.delta_frac
        metrics["sync/pause_s"] = max(
            (host.pause_s for host in read_hosts(self._store, self._epoch)), default=0.0
        )
        metrics |= {"time/step_s": time.monotonic() - started, "time/wait_s": wait_s}
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        # Create-only: a redone step keeps the metrics that it had.
        self._store.create(layout.metrics(entry.step), documents.encode(StepMetrics(entry.step, values)))


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    return ", ".join(f"{name} was {old.get(name)!r}" for name, value in new.items() if old.get(name) != value)
