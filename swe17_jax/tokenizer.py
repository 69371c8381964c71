"""Text and chat messages to ids. What users and models write never becomes a control token."""

import codecs
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers

from swe17_jax.errors import InputError, require

Message = Mapping[str, str]  # {"role": ..., "content": ...}


class Tokenizer:
    """A Hugging Face tokenizer with its chat template and stop ids.

    The underlying tokenizer is told to read every control token's text as plain text. Each control token
    gets a secret alias instead, which only the template's own markup is rewritten to.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        require("tokenizer.json" in files, "the model has no tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(
                files["tokenizer.json"].removeprefix(codecs.BOM_UTF8)
            )
        except ValueError as error:
            raise InputError(f"the model's tokenizer.json cannot be read: {error}") from None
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

    def _find_stop_ids(self, files: Mapping[str, bytes]) -> frozenset[int]:
        found = [self._tokenizer.token_to_id(self._named.get("eos_token", ""))]
        for name in ("config.json", "generation_config.json"):
            ids = read_settings(files, name).get("eos_token_id")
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

    def _escape(self, message: Message) -> Message:
        # An assistant may write <think>, and templates look for it.
        pattern = self._special if message["role"] == "assistant" else self._control
        content = pattern.sub(lambda m: m[0][0] + f"({self._secret})" + m[0][1:], message["content"])
        return {"role": message["role"], "content": content}

    def _render(self, messages: Sequence[Message], *, reply_next: bool) -> str:
        try:
            return self._template.render(
                messages=[self._escape(message) for message in messages],
                add_generation_prompt=reply_next,
                enable_thinking=False,
                tools=None,
                documents=None,
                **self._named,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template failed: {error}") from None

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

    def prompt(self, messages: Sequence[Message], opening: str = "") -> list[int]:
        """The conversation up to the assistant's next turn, which begins with `opening`."""
        start = self._escape({"role": "assistant", "content": opening})["content"]
        return self._encode_markup(self._render(messages, reply_next=True) + start)

    def reply(self, messages: Sequence[Message], content: str) -> list[int]:
        """What a model would sample after `prompt(messages)` to say `content` and end its turn."""
        marker = f"<{self._secret}>"
        after = self._render([*messages, {"role": "assistant", "content": marker}], reply_next=False)
        stops = [i for i in self._encode_markup(after.rpartition(marker)[2]) if i in self.stop_ids]
        require(stops or self.stop_ids, "the model names no end-of-sequence token")
        text = self._escape({"role": "assistant", "content": content})["content"]
        return [*self._encode_continuation(text), stops[0] if stops else min(self.stop_ids)]

    def ids_containing(self, text: str) -> frozenset[int]:
        pieces = self._tokenizer.decode_batch([[i] for i in range(self.size)])
        return frozenset(i for i, piece in enumerate(pieces) if text in piece)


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
    # No `strftime_now`: a prompt that holds today's date would not be reproducible.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = refuse
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise InputError(f"the model's chat template cannot be read: {error}") from None
