"""Text and chat messages to ids. What users and models write never becomes a control token."""

import codecs
import contextlib
import datetime
import enum
import functools
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers
import xxhash

from swe17_jax.errors import InputError, require
from swe17_jax.records import Message
from swe17_jax.tokenizer import kimi_vocabulary

Tools = Sequence[Mapping[str, Any]] | None  # JSON schemas

_KIMI_RESULT = re.compile(r"(<\|im_middle\|>\s*## Return of )[^<\n]*?:\d+")
_KIMI_CALL = re.compile(r"(<\|tool_call_begin\|>)[^<\n]*?:\d+")
# What `strftime_now` takes for today, since a prompt must not change within a run. Llama's templates use this
# day when they are given none.
_TODAY = datetime.datetime(2024, 7, 26)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ANY_REQUEST = {"role": "user", "content": "."}


class Thought(enum.Enum):
    """Whether a reply may begin with a thought."""

    ON = enum.auto()  # the template's switch is on
    OFF = enum.auto()  # it is off, though some templates open a thought all the same, as Kimi K2.7's does
    CLOSED = enum.auto()  # it is off, and any such thought is closed at once


class Tokenizer:
    """A Hugging Face tokenizer with its chat template and stop ids.

    The underlying tokenizer is told to read every control token's text as plain text. Each control token
    gets a secret alias instead, which only the template's own markup is rewritten to.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.digest = xxhash.xxh3_64_hexdigest(b"".join(data for _, data in sorted(files.items())))
        self._tokenizer = _read_vocabulary(files)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size = max(self._tokenizer.get_vocab().values()) + 1
        settings = read_settings(files, "special_tokens_map.json") | read_settings(
            files, "tokenizer_config.json"
        )
        self._named = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := settings.get(name))
        }
        self._template = _compile_template(files, settings)
        self.stop_ids = self._find_stop_ids(files)
        self._alias_control_tokens()
        self.stop_ids |= self._ends_a_turn()

    def _ends_a_turn(self) -> frozenset[int]:
        """The special token that the template puts after a reply, which the model's other files may omit."""
        with contextlib.suppress(InputError):
            if found := self._special.match(self._from_reply_on([], [], None).lstrip()):
                return frozenset(self._encode_markup(found[0])[-1:])
        return frozenset()

    def _find_stop_ids(self, files: Mapping[str, bytes]) -> frozenset[int]:
        found = [self._tokenizer.token_to_id(self._named.get("eos_token", ""))]
        if "tiktoken.model" in files:  # Kimi ends its turns with this, though its config.json may name [EOS]
            found.append(self._tokenizer.token_to_id("<|im_end|>"))
        config = read_settings(files, "config.json")
        for settings in (config, config.get("text_config"), read_settings(files, "generation_config.json")):
            ids = settings.get("eos_token_id") if isinstance(settings, dict) else None
            found += ids if isinstance(ids, list) else [ids]
        return frozenset(token for token in found if token is not None)

    def _alias_control_tokens(self) -> None:
        self._secret = secrets.token_hex(12)
        added = self._tokenizer.get_added_tokens_decoder()
        # Qwen's <think> and <tool_call> are markup too, though not marked special.
        control = {i: t for i, t in added.items() if t.special or re.fullmatch("<.+>", t.content)}
        self._aliases = {t.content: f"[{self._secret}:{i}]" for i, t in control.items()}
        self._control = _any_of(self._aliases)
        self._special = _any_of(t.content for t in control.values() if t.special)
        self._tokenizer.add_special_tokens([t.content for t in control.values() if not t.special])
        self._tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                for t in control.values()
            ]
        )
        self._tokenizer.encode_special_tokens = True
        self._real_ids = {
            self._tokenizer.token_to_id(self._aliases[t.content]): i for i, t in control.items()
        }
        self.markup_ids = self.stop_ids.union(control)
        self._marker = f"<{self._secret}>"

    def _escape(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda m: m[0][0] + f"({self._secret})" + m[0][1:], value)
        if isinstance(value, Mapping):
            return {key: self._escape(inner, pattern) for key, inner in value.items()}
        return [self._escape(inner, pattern) for inner in value] if isinstance(value, list) else value

    def _render(
        self, messages: Sequence[Message], tools: Tools, thought: Thought = Thought.OFF, *, reply_next: bool
    ) -> str:
        try:
            rendered = self._template.render(
                # An assistant may write <think>, and templates look for it.
                messages=[
                    self._escape(m, self._special if m["role"] == "assistant" else self._control)
                    for m in messages
                ],
                add_generation_prompt=reply_next,
                enable_thinking=thought is Thought.ON,
                thinking=thought is Thought.ON,  # the same switch in Kimi K2.5 and DeepSeek-V3.1
                tools=self._escape(tools, self._control),
                documents=None,
                **self._named,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template failed: {error}") from None
        closes = reply_next and thought is Thought.CLOSED and rendered.rstrip().endswith("<think>")
        return rendered + "</think>" if closes else rendered

    def _encode_markup(self, rendered: str) -> list[int]:
        text = self._control.sub(lambda m: self._aliases[m[0]], rendered).replace(f"({self._secret})", "")
        return [self._real_ids.get(token, token) for token in self.encode(text)]

    def _encode_continuation(self, text: str) -> list[int]:
        # SentencePiece puts a space before a text's first word, which would indent a reply's first line.
        newline, ids = self.encode("\n"), self._encode_markup("\n" + text)
        return ids[len(newline) :] if ids[: len(newline)] == newline else self._encode_markup(text)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        # A model's vocabulary may be padded past its tokenizer's, into the aliases' ids.
        return self._tokenizer.decode([int(i) for i in ids if i < self.size], skip_special_tokens=False)

    def decode_after(self, previous: int, ids: Sequence[int]) -> str:
        """Keeps a leading space, which some tokenizers strip from the start of a text."""
        return self.decode([previous, *ids]).removeprefix(self.decode([previous]))

    def pieces(self, previous: int, ids: Sequence[int]) -> list[str]:
        """Each token's part of `decode_after`. A character that spans tokens goes to the last of them."""
        pieces, before, first = [], [previous], 0
        for end in range(1, len(ids) + 1):
            text = self.decode([*before, *ids[first:end]]).removeprefix(self.decode(before))
            if text.endswith("\ufffd") and end < min(first + 16, len(ids)):
                text = ""
            else:
                before, first = [*ids[first:end]], end
            pieces.append(text)
        return pieces

    def before_reply(self, thought: Thought) -> str:
        """Any prompt's text. Its end shows whether a reply begins inside a thought, or after one."""
        return self._render([_ANY_REQUEST], None, thought, reply_next=True).rstrip()

    def prompt(
        self,
        messages: Sequence[Message],
        opening: str = "",
        tools: Tools = None,
        thought: Thought = Thought.CLOSED,
    ) -> list[int]:
        """The conversation up to the assistant's next turn, which begins with `opening`."""
        rendered = self._render(messages, tools, thought, reply_next=True)
        return self._encode_markup(rendered + self._escape(opening, self._special))

    def around(
        self, messages: Sequence[Message], tools: Tools, thought: Thought
    ) -> tuple[list[int], list[int]]:
        """Their prompt in two parts: ids put between them continue the last message."""
        marked = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + self._marker}]
        before, _, after = self._render(marked, tools, thought, reply_next=True).partition(self._marker)
        return self._encode_markup(before), self._encode_continuation(after)

    def _from_reply_on(
        self, calls: Sequence[dict], messages: Sequence[Message], tools: Tools, thought: Thought | None = None
    ) -> str:
        """What the template writes after the text of a reply and, given its `thought`, up to the next.

        No real history goes through the template again.
        """
        conversation = [_ANY_REQUEST, _reply(self._marker, calls), *messages]
        rendered = self._render(conversation, tools, thought or Thought.OFF, reply_next=thought is not None)
        require(self._marker in rendered, "the model's chat template drops the text of a reply")
        return rendered.rpartition(self._marker)[2]

    def written(self, calls: list[dict], tools: Tools) -> str:
        """Tool calls as the template writes them."""
        return self._from_reply_on(calls, [], tools)

    @functools.cached_property
    def end_of_turn(self) -> list[int]:
        """The stop id with which the template ends a reply, if it has one."""
        return [i for i in self._encode_markup(self._from_reply_on([], [], None)) if i in self.stop_ids][:1]

    def after_reply(
        self, calls: list[dict], messages: Sequence[Message], tools: Tools, thought: Thought
    ) -> list[int]:
        """From after the stop id of a reply that made these calls, through `messages`, to the next reply."""
        rendered = _with_ids(_KIMI_RESULT, calls, self._from_reply_on(calls, messages, tools, thought))
        ids = self._encode_continuation(rendered)
        end = self.end_of_turn
        return ids[ids.index(end[0]) + 1 :] if end and end[0] in ids else ids

    def reply(
        self,
        content: str,
        calls: Sequence[dict] = (),
        tools: Tools = None,
        reasoning: str | None = None,
        thought: Thought = Thought.CLOSED,
    ) -> list[int]:
        """What a model would sample after a prompt, to think `reasoning`, say `content`, call, and stop."""
        require(self.stop_ids, "the model names no end-of-sequence token")
        text = "" if reasoning is None else self._write_thought(reasoning, thought)
        text += self._escape(content, self._special)
        if calls:
            text += _with_ids(_KIMI_CALL, calls, self._write_calls(calls, tools, after_text=bool(content)))
        ids, end = self._encode_continuation(text), self.end_of_turn or [min(self.stop_ids)]
        return (ids[: ids.index(end[0])] if calls and end[0] in ids else ids) + end

    def _write_calls(self, calls: Sequence[dict], tools: Tools, after_text: bool) -> str:
        if after_text:
            return self._from_reply_on(calls, [], tools)
        # Templates leave out what would separate the calls from the text.
        with_text, without = (
            self._render([_ANY_REQUEST, _reply(content, calls)], tools, reply_next=False)
            for content in (self._marker, "")
        )
        header, _, rest = with_text.partition(self._marker)
        return without.removeprefix(header) if without.startswith(header) else rest

    def _write_thought(self, reasoning: str, thought: Thought) -> str:
        """With the template's own tags and spacing, if it writes thoughts."""
        reasoning, place = self._escape(reasoning, self._control), f"{{{self._secret}}}"
        # Some templates keep only the thoughts that lead to a call.
        call = {"type": "function", "id": "functions.f:0", "function": {"name": "f", "arguments": {}}}
        reply = _reply(self._marker, [call]) | {"reasoning_content": place}
        prompt = self._render([_ANY_REQUEST], None, thought, reply_next=True)
        with contextlib.suppress(InputError):  # a template may refuse calls
            whole = self._render([_ANY_REQUEST, reply], None, thought, reply_next=False)
            pattern = whole.removeprefix(prompt).partition(self._marker)[0]
            if whole.startswith(prompt) and place in pattern:
                return pattern.replace(place, reasoning)
        if prompt.rstrip().endswith("<think>"):
            return f"{reasoning}</think>"
        return f"<think>{reasoning}</think>" if reasoning else ""

    def ids_containing(self, text: str) -> frozenset[int]:
        pieces = self._tokenizer.decode_batch([[i] for i in range(self.size)])
        return frozenset(i for i, piece in enumerate(pieces) if text in piece)


