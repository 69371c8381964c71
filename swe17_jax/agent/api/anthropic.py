"""Anthropic's messages: how a request is read, and how replies and errors are written."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from swe17_jax.agent.api.query import ContextFull, Count, Query, Refusal, Share, StopStrings, event, given
from swe17_jax.agent.api.reply import Ending, Reply
from swe17_jax.agent.messages import assistant, calls_of, result, user
from swe17_jax.agent.tools import Call
from swe17_jax.agent.trajectories import read_tools
from swe17_jax.errors import require
from swe17_jax.records import Message

_STOP_REASONS = {
    Ending.TURN: "end_turn",
    Ending.STOP_STRING: "stop_sequence",
    Ending.CALLS: "tool_use",
    Ending.LENGTH: "max_tokens",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}
_SIGNATURE = "unsigned"  # some clients drop a thought whose signature is empty


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Thinking(msgspec.Struct, tag="thinking"):
    thinking: str


class _Redacted(msgspec.Struct, tag="redacted_thinking"):
    pass


class _Use(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _Result(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text] = ""


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Thinking | _Redacted | _Use | _Result]


class _Tool(msgspec.Struct):
    name: str
    input_schema: dict[str, Any] | None = None
    description: str = ""


class _Choice(msgspec.Struct):
    type: str


class _Output(msgspec.Struct):
    format: Any = None


class _Body(msgspec.Struct):
    messages: list[_Message]
    model: str = ""
    system: str | list[_Text] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    max_tokens: Count | None = None
    stop_sequences: StopStrings | None = None
    stream: bool | None = None
    thinking: _Choice | None = None
    temperature: Share | None = None
    top_p: Share | None = None
    top_k: int | None = None
    output_config: _Output | None = None


def read(data: bytes) -> Query:
    """Reads a request's body. What would change the meaning of a reply, and is not supported, is refused."""
    body = msgspec.json.decode(data, type=_Body)
    choice = body.tool_choice.type if body.tool_choice else "auto"
    require(choice in ("auto", "none"), "tool_choice must be auto or none: a call cannot be forced")
    require(not (body.output_config and body.output_config.format), "output_config.format is not supported")
    built_in = [tool.name for tool in body.tools or () if tool.input_schema is None]
    require(not built_in, f"the tool {built_in[:1]} has no input_schema; built-in tools are not supported")
    messages: list[Message] = [{"role": "system", "content": _text(body.system)}] if body.system else []
    messages += [each for message in body.messages for each in _read_message(message)]
    tools = [
        {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
        for tool in body.tools or ()
    ]
    return Query(
        model=body.model,
        messages=messages,
        tools={} if choice == "none" else read_tools(tools),
        max_tokens=body.max_tokens,
        stop=body.stop_sequences or (),
        stream=bool(body.stream),
        thinking=body.thinking.type != "disabled" if body.thinking else None,
        temperature=body.temperature,
        top_p=body.top_p,
        other_sampling=given(body, "top_k"),
    )


def _text(content: str | Sequence[object]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block.text for block in content if isinstance(block, _Text))


def _read_message(message: _Message) -> list[Message]:
    """Here each result of a tool is a message of its own."""
    blocks, text = () if isinstance(message.content, str) else message.content, _text(message.content)
    if message.role == "system":
        return [{"role": "system", "content": text}]
    if message.role == "assistant":
        calls = [Call(block.name, block.input, block.id) for block in blocks if isinstance(block, _Use)]
        reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, _Thinking))
        return [assistant(text, calls, reasoning)]
    results = [
        result(Call("", {}, b.tool_use_id), _text(b.content)) for b in blocks if isinstance(b, _Result)
    ]
    return [*results, user(text)] if text or not results else results


def whole(query: Query, reply: Reply) -> dict[str, Any]:
    """The body of a response that is not streamed."""
    message, blocks = reply.message, []
    if reasoning := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": _SIGNATURE})
    if message["content"]:
        blocks.append({"type": "text", "text": message["content"]})
    return _head(query, reply) | {"content": [*blocks, *map(_use, calls_of(message))]} | _ending(reply)


class Stream:
    """Writes one reply as events."""

    def __init__(self, query: Query, reply: Reply) -> None:
        self._query, self._reply = query, reply
        self._index = -1
        self._open = ""  # the type of the block that has begun and not ended

    def start(self) -> Iterator[bytes]:
        """What comes before any text."""
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield _event("message_start", message=_head(self._query, self._reply) | empty)

    def add(self, reasoning: str, content: str) -> Iterator[bytes]:
        """More of the reply's text. Either may be empty."""
        if reasoning:
            if self._open != "thinking":
                yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta("thinking_delta", thinking=reasoning)
        if content:
            if self._open != "text":
                yield from self._begin({"type": "text", "text": ""})
            yield self._delta("text_delta", text=content)

    def end(self) -> Iterator[bytes]:
        """The calls, and all that follows them."""
        for call in calls_of(self._reply.message):
            yield from self._begin(_use(call) | {"input": {}})
            yield self._delta("input_json_delta", partial_json=json.dumps(call.arguments))
        yield from self._end_block()
        yield _event("message_delta", delta=_ending(self._reply), usage=_usage(self._reply))
        yield _event("message_stop")

    def _begin(self, block: dict[str, Any]) -> Iterator[bytes]:
        yield from self._end_block()
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _end_block(self) -> Iterator[bytes]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._open:
            yield _event("content_block_stop", index=self._index)

    def _delta(self, kind: str, **fields: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})


def error(refusal: Refusal) -> dict[str, Any]:
    """The body of an error."""
    message = str(refusal)
    if isinstance(refusal, ContextFull):
        message = f"prompt is too long: {refusal.tokens} tokens > {refusal.context - 1} maximum"
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_event(refusal: Refusal) -> bytes:
    """An error in a stream that has begun."""
    return event(error(refusal), "error")


def models(name: str) -> dict[str, Any]:
    """The list of models, which has one."""
    model = {"id": name, "type": "model", "display_name": name, "lifecycle": "active"}
    model["created_at"] = "1970-01-01T00:00:00Z"  # its way to say that the date is unknown
    return {"data": [model], "has_more": False, "first_id": name, "last_id": name}


def _event(kind: str, **fields: Any) -> bytes:
    return event({"type": kind, **fields}, kind)


def _use(call: Call) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _head(query: Query, reply: Reply) -> dict[str, Any]:
    head = {"id": f"msg_{reply.name}", "type": "message", "role": "assistant", "model": query.model}
    return head | {"usage": _usage(reply)}


def _ending(reply: Reply) -> dict[str, Any]:
    stop_sequence = reply.stop_string if reply.ending == Ending.STOP_STRING else None
    return {"stop_reason": _STOP_REASONS[reply.ending], "stop_sequence": stop_sequence}


def _usage(reply: Reply) -> dict[str, int]:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.tokens}
