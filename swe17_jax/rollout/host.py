"""A rollout host: follows the published weights, plays groups, and evaluates pinned versions."""

import asyncio
import collections
import concurrent.futures
import dataclasses
import itertools
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Sequence

from swe17_jax.agent.episode import Agent
from swe17_jax.config import RolloutConfig
from swe17_jax.errors import require
from swe17_jax.parallel import REQUESTS
from swe17_jax.progress import say
from swe17_jax.protocols import Engine, Store
from swe17_jax.records import Group, Task
from swe17_jax.rollout.claims import Claims
from swe17_jax.rollout.draws import Draws, nth_task
from swe17_jax.rollout.follower import Follower
from swe17_jax.rollout.listener import Listener
from swe17_jax.rollout.play import derive_seed, evaluate, groups_in_flight, play_groups
from swe17_jax.store import documents, layout
from swe17_jax.store.groups import encode_group
from swe17_jax.store.heartbeat import FINISHED, STOPPED, HostStatus, heartbeat
from swe17_jax.store.versions import Manifest, is_done, unpin
from swe17_jax.sync.cache import Cache
from swe17_jax.sync.config import SyncConfig

_RATE_WINDOW_S = 60


@dataclasses.dataclass(frozen=True)
class Assignment:
    """The part of a run's config that a host needs."""

    seed: int
    lockstep: bool
    slots: int
    rollout: RolloutConfig
    sync: SyncConfig
    tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    length_penalty: bool = False  # which lets a task that is always solved teach brevity
    is_sound: Callable[[Task], Awaitable[bool]] | None = None  # if tasks are to be checked as they are drawn