def _reply(content: str, calls: Sequence[dict]) -> dict[str, Any]:
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {})}


def _with_ids(place: re.Pattern[str], calls: Sequence[dict], rendered: str) -> str:
    """Some of Kimi's templates number the calls themselves, and a stand-in history has no earlier ones."""
    ids = (call["id"] for call in calls)
    return place.sub(lambda found: found[1] + next(ids), rendered, count=len(calls)) if calls else rendered


def portable_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A model's files, with a tokenizer that transformers loads without running any code of the model's."""
    if "tokenizer.json" in files or "tiktoken.model" not in files:
        return dict(files)
    settings = read_settings(files, "tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings.pop("auto_map", None)
    return {
        **files,
        "tokenizer.json": _read_vocabulary(files).to_str().encode(),
        "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
    }


def _read_vocabulary(files: Mapping[str, bytes]) -> tokenizers.Tokenizer:
    if "tokenizer.json" not in files:
        require("tiktoken.model" in files, "the model has no tokenizer.json or tiktoken.model")
        return kimi_vocabulary.convert(files["tiktoken.model"], read_settings(files, "tokenizer_config.json"))
    try:
        vocabulary = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"].removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise InputError(f"the model's tokenizer.json cannot be read: {error}") from None
    try:
        _add_listed_tokens(vocabulary, files)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the added tokens in the model's tokenizer_config.json cannot be read: {error}"
        ) from None
    return vocabulary


def _add_listed_tokens(vocabulary: tokenizers.Tokenizer, files: Mapping[str, bytes]) -> None:
    """Those that only the smaller files list, in the order in which transformers adds them."""
    settings = read_settings(files, "special_tokens_map.json") | read_settings(files, "tokenizer_config.json")
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        known = vocabulary.get_vocab()
        ids = read_settings(files, "added_tokens.json")
        listed = {number: {"content": text} for text, number in ids.items() if text not in known}
    for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
        flags = {name: token[name] for name in _TOKEN_FLAGS if name in token}
        vocabulary.add_tokens([tokenizers.AddedToken(token["content"], **flags)])

    named = [settings.get(f"{name}_token") for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    added = {token.content for token in vocabulary.get_added_tokens_decoder().values()}
    for token in filter(None, [*named, *(more.values() if isinstance(more, dict) else more)]):
        if (text := token["content"] if isinstance(token, dict) else token) not in added:
            vocabulary.add_special_tokens([text])


def read_settings(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """One of a model's JSON files; empty if the model has none."""
    try:
        settings = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise InputError(f"the model's {name} is not valid JSON: {error}") from None
    require(isinstance(settings, dict), f"the model's {name} is not a JSON object")
    return settings


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _compile_template(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> jinja2.Template:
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
