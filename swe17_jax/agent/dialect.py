"""How one model reads and writes messages: its template, its tool calls and its thoughts.

Messages are in OpenAI's spelling. docs/sft.md lists the fields that we add.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from swe17_jax.agent import formats
from swe17_jax.agent.tools import Call, Signature, ToolError
from swe17_jax.records import Message
from swe17_jax.tokenizer.text import Thought, Tokenizer

BEFORE_SUMMARY = "\n\nYour summary of your work so far:\n"


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def result(call: Call, content: str) -> Message:
    return {"role": "tool", "tool_call_id": call.id, "content": content}


def assistant(content: str, calls: Sequence[Call] = (), reasoning: str = "") -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        written = (Call(c.name, json.dumps(c.arguments, ensure_ascii=False), c.id) for c in calls)  # type: ignore[arg-type]
        message["tool_calls"] = list(map(formats.as_message_call, written))
    return message


def calls_of(message: Message) -> list[Call]:
    return [
        Call(call["function"]["name"], json.loads(call["function"]["arguments"]), call["id"])
        for call in message.get("tool_calls", ())
    ]


class Dialect:
    """With `one_turn` a reply calls no tool, and there is no room to think unless `thinking` asks for it."""

    def __init__(
        self, tokenizer: Tokenizer, tools: Mapping[str, Signature], thinking: bool, one_turn: bool = False
    ) -> None:
        self.tokenizer, self.tools, self.thinking, self.one_turn = tokenizer, tools, thinking, one_turn
        self.native = None if one_turn else formats.native_parser(tokenizer, tools)
        self._schemas = [tool.schema for tool in tools.values()] if self.native and tools else None
        self._thought = Thought.ON if thinking else Thought.CLOSED if one_turn else Thought.OFF
        self._opens_thought = tokenizer.before_reply(self._thought).endswith("<think>")
        self._closes_thought = tokenizer.before_reply(self._thought).endswith("</think>")
        self.thinks = thinking or self._opens_thought

    def start(self, opening: Sequence[Message], prefix: str = "") -> list[int]:
        """Up to the first reply, which begins with `prefix`."""
        return self.tokenizer.prompt(self.shown(opening), prefix, self._schemas, self._thought)

    def resume(self, opening: Sequence[Message], summary: Sequence[int]) -> list[int]:
        """A fresh context. The summary keeps the ids that were sampled, less any that are markup."""
        *earlier, last = self.shown(opening)
        messages = [*earlier, {**last, "content": last["content"] + BEFORE_SUMMARY}]
        before, after = self.tokenizer.around(messages, self._schemas, self._thought)
        return [*before, *(i for i in summary if i not in self.tokenizer.markup_ids), *after]

    def shown(self, opening: Sequence[Message]) -> list[Message]:
        """A model whose template knows no tools is told of them in the first request."""
        messages = [{"role": m["role"], "content": m["content"]} for m in opening]
        if self.tools and not self.native:
            first = next((m for m in messages if m["role"] == "user"), messages[-1])
            first["content"] = f"{formats.fenced_manual(self.tools)}\n\n{first['content']}"
        return list(messages)

    def after_reply(
        self, calls: Sequence[Call], messages: Sequence[Message], summary_next: bool
    ) -> list[int]:
        """From the end of a reply that made these calls, through `messages`, to the next reply."""
        # All of a summary is carried over, so it must not begin inside a thought.
        thought = Thought.CLOSED if summary_next else self._thought
        if all(message["role"] != "tool" for message in messages):
            return self.tokenizer.after_reply([], messages, self._schemas, thought)
        if not self.native:
            text = "\n\n".join(message["content"] for message in messages)
            return self.tokenizer.after_reply([], [user(text)], None, thought)
        # Where a reply holds its calls only as text, its results still need one each.
        calls = calls or [Call("unknown", {}, m["tool_call_id"]) for m in messages if m["role"] == "tool"]
        made = [Call(c.name if c.name in (self.tools or [c.name]) else "unknown", {}, c.id) for c in calls]
        names = iter(call.name for call in made)
        named = [{**m, "name": next(names)} if m["role"] == "tool" else m for m in messages]
        return self.tokenizer.after_reply(
            list(map(formats.as_message_call, made)), named, self._schemas, thought
        )

    def split_thought(self, reply: str) -> tuple[str, str]:
        """A reply's opening thought with its tags, and the rest. One that never ends leaves no rest."""
        if not (self._opens_thought or reply.lstrip().startswith("<think>")):
            return "", reply
        thought, end, rest = reply.partition("</think>")
        return thought + end, rest

    def parse(self, text: str) -> list[Call]:
        """The calls in a reply that has no thought. Raises ToolError if one is malformed."""
        return self.native(text) if self.native else formats.fenced(self.tools, text)

    def to_message(self, reply: str, calls_so_far: int) -> dict[str, Any]:
        """A reply, taken apart. Where the format gives a call no id, it is numbered."""
        thought, text = self.split_thought(reply)
        calls: list[Call] = []
        with contextlib.suppress(ToolError):
            calls = self.parse(text) if self.tools else []
        # A code block that names no tool is only text.
        if calls and all(
            isinstance(c.arguments, Mapping) and (self.native or c.name in self.tools) for c in calls
        ):
            text = formats.outside_calls(text, native=bool(self.native))
            calls = [
                Call(c.name, c.arguments, c.id or f"call_{n}") for n, c in enumerate(calls, calls_so_far)
            ]
        else:
            calls = []
        if self.thinks and thought.endswith("</think>"):
            return assistant(text.lstrip("\n"), calls, _inside(thought))
        return assistant(thought + text, calls)

    def thought_of(self, message: Message) -> tuple[str, str]:
        """A reply's reasoning and its text, without any prefix. Many data sets write both in `content`."""
        reasoning, prefix = message.get("reasoning_content", ""), message.get("prefix", "")
        content = message["content"].removeprefix(prefix)
        thought, rest = self.split_thought(content)
        # To a template that knows no thoughts, one is just more text.
        if (
            reasoning
            or prefix
            or not thought.endswith("</think>")
            or not (self.thinks or self._closes_thought)
        ):
            return reasoning, content
        return _inside(thought), rest.lstrip("\n")

    def to_ids(self, message: Message) -> list[int]:
        """What the model would sample to say this, and end its turn."""
        if "compaction" in message:  # a summary
            return self.tokenizer.reply(message["content"])
        (reasoning, content), calls = self.thought_of(message), calls_of(message)
        if calls and not self.native:
            blocks = [formats.write_fenced(self.tools, call) for call in calls]
            # Only the first code block is run, so prose that has one of its own goes after the call.
            parts = [*blocks, content] if re.search("(?m)^```", content) else [content, *blocks]
            content, calls = "\n".join(filter(None, parts)), []
        written = list(map(formats.as_message_call, calls))
        return self.tokenizer.reply(
            content, written, self._schemas, reasoning if self.thinks else None, self._thought
        )


def _inside(thought: str) -> str:
    return thought.strip().removeprefix("<think>").removesuffix("</think>").strip("\n")
