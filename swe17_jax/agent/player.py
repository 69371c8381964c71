"""What plays an episode: our own loop, in `loop.py`, or an outside program, in `harness/`."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from swe17_jax.agent.tools import Schema
from swe17_jax.records import Message, Segment, Stop


@dataclasses.dataclass(frozen=True)
class Transcript:
    """A player's part of an `Episode`, whose fields these are."""

    segments: tuple[Segment, ...]
    turns: int
    messages: Sequence[Message]
    tools: Sequence[Schema]
    summary_tokens: int = 0
    rewrites: int = 0


class Player(Protocol):
    """Has the model work on one task, in the workspace of an `EnvironmentRunner`."""

    last_words: str  # the end of its own output, which explains an error or a timeout

    async def take_turns(self) -> Stop:
        """Plays to the end, and returns why it ended. Raises SandboxError if the episode must be left out."""

    def transcript(self) -> Transcript:
        """What has been played so far."""

    def release(self) -> None:
        """Lets the engine drop whatever it holds for this episode."""
