"""A reply as it is sampled: its text so far, where a stop string ends it, and its message."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any

from swe17_jax.agent import tool_calls
from swe17_jax.agent.fences import may_be_cut
from swe17_jax.agent.messages import assistant, calls_of
from swe17_jax.agent.renderer import Renderer, inside_thought
from swe17_jax.tokenizer.text import Detokenizer


class Ending(enum.Enum):
    """Why a reply ended."""

    TURN = enum.auto()
    CALLS = enum.auto()
    STOP_STRING = enum.auto()
    LENGTH = enum.auto()


class Reply:
    """Is given each sampled token with `add`, and then `close`d. Only then does it have a message."""

    def __init__(self, renderer: Renderer, prompt: Sequence[int], stop: Sequence[str], name: str) -> None:
        """`name` makes the ids of the reply and of its calls unique."""
        self._renderer, self._stop = renderer, stop
        self._detokenizer = Detokenizer(renderer.tokenizer, prompt[-1])
        self._text = ""
        self._ended_turn = False
        self.name = name
        self.prompt_tokens = len(prompt)
        self.tokens = 0
        self.stop_string: str | None = None  # that ended it
        self.version: int | None = None  # of the weights that drew its last token, if clients are to know

    def add(self, token: int) -> bool:
        """Takes the next token, and says whether the reply is over. The engine calls this as it samples."""
        self.tokens += 1
        self._ended_turn = token in self._renderer.tokenizer.stop_ids
        if not self._ended_turn:
            self._append(self._detokenizer.add(token))
        return self._ended_turn or self.stop_string is not None

    def close(self, sampled: Sequence[int]) -> None:
        """Takes whichever of the sampled tokens the engine has not passed on, up to any stop string."""
        for token in sampled[self.tokens :]:
            if self.stop_string is None:
                self.add(token)
        if self.stop_string is None:
            self._append(self._detokenizer.rest())

    def settled(self) -> tuple[str, str]:
        """The start of the message's reasoning and of its content, which no later token can change."""
        renderer = self._renderer
        text = self._text if self.stop_string else _without_start_of(self._text, self._stop)
        reasoning = ""
        if renderer.thinks:
            if "<think>".startswith(text.lstrip()):
                return "", ""
            thought, text = renderer.split_thought(text)
            if thought:
                reasoning = inside_thought(_without_start_of(thought, ["</think>"])).rstrip()
                text = text.lstrip("\n")
        if renderer.tools:
            marks = tool_calls.CALL_MARKS if renderer.native else ["```"]
            first = min((at for mark in marks if (at := text.find(mark)) >= 0), default=None)
            text = (_without_start_of(text, marks) if first is None else text[:first]).rstrip()
        return reasoning, text

    @functools.cached_property
    def message(self) -> dict[str, Any]:
        """The reply, parsed as our own agent's is. What is not a whole, valid call stays in the content."""
        renderer = self._renderer
        thought, text = renderer.split_thought(self._text) if renderer.thinks else ("", self._text)
        reasoning = inside_thought(thought).rstrip()
        if thought:
            text = text.lstrip("\n")
        calls = calls_of(renderer.to_message(self._text, 0))
        is_cut = calls and not (self._ended_turn or self.stop_string) and may_be_cut(calls[-1])
        if not calls or is_cut or not all(call.name for call in calls):
            return assistant(text, [], reasoning)
        for number, call in enumerate(calls):
            if renderer.native in (None, tool_calls.qwen_coder) and call.name in renderer.tools:
                call = dataclasses.replace(call, arguments=renderer.tools[call.name].typed(call.arguments))
            if renderer.native is not tool_calls.kimi:  # whose model writes the ids
                call = dataclasses.replace(call, id=f"call_{self.name}{number}")
            calls[number] = call
        before = "" if renderer.thinks else renderer.split_thought(self._text)[0]
        prose = tool_calls.outside_calls(text.removeprefix(before), native=bool(renderer.native))
        return assistant(before + prose, calls, reasoning)

    @property
    def ending(self) -> Ending:
        """Why it ended."""
        if not (self._ended_turn or self.stop_string):
            return Ending.LENGTH
        if "tool_calls" in self.message:
            return Ending.CALLS
        return Ending.STOP_STRING if self.stop_string else Ending.TURN

    def _append(self, piece: str) -> None:
        before = len(self._text)
        self._text += piece
        found = [(self._text.find(stop, max(before - len(stop), 0)), stop) for stop in self._stop]
        if found := [each for each in found if each[0] >= 0]:
            end, self.stop_string = min(found)
            self._text = self._text[:end]


def _without_start_of(text: str, marks: Sequence[str]) -> str:
    """Drops the longest end of the text that could grow into one of the marks."""
    sizes = (n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n]))
    return text[: len(text) - max(sizes, default=0)]
