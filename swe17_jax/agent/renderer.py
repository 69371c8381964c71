"""Renders messages as one model's token ids, and parses its replies back into messages."""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from swe17_jax.agent import tool_calls
from swe17_jax.agent.messages import BEFORE_SUMMARY, as_message_call, assistant, calls_of, user
from swe17_jax.agent.tools import Call, Signature, ToolError
from swe17_jax.records import Message
from swe17_jax.tokenizer.templates import Thought
from swe17_jax.tokenizer.text import Tokenizer


class Renderer:
    """Knows how a model's chat template writes tools, tool calls and thoughts.

    `native` parses the template's own format of tool call. If the template has none, `native` is None, and
    the model is told to write each call as a code block.
    """

    _without_thinking = Thought.OFF

    def __init__(self, tokenizer: Tokenizer, tools: Mapping[str, Signature], thinking: bool) -> None:
        self.tokenizer = tokenizer
        self.tools = tools
        self.thinking = thinking
        self.native = self._native_parser()
        self._schemas = [tool.schema for tool in tools.values()] if self.native and tools else None
        self._thought = Thought.ON if thinking else self._without_thinking
        before_reply = tokenizer.template.before_reply(self._thought).rstrip()
        self._opens_thought = before_reply.endswith("<think>")
        self._closes_thought = before_reply.endswith("</think>")
        self.thinks = thinking or self._opens_thought  # some templates open a thought unasked

    def _native_parser(self) -> tool_calls.Parser | None:
        return tool_calls.native_parser(self.tokenizer.template, self.tools)

    def start(self, opening: Sequence[Message], prefix: str = "") -> list[int]:
        """The ids of the first prompt. The first reply begins with `prefix`."""
        return self.tokenizer.prompt(self._shown(opening), prefix, self._schemas, self._thought)

    def resume(self, opening: Sequence[Message], summary: Sequence[int]) -> list[int]:
        """The ids of a fresh context: the opening, and the summary's sampled ids without control tokens."""
        *earlier, last = self._shown(opening)
        messages = [*earlier, {**last, "content": last["content"] + BEFORE_SUMMARY}]
        before, after = self.tokenizer.around(messages, self._schemas, self._thought)
        return [*before, *(i for i in summary if i not in self.tokenizer.markup_ids), *after]

    def history(self, messages: Sequence[Message]) -> list[int]:
        """The ids of a whole conversation as its template writes it, which may leave out earlier thoughts."""
        shown: list[Message] = []
        names: dict[str, str] = {}  # of the tools, by their calls' ids
        for are_replies, run in itertools.groupby(messages, lambda m: m["role"] == "assistant"):
            if are_replies:
                for reply in run:
                    names |= {call.id: call.name for call in calls_of(reply)}
                    shown.append(self._shown_reply(reply))
            else:
                shown += self._shown_observation(list(run), names)
        return self.tokenizer.prompt(self._with_manual(shown), "", self._schemas, self._thought)

    def _shown(self, opening: Sequence[Message]) -> list[Message]:
        return self._with_manual([{"role": m["role"], "content": m["content"]} for m in opening])

    def _with_manual(self, given: Sequence[Message]) -> list[Message]:
        """A model whose template knows no tools is told of them in the first request."""
        messages = [dict(message) for message in given]
        if self.tools and not self.native:
            first = next((m for m in messages if m["role"] == "user"), messages[-1])
            first["content"] = f"{tool_calls.fenced_manual(self.tools)}\n\n{first['content']}"
        return list(messages)

    def _shown_reply(self, message: Message) -> Message:
        content, calls = self._with_calls(message["content"], calls_of(message))
        shown: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning := message.get("reasoning_content"):
            shown["reasoning_content"] = reasoning
        return shown | {"tool_calls": calls} if calls else shown

    def _shown_observation(self, messages: Sequence[Message], names: Mapping[str, str]) -> list[Message]:
        if self.native or all(message["role"] != "tool" for message in messages):
            return [
                {**m, "name": names.get(m["tool_call_id"], "unknown")} if m["role"] == "tool" else m
                for m in messages
            ]
        return [_as_one_request(messages)]

    def _with_calls(self, content: str, calls: Sequence[Call]) -> tuple[str, list[dict]]:
        """A reply's text and calls for the template. One that knows no calls gets them in the text."""
        if calls and not self.native:
            blocks = [tool_calls.write_fenced(self.tools, call) for call in calls]
            # Only the first code block is run, so prose that has one of its own goes after the call.
            parts = [*blocks, content] if re.search("(?m)^```", content) else [content, *blocks]
            return "\n".join(filter(None, parts)), []
        return content, list(map(as_message_call, calls))

    def closing(self, last: int) -> list[int]:
        """The ids that must follow a reply's last token. There are some only if the reply was cut."""
        return [] if last in self.tokenizer.stop_ids else self.tokenizer.end_of_turn

    def after_reply(
        self, calls: Sequence[Call], messages: Sequence[Message], summary_next: bool
    ) -> list[int]:
        """The ids from the end of a reply that made these calls, through `messages`, to the next reply."""
        # All of a summary is carried over, so it must not begin inside a thought.
        thought = Thought.CLOSED if summary_next else self._thought
        if all(message["role"] != "tool" for message in messages):
            return self.tokenizer.after_reply([], messages, self._schemas, thought)
        if not self.native:
            return self.tokenizer.after_reply([], [_as_one_request(messages)], None, thought)
        # Where a reply holds its calls only as text, its results still need one each.
        calls = calls or [Call("unknown", {}, m["tool_call_id"]) for m in messages if m["role"] == "tool"]
        made = [Call(c.name if c.name in (self.tools or [c.name]) else "unknown", {}, c.id) for c in calls]
        names = iter(call.name for call in made)
        named = [{**m, "name": next(names)} if m["role"] == "tool" else m for m in messages]
        return self.tokenizer.after_reply(list(map(as_message_call, made)), named, self._schemas, thought)

    def split_thought(self, reply: str) -> tuple[str, str]:
        """Splits a reply into its thought, with the tags, and the rest. An unclosed thought has no rest."""
        if not (self._opens_thought or reply.lstrip().startswith("<think>")):
            return "", reply
        thought, end, rest = reply.partition("</think>")
        return thought + end, rest

    def parse(self, text: str) -> list[Call]:
        """The calls in a reply that has no thought. Raises ToolError if one is malformed."""
        return self.native(text) if self.native else tool_calls.fenced(self.tools, text)

    def to_message(self, reply: str, calls_so_far: int) -> dict[str, Any]:
        """Parses a reply into its thought, text and calls. Calls that have no id are numbered."""
        try:
            return self._to_message(reply, calls_so_far)
        except RecursionError:  # the arguments are nested too deeply to be written as JSON
            return assistant(reply)

    def _to_message(self, reply: str, calls_so_far: int) -> dict[str, Any]:
        thought, text = self.split_thought(reply)
        calls: list[Call] = []
        with contextlib.suppress(ToolError):
            calls = self.parse(text) if self.tools else []
        # A code block that names no tool is only text.
        if calls and all(
            isinstance(c.arguments, Mapping) and (self.native or c.name in self.tools) for c in calls
        ):
            text = tool_calls.outside_calls(text, native=bool(self.native))
            calls = [
                Call(c.name, c.arguments, c.id or f"call_{n}") for n, c in enumerate(calls, calls_so_far)
            ]
        else:
            calls = []
        if self.thinks and thought.endswith("</think>"):
            return assistant(text.lstrip("\n"), calls, inside_thought(thought))
        return assistant(thought + text, calls)

    def thought_of(self, message: Message) -> tuple[str, str]:
        """A reply's reasoning and its text, without any prefix. Many data sets write both in `content`."""
        reasoning, prefix = message.get("reasoning_content", ""), message.get("prefix", "")
        content = message["content"].removeprefix(prefix)
        thought, rest = self.split_thought(content)
        knows_thoughts = self.thinks or self._closes_thought  # to other templates, a thought is just text
        if reasoning or prefix or not knows_thoughts or not thought.endswith("</think>"):
            return reasoning, content
        return inside_thought(thought), rest.lstrip("\n")

    def to_ids(self, message: Message) -> list[int]:
        """The ids that the model would sample to give this reply and end its turn."""
        if "compaction" in message:  # a summary
            return self.tokenizer.reply(message["content"])
        reasoning, content = self.thought_of(message)
        content, written = self._with_calls(content, calls_of(message))
        return self.tokenizer.reply(
            content, written, self._schemas, reasoning if self.thinks else None, self._thought
        )


class OneTurnRenderer(Renderer):
    """For a reply that is an answer: it calls no tool, and thinks only if `thinking` asks for it."""

    _without_thinking = Thought.CLOSED

    def _native_parser(self) -> None:
        return None

    def to_message(self, reply: str, calls_so_far: int) -> dict[str, Any]:
        """Adds a "prefix" field, by which `renderer_for` recognises a one-turn episode."""
        return super().to_message(reply, calls_so_far) | {"prefix": ""}


def renderer_for(
    messages: Sequence[Message], tokenizer: Tokenizer, tools: Mapping[str, Signature], thinking: bool
) -> Renderer:
    """The renderer with which a stored conversation was played."""
    kind = OneTurnRenderer if any("prefix" in message for message in messages) else Renderer
    return kind(tokenizer, tools, thinking)


def _as_one_request(messages: Sequence[Message]) -> Message:
    """Tools' results, for a template that knows none."""
    return user("\n\n".join(message["content"] for message in messages))


def inside_thought(thought: str) -> str:
    """A thought's text, without its tags."""
    return thought.strip().removeprefix("<think>").removesuffix("</think>").strip("\n")
