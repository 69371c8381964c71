"""Samples the replies of a conversation, and keeps what the trainer needs to know about each token."""

import collections
import dataclasses

import numpy as np
import xxhash

from swe17_jax.agent.conversation import Conversation
from swe17_jax.protocols import Sampler
from swe17_jax.records import Request, Samples, Segment


class SegmentRecorder:
    """Records each context of a conversation as one segment.

    With `keep_context`, the engine is asked to keep the KV cache from one reply to the next.
    """

    def __init__(self, sampler: Sampler, conversation: Conversation, seed: int, keep_context: bool) -> None:
        self._sampler = sampler
        self._conversation = conversation
        self._seed = seed
        self._keep_context = keep_context
        self._replies: dict[int, list[Samples]] = collections.defaultdict(list)  # by context
        self._key: object = None  # the engine's name for the present context
        self.sampled = 0  # tokens, in all contexts

    async def sample(self, max_tokens: int, stop_ids: frozenset[int]) -> list[int]:
        """Samples the next reply and returns its ids. The caller adds them to the conversation."""
        tokens = self._conversation.tokens
        number = len(self._conversation.contexts) - 1
        replies = self._replies[number]
        if self._keep_context and not replies:
            self.release()
            self._key = object()
        # A draw depends on the seed and the position. Positions recur in each context, so the seed changes.
        seed = xxhash.xxh3_64_intdigest(b"%d" % number, self._seed) if number else self._seed
        samples = await self._sampler.generate(Request(tuple(tokens), max_tokens, stop_ids, seed, self._key))
        # An engine that lost the context routes all of it again. Earlier tokens keep their first routing.
        unrecorded = len(tokens) + len(samples.tokens) - 1 - sum(len(reply.routing) for reply in replies)
        replies.append(dataclasses.replace(samples, routing=samples.routing[-unrecorded:].copy()))
        self.sampled += len(samples.tokens)
        return samples.tokens.tolist()

    def release(self) -> None:
        """Lets the engine drop the present context's KV cache."""
        if self._key:
            self._sampler.release(self._key)
            self._key = None

    def segments(self) -> tuple[Segment, ...]:
        """A segment for each context that has a reply."""
        names = [field.name for field in dataclasses.fields(Samples)]
        segments = []
        for number, context in enumerate(self._conversation.contexts):
            if context.replies:
                positions = np.concatenate(context.replies, dtype=np.int32)
                replies = self._replies[number]
                joined = Samples(*(np.concatenate([getattr(r, name) for r in replies]) for name in names))
                # What follows the last sampled token was never an input.
                tokens = np.array(context.tokens[: positions[-1] + 1], np.int32)
                segments.append(Segment(tokens, positions, joined))
        return tuple(segments)
