"""Continuous batching: which request has which row of the cache. It touches no device.

The first rows are the slots that decode. The rest park the contexts of episodes whose tools are running, so
that those keep their keys and values and hold no slot.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Hashable
from typing import NamedTuple

import numpy as np

from swe17_jax.recipe.sampling import Draw
from swe17_jax.records import Request, Samples


@dataclasses.dataclass(eq=False)
class Job:
    """A request, and what has been sampled for it so far."""

    request: Request
    draws: list[Draw] = dataclasses.field(default_factory=list)  # one a token, its kept-set unpadded
    versions: list[int] = dataclasses.field(default_factory=list)
    routing: list[np.ndarray] = dataclasses.field(default_factory=list)  # of the tokens fed for it, in runs

    def samples(self) -> Samples:
        """The finished job's result."""
        tokens, logprobs, entropy, capped, kept = zip(*self.draws, strict=True)
        routing = np.concatenate(self.routing)
        return Samples(
            tokens=np.array(tokens, np.int32),
            logprobs=np.array(logprobs, np.float32),
            entropy=np.array(entropy, np.float32),
            versions=np.array(self.versions, np.int32),
            capped=np.array(capped, bool),
            kept_sizes=np.array([len(ids) for ids in kept], np.int32),
            kept_ids=np.concatenate(kept, dtype=np.int32),
            routing=routing if routing.size else routing[:0],
        )


class Admission(NamedTuple):
    """How a slot gets its prompt, in this order. The last token is left out: decoding it gives a sample."""

    slot: int
    swap: int | None  # a parking row to change places with
    source: int | None  # a slot to copy, which holds the same prompt
    start: int
    tokens: tuple[int, ...]  # to prefill from `start` on


class _Kept(NamedTuple):
    """A context that will be continued."""

    row: int
    tokens: tuple[int, ...]  # those whose keys and values the row holds


class Scheduler:
    """Assigns queued jobs to slots, and tracks which tokens each row of the cache holds."""

    def __init__(self, slots: int, length: int, parking: int = 0) -> None:
        self.queue: collections.deque[Job] = collections.deque()
        self._length, self._rows = length, slots + parking
        self._jobs: list[Job | None] = [None] * slots
        self._prompts: list[tuple[int, ...] | None] = [None] * slots  # cached under the current weights
        self._routings: dict[int, np.ndarray] = {}  # of those prompts, by slot
        self._kept: dict[Hashable, _Kept] = {}  # by context, the longest waiting first

    @property
    def idle(self) -> bool:
        """Whether no job is queued or running."""
        return not self.queue and not any(self._jobs)

    def forget_prompts(self) -> None:
        """After new weights, a new context must not start from keys and values of the old."""
        self._prompts = [None] * len(self._prompts)

    def release(self, context: Hashable) -> None:
        """Forgets a context that will not be continued."""
        self._kept.pop(context, None)

    def drop(self, jobs: Collection[Job]) -> None:
        """Removes these jobs, whether queued or running."""
        self.queue = collections.deque(job for job in self.queue if job not in jobs)
        self._jobs = [None if job in jobs else job for job in self._jobs]

    def admit(self) -> list[Admission]:
        """Gives the free slots to queued jobs. Returns what the device must do to each slot."""
        jobs = [self.queue.popleft() for _ in range(min(len(self.queue), self._jobs.count(None)))]
        if not jobs:
            return []
        owners = {kept.row: context for context, kept in self._kept.items()}

        def rank(job: Job) -> int:
            """Those in a slot go first, so that none loses it; then those that free a parking row."""
            kept = self._kept.get(job.request.context)
            return kept.row if kept else self._rows

        return [self._place(job, owners) for job in sorted(jobs, key=rank)]

    def _place(self, job: Job, owners: dict[int, Hashable]) -> Admission:
        prompt, slots = job.request.prompt, len(self._jobs)
        if kept := self._kept.pop(job.request.context, None):
            del owners[kept.row]
            if prompt[:-1][: len(kept.tokens)] != kept.tokens:
                kept = None
        if kept and kept.row < slots:
            slot, swap = kept.row, None
        else:
            free = (slot for slot, running in enumerate(self._jobs) if not running and slot not in owners)
            slot = next(itertools.chain(free, (row for row in owners if row < slots)))
            swap = kept.row if kept else None
            if slot in owners:
                swap = self._park(slot, swap, owners)
        self._jobs[slot] = job
        if swap is not None:
            self._prompts[slot] = None
        if kept:
            return Admission(slot, swap, None, len(kept.tokens), prompt[len(kept.tokens) : -1])
        held = self._prompts[slot] == prompt
        source = self._prompts.index(prompt) if not held and prompt in self._prompts else None
        self._prompts[slot] = prompt
        return Admission(slot, swap, source, 0, () if held or source is not None else prompt[:-1])

    def _park(self, slot: int, row: int | None, owners: dict[int, Hashable]) -> int | None:
        """Moves a slot's context to `row` or any free one. With none, it will be prefilled again."""
        context = owners.pop(slot)
        if row is None:
            row = next((row for row in range(len(self._jobs), self._rows) if row not in owners), None)
        if row is None:
            del self._kept[context]
        else:
            self._kept[context], owners[row] = self._kept[context]._replace(row=row), context
        return row

    def admitted(self, admission: Admission, routing: np.ndarray) -> None:
        """Takes the routing of what was prefilled. A prompt that was cached has that of its own prefill."""
        slot, job = admission.slot, self._jobs[admission.slot]
        assert job
        if not admission.start:
            if len(routing) < len(job.request.prompt) - 1:
                routing = self._routings[slot if admission.source is None else admission.source]
            self._routings[slot] = routing
        job.routing.append(routing)

    def inputs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each slot's last token, its position and its seed. An idle slot is put past the cache's end."""
        slots = len(self._jobs)
        tokens, seeds = np.zeros(slots, np.int32), np.zeros(slots, np.uint64)
        positions = np.full(slots, self._length, np.int32)
        for slot, job in enumerate(self._jobs):
            if job:
                tokens[slot] = job.draws[-1].token if job.draws else job.request.prompt[-1]
                positions[slot] = len(job.request.prompt) + len(job.draws) - 1
                seeds[slot] = job.request.seed
        return tokens, positions, seeds

    def record(self, draws: Draw, routing: np.ndarray, version: int) -> list[Job]:
        """Takes draws and routing [steps, slots, ...], and returns the jobs that they finish."""
        finished = []
        for *step, fed_BLK in zip(*draws, routing, strict=True):
            for slot, (token, logprob, entropy, capped, kept) in enumerate(zip(*step, strict=True)):
                if job := self._jobs[slot]:
                    request = job.request
                    job.draws.append(Draw(token, logprob, entropy, capped, kept[kept >= 0]))
                    job.versions.append(version)
                    job.routing.append(fed_BLK[slot, None].copy())
                    if token in request.stop_ids or len(job.draws) == request.max_tokens:
                        finished.append(job)
                        self._jobs[slot] = None
                        if request.context is not None:
                            fed = tuple(int(draw.token) for draw in job.draws[:-1])
                            self._kept[request.context] = _Kept(slot, request.prompt + fed)
        return finished
