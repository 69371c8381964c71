"""Turns a stored conversation into the token sequences that supervised training learns from."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from swe17_jax.agent import tool_calls
from swe17_jax.agent.conversation import Conversation
from swe17_jax.agent.messages import assistant, calls_of
from swe17_jax.agent.renderer import Renderer
from swe17_jax.agent.tools import Call
from swe17_jax.errors import require
from swe17_jax.records import Message


@dataclasses.dataclass(frozen=True)
class _Turn:
    reply: Message
    observation: list[Message]  # what follows it, up to the next reply


def _with_kimi_id(call: Call, number: int) -> Call:
    """In Kimi's format, only its id says which tool a call is for."""
    named = tool_calls.KIMI_ID.fullmatch(call.id)
    if named and named[1] == call.name:
        return call
    return dataclasses.replace(call, id=f"functions.{call.name}:{number}")


def _turn_as_played(turn: _Turn, renderer: Renderer, calls_so_far: int) -> Iterator[_Turn]:
    """Rewrites a turn as this model would have played it, which may take several turns."""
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
    if renderer.native is tool_calls.kimi:
        calls = [_with_kimi_id(call, number) for number, call in enumerate(calls, calls_so_far)]
    results = [{**message, "tool_call_id": call.id} for call, message in zip(calls, results, strict=False)]

    reply = turn.reply
    while len(calls) > 1 and results and not renderer.native:  # only a reply's first code block is run
        yield _Turn({**reply, **assistant(reply["content"], [calls.pop(0)])}, [results.pop(0)])
        reply = {"content": "", "weight": reply.get("weight", 1)}
    yield _Turn({**reply, **assistant(reply["content"], calls)}, results + others)


def _split(messages: Sequence[Message], renderer: Renderer) -> tuple[list[Message], list[_Turn]]:
    """The opening, and the turns after it."""
    starts = [i for i, m in enumerate(messages) if m["role"] == "assistant" and not m.get("given")]
    require(
        starts and starts[0] > 0, "a conversation needs an assistant turn, and something before the first"
    )
    opening = list(messages[: starts[0]])
    require(all(m["role"] != "tool" for m in opening), "a tool's result comes before any call")
    return opening, _turns(messages, starts, renderer)


def _turns(messages: Sequence[Message], starts: Sequence[int], renderer: Renderer) -> list[_Turn]:
    turns: list[_Turn] = []
    calls = 0
    for start, end in itertools.pairwise([*starts, len(messages)]):
        turns += _turn_as_played(_Turn(messages[start], list(messages[start + 1 : end])), renderer, calls)
        calls += len(messages[start].get("tool_calls", ()))
    return turns


def as_played(messages: Sequence[Message], renderer: Renderer) -> list[Message]:
    """Another program's messages, with their calls and results as this model would have them."""
    starts = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    opening = messages[: starts[0]] if starts else messages
    turns = _turns(messages, starts, renderer)
    return [*opening, *(message for turn in turns for message in (turn.reply, *turn.observation))]


@dataclasses.dataclass
class Tokenized:
    """A conversation as sequences to train on."""

    sequences: list[tuple[list[int], list[int]]]  # each one's tokens, and the positions that are trained
    replies_too_long: int = 0
    was_split: bool = False


def to_sequences(messages: Sequence[Message], renderer: Renderer, context: int) -> Tokenized:
    """Builds the ids that RL would, had it sampled these replies.

    Where the next reply would pass `context`, a new context begins with the opening and the latest turns, as
    under --agent.compaction=truncate. A reply that does not fit even after a single turn is not trained on.
    """
    opening, turns = _split(messages, renderer)
    conversation = Conversation(renderer, opening, turns[0].reply.get("prefix", ""))
    trained: dict[int, list[int]] = collections.defaultdict(list)  # by context
    tokenized = Tokenized([])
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
            tokenized.was_split = True
        start = len(conversation.tokens)
        conversation.add_reply(ids, turn.reply)
        if start + len(ids) > context:
            tokenized.replies_too_long += 1
        elif turn.reply.get("weight", 1):
            trained[len(conversation.contexts) - 1] += range(start, start + len(ids))
    for number, positions in trained.items():
        tokenized.sequences.append((conversation.contexts[number].tokens[: positions[-1] + 1], positions))
    return tokenized
