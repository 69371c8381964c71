"""Conversations as other programs write them, and their way through a `Conversation`."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from swe17_jax.agent import formats
from swe17_jax.agent.conversation import Conversation
from swe17_jax.agent.dialect import Dialect, assistant, calls_of
from swe17_jax.agent.tools import Call, Signature
from swe17_jax.errors import InputError, require
from swe17_jax.records import Message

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
    """Each may come with or without its {"type": "function", "function": ...} around it."""
    tools = {}
    for schema in _convert(schemas or [], list[dict[str, Any]], '"tools"'):
        function = schema.get("function") or {key: value for key, value in schema.items() if key != "type"}
        function = _convert(function, dict[str, Any], '"tools"')
        function = {key.replace("input_schema", "parameters"): value for key, value in function.items()}
        name = _convert(function, _Declaration, '"tools"').name
        tools[name] = Signature({"type": "function", "function": function})
    return tools


def read_messages(messages: Any) -> list[Message]:
    """In our one spelling."""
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
    content, calls = given.content, given.tool_calls or list(filter(None, [given.function_call]))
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


@dataclasses.dataclass(frozen=True)
class Turn:
    reply: Message
    observation: list[Message]  # what follows it, up to the next reply


def _with_kimi_id(call: Call, number: int) -> Call:
    """In Kimi's format, only its id says which tool a call is for."""
    named = formats.KIMI_ID.fullmatch(call.id)
    if named and named[1] == call.name:
        return call
    return dataclasses.replace(call, id=f"functions.{call.name}:{number}")


def _as_played(turn: Turn, dialect: Dialect, calls_so_far: int) -> Iterator[Turn]:
    """In the shape in which this model would have played it."""
    calls = calls_of(turn.reply)
    results = [message for message in turn.observation if message["role"] == "tool"]
    others = [message for message in turn.observation if message["role"] != "tool"]
    if not calls:
        yield turn
        return
    require(
        len(results) in (0, len(calls)), f"a reply makes {len(calls)} calls, and has {len(results)} results"
    )
    order = {call.id: number for number, call in enumerate(calls)}
    if len(order) == len(calls) and order.keys() == {message["tool_call_id"] for message in results}:
        results.sort(key=lambda message: order[message["tool_call_id"]])  # most templates show no ids
    if dialect.native is formats.kimi:
        calls = [_with_kimi_id(call, number) for number, call in enumerate(calls, calls_so_far)]
    results = [{**message, "tool_call_id": call.id} for call, message in zip(calls, results, strict=False)]

    reply = turn.reply
    while len(calls) > 1 and results and not dialect.native:  # only a reply's first code block is run
        yield Turn({**reply, **assistant(reply["content"], [calls.pop(0)])}, [results.pop(0)])
        reply = {"content": "", "weight": reply.get("weight", 1)}
    yield Turn({**reply, **assistant(reply["content"], calls)}, results + others)


def _split(messages: Sequence[Message], dialect: Dialect) -> tuple[list[Message], list[Turn]]:
    """The opening, and the turns after it."""
    starts = [i for i, m in enumerate(messages) if m["role"] == "assistant" and not m.get("given")]
    require(
        starts and starts[0] > 0, "a conversation needs an assistant turn, and something before the first"
    )
    opening = list(messages[: starts[0]])
    require(all(m["role"] != "tool" for m in opening), "a tool's result comes before any call")
    turns: list[Turn] = []
    calls = 0
    for start, end in itertools.pairwise([*starts, len(messages)]):
        turns += _as_played(Turn(messages[start], list(messages[start + 1 : end])), dialect, calls)
        calls += len(messages[start].get("tool_calls", ()))
    return opening, turns


@dataclasses.dataclass
class Replayed:
    """A conversation as sequences to train on."""

    sequences: list[tuple[list[int], list[int]]]  # each one's tokens, and the positions that are trained
    replies_too_long: int = 0
    was_split: bool = False


def replay(messages: Sequence[Message], dialect: Dialect, context: int) -> Replayed:
    """Builds the ids that RL would, had it sampled these replies.

    Where the next reply would pass `context`, a new context begins with the opening and the latest turns, as
    under --agent.compaction=truncate. A reply that does not fit even after a single turn is not trained on.
    """
    opening, turns = _split(messages, dialect)
    conversation = Conversation(dialect, opening, turns[0].reply.get("prefix", ""))
    trained: dict[int, list[int]] = collections.defaultdict(list)  # by context
    replayed = Replayed([])
    for last, turn in zip([None, *turns], turns, strict=False):
        if last and "compaction" in last.reply and not last.observation:
            conversation.resume()
        elif last:
            conversation.add_observation(last.observation, summary_next="compaction" in turn.reply)
            if last.observation and (kept := last.observation[-1].get("kept_turns")):
                conversation.truncate(kept)
        ids = conversation.ids_of(turn.reply)
        if len(conversation.tokens) + len(ids) > context:
            conversation.truncate(conversation.turns_to_keep(context - len(ids)))
            replayed.was_split = True
        start = len(conversation.tokens)
        conversation.add_reply(ids, turn.reply)
        if start + len(ids) > context:
            replayed.replies_too_long += 1
        elif turn.reply.get("weight", 1):
            trained[len(conversation.contexts) - 1] += range(start, start + len(ids))
    for number, positions in trained.items():
        replayed.sequences.append((conversation.contexts[number].tokens[: positions[-1] + 1], positions))
    return replayed
