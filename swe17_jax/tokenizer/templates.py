"""Renders chat messages as text, with a model's Jinja chat template.

An episode's earlier turns are never rendered again. To learn what the template writes around a new reply, we
render a short stand-in conversation whose reply is a marker, and cut the text at that marker.
"""

import contextlib
import datetime
import enum
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox

from swe17_jax.errors import InputError, require
from swe17_jax.records import Message
from swe17_jax.tokenizer.files import tokenizer_settings

Tools = Sequence[Mapping[str, Any]] | None  # JSON schemas

_KIMI_RESULT = re.compile(r"(<\|im_middle\|>\s*## Return of )[^<\n]*?:\d+")
_KIMI_CALL = re.compile(r"(<\|tool_call_begin\|>)[^<\n]*?:\d+")
# What `strftime_now` takes for today, since a prompt must not change within a run. Llama's templates use this
# day when they are given none.
_TODAY = datetime.datetime(2024, 7, 26)
_ANY_REQUEST = {"role": "user", "content": "."}


class Thought(enum.Enum):
    """Whether a reply may begin with a thought."""

    ON = enum.auto()  # the template's switch is on
    OFF = enum.auto()  # it is off, though some templates open a thought all the same, as Kimi K2.7's does
    CLOSED = enum.auto()  # it is off, and any such thought is closed at once


