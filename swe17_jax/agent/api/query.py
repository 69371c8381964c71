"""A request for a reply, whichever API it came by, and the ways in which it can be refused."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

from swe17_jax.agent.tools import Signature
from swe17_jax.errors import InputError, require
from swe17_jax.records import Message

# For the APIs' own descriptions of a request.
Count = Annotated[int, msgspec.Meta(ge=1)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Temperature = Annotated[float, msgspec.Meta(ge=0, le=2)]
StopString = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
StopStrings = Annotated[list[StopString], msgspec.Meta(max_length=32)]


class Refusal(InputError):
    """A request that gets an error with this HTTP status. Any other InputError gets 400."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class ContextFull(Refusal):
    """The prompt leaves no room for a reply. Each API has its own words for this, which clients look for."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(f"a prompt of {tokens} tokens leaves no room in the context of {context}")
        self.tokens, self.context = tokens, context


@dataclasses.dataclass(frozen=True)
class Query:
    """What a client asks for. A setting that it left out is None."""

    model: str
    messages: Sequence[Message]  # as `trajectories.read_messages` gives them
    tools: Mapping[str, Signature]
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    stream: bool = False
    stream_usage: bool = False
    thinking: bool | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    other_sampling: Sequence[str] = ()  # the names of settings that it gave, and our sampler lacks

    def __post_init__(self) -> None:
        require(self.messages, "there must be at least one message")
        require(
            self.messages[-1]["role"] != "assistant",
            "the last message is the assistant's, and continuing one is not supported",
        )
        try:  # the arguments of a call are JSON within JSON, so they have yet to be checked
            json.dumps(self.messages, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise InputError("a message holds half of a surrogate pair") from None

    @property
    def answered(self) -> int:
        """How many of the messages lead up to the last reply, itself included. 0 if there is none."""
        return max((n for n, m in enumerate(self.messages, 1) if m["role"] == "assistant"), default=0)

    @property
    def schemas(self) -> list[Mapping[str, Any]]:
        """The tools, as chat templates take them."""
        return [tool.schema for tool in self.tools.values()]


def given(body: msgspec.Struct, *names: str) -> list[str]:
    """Those of these fields that are neither absent, 0 nor empty."""
    return [name for name in names if getattr(body, name)]


def event(data: Mapping[str, Any], name: str = "") -> bytes:
    """A server-sent event."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: %s\n\n" % msgspec.json.encode(data)
