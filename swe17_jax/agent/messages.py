"""Chat messages in OpenAI's format, and the fixed texts of compaction."""

import json
from collections.abc import Sequence
from typing import Any

from swe17_jax.agent.tools import Call
from swe17_jax.records import Message

ASK_FOR_SUMMARY = (
    "Your context is full. Call no tool now. Write a summary of what you will need to finish: "
    "you will go on from the task and that summary alone."
)
BEFORE_SUMMARY = "\n\nYour summary of your work so far:\n"


def user(content: str) -> Message:
    """A message from the user."""
    return {"role": "user", "content": content}


def result(call: Call, content: str) -> Message:
    """The message that answers a tool call."""
    return {"role": "tool", "tool_call_id": call.id, "content": content}


def assistant(content: str, calls: Sequence[Call] = (), reasoning: str = "") -> dict[str, Any]:
    """A reply from the model. Each call's arguments are stored as JSON text."""
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [as_message_call(call) for call in calls]
        for written in message["tool_calls"]:
            function = written["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message


def as_message_call(call: Call) -> dict:
    """A call as chat templates take it, with its arguments as an object."""
    return {"type": "function", "id": call.id, "function": {"name": call.name, "arguments": call.arguments}}


def calls_of(message: Message) -> list[Call]:
    """The tool calls in a message that `assistant` made."""
    return [
        Call(call["function"]["name"], json.loads(call["function"]["arguments"]), call["id"])
        for call in message.get("tool_calls", ())
    ]


def with_system(messages: Sequence[Message], system: str) -> list[Message]:
    """Puts a system prompt first, unless the messages have their own."""
    if system and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return list(messages)