class ChatTemplate:
    """A model's chat template. Wherever a message spells a control token, the rendered text has it escaped.

    `control` holds the text of every control token. `special` holds those that not even the model's own
    replies may contain: a reply may hold <think>, but not the token that ends its turn.
    """

    def __init__(self, files: Mapping[str, bytes], control: Iterable[str], special: Iterable[str]) -> None:
        settings = tokenizer_settings(files)
        self.named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := settings.get(name))
        }
        self._template = _compile(files, settings)
        self.control = _any_of(control)
        self._special = _any_of(special)
        self._secret = secrets.token_hex(12)
        self._marker = f"<{self._secret}>"

    def prompt(self, messages: Sequence[Message], prefix: str, tools: Tools, thought: Thought) -> str:
        """The conversation up to the model's next reply, which begins with `prefix`."""
        return self._render(messages, tools, thought, reply_next=True) + self._escape(prefix, self._special)

    def before_reply(self, thought: Thought) -> str:
        """A stand-in prompt. Its end shows whether a reply begins inside a thought, or after one."""
        return self._render([_ANY_REQUEST], None, thought, reply_next=True)

    def around(self, messages: Sequence[Message], tools: Tools, thought: Thought) -> tuple[str, str]:
        """The prompt, split at the end of the last message's content."""
        marked = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + self._marker}]
        before, _, after = self._render(marked, tools, thought, reply_next=True).partition(self._marker)
        return before, after

    def from_reply_on(
        self, calls: Sequence[dict], messages: Sequence[Message], tools: Tools, thought: Thought | None = None
    ) -> str:
        """What follows a reply's text: its calls, then `messages`. With `thought`, the next reply opens."""
        conversation = [_ANY_REQUEST, _reply(self._marker, calls), *messages]
        rendered = self._render(conversation, tools, thought or Thought.OFF, reply_next=thought is not None)
        require(self._marker in rendered, "the model's chat template drops the text of a reply")
        rendered = rendered.rpartition(self._marker)[2]
        return _with_ids(_KIMI_RESULT, calls, rendered) if messages else rendered

    def closing_token(self) -> str | None:
        """The special token that directly follows a reply's text, if there is one."""
        try:
            found = self._special.match(self.from_reply_on([], [], None).lstrip())
        except InputError:
            return None
        return found[0] if found else None

    def reply(
        self, content: str, calls: Sequence[dict], tools: Tools, reasoning: str | None, thought: Thought
    ) -> str:
        """A reply's thought, text and calls. With calls, the markup that ends the turn follows."""
        text = "" if reasoning is None else self._write_thought(reasoning, thought)
        text += self._escape(content, self._special)
        if calls:
            text += _with_ids(_KIMI_CALL, calls, self._write_calls(calls, tools, after_text=bool(content)))
        return text

    def unescape(self, rendered: str) -> str:
        """Restores the text that messages held. Call it once the real control tokens have been found."""
        return rendered.replace(f"({self._secret})", "")

    def _escape(self, value: Any, pattern: re.Pattern[str]) -> Any:
        """Breaks each match in two with the secret, so that it no longer spells a control token."""
        if isinstance(value, str):
            return pattern.sub(lambda m: m[0][0] + f"({self._secret})" + m[0][1:], value)
        if isinstance(value, Mapping):
            return {self._escape(key, pattern): self._escape(inner, pattern) for key, inner in value.items()}
        return [self._escape(inner, pattern) for inner in value] if isinstance(value, list) else value

    def _render(
        self, messages: Sequence[Message], tools: Tools, thought: Thought = Thought.OFF, *, reply_next: bool
    ) -> str:
        try:
            rendered = self._template.render(
                # An assistant may write <think>, and templates look for it.
                messages=[
                    self._escape(m, self._special if m["role"] == "assistant" else self.control)
                    for m in messages
                ],
                add_generation_prompt=reply_next,
                enable_thinking=thought is Thought.ON,
                thinking=thought is Thought.ON,  # the same switch in Kimi K2.5 and DeepSeek-V3.1
                tools=self._escape(tools, self.control),
                documents=None,
                **self.named_tokens,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template failed: {error}") from None
        closes = reply_next and thought is Thought.CLOSED and rendered.rstrip().endswith("<think>")
        return rendered + "</think>" if closes else rendered

    def _write_calls(self, calls: Sequence[dict], tools: Tools, after_text: bool) -> str:
        if after_text:
            return self.from_reply_on(calls, [], tools)
        # Templates leave out what would separate the calls from the text.
        with_text, without = (
            self._render([_ANY_REQUEST, _reply(content, calls)], tools, reply_next=False)
            for content in (self._marker, "")
        )
        header, _, rest = with_text.partition(self._marker)
        return without.removeprefix(header) if without.startswith(header) else rest

    def _write_thought(self, reasoning: str, thought: Thought) -> str:
        """Writes a thought with the template's own tags and spacing, if it has any."""
        reasoning = self._escape(reasoning, self.control)
        place = f"{{{self._secret}}}"
        # Some templates keep only the thoughts that lead to a call.
        call = {"type": "function", "id": "functions.f:0", "function": {"name": "f", "arguments": {}}}
        reply = _reply(self._marker, [call]) | {"reasoning_content": place}
        prompt = self.before_reply(thought)
        with contextlib.suppress(InputError):  # a template may refuse calls
            whole = self._render([_ANY_REQUEST, reply], None, thought, reply_next=False)
            pattern = whole.removeprefix(prompt).partition(self._marker)[0]
            if whole.startswith(prompt) and place in pattern:
                return pattern.replace(place, reasoning)
        if prompt.rstrip().endswith("<think>"):
            return f"{reasoning}</think>"
        return f"<think>{reasoning}</think>" if reasoning else ""


def _reply(content: str, calls: Sequence[dict]) -> dict[str, Any]:
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {})}


def _with_ids(place: re.Pattern[str], calls: Sequence[dict], rendered: str) -> str:
    """Some of Kimi's templates number the calls themselves, and a stand-in history has no earlier ones."""
    ids = (call["id"] for call in calls)
    return place.sub(lambda found: found[1] + next(ids), rendered, count=len(calls)) if calls else rendered


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _compile(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> jinja2.Template:
    source = files.get("chat_template.jinja", b"").decode("utf-8-sig") or settings.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not source:
        raise InputError(
            "the model has no chat template; use an instruct model, or add a chat_template.jinja"
        )

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    # transformers' own tag marks the assistant's text, and renders as its body.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source)
    # Lists may be changed, as some of Kimi's templates do: each rendering gets copies.
    environment = jinja2.sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda pattern: _TODAY.strftime(pattern)
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise InputError(f"the model's chat template cannot be read: {error}") from None
