"""Turns the output of a reply's tool calls into messages that fit a budget of tokens."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from swe17_jax.agent.messages import ASK_FOR_SUMMARY, result, user
from swe17_jax.agent.renderer import Renderer
from swe17_jax.agent.tools import Call
from swe17_jax.records import Message

_CHARACTERS_PER_TOKEN = 16  # for a first cut, so that a flood of output is never tokenized


class Observation(NamedTuple):
    """The messages between one reply and the next, and their length in tokens."""

    messages: list[Message]
    length: int


class Observer:
    """Makes observations that hold at most about `observation_tokens` of output."""

    def __init__(self, renderer: Renderer, observation_tokens: int) -> None:
        self._renderer, self._observation_tokens = renderer, observation_tokens
        self._end_of_turn = len(renderer.tokenizer.end_of_turn)

    @functools.cached_property
    def room(self) -> int:
        """The most tokens from the end of one reply to the start of the next, with the template's markup."""
        return self._markup(ask_for_summary=False) + self._observation_tokens

    @functools.cached_property
    def room_asking_for_summary(self) -> int:
        """The same, when the observation also asks for a summary."""
        return self._markup(ask_for_summary=True) + self._observation_tokens

    def can_answer(self, calls: Sequence[Call]) -> bool:
        """Whether the markup of these calls' results leaves any room for their text."""
        return len(calls) == 1 or self._measure(calls, [""] * len(calls), False).length < self.room

    def observe(
        self, calls: Sequence[Call], outputs: Sequence[str], *, ask_for_summary: bool = False
    ) -> Observation:
        """Shortens the outputs until they fit. With no calls, the one output is the reply's error."""
        room = (self.room_asking_for_summary if ask_for_summary else self.room) - self._end_of_turn
        characters = room * _CHARACTERS_PER_TOKEN // len(outputs)
        # Cutting changes the tokens at the seams, so each attempt is measured.
        while True:
            shortened = [_shorten(text, characters) for text in outputs]
            observation = self._measure(calls, shortened, ask_for_summary)
            if observation.length <= room:
                return observation
            if characters == 0:  # the model's own call ids are too long
                return self._measure([], [""], ask_for_summary)
            characters = min(characters, max(map(len, outputs))) * room // observation.length

    def _markup(self, ask_for_summary: bool) -> int:
        """The most tokens in an observation of one empty result, or of one empty error."""
        name = max(self._renderer.tools, key=len)
        of_result = self._measure([Call(name, {}, f"functions.{name}:1000")], [""], ask_for_summary)
        of_error = self._measure([], [""], ask_for_summary)
        return self._end_of_turn + max(of_result.length, of_error.length)

    def _measure(self, calls: Sequence[Call], outputs: Sequence[str], ask_for_summary: bool) -> Observation:
        requests = [ASK_FOR_SUMMARY] if ask_for_summary else []
        if calls:
            messages = [result(call, text) for call, text in zip(calls, outputs, strict=True)]
            messages += map(user, requests)
        else:
            messages = [user("\n\n".join([*outputs, *requests]))]
        return Observation(messages, len(self._renderer.after_reply(calls, messages, ask_for_summary)))


def _shorten(text: str, limit: int) -> str:
    """Keeps the text's head and tail, in at most `limit` characters."""
    if len(text) <= limit:
        return text
    gap = "\n[cut]\n"
    half = (limit - len(gap)) // 2
    return text[:half] + gap + text[-half:] if half > 0 else text[:limit]
