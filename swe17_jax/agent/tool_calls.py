"""Parsers for the formats in which models write tool calls. Each takes time linear in the reply.

A model whose chat template has no such format writes its call as a fenced code block.
"""

import contextlib
import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping

import msgspec

from swe17_jax.agent.fences import closing_line
from swe17_jax.agent.messages import as_message_call
from swe17_jax.agent.tools import Call, Signature, ToolError, make_schema
from swe17_jax.errors import InputError
from swe17_jax.tokenizer.templates import ChatTemplate

Parser = Callable[[str], list[Call]]

_AS_JSON = "--json"  # on a code block's first line: the body is all the arguments
CALL_MARKS = ("<tool_call>", "<function=", "<|tool_calls_section_begin|>", "<|tool_call_begin|>")
_CALL_STARTS = re.compile("|".join(map(re.escape, CALL_MARKS)))
_CALL_ENDS = re.compile(r"</tool_call>|</function>|<\|tool_calls?_(section_)?end\|>")
_TEXT_BETWEEN = re.compile(r"</parameter>\s*+(?!<parameter=|\Z)")
KIMI_ID = re.compile(r"(?:functions\.)?([\w.-]+):\d+")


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
    stray_tag = reply.count("</parameter>") > reply.count("<parameter=")
    for function in _between(reply, "<function=", "</function>"):
        name, _, body = function.partition(">")
        parameters = [text.partition(">") for text in _between(body, "<parameter=", "</parameter>")]
        # A value that holds a closing tag would be cut there, and one that lacks it would take in the next.
        if stray_tag or body.count("<parameter=") > len(parameters) or _TEXT_BETWEEN.search(body):
            raise ToolError("each <parameter=...> needs one </parameter>, and a value cannot hold either")
        calls.append(Call(name, {k: v.removeprefix("\n").removesuffix("\n") for k, _, v in parameters}))
    return calls


def kimi(reply: str) -> list[Call]:
    """Kimi K2: control tokens around an id that names the tool, and a JSON object."""
    calls = []
    for call in _between(reply, "<|tool_call_begin|>", "<|tool_call_end|>"):
        head, _, arguments = call.partition("<|tool_call_argument_begin|>")
        if not (named := KIMI_ID.fullmatch(head.strip())):
            raise ToolError("a tool call's id must look like functions.NAME:0")
        calls.append(Call(named[1], _object(arguments), named[0]))
    return calls


def native_parser(template: ChatTemplate, tools: Mapping[str, Signature]) -> Parser | None:
    """The parser that can read a call as this template writes it, if there is one."""
    probe = Call("probe", {"text": 'a "b"\nc'}, "functions.probe:0")
    try:
        schemas = [tool.schema for tool in tools.values()] or None
        written = template.from_reply_on([as_message_call(probe)], [], schemas)
    except InputError:
        return None
    for parser in (qwen, qwen_coder, kimi):
        try:
            if [(call.name, call.arguments) for call in parser(written)] == [(probe.name, probe.arguments)]:
                return parser
        except ToolError:
            continue
    return None


def outside_calls(reply: str, native: bool) -> str:
    """The prose before and after the calls of a reply that has some."""
    if native:
        starts, ends = list(_CALL_STARTS.finditer(reply)), list(_CALL_ENDS.finditer(reply))
    else:
        starts = ends = list(_first_block(reply))
    return "\n".join(filter(None, (reply[: starts[0].start()].rstrip(), reply[ends[-1].end() :].strip())))


def _first_block(reply: str) -> tuple[re.Match[str], ...]:
    """The opening and closing lines of the reply's first code block, if it has one."""
    if not (start := re.search(r"^(`{3,})([^`\n]*)\n", reply, re.MULTILINE)):
        return ()
    return start, closing_line(reply, start[1], start.end(), is_shell=start[2].strip() == "bash")


def fenced(tools: Mapping[str, Signature], reply: str) -> list[Call]:
    """Reads the reply's first code block as a call. Small models go on to imagine its output.

    The block's first line names the tool, and its body is the last required argument.
    """
    if not (block := _first_block(reply)):
        return []
    start, end = block
    try:
        name, *words = shlex.split(start[2]) or [""]
    except ValueError as error:
        raise ToolError(f"the code block's first line cannot be read: {error}") from None
    if not (tool := tools.get(name)):
        return [Call(name, {})]
    body = reply[start.end() : end.start()]
    if words == [_AS_JSON]:
        return [Call(name, _object(body))]
    arguments = {}
    unnamed = iter(tool.required)
    for word in words:
        key, equals, value = word.partition("=")
        if not (equals and key in tool.parameters):
            key, value = next(unnamed, word), word
        arguments[key] = value
    if tool.required and (last := tool.required[-1]) not in arguments:
        # The newline before the closing fence is text only at the end of a whole file.
        whole_file = name == "edit" and len(tool.required) > 1 and "old" not in arguments
        arguments[last] = body if whole_file else body.removesuffix("\n")
    return [Call(name, arguments)]


def write_fenced(tools: Mapping[str, Signature], call: Call) -> str:
    """Writes a call as a code block for `fenced`. An unlisted tool's longest argument is the body."""
    texts = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in call.arguments.items()
        if value is not None
    }
    longest = sorted(texts, key=lambda name: len(texts[name]))[-1:]
    tool = tools.get(call.name) or Signature(make_schema(call.name, "", texts, longest))
    words = [shlex.quote(texts.get(name, "")) for name in tool.required[:-1]]
    words += [f"{name}={shlex.quote(text)}" for name, text in texts.items() if name not in tool.required]
    body = "".join(texts.get(name, "") for name in tool.required[-1:])
    # A whole file brings its own last newline.
    for ending in ("\n", "") if tool.required else ("",):
        block = _block(" ".join([call.name, *words]), body + ending)
        with contextlib.suppress(ToolError):
            if fenced({call.name: tool}, block) == [Call(call.name, texts)]:
                return block
    return _block(f"{call.name} {_AS_JSON}", json.dumps(call.arguments, ensure_ascii=False) + "\n")


def _block(first_line: str, body: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", body)))
    return f"{fence}{first_line}\n{body}{fence}"


def fenced_manual(tools: Mapping[str, Signature]) -> str:
    """Tells a model which tools it has, and how to call each with a code block."""
    entries = ["Reply with one code block, which calls one of these tools."]
    for tool in tools.values():
        body = "".join(f"{name.upper()}\n" for name in tool.required[-1:])
        optional = [f"[{name}={name.upper()}]" for name in tool.parameters if name not in tool.required]
        line = " ".join([tool.name, *map(str.upper, tool.required[:-1]), *optional])
        entries.append(f"{tool.description}\n```{line}\n{body}```")
    return "\n\n".join(entries)