class Host:
    """Listening, following and playing are separate tasks, so that a slow download holds up no episode."""

    def __init__(
        self, store: Store, assignment: Assignment, engine: Engine, agent: Agent, cache: Cache | None = None
    ) -> None:
        self._store, self._job, self._engine, self._agent = store, assignment, engine, agent
        self.name = secrets.token_hex(6)
        self._player = layout.LOCKSTEP_HOST if assignment.lockstep else self.name
        self._seed = derive_seed(assignment.seed, self._player)
        self._draws = Draws(
            assignment.tasks, self._seed, assignment.rollout.min_draw, assignment.length_penalty
        )
        self._listener = Listener(store, assignment.sync.silence_s)
        self._follower = Follower(store, engine, self.name, cache)
        self._claims = Claims(store, self.name, assignment.sync)
        self._uploads = concurrent.futures.ThreadPoolExecutor(REQUESTS)  # its own, so the engine never queues
        self._numbers = itertools.count()
        self._may_start = asyncio.Event()
        self._evaluating: Manifest | None = None
        self._ended = ""
        self._started = time.monotonic()
        self._played: collections.deque[tuple[float, int]] = collections.deque()  # when, and how many tokens

    def status(self) -> HostStatus:
        follower, trainer, held, now = (
            self._follower,
            self._listener.trainer,
            self._follower.held,
            time.monotonic(),
        )
        tokens = sum(count for when, count in self._played.copy() if when > now - _RATE_WINDOW_S)
        return HostStatus(
            name=self.name,
            activity=self._ended or self._activity(),
            version=held.version if held else None,
            step=held.step if held else None,
            digest=held.digest if held else None,
            fetch_s=round(follower.fetch_s, 3),
            pause_s=round(follower.pause_s, 3),
            tokens_per_s=round(tokens / min(now - self._started + 1e-3, _RATE_WINDOW_S), 1),
            heard=trainer.time if trainer else 0.0,
        )

    async def serve(self, stop: threading.Event) -> None:
        """Until the run is done, or `stop` is set. Groups in flight are then abandoned."""
        job, sync, key = self._job, self._job.sync, layout.host_status(self.name)
        await asyncio.to_thread(self._listener.listen)
        with heartbeat(self._store, key, self.status, sync.beat_s, sync.beat_s) as beats, self._uploads:
            players = 0 if job.lockstep else groups_in_flight(job.slots, job.rollout.group_size)
            work = [self._follow(), self._listen(), *(self._play_on() for _ in range(players))]
            tasks = [asyncio.create_task(each) for each in work]
            try:
                while not (self._ended or stop.is_set()):
                    beats.check()
                    done, _ = await asyncio.wait(tasks, timeout=0.1, return_when=asyncio.FIRST_COMPLETED)
                    for task in done:
                        task.result()
            finally:
                self._ended = self._ended or STOPPED
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    def _activity(self) -> str:
        if self._follower.stuck:
            return f"waiting for a snapshot: {self._follower.stuck}"
        if evaluating := self._evaluating:
            return f"evaluating step {evaluating.step}"
        if self._follower.held is None:
            return "waiting for weights"
        return self._listener.reason_to_pause or "playing"

    def _regulate(self) -> None:
        busy = self._evaluating is not None or self._job.lockstep
        paused = bool(self._listener.reason_to_pause) and not busy
        # Episodes in flight are held too: running them out would decode a batch of mostly empty slots.
        self._engine.pause(paused)
        (self._may_start.clear if paused or busy or not self._follower.held else self._may_start.set)()

    async def _listen(self) -> None:
        while True:
            self._regulate()
            await asyncio.sleep(self._job.sync.poll_s)
            await asyncio.to_thread(self._listener.listen)

    async def _follow(self) -> None:
        listener, follower, last_wave = self._listener, self._follower, None
        while True:
            trainer = listener.trainer  # read first, so that its wave's version is in the history
            wave = trainer.wave if trainer and trainer.wave != last_wave else None
            if latest := await asyncio.to_thread(follower.history.refresh):
                at_end = latest.step >= listener.steps
                newest = latest.version if at_end or not self._job.lockstep else wave[0] if wave else -1
                version = await asyncio.to_thread(self._claims.take, newest, trainer.epoch if trainer else -1)
                if version is not None:
                    if await self._evaluate(version, latest):
                        continue
                elif wave:
                    last_wave = wave if await self._play_wave(*wave, latest) else last_wave
                elif at_end or not self._job.lockstep:
                    await follower.move_to(latest.version)
                    self._regulate()
                # A trainer that is still redoing steps may yet replace the last version.
                settled = at_end and (listener.is_gone or (trainer and trainer.step >= listener.steps))
                if settled and await asyncio.to_thread(is_done, self._store, listener.steps, latest):
                    self._ended = FINISHED
                    return
            await asyncio.sleep(self._job.sync.poll_s)

    async def _evaluate(self, version: int, latest: Manifest) -> bool:
        """False if it must wait for a snapshot first."""
        job = self._job
        if await self._follower.move_to(version):
            manifest = self._evaluating = self._follower.history[version]
            self._regulate()
            result = await evaluate(
                self._agent,
                job.eval_tasks,
                samples=job.rollout.eval_samples,
                seed=job.seed,
                slots=job.slots,
                version=version,
                step=manifest.step,
                lockstep=job.lockstep,
            )
            self._evaluating = None
            await asyncio.to_thread(self._store.create, layout.evaluation(version), documents.encode(result))
        elif version == latest.version:
            return False
        else:
            say(f"Version {version} will not be evaluated: its weights are lost")
        await asyncio.to_thread(unpin, self._store, version)
        return True

    async def _play_wave(self, version: int, first: int, count: int, latest: Manifest) -> bool:
        """After a stop, a wave is played again whole, so that every episode gets the slot that it had."""
        if not await self._follower.move_to(version):
            require(
                version == latest.version, f"the weights of version {version}, which lockstep needs, are lost"
            )
            return False
        await self._play(*range(first, first + count))
        return True

    async def _play_on(self) -> None:
        while True:
            await self._may_start.wait()
            await self._play(next(self._numbers))

    async def _play(self, *numbers: int) -> None:
        job, seed = self._job, self._seed
        drawn = await asyncio.gather(*map(self._draw, numbers))
        tasks = [(task, derive_seed(seed, "group", n)) for task, n in zip(drawn, numbers, strict=True)]
        groups = await play_groups(self._agent, tasks, job.rollout.group_size, job.lockstep)
        await asyncio.gather(*map(self._upload, numbers, groups))

    async def _draw(self, number: int) -> Task:
        job, seed = self._job, self._seed
        while True:
            # In lockstep nothing may depend on what a host remembers, which a restart would lose.
            task = nth_task(job.tasks, seed, number) if job.lockstep else self._draws.draw()
            if job.is_sound is None or await job.is_sound(task):
                return task
            seed = derive_seed(seed, number)

    async def _upload(self, number: int, group: Group) -> None:
        self._draws.record(group)
        self._played.append((time.monotonic(), sum(episode.length for episode in group.episodes)))
        while self._played[0][0] < time.monotonic() - _RATE_WINDOW_S:
            self._played.popleft()
        key = layout.group(int(group.versions.max()), self._player, number)
        group = dataclasses.replace(group, pause_s=self._follower.pause_s, run=self._listener.run.id)
        data = encode_group(group)
        await asyncio.wrap_future(self._uploads.submit(self._store.create, key, data))
