"""What the agent is told, and what its replies ask for: the task, the calls and their results."""

import functools
import re
from collections.abc import Mapping, Sequence

from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.conversation import Conversation
from swe17_jax.agent.dialect import Dialect, result, user
from swe17_jax.agent.environment import Environment
from swe17_jax.agent.fences import may_be_cut
from swe17_jax.agent.repair import brief
from swe17_jax.agent.tools import Call, ToolError, tools_of
from swe17_jax.errors import require
from swe17_jax.records import Message, Task
from swe17_jax.tokenizer.text import Tokenizer

ASK_FOR_SUMMARY = (
    "Your context is full. Call no tool now. Write a summary of what you will need to finish: "
    "you will go on from the task and that summary alone."
)
_MAX_CHARACTERS_PER_TOKEN = 64  # lets a huge prompt be refused without tokenizing it
_OUTPUT_CHARACTERS_PER_TOKEN = 16  # the first cut, which spares the event loop the tokenizing of a flood
_MAX_CALLS = 32  # in one reply


class Chat:
    """With `one_turn`, the files are shown and the reply's code blocks are read as edits and a submit."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        environment: type[Environment],
        one_turn: bool,
        system: str = "",
        thinking: bool = False,
    ) -> None:
        self.tokenizer, self.environment, self._one_turn, self._system = (
            tokenizer,
            environment,
            one_turn,
            system,
        )
        self.tools = tools_of(Environment if one_turn else environment)
        self.dialect = Dialect(tokenizer, {} if one_turn else self.tools, thinking, one_turn)
        self._fence_ids = functools.cache(tokenizer.ids_containing)

    @classmethod
    def of(cls, tokenizer: Tokenizer, environment: type[Environment], config: AgentConfig) -> "Chat":
        return cls(tokenizer, environment, config.max_turns == 1, config.system, config.thinking)

    def opening(self, task: Task) -> list[Message]:
        """The messages with which every context begins."""
        prompt = brief(task).request if self._one_turn else self.environment.prompt(task)
        messages = [user(prompt)] if isinstance(prompt, str) else prompt
        require(
            isinstance(messages, list) and all(map(_is_plain, messages)) and messages[-1:]
            and messages[-1]["role"] == "user",
            f"{self.environment.__name__}.prompt must return text, or a list of messages that ends with the "
            'user\'s. Each has a "role" (system, user or assistant), and text as its "content"',
        )  # fmt: skip
        return with_system(messages, self._system)

    def may_fit(self, task: Task, context: int) -> bool:
        return sum(len(m["content"]) for m in self.opening(task)) <= context * _MAX_CHARACTERS_PER_TOKEN

    def begin(self, task: Task) -> Conversation:
        return Conversation(self.dialect, self.opening(task), self.prefix(task))

    def start(self, task: Task) -> list[int]:
        return self.begin(task).tokens

    def prefix(self, task: Task) -> str:
        """With one file to write, its code block is opened for the model, unless a thought comes first."""
        return brief(task).opening if self._one_turn and not self.dialect.thinking else ""

    def stop_ids(self, task: Task) -> frozenset[int]:
        if self.prefix(task):  # nothing after the closing fence matters
            return self.tokenizer.stop_ids | self._fence_ids(brief(task).fence)
        return self.tokenizer.stop_ids

    def calls(self, task: Task, reply: str, ended: bool) -> list[Call]:
        """Raises ToolError if the reply is malformed. It has not `ended` if it was cut at its limit."""
        if not self.prefix(task):
            _, reply = self.dialect.split_thought(reply)  # what it only thought of doing is no call
        if self._one_turn:
            words = brief(task)
            if words.opening and not self.prefix(task):
                reply = "".join(re.split(rf"(?m)^{words.fence}.*\n", reply, maxsplit=1)[1:])
            edits = [Call("edit", {"path": path, "text": text}) for path, text in words.edits(reply).items()]
            return edits + [Call("submit", {})] * ended
        calls = self.dialect.parse(reply)
        if not calls or (not ended and isinstance(calls[-1].arguments, Mapping) and may_be_cut(calls[-1])):
            raise ToolError("your reply calls no tool" if ended else "your reply was cut off for its length")
        if len(calls) > _MAX_CALLS:
            raise ToolError("your reply calls too many tools")
        return calls

    def has_room(self, calls: Sequence[Call], room: int) -> bool:
        """Whether the results' markup alone leaves any of `room` for their text."""
        return len(calls) == 1 or self._length(calls, [""] * len(calls), False) < room

    def room(self, observation_tokens: int) -> tuple[int, int]:
        """The most tokens from one reply to the next, and the most if a summary is asked for there."""
        longest = max(self.tools, key=len)
        shapes: list[list[Call]] = [[], [Call(longest, {}, f"functions.{longest}:1000")]]
        plain, asking = (
            len(self.tokenizer.end_of_turn) + max(self._length(calls, [""], ask) for calls in shapes)
            for ask in (False, True)
        )
        return plain + observation_tokens, asking + observation_tokens

    def observation(
        self, calls: Sequence[Call], outputs: Sequence[str], room: int, *, ask_for_summary: bool = False
    ) -> tuple[list[Message], int]:
        """The messages that follow a reply, cut to at most `room` tokens, and their number of tokens.

        With no calls, the one output is the error that the reply caused.
        """
        # Cutting changes the tokens at the seams, so the result is measured, not predicted.
        share = room * _OUTPUT_CHARACTERS_PER_TOKEN // len(outputs)
        while True:
            shortened = [_shorten(text, share) for text in outputs]
            length = self._length(calls, shortened, ask_for_summary)
            if length <= room:
                return _messages(calls, shortened, ask_for_summary), length
            if share == 0:  # the model's own call ids are too long
                return _messages([], [""], ask_for_summary), self._length([], [""], ask_for_summary)
            share = min(share, max(map(len, outputs))) * room // length

    def _length(self, calls: Sequence[Call], outputs: Sequence[str], ask_for_summary: bool) -> int:
        return len(
            self.dialect.after_reply(calls, _messages(calls, outputs, ask_for_summary), ask_for_summary)
        )


def with_system(messages: Sequence[Message], system: str) -> list[Message]:
    """Messages that have a system prompt of their own keep it."""
    if system and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return list(messages)


def _is_plain(message: object) -> bool:
    return (
        isinstance(message, dict)
        and message.keys() == {"role", "content"}
        and message["role"] in ("system", "user", "assistant")
        and isinstance(message["content"], str)
    )


def _messages(calls: Sequence[Call], outputs: Sequence[str], ask_for_summary: bool) -> list[Message]:
    asking = [ASK_FOR_SUMMARY] * ask_for_summary
    if not calls:
        return [user("\n\n".join([*outputs, *asking]))]
    return [result(call, text) for call, text in zip(calls, outputs, strict=True)] + list(map(user, asking))


def _shorten(text: str, limit: int) -> str:
    """To at most `limit` characters: its head and its tail."""
    if len(text) <= limit:
        return text
    gap = "\n[cut]\n"
    half = (limit - len(gap)) // 2
    return text[:half] + gap + text[-half:] if half > 0 else text[:limit]
