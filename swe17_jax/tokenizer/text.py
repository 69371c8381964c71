"""Text to token ids and back. What users and models write never becomes a control token."""

import functools
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence

import tokenizers
import xxhash

from swe17_jax.errors import require
from swe17_jax.records import Message
from swe17_jax.tokenizer.files import read_settings, read_vocabulary
from swe17_jax.tokenizer.templates import ChatTemplate, Thought, Tools

_MOST_PENDING = 16  # tokens that end inside a character; after so many in a row, the bytes are not UTF-8


class Tokenizer:
    """A Hugging Face tokenizer with its chat template and stop ids.

    The underlying tokenizer is told to read every control token's text as plain text. Each control token
    gets a secret alias instead, which only the template's own markup is rewritten to.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.digest = xxhash.xxh3_64_hexdigest(b"".join(data for _, data in sorted(files.items())))
        self._tokenizer = read_vocabulary(files)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size = max(self._tokenizer.get_vocab().values()) + 1
        added = self._tokenizer.get_added_tokens_decoder()
        # Qwen's <think> and <tool_call> are markup too, though not marked special.
        control = {i: t for i, t in added.items() if t.special or re.fullmatch("<.+>", t.content)}
        special = [token.content for token in control.values() if token.special]
        self.template = ChatTemplate(files, [token.content for token in control.values()], special)
        self.stop_ids = self._listed_stop_ids(files)
        self.markup_ids = self.stop_ids.union(control)
        self._alias(control)
        if closing := self.template.closing_token():  # the model's other files may omit it
            self.stop_ids |= frozenset(self._encode_markup(closing)[-1:])

    def encode(self, text: str) -> list[int]:
        """The ids of plain text."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids, control tokens included."""
        # A model's vocabulary may be padded past its tokenizer's, into the aliases' ids.
        return self._tokenizer.decode([int(i) for i in ids if i < self.size], skip_special_tokens=False)

    def decode_after(self, previous: int, ids: Sequence[int]) -> str:
        """Decodes ids that follow `previous`. Unlike `decode`, it never loses a leading space."""
        return self.decode([previous, *ids]).removeprefix(self.decode([previous]))

    def pieces(self, previous: int, ids: Sequence[int]) -> list[str]:
        """Each token's part of `decode_after`. A character that spans tokens goes to the last of them."""
        detokenizer = Detokenizer(self, previous)
        pieces = [detokenizer.add(token) for token in ids]
        return [*pieces[:-1], pieces[-1] + detokenizer.rest()] if pieces else []

    def ids_containing(self, text: str) -> frozenset[int]:
        """The ids of every token whose own text contains `text`."""
        pieces = self._tokenizer.decode_batch([[i] for i in range(self.size)])
        return frozenset(i for i, piece in enumerate(pieces) if text in piece)

    def prompt(
        self,
        messages: Sequence[Message],
        prefix: str = "",
        tools: Tools = None,
        thought: Thought = Thought.CLOSED,
    ) -> list[int]:
        """The ids of a conversation up to the model's next reply, which begins with `prefix`."""
        return self._encode_markup(self.template.prompt(messages, prefix, tools, thought))

    def around(
        self, messages: Sequence[Message], tools: Tools, thought: Thought
    ) -> tuple[list[int], list[int]]:
        """A prompt in two parts, such that ids put between them continue the last message."""
        before, after = self.template.around(messages, tools, thought)
        return self._encode_markup(before), self._encode_continuation(after)

    @functools.cached_property
    def end_of_turn(self) -> list[int]:
        """The stop id with which the template ends a reply, in a list that is empty if it has none."""
        ids = self._encode_markup(self.template.from_reply_on([], [], None))
        return [i for i in ids if i in self.stop_ids][:1]

    def after_reply(
        self, calls: list[dict], messages: Sequence[Message], tools: Tools, thought: Thought
    ) -> list[int]:
        """The ids after the stop id of a reply that made these calls: `messages`, up to the next reply."""
        ids = self._encode_continuation(self.template.from_reply_on(calls, messages, tools, thought))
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
        ids = self._encode_continuation(self.template.reply(content, calls, tools, reasoning, thought))
        end = self.end_of_turn or [min(self.stop_ids)]
        if calls and end[0] in ids:
            ids = ids[: ids.index(end[0])]
        return ids + end

    def _listed_stop_ids(self, files: Mapping[str, bytes]) -> frozenset[int]:
        found = [self._tokenizer.token_to_id(self.template.named_tokens.get("eos_token", ""))]
        if "tiktoken.model" in files:  # Kimi ends its turns with this, though its config.json may name [EOS]
            found.append(self._tokenizer.token_to_id("<|im_end|>"))
        config = read_settings(files, "config.json")
        for settings in (config, config.get("text_config"), read_settings(files, "generation_config.json")):
            ids = settings.get("eos_token_id") if isinstance(settings, dict) else None
            found += ids if isinstance(ids, list) else [ids]
        return frozenset(token for token in found if token is not None)

    def _alias(self, control: Mapping[int, tokenizers.AddedToken]) -> None:
        secret = secrets.token_hex(12)
        self._aliases = {t.content: f"[{secret}:{i}]" for i, t in control.items()}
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

    def _encode_markup(self, rendered: str) -> list[int]:
        aliased = self.template.control.sub(lambda found: self._aliases[found[0]], rendered)
        return [self._real_ids.get(token, token) for token in self.encode(self.template.unescape(aliased))]

    def _encode_continuation(self, text: str) -> list[int]:
        # SentencePiece puts a space before a text's first word, which would indent a reply's first line.
        newline = self.encode("\n")
        ids = self._encode_markup("\n" + text)
        return ids[len(newline) :] if ids[: len(newline)] == newline else self._encode_markup(text)


class Detokenizer:
    """Decodes the ids that follow `previous`, one at a time."""

    def __init__(self, tokenizer: Tokenizer, previous: int) -> None:
        self._tokenizer, self._before = tokenizer, [previous]
        self._pending: list[int] = []  # which end inside a character

    def add(self, token: int) -> str:
        """Returns the text that this token completes."""
        self._pending.append(token)
        text = self.rest()
        if text.endswith("\ufffd") and len(self._pending) < _MOST_PENDING:
            return ""
        self._before, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """The text of the tokens that `add` has held back."""
        decode = self._tokenizer.decode
        return decode([*self._before, *self._pending]).removeprefix(decode(self._before))
