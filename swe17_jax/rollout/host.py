"""A rollout host: follows the published weights, plays groups, and evaluates pinned versions."""

import asyncio
import dataclasses
import itertools
import secrets
import threading
import time
from collections.abc import Sequence

from swe17_jax.agent.episode import Agent
from swe17_jax.progress import say
from swe17_jax.protocols import Engine, Store
from swe17_jax.records import Group, Task
from swe17_jax.rollout.play import (
    RolloutConfig,
    derive_seed,
    evaluate,
    groups_in_flight,
    nth_task,
    play_group,
)
from swe17_jax.store import documents, layout
from swe17_jax.store.groups import encode_group
from swe17_jax.store.heartbeat import FINISHED, SILENCE_S, HostStatus, TrainerStatus, heartbeat
from swe17_jax.sync.manifest import Manifest, SyncConfig
from swe17_jax.sync.subscriber import Subscriber


@dataclasses.dataclass(frozen=True)
class Assignment:
    """The part of a run's config that a host needs."""

    steps: int
    seed: int
    lockstep: bool
    slots: int
    rollout: RolloutConfig
    sync: SyncConfig
    tasks: Sequence[Task]
    eval_tasks: Sequence[Task]


class Host:
    def __init__(self, store: Store, assignment: Assignment, engine: Engine, agent: Agent) -> None:
        self._store, self._job, self._engine, self._agent = store, assignment, engine, agent
        self._status = HostStatus(secrets.token_hex(6), epoch=-1, version=None, digest=None, pause_s=0.0)
        self._name = layout.LOCKSTEP_HOST if assignment.lockstep else self._status.name
        self._subscriber = Subscriber(store)
        self._settled = 0  # every version before this one is evaluated, or need not be
        self._numbers = itertools.count()
        self._playing: set[asyncio.Task[None]] = set()
        self._trainer: TrainerStatus | None = None
        self._heard_at = time.monotonic()
        self._silent = False
        self._last_wave: list[int] | None = None

    async def serve(self, stop: threading.Event) -> None:
        """Until the last step is evaluated, or `stop` is set. Groups in flight are then abandoned."""
        poll_s = self._job.sync.poll_s
        with heartbeat(
            self._store, layout.host_status(self._status.name), lambda: self._status, poll_s
        ) as beats:
            work = asyncio.create_task(self._work())
            try:
                while not (work.done() or stop.is_set()):
                    beats.check()
                    await asyncio.wait([work], timeout=poll_s)
                if work.done():
                    work.result()
            finally:
                for task in (work, *self._playing):
                    task.cancel()
                await asyncio.gather(work, *self._playing, return_exceptions=True)

    async def _work(self) -> None:
        while True:
            manifests, pinned = await asyncio.to_thread(self._look)
            trainer = self._trainer
            wave = trainer.wave if trainer and trainer.wave != self._last_wave else None
            finished = bool(manifests) and manifests[-1].step >= self._job.steps
            if pinned and (finished or not self._job.lockstep or (wave and pinned.version <= wave[0])):
                await self._evaluate(pinned)
                continue
            if finished:
                self._engine.pause(True)
                await self._move_to(manifests[-1])
                # A trainer that is still redoing steps may yet replace the last version.
                if trainer and trainer.activity == FINISHED and trainer.step == self._job.steps:
                    return
            elif wave:
                await self._play_wave(manifests[wave[0]], range(wave[1], wave[1] + wave[2]))
                self._last_wave = wave
                continue
            elif manifests and not self._job.lockstep:
                await self._move_to(manifests[-1])
                self._top_up()
            await self._rest()

    def _look(self) -> tuple[list[Manifest], Manifest | None]:
        """Reads the store. Returns the versions, and the earliest that is still to be evaluated."""
        trainer = documents.read(self._store, layout.TRAINER_STATUS, TrainerStatus)
        if trainer and trainer != self._trainer:
            # Timed by our own clock, which need not agree with the trainer's.
            self._trainer, self._heard_at = trainer, time.monotonic()
            self._status = dataclasses.replace(self._status, epoch=trainer.epoch)
        manifests = self._subscriber.history.refresh()
        for manifest in manifests[self._settled :]:
            if (
                self._is_pinned(manifest.step)
                and self._store.get(layout.evaluation(manifest.version)) is None
            ):
                return manifests, manifest
            self._settled += 1
        return manifests, None

    def _is_pinned(self, step: int) -> bool:
        every = self._job.rollout.eval_every
        return step in (0, self._job.steps) or (every > 0 and step % every < self._job.sync.publish_every)

    async def _move_to(self, manifest: Manifest) -> None:
        if manifest.version != self._status.version:
            await asyncio.to_thread(self._subscriber.advance, manifest.version)  # the engine keeps generating
            pause_s = await self._engine.update(self._subscriber.weights, manifest.version)
            self._status = dataclasses.replace(
                self._status,
                version=manifest.version,
                digest=manifest.digest,
                pause_s=0.0 if self._status.version is None else pause_s,  # the first load holds nothing up
            )

    async def _evaluate(self, manifest: Manifest) -> None:
        job = self._job
        await self._move_to(manifest)
        self._engine.pause(False)
        result = await evaluate(
            self._agent,
            job.eval_tasks,
            samples=job.rollout.eval_samples,
            seed=job.seed,
            slots=job.slots,
            version=manifest.version,
            step=manifest.step,
        )
        await asyncio.to_thread(
            self._store.create, layout.evaluation(manifest.version), documents.encode(result)
        )

    def _top_up(self) -> None:
        was_silent, self._silent = self._silent, time.monotonic() - self._heard_at > SILENCE_S
        if self._silent and not was_silent:
            say(f"No word from the trainer for {SILENCE_S:.0f} s; waiting for it")
        # Episodes in flight are held too: running them out would decode a batch of mostly empty slots.
        paused = self._silent or self._trainer is None or self._trainer.backlog_full
        self._engine.pause(paused)
        while not paused and len(self._playing) < groups_in_flight(
            self._job.slots, self._job.rollout.group_size
        ):
            self._playing.add(asyncio.create_task(self._play(next(self._numbers))))

    async def _rest(self) -> None:
        if not self._playing:
            await asyncio.sleep(self._job.sync.poll_s)
            return
        done, _ = await asyncio.wait(
            self._playing, timeout=self._job.sync.poll_s, return_when=asyncio.FIRST_COMPLETED
        )
        for task in done:
            self._playing.remove(task)
            task.result()

    async def _play_wave(self, manifest: Manifest, numbers: range) -> None:
        """After a stop, a wave is played again whole, so that every episode gets the slot that it had."""
        await self._move_to(manifest)
        await asyncio.gather(*map(self._play, numbers))

    async def _play(self, number: int) -> None:
        job, seed = self._job, derive_seed(self._job.seed, self._name)
        task = nth_task(job.tasks, seed, number)
        group: Group = await play_group(
            self._agent, task, job.rollout.group_size, derive_seed(seed, "group", number)
        )
        key = layout.group(int(group.versions.max()), self._name, number)
        await asyncio.to_thread(self._store.create, key, encode_group(group))
