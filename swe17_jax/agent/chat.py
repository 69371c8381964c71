"""How a task is put to the model, and how its replies are read as tool calls.

There are two ways. In a `ToolChat` the model works through tools, over many turns. In a `OneTurnChat` it is
shown the files and rewrites them in one reply. `Chat.of` picks one.
"""

import abc
import functools
import re
from collections.abc import Mapping
from typing import ClassVar

from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.conversation import Conversation
from swe17_jax.agent.environment import Environment
from swe17_jax.agent.fences import may_be_cut
from swe17_jax.agent.messages import user, with_system
from swe17_jax.agent.one_turn import one_turn_prompt
from swe17_jax.agent.renderer import OneTurnRenderer, Renderer
from swe17_jax.agent.tools import Call, Tool, ToolError, tools_of
from swe17_jax.errors import require
from swe17_jax.records import Message, Task
from swe17_jax.tokenizer.text import Tokenizer

MAX_CHARACTERS_PER_TOKEN = 64  # lets a huge prompt be refused without tokenizing it
_MAX_CALLS = 32  # in one reply


class Chat(abc.ABC):
    """What both kinds of chat have in common."""

    has_tools: ClassVar[bool]  # whether the model is offered tools, and so takes several turns
    default_context: ClassVar[int]  # in tokens
    tools: dict[str, Tool]  # those that `calls` may name
    renderer: Renderer

    def __init__(
        self, tokenizer: Tokenizer, environment: type[Environment], system: str = "", thinking: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.environment = environment
        self._system = system
        self._set_up(thinking)

    @staticmethod
    def kind(config: AgentConfig) -> type["Chat"]:
        """The kind of chat that these settings ask for."""
        return OneTurnChat if config.max_turns == 1 else ToolChat

    @staticmethod
    def of(tokenizer: Tokenizer, environment: type[Environment], config: AgentConfig) -> "Chat":
        """The chat for this model, environment and settings."""
        return Chat.kind(config)(tokenizer, environment, config.system, config.thinking)

    def opening(self, task: Task) -> list[Message]:
        """The messages with which every context begins."""
        return with_system(self._request(task), self._system)

    def may_fit(self, task: Task, context: int) -> bool:
        """A quick test, in characters: False if the opening is far too long for `context` tokens."""
        return sum(len(m["content"]) for m in self.opening(task)) <= context * MAX_CHARACTERS_PER_TOKEN

    def begin(self, task: Task) -> Conversation:
        """A new conversation, ready for its first reply."""
        return Conversation(self.renderer, self.opening(task), self.prefix(task))

    def start(self, task: Task) -> list[int]:
        """The ids of the first prompt."""
        return self.begin(task).tokens

    def prefix(self, task: Task) -> str:
        """The text with which the model's reply is started for it."""
        return ""

    def stop_ids(self, task: Task) -> frozenset[int]:
        """The ids that end a reply."""
        return self.tokenizer.stop_ids

    @abc.abstractmethod
    def calls(self, task: Task, reply: str, ended: bool) -> list[Call]:
        """The calls that a reply makes. `ended` is False if the reply was cut off at its token limit.

        Raises ToolError if the reply is malformed.
        """

    @abc.abstractmethod
    def _set_up(self, thinking: bool) -> None:
        """Sets `tools` and `renderer`."""

    @abc.abstractmethod
    def _request(self, task: Task) -> list[Message]:
        """The opening, without the system prompt."""


class ToolChat(Chat):
    """The environment's prompt describes the task, and the model calls the environment's tools."""

    has_tools = True
    default_context = 4096

    def _set_up(self, thinking: bool) -> None:
        self.tools = tools_of(self.environment)
        self.renderer = Renderer(self.tokenizer, self.tools, thinking)

    def _request(self, task: Task) -> list[Message]:
        prompt = self.environment.prompt(task)
        messages = [user(prompt)] if isinstance(prompt, str) else prompt
        is_valid = isinstance(messages, list) and messages and all(map(_is_plain, messages))
        require(
            is_valid and messages[-1]["role"] == "user",
            f"{self.environment.__name__}.prompt must return text, or a list of messages that ends with the "
            'user\'s. Each has a "role" (system, user or assistant), and text as its "content"',
        )
        return messages

    def calls(self, task: Task, reply: str, ended: bool) -> list[Call]:
        """Parses the calls that follow the reply's thought, if it has one."""
        _, text = self.renderer.split_thought(reply)
        calls = self.renderer.parse(text)
        if not calls or (not ended and isinstance(calls[-1].arguments, Mapping) and may_be_cut(calls[-1])):
            raise ToolError("your reply calls no tool" if ended else "your reply was cut off for its length")
        if len(calls) > _MAX_CALLS:
            raise ToolError("your reply calls too many tools")
        return calls


class OneTurnChat(Chat):
    """The prompt shows the files, and the reply's code blocks replace them."""

    has_tools = False
    default_context = 1024

    def _set_up(self, thinking: bool) -> None:
        self.tools = tools_of(Environment)
        self.renderer = OneTurnRenderer(self.tokenizer, {}, thinking)
        self._ids_containing = functools.cache(self.tokenizer.ids_containing)

    def _request(self, task: Task) -> list[Message]:
        return [user(one_turn_prompt(task).request)]

    def prefix(self, task: Task) -> str:
        """With one file to write, its code block is opened for the model, unless a thought comes first."""
        return "" if self.renderer.thinking else one_turn_prompt(task).prefix

    def stop_ids(self, task: Task) -> frozenset[int]:
        """A code block that was opened for the model ends the reply when it closes."""
        if self.prefix(task):
            return self.tokenizer.stop_ids | self._ids_containing(one_turn_prompt(task).fence)
        return self.tokenizer.stop_ids

    def calls(self, task: Task, reply: str, ended: bool) -> list[Call]:
        """An `edit` for each code block, and then `submit` unless the reply was cut off."""
        prompt = one_turn_prompt(task)
        if not self.prefix(task):
            _, reply = self.renderer.split_thought(reply)
            if prompt.prefix:  # the model had to open the one code block itself
                reply = "".join(re.split(rf"(?m)^{prompt.fence}.*\n", reply, maxsplit=1)[1:])
        calls = [Call("edit", {"path": path, "text": text}) for path, text in prompt.edits(reply).items()]
        if ended:
            calls.append(Call("submit", {}))
        return calls


def _is_plain(message: object) -> bool:
    return (
        isinstance(message, dict)
        and message.keys() == {"role", "content"}
        and message["role"] in ("system", "user", "assistant")
        and isinstance(message["content"], str)
    )
