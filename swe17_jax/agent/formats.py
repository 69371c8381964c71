"""The ways in which models write tool calls. Each parser takes time linear in the reply."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping

import msgspec

from swe17_jax.agent.tools import Call, Tool, ToolError
from swe17_jax.errors import InputError
from swe17_jax.tokenizer import Tokenizer

Parser = Callable[[str], list[Call]]


def _between(text: str, start: str, end: str) -> Iterator[str]:
    while start in text:
        inside, closed, text = text.partition(start)[2].partition(end)
        if not closed:
            raise ToolError(f"a tool call has no {end.strip()}")
        yield inside


def _object(text: str) -> dict:
    try:
        return msgspec.json.decode(text, type=dict)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ToolError(f"a tool call is not a JSON object: {error}") from None


def qwen(reply: str) -> list[Call]:
    """Qwen2.5 and Qwen3: a JSON object between tags."""
    # A closing tag inside a JSON string is text: there it never follows a raw newline.
    end = "\n</tool_call>" if "\n</tool_call>" in reply else "</tool_call>"
    calls = map(_object, _between(reply, "<tool_call>", end))
    return [Call(str(call.get("name")), call.get("arguments", {})) for call in calls]


def qwen_coder(reply: str) -> list[Call]:
    """Qwen3-Coder: tags for the function and for each parameter, whose values are bare text."""
    calls = []
    for function in _between(reply, "<function=", "</function>"):
        name, _, body = function.partition(">")
        parameters = (text.partition(">") for text in _between(body, "<parameter=", "</parameter>"))
        calls.append(Call(name, {k: v.removeprefix("\n").removesuffix("\n") for k, _, v in parameters}))
    return calls


def kimi(reply: str) -> list[Call]:
    calls = []
    for call in _between(reply, "<|tool_call_begin|>", "<|tool_call_end|>"):
        head, _, arguments = call.partition("<|tool_call_argument_begin|>")
        if not (named := re.fullmatch(r"(?:functions\.)?(\w+):\d+", head.strip())):
            raise ToolError("a tool call's id must look like functions.NAME:0")
        calls.append(Call(named[1], _object(arguments), named[0]))
    return calls


def native_parser(tokenizer: Tokenizer, tools: Mapping[str, Tool]) -> Parser | None:
    """The one that reads back a call as the model's own template writes it, if there is one."""
    probe = Call("probe", {"text": 'a "b"\nc'}, "functions.probe:0")
    try:
        written = tokenizer.written([as_message_call(probe)], [tool.schema for tool in tools.values()])
    except InputError:
        return None
    for parser in (qwen, qwen_coder, kimi):
        try:
            if [(call.name, call.arguments) for call in parser(written)] == [(probe.name, probe.arguments)]:
                return parser
        except ToolError:
            continue
    return None


def as_message_call(call: Call) -> dict:
    return {"type": "function", "id": call.id, "function": {"name": call.name, "arguments": call.arguments}}


def fenced(tools: Mapping[str, Tool], reply: str) -> list[Call]:
    """The reply's first code block. Its first line names the tool; its body is the last required argument.

    Only the first, because small models go on to imagine its output.
    """
    if not (start := re.search(r"^(`{3,})([^`\n]*)\n", reply, re.MULTILINE)):
        return []
    if not (end := re.compile(rf"^{start[1]}[ \t\r]*$", re.MULTILINE).search(reply, start.end())):
        raise ToolError("the code block is not closed")
    try:
        name, *words = shlex.split(start[2]) or [""]
    except ValueError as error:
        raise ToolError(f"the code block's first line cannot be read: {error}") from None
    if not (tool := tools.get(name)):
        return [Call(name, {})]
    body, unnamed = reply[start.end() : end.start()], iter(tool.required)
    arguments = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not (equals and key in tool.types):
            key, value = next(unnamed, word), word
        arguments[key] = value
    if tool.required and (last := tool.required[-1]) not in arguments:
        # The newline before the closing fence is text only at the end of a whole file.
        whole_file = name == "edit" and "old" not in arguments
        arguments[last] = body if whole_file else body.removesuffix("\n")
    return [Call(name, arguments)]


def fenced_manual(tools: Mapping[str, Tool]) -> str:
    entries = ["Reply with one code block, which calls one of these tools."]
    for tool in tools.values():
        words, body = tool.required[:-1], "".join(f"{name.upper()}\n" for name in tool.required[-1:])
        optional = [f"[{name}={name.upper()}]" for name in tool.types if name not in tool.required]
        line = " ".join([tool.name, *map(str.upper, words), *optional])
        entries.append(f"{tool.description}\n```{line}\n{body}```")
    return "\n\n".join(entries)
