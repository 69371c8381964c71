"""Samples the replies of a conversation. Each of its contexts becomes a segment."""

import collections
import dataclasses

import numpy as np
import xxhash

from swe17_jax.agent.conversation import Conversation
from swe17_jax.protocols import Sampler
from swe17_jax.records import Request, Samples, Segment


class Transcript:
    def __init__(self, sampler: Sampler, conversation: Conversation, seed: int, *, continues: bool) -> None:
        """Unless it `continues` after its first reply, the engine need keep nothing for it."""
        self._sampler, self._conversation, self._seed, self._continues = (
            sampler,
            conversation,
            seed,
            continues,
        )
        self._replies: dict[int, list[Samples]] = collections.defaultdict(list)  # by context
        self._key: object = None  # under which the engine keeps the present context
        self.sampled = 0

    async def sample(self, max_tokens: int, stop_ids: frozenset[int]) -> list[int]:
        """The caller adds the reply to the conversation."""
        tokens, number = self._conversation.tokens, len(self._conversation.contexts) - 1
        if self._continues and not self._replies[number]:
            self._release()
            self._key = object()
        # Positions recur from one context to the next, and their draws must not.
        seed = xxhash.xxh3_64_intdigest(b"%d" % number, self._seed) if number else self._seed
        samples = await self._sampler.generate(Request(tuple(tokens), max_tokens, stop_ids, seed, self._key))
        # If the engine had lost the context and fed it again, the experts that earlier tokens saw stand.
        unrecorded = (
            len(tokens) + len(samples.tokens) - 1 - sum(len(r.routing) for r in self._replies[number])
        )
        self._replies[number].append(
            dataclasses.replace(samples, routing=samples.routing[-unrecorded:].copy())
        )
        self.sampled += len(samples.tokens)
        return samples.tokens.tolist()

    def close(self) -> tuple[Segment, ...]:
        self._release()
        segments, names = [], [field.name for field in dataclasses.fields(Samples)]
        for number, context in enumerate(self._conversation.contexts):
            if context.replies:
                positions = np.concatenate(context.replies, dtype=np.int32)
                replies = self._replies[number]
                joined = Samples(*(np.concatenate([getattr(r, name) for r in replies]) for name in names))
                # What follows the last sampled token was never an input.
                tokens = np.array(context.tokens[: positions[-1] + 1], np.int32)
                segments.append(Segment(tokens, positions, joined))
        return tuple(segments)

    def _release(self) -> None:
        if self._key:
            self._sampler.release(self._key)
            self._key = None
