"""A conversation as token ids. RL and SFT both build theirs here, so the two cannot differ.

A context is only ever appended to: no earlier text goes through the template again, so a thought stays where
it was sampled even if the template would strip it from history. Compaction begins a new context.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from swe17_jax.agent.dialect import Dialect, assistant, calls_of
from swe17_jax.errors import InputError
from swe17_jax.records import Message

_SAID = ("content", "reasoning_content", "tool_calls")  # the fields of a reply that its ids decide


@dataclasses.dataclass
class Context:
    tokens: list[int]
    replies: list[range] = dataclasses.field(default_factory=list)  # where they are in `tokens`
    carried: list[int] = dataclasses.field(default_factory=list)  # where the turns start that were kept


class Conversation:
    """`messages` holds all that is needed to build `contexts` again. The first reply begins with `prefix`."""

    def __init__(self, dialect: Dialect, opening: Sequence[Message], prefix: str = "") -> None:
        self._dialect, self._opening, self._prefix = dialect, opening, prefix
        self._start = dialect.start(opening, prefix)
        self.contexts = [Context(list(self._start))]
        self.messages: list[dict[str, Any]] = [
            {**m, "given": True} if m["role"] == "assistant" else dict(m) for m in opening
        ]
        self._calls = 0

    @property
    def tokens(self) -> list[int]:
        """Of the present context."""
        return self.contexts[-1].tokens

    def text_of(self, reply: Sequence[int]) -> str:
        """Of ids that would come next, without the one that ends the turn."""
        tokenizer = self._dialect.tokenizer
        return tokenizer.decode_after(
            self.tokens[-1], reply[: -1 if reply[-1] in tokenizer.stop_ids else None]
        )

    def add_sampled(self, ids: Sequence[int], summary: str = "") -> None:
        """A reply as it was drawn. For a summary, `summary` is the kind of compaction that will follow."""
        message = self._read(ids, summary)
        try:
            exact = self._dialect.to_ids(message) == list(ids)
        except (InputError, RecursionError):  # a call that the template cannot write
            exact = False
        self.add_reply(ids, message if exact else message | {"token_ids": list(ids)})

    def ids_of(self, message: Message) -> list[int]:
        """For a reply that would come next. Its sampled ids count, unless it was edited since."""
        if ids := message.get("token_ids"):
            read = self._read(ids, message.get("compaction", ""))
            if all(read.get(field) == message.get(field) for field in _SAID):
                return list(ids)
        return self._dialect.to_ids(message)

    def add_reply(self, ids: Sequence[int], message: Message) -> None:
        self.contexts[-1].replies.append(range(len(self.tokens), len(self.tokens) + len(ids)))
        self.tokens.extend(ids)
        self.messages.append(dict(message))
        self._calls += len(message.get("tool_calls", ()))

    def add_observation(self, messages: Sequence[Message], summary_next: bool = False) -> None:
        """All that comes between the last reply and the next."""
        tokenizer = self._dialect.tokenizer
        if self.tokens[-1] not in tokenizer.stop_ids:  # the reply was cut
            self.tokens.extend(tokenizer.end_of_turn)
        self.tokens.extend(self._dialect.after_reply(calls_of(self.messages[-1]), messages, summary_next))
        self.messages += map(dict, messages)

    def resume(self) -> None:
        """After a summary, begins a context with the opening and, unless it is to be blank, that summary."""
        last = self.contexts[-1].replies[-1]
        summary = self.tokens[last.start : last.stop] if self.messages[-1]["compaction"] == "summary" else []
        self.contexts.append(Context(self._dialect.resume(self._opening, summary)))

    def turns_to_keep(self, room: int) -> int:
        """The latest, and as many before it as leave half free of a context that has `room` tokens."""
        most = (room - len(self._start)) // 2
        return max(1, sum(len(self.tokens) - start <= most for start in self._turn_starts()))

    def truncate(self, turns: int) -> None:
        """After an observation, begins a context with the opening and the latest turns."""
        kept = self._turn_starts()[-turns:]
        if kept:
            carried = [start - kept[0] + len(self._start) for start in kept]
            self.messages[-1]["kept_turns"] = len(kept)
            self.contexts.append(Context(self._start + self.tokens[kept[0] :], carried=carried))

    def _turn_starts(self) -> list[int]:
        context = self.contexts[-1]
        return context.carried + [reply.start for reply in context.replies]

    def _read(self, ids: Sequence[int], summary: str) -> dict[str, Any]:
        text = self.text_of(ids)
        if summary:
            return assistant(text) | {"compaction": summary}
        if self._prefix:
            return assistant(self._prefix + text) | {"prefix": self._prefix}
        message = assistant(text)
        with contextlib.suppress(RecursionError):  # arguments that are nested too deeply to be written
            message = self._dialect.to_message(text, self._calls)
        return message | {"prefix": ""} if self._dialect.one_turn else message
