"""A conversation as token ids. RL and SFT both build theirs here, so the two cannot differ.

A context is only ever appended to: no earlier text goes through the template again, so a thought stays where
it was sampled even if the template would strip it from history. Compaction begins a new context.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from swe17_jax.agent.messages import assistant, calls_of
from swe17_jax.agent.renderer import Renderer
from swe17_jax.errors import InputError
from swe17_jax.records import Message

_FIELDS_FROM_IDS = ("content", "reasoning_content", "tool_calls")


@dataclasses.dataclass
class Context:
    """The tokens that the model sees between two compactions."""

    tokens: list[int]
    replies: list[range] = dataclasses.field(default_factory=list)  # their positions in `tokens`
    carried: list[int] = dataclasses.field(default_factory=list)  # where each turn kept by `truncate` starts


class Conversation:
    """An episode in two forms: `messages` as text, and `contexts` as ids.

    The messages hold all that is needed to build the ids again. The first reply begins with `prefix`.
    """

    def __init__(self, renderer: Renderer, opening: Sequence[Message], prefix: str = "") -> None:
        self._renderer = renderer
        self._opening = opening
        self._prefix = prefix
        self._start = renderer.start(opening, prefix)
        self.contexts = [Context(list(self._start))]
        self.messages: list[dict[str, Any]] = [
            {**m, "given": True} if m["role"] == "assistant" else dict(m) for m in opening
        ]
        self._calls = 0

    @property
    def tokens(self) -> list[int]:
        """The ids of the present context."""
        return self.contexts[-1].tokens

    def text_of(self, reply: Sequence[int]) -> str:
        """Decodes a reply that has not been added yet, without the id that ends its turn."""
        tokenizer = self._renderer.tokenizer
        if reply[-1] in tokenizer.stop_ids:
            reply = reply[:-1]
        return tokenizer.decode_after(self.tokens[-1], reply)

    def add_sampled(self, ids: Sequence[int], compaction: str = "") -> None:
        """Appends a sampled reply. If it is a summary, `compaction` is the kind that will follow.

        Its message keeps the ids only if tokenizing the text would give others.
        """
        message = self._read(ids, compaction)
        try:
            exact = self._renderer.to_ids(message) == list(ids)
        except (InputError, RecursionError):  # a call that the template cannot write
            exact = False
        self.add_reply(ids, message if exact else message | {"token_ids": list(ids)})

    def ids_of(self, message: Message) -> list[int]:
        """The ids of a stored reply: those that were sampled, unless its text has been edited since."""
        if ids := message.get("token_ids"):
            read = self._read(ids, message.get("compaction", ""))
            if all(read.get(field) == message.get(field) for field in _FIELDS_FROM_IDS):
                return list(ids)
        return self._renderer.to_ids(message)

    def add_reply(self, ids: Sequence[int], message: Message) -> None:
        """Appends a reply whose ids and message are both known."""
        self.contexts[-1].replies.append(range(len(self.tokens), len(self.tokens) + len(ids)))
        self.tokens.extend(ids)
        self.messages.append(dict(message))
        self._calls += len(message.get("tool_calls", ()))

    def add_observation(self, messages: Sequence[Message], summary_next: bool = False) -> None:
        """Appends all that comes between the last reply and the next."""
        self.tokens.extend(self._renderer.closing(self.tokens[-1]))
        self.tokens.extend(self._renderer.after_reply(calls_of(self.messages[-1]), messages, summary_next))
        self.messages += map(dict, messages)

    def resume(self) -> None:
        """Begins a context with the opening and the summary just sampled, or none if that is "blank"."""
        last = self.contexts[-1].replies[-1]
        summary = self.tokens[last.start : last.stop] if self.messages[-1]["compaction"] == "summary" else []
        self.contexts.append(Context(self._renderer.resume(self._opening, summary)))

    def turns_to_keep(self, room: int) -> int:
        """How many recent turns fit in half of what the opening leaves of `room`. At least one."""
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

    def _read(self, ids: Sequence[int], compaction: str) -> dict[str, Any]:
        text = self.text_of(ids)
        if compaction:
            return assistant(text) | {"compaction": compaction}
        if self._prefix:
            return assistant(self._prefix + text) | {"prefix": self._prefix}
        return self._renderer.to_message(text, self._calls)
