"""Conversations as JSON: reads those that other programs wrote, and writes our episodes."""

import json
from typing import Any

import msgspec

from swe17_jax.agent.messages import assistant
from swe17_jax.agent.tools import Call, Signature
from swe17_jax.errors import InputError, require
from swe17_jax.records import Episode, Message

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")


class _Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Call(_Function):
    """The name and arguments are under `function`, or beside the id."""

    id: str | None = None
    function: _Function | None = None


class _Message(msgspec.Struct):
    """A null counts as absent, as in rows exported from a table."""

    role: str
    content: str | list[_Part] | dict[str, Any] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Call | None = None  # OpenAI's older spelling
    tool_call_id: str | None = None
    tool_call_ids: list[str] | None = None  # SWE-agent's
    weight: float | None = None
    given: bool | None = None
    prefix: str | bool | None = None  # the boolean is Mistral's, and says nothing of the text
    compaction: str | None = None
    kept_turns: int | None = None
    token_ids: list[int] | None = None


class _Parameters(msgspec.Struct):
    properties: dict[str, Any] | None = None
    required: list[str] | None = None


class _Declaration(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: _Parameters | None = None


def _convert(value: Any, kind: Any, field: str) -> Any:
    try:
        # Tables often store a list as its JSON.
        return msgspec.convert(json.loads(value) if isinstance(value, str) else value, kind)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{field}: {error}") from None


def read_tools(schemas: Any) -> dict[str, Signature]:
    """Reads tool schemas, each with or without {"type": "function", "function": ...} around it."""
    tools = {}
    for schema in _convert(schemas or [], list[dict[str, Any]], '"tools"'):
        function = schema.get("function") or {key: value for key, value in schema.items() if key != "type"}
        function = _convert(function, dict[str, Any], '"tools"')
        function = {key.replace("input_schema", "parameters"): value for key, value in function.items()}
        name = _convert(function, _Declaration, '"tools"').name
        tools[name] = Signature({"type": "function", "function": function})
    return tools


def read_messages(messages: Any) -> list[Message]:
    """Reads messages in any of the common formats, and returns them in OpenAI's."""
    found: list[Message] = []
    for number, given in enumerate(_convert(messages, list[dict[str, Any]], '"messages"'), 1):
        # mini-swe-agent's record of how it ended, and the example episode in some of SWE-agent's prompts.
        if given.get("role") == "exit" or given.get("is_demo"):
            continue
        try:
            found.append(_read_message(msgspec.convert(given, _Message)))
        except (InputError, msgspec.ValidationError) as error:
            raise InputError(f"message {number}: {error}") from None
    return found


def _read_message(given: _Message) -> Message:
    require(given.role in _ROLES, f"unknown role {given.role[:40]!r}")
    content = given.content
    calls = given.tool_calls or ([given.function_call] if given.function_call else [])
    reasoning = given.reasoning_content or given.reasoning or given.thinking or ""
    if isinstance(content, dict):
        require(given.role == "tool", 'its "content" is an object, not text')
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        kinds = sorted({part.type for part in content if part.text is None or part.type not in _TEXT_PARTS})
        require(not kinds, f'its "content" has a part of type {kinds[:1]}; only text can be trained on')
        content = "".join(part.text or "" for part in content)
    require(content is not None or calls or reasoning, 'it needs text as its "content"')
    if given.role != "assistant":
        message: dict[str, Any] = {"role": _ROLES[given.role], "content": content or ""}
        if message["role"] == "tool":
            message["tool_call_id"] = given.tool_call_id or "".join((given.tool_call_ids or [])[:1])
        return message | ({"kept_turns": given.kept_turns} if (given.kept_turns or 0) > 0 else {})

    require(given.weight in (None, 0, 1), 'its "weight" must be 0 or 1')
    require(given.compaction in (None, "summary", "blank"), 'its "compaction" must be "summary" or "blank"')
    require(all(0 <= i < 1 << 31 for i in given.token_ids or ()), 'its "token_ids" are not ids')
    message = assistant(content or "", list(map(_read_call, calls)), reasoning)
    ours = {name: getattr(given, name) for name in ("given", "weight", "compaction", "token_ids")}
    ours["prefix"] = given.prefix if isinstance(given.prefix, str) else None
    return message | {name: value for name, value in ours.items() if value is not None}


def _read_call(call: _Call) -> Call:
    function = call.function or call
    require(function.name, "a tool call has no name")
    arguments = _convert(function.arguments or {}, dict[str, Any], f"the arguments of {function.name!r:.40}")
    return Call(function.name or "", arguments, call.id or "")


def as_row(task_id: str, episode: Episode, thinking: bool) -> dict[str, Any]:
    """An episode as a line of a JSON Lines file, which `swe17 sft` can read."""
    return {
        "id": task_id,
        "reward": episode.score,
        "reason": episode.reason,
        "detail": episode.detail,
        "diff": episode.diff,
        "stop": episode.stop.value,
        "thinking": thinking,
        "tools": list(episode.tools),
        "messages": list(episode.messages),
    }
