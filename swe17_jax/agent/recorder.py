"""Samples the replies of one context, and keeps what the trainer needs to know about each token."""

import dataclasses

import numpy as np

from swe17_jax.protocols import Sampler
from swe17_jax.records import Request, Samples, Segment

_PER_TOKEN = ("tokens", "logprobs", "entropy", "versions", "capped", "kept_sizes")


class SegmentRecorder:
    """Records one segment. Each request's prompt must begin with the last one's, and with its reply.

    With `keep_context`, the engine is asked to keep the KV cache from one reply to the next.
    """

    def __init__(self, sampler: Sampler, keep_context: bool = True) -> None:
        self._sampler, self._keep_context = sampler, keep_context
        self._key: object = None  # the engine's name for the context
        self._replies: list[Samples] = []
        self._positions: list[range] = []
        self.tokens = np.zeros(0, np.int32)  # up to the last one sampled

    async def sample(self, request: Request) -> Samples:
        """Samples the next reply. Nothing is recorded until it is given to `add`."""
        if self._keep_context and not self._key:
            self._key = object()
        return await self._sampler.generate(dataclasses.replace(request, context=self._key))

    def add(self, request: Request, samples: Samples, count: int) -> None:
        """Records the first `count` tokens of a reply."""
        start = len(request.prompt)
        self.tokens = np.concatenate([request.prompt, samples.tokens[:count]], dtype=np.int32)
        self._positions.append(range(start, start + count))
        routing = samples.routing[: len(samples.routing) - len(samples.tokens) + count]
        # An engine that lost the context routes all of it again. Earlier tokens keep their first routing.
        unrecorded = len(self.tokens) - 1 - sum(len(reply.routing) for reply in self._replies)
        self._replies.append(
            Samples(
                **{name: getattr(samples, name)[:count] for name in _PER_TOKEN},
                kept_ids=samples.kept_ids[: samples.kept_sizes[:count].sum()],
                routing=routing[-unrecorded:].copy(),
            )
        )

    def release(self) -> None:
        """Lets the engine drop the context's KV cache."""
        if self._key:
            self._sampler.release(self._key)
            self._key = None

    def segment(self) -> Segment | None:
        """All that has been recorded, or None if nothing has."""
        if not self._replies:
            return None
        names = [field.name for field in dataclasses.fields(Samples)]
        joined = Samples(*(np.concatenate([getattr(r, name) for r in self._replies]) for name in names))
        return Segment(self.tokens, np.concatenate(self._positions, dtype=np.int32), joined)
