"""OpenAI's chat completions: how a request is read, and how replies and errors are written."""

import time
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from swe17_jax.agent.api.query import (
    ContextFull,
    Count,
    Query,
    Refusal,
    Share,
    StopString,
    StopStrings,
    Temperature,
    event,
    given,
)
from swe17_jax.agent.api.reply import Ending, Reply
from swe17_jax.agent.trajectories import read_messages, read_tools
from swe17_jax.errors import require

_FINISH_REASONS = {
    Ending.TURN: "stop",
    Ending.STOP_STRING: "stop",
    Ending.CALLS: "tool_calls",
    Ending.LENGTH: "length",
}
_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
# Others, such as those with which our own episodes are stored, are not a client's to set.
_MESSAGE_FIELDS = ("role", "content", "reasoning_content", "reasoning", "tool_calls", "tool_call_id")


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Switches(msgspec.Struct):
    """As vLLM's clients send them."""

    enable_thinking: bool | None = None
    thinking: bool | None = None


class _Format(msgspec.Struct):
    type: str


class _Body(msgspec.Struct):
    messages: list[dict[str, Any]]
    model: str = ""
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: StopString | StopStrings | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: _Switches | None = None
    seed: int | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    n: Count | None = None
    response_format: _Format | None = None
    logprobs: bool | None = None
    functions: list[Any] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    top_k: int | None = None  # these two are vLLM's
    min_p: float | None = None


def read(data: bytes) -> Query:
    """Reads a request's body. What would change the meaning of a reply, and is not supported, is refused."""
    body = msgspec.json.decode(data, type=_Body)
    require(
        body.tool_choice in (None, "auto", "none"),
        "tool_choice must be auto or none: a call cannot be forced",
    )
    require(body.n in (None, 1), "n must be 1; send the request several times")
    require(not body.response_format or body.response_format.type == "text", "response_format must be text")
    require(not body.logprobs, "logprobs are not supported")
    require(not body.functions, "functions are not supported; give tools")
    switches = body.chat_template_kwargs or _Switches()
    by_effort = body.reasoning_effort != "none" if body.reasoning_effort else None
    wishes = (switches.enable_thinking, switches.thinking, by_effort)
    return Query(
        model=body.model,
        messages=read_messages([_standard(message) for message in body.messages]),
        tools={} if body.tool_choice == "none" else read_tools(body.tools),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=[body.stop] if isinstance(body.stop, str) else body.stop or (),
        stream=bool(body.stream),
        stream_usage=bool(body.stream_options and body.stream_options.include_usage),
        thinking=next((wish for wish in wishes if wish is not None), None),
        seed=body.seed,
        temperature=body.temperature,
        top_p=body.top_p,
        other_sampling=given(body, "frequency_penalty", "presence_penalty", "logit_bias", "top_k", "min_p"),
    )


def _standard(message: dict[str, Any]) -> dict[str, Any]:
    fields = {name: message[name] for name in _MESSAGE_FIELDS if message.get(name) is not None}
    return {"content": "", **fields} if fields.get("role") == "assistant" else fields


def whole(query: Query, reply: Reply) -> dict[str, Any]:
    """The body of a response that is not streamed."""
    message = reply.message
    if "tool_calls" in message and not message["content"]:
        message = message | {"content": None}
    choice = {
        "index": 0,
        "message": message,
        "logprobs": None,
        "finish_reason": _FINISH_REASONS[reply.ending],
    }
    return _head(query, reply, "chat.completion", int(time.time())) | {
        "choices": [choice],
        "usage": _usage(reply),
    }


class Stream:
    """Writes one reply as events."""

    def __init__(self, query: Query, reply: Reply) -> None:
        self._query, self._reply, self._created = query, reply, int(time.time())

    def start(self) -> Iterator[bytes]:
        """What comes before any text."""
        yield self._chunk({"role": "assistant", "content": ""})

    def add(self, reasoning: str, content: str) -> Iterator[bytes]:
        """More of the reply's text. Either may be empty."""
        if reasoning:
            yield self._chunk({"reasoning_content": reasoning})
        if content:
            yield self._chunk({"content": content})

    def end(self) -> Iterator[bytes]:
        """The calls, and all that follows them."""
        for index, call in enumerate(self._reply.message.get("tool_calls", ())):
            yield self._chunk({"tool_calls": [{"index": index, **call}]})
        yield self._chunk({}, _FINISH_REASONS[self._reply.ending])
        if self._query.stream_usage:
            yield self._event({"choices": [], "usage": _usage(self._reply)})
        yield b"data: [DONE]\n\n"

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._event({"choices": [choice]})

    def _event(self, fields: dict[str, Any]) -> bytes:
        return event(_head(self._query, self._reply, "chat.completion.chunk", self._created) | fields)


def error(refusal: Refusal) -> dict[str, Any]:
    """The body of an error."""
    message, code, param = str(refusal), _CODES.get(refusal.status), None
    if isinstance(refusal, ContextFull):
        code, param = "context_length_exceeded", "messages"
        message = (
            f"This model's maximum context length is {refusal.context} tokens. "
            f"However, your messages resulted in {refusal.tokens} tokens."
        )
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_event(refusal: Refusal) -> bytes:
    """An error in a stream that has begun."""
    return event(error(refusal))


def models(name: str) -> dict[str, Any]:
    """The list of models, which has one."""
    return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "swe17"}]}


def _head(query: Query, reply: Reply, kind: str, created: int) -> dict[str, Any]:
    head = {"id": f"chatcmpl-{reply.name}", "object": kind, "created": created, "model": query.model}
    return head if reply.version is None else head | {"system_fingerprint": f"version-{reply.version}"}


def _usage(reply: Reply) -> dict[str, int]:
    total = reply.prompt_tokens + reply.tokens
    return {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.tokens, "total_tokens": total}
