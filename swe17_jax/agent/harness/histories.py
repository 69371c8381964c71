"""Finds which recorded reply a harness's request continues, if any.

A harness sends its whole history each time, as text. If that is an earlier request, the reply to it, and then
only results or requests, the recorded ids are used. Anything else is a rewritten history.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import xxhash

from swe17_jax.agent.api.query import Query
from swe17_jax.agent.recorder import SegmentRecorder
from swe17_jax.protocols import Sampler
from swe17_jax.records import Message, Segment


@dataclasses.dataclass(frozen=True)
class Origin:
    """The recorded reply that a request continues."""

    messages: int  # how many of the request's messages lead up to it, itself included
    recorder: SegmentRecorder
    end: int  # of the reply, in the recorder's tokens

    @property
    def ids(self) -> list[int]:
        """The reply, and the context in which it was sampled."""
        return self.recorder.tokens[: self.end].tolist()


class Histories:
    """An episode's segments, and the history that leads to each of their replies."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._recorders: list[SegmentRecorder] = []
        self._busy: set[SegmentRecorder] = set()  # whose next reply is being sampled
        self._replies: dict[bytes, tuple[SegmentRecorder, int]] = {}  # by the digest of their history

    def origin(self, query: Query) -> Origin | None:
        """Looks for the query's last reply, with all that comes before it."""
        count = query.answered
        found = self._replies.get(_digest(query, query.messages[:count]))
        return found and Origin(count, *found)

    def claim(self, origin: Origin | None) -> SegmentRecorder:
        """The segment for the next reply: its origin's, unless another reply has followed there.

        A new segment has the earlier replies only as context, so that each is trained once.
        """
        if origin and len(origin.recorder.tokens) == origin.end and origin.recorder not in self._busy:
            recorder = origin.recorder
        else:
            # Most are never continued. The others will find their pages in the engine's prefix cache.
            for idle in self._recorders:
                if idle not in self._busy:
                    idle.release()
            self._recorders.append(recorder := SegmentRecorder(self._sampler))
        self._busy.add(recorder)
        return recorder

    def unclaim(self, recorder: SegmentRecorder) -> None:
        """Says that the segment's reply has been recorded, or given up."""
        self._busy.discard(recorder)
        if not len(recorder.tokens):
            recorder.release()
            self._recorders.remove(recorder)

    def remember(self, query: Query, reply: Message, recorder: SegmentRecorder) -> None:
        """Notes that the segment now ends in this reply to this query."""
        self._replies[_digest(query, [*query.messages, reply])] = recorder, len(recorder.tokens)

    def segments(self) -> tuple[Segment, ...]:
        """In the order in which they began."""
        return tuple(filter(None, (recorder.segment() for recorder in self._recorders)))

    def release(self) -> None:
        """Lets the engine drop every context."""
        for recorder in self._recorders:
            recorder.release()


def _digest(query: Query, messages: Sequence[Message]) -> bytes:
    return xxhash.xxh3_128_digest(
        json.dumps([query.schemas, *map(_meaning, messages)], sort_keys=True).encode()
    )


def _meaning(message: Message) -> Any:
    """Leaves out what clients change without meaning to: a call's id and spelling, and a reply's margins."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return (
        message["content"].strip(),
        message.get("reasoning_content", "").strip(),
        [(call["name"], json.loads(call["arguments"], parse_float=_number)) for call in calls],
    )


def _number(text: str) -> float:
    """JavaScript writes 1.0 as 1."""
    return int(value) if (value := float(text)).is_integer() else value
