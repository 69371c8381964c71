"""Continuous batching: which request has which slot. It touches no device."""

import collections
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from swe17_jax.recipe.sampling import Draw
from swe17_jax.records import Request, Samples


@dataclasses.dataclass(eq=False)
class Job:
    request: Request
    draws: list[Draw] = dataclasses.field(default_factory=list)  # one a token, its kept-set unpadded
    versions: list[int] = dataclasses.field(default_factory=list)

    def samples(self) -> Samples:
        tokens, logprobs, entropy, capped, kept = zip(*self.draws, strict=True)
        return Samples(
            tokens=np.array(tokens, np.int32),
            logprobs=np.array(logprobs, np.float32),
            entropy=np.array(entropy, np.float32),
            versions=np.array(self.versions, np.int32),
            capped=np.array(capped, bool),
            kept_sizes=np.array([len(ids) for ids in kept], np.int32),
            kept_ids=np.concatenate(kept, dtype=np.int32),
        )


class Admission(NamedTuple):
    """How a slot gets its prompt. The last token is left out: decoding it gives the first sample."""

    slot: int
    tokens: tuple[int, ...]
    source: int | None  # a slot that already holds these tokens, or None to prefill


class Scheduler:
    def __init__(self, slots: int, length: int) -> None:
        self.queue: collections.deque[Job] = collections.deque()
        self._length = length
        self._jobs: list[Job | None] = [None] * slots
        self._prompts: list[tuple[int, ...] | None] = [None] * slots  # cached under the current weights

    @property
    def idle(self) -> bool:
        return not self.queue and not any(self._jobs)

    def forget_prompts(self) -> None:
        """After new weights, a new request must not start from keys and values of the old."""
        self._prompts = [None] * len(self._prompts)

    def drop(self, jobs: Collection[Job]) -> None:
        self.queue = collections.deque(job for job in self.queue if job not in jobs)
        self._jobs = [None if job in jobs else job for job in self._jobs]

    def admit(self) -> list[Admission]:
        admissions = []
        for slot, running in enumerate(self._jobs):
            if running or not self.queue:
                continue
            job = self._jobs[slot] = self.queue.popleft()
            prompt = job.request.prompt
            if self._prompts[slot] != prompt:
                source = self._prompts.index(prompt) if prompt in self._prompts else None
                admissions.append(Admission(slot, prompt[:-1], source))
                self._prompts[slot] = prompt
        return admissions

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

    def record(self, draws: Draw, version: int) -> list[Job]:
        """Takes draws [steps, slots, ...] and returns the jobs that they finish."""
        finished = []
        for step in zip(*draws, strict=True):
            for slot, (token, logprob, entropy, capped, kept) in enumerate(zip(*step, strict=True)):
                if job := self._jobs[slot]:
                    job.draws.append(Draw(token, logprob, entropy, capped, kept[kept >= 0]))
                    job.versions.append(version)
                    if token in job.request.stop_ids or len(job.draws) == job.request.max_tokens:
                        finished.append(job)
                        self._jobs[slot] = None
        return finished
