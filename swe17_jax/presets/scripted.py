"""Demonstrations for a warm start: a script plays in the agent's own loop, so they have its very format."""

import asyncio
import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.episode import Agent
from swe17_jax.curation.demonstrations import as_samples
from swe17_jax.errors import SandboxError
from swe17_jax.parallel import in_threads
from swe17_jax.progress import bar
from swe17_jax.protocols import Sandbox
from swe17_jax.records import Grade, Request, Samples, Task
from swe17_jax.tokenizer.text import Tokenizer
from swe17_jax.train.packing import Example, from_segment

_AT_ONCE = 64


@dataclasses.dataclass(frozen=True)
class Script:
    """Implements `protocols.Sampler` with a function from a context's text to the reply."""

    tokenizer: Tokenizer
    reply: Callable[[str, np.random.Generator], str]

    async def generate(self, request: Request) -> Samples:
        """Writes the reply to the request's context."""
        rng = np.random.default_rng([request.seed, len(request.prompt)])
        text = self.reply(self.tokenizer.decode(request.prompt), rng)
        return as_samples(self.tokenizer.reply(text)[: request.max_tokens])

    def release(self, context: Hashable) -> None:
        """Does nothing, since a script keeps no context."""


def demonstrate(
    limits: AgentConfig, chat: Chat, reply: Callable[[str, np.random.Generator], str], tasks: Sequence[Task]
) -> list[Example]:
    """Has `reply` play every task, and returns its contexts as examples for SFT.

    Nothing is graded, and the tools must do without a sandbox, since a trainer's machine may have none.
    """

    def no_sandbox(task: Task) -> Sandbox:
        raise SandboxError("a demonstration has no sandbox")

    async def ungraded(task: Task, changes: object) -> Grade:
        return Grade(0.0, "ungraded")

    async def play() -> list[Example]:
        agent, examples = Agent(limits, chat, Script(chat.tokenizer, reply), no_sandbox, ungraded), []
        for first in range(0, len(tasks), _AT_ONCE):
            some = enumerate(tasks[first : first + _AT_ONCE], first)
            for episode in await asyncio.gather(*(agent.play(task, seed) for seed, task in some)):
                examples += [from_segment(segment, 1.0, replay=False) for segment in episode.segments]
                progress.update()
        return examples

    with bar("Demonstrating", len(tasks), unit="episode", leave=False) as progress:
        # In a thread, because a notebook's own event loop is already running.
        return next(in_threads(lambda _: asyncio.run(play()), [None]))
