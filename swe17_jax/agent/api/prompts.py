"""Turns a client's messages into a prompt, with the renderers that our own agent uses."""

import asyncio
import concurrent.futures
import functools
import json
from collections.abc import Sequence

from swe17_jax.agent.api.query import ContextFull, Query
from swe17_jax.agent.chat import MAX_CHARACTERS_PER_TOKEN
from swe17_jax.agent.messages import calls_of, with_system
from swe17_jax.agent.renderer import Renderer
from swe17_jax.agent.sequences import as_played
from swe17_jax.agent.trajectories import read_tools
from swe17_jax.records import Message
from swe17_jax.tokenizer.text import Tokenizer


class Prompter:
    """Makes the prompts of one model, for contexts of up to `context` tokens."""

    def __init__(self, tokenizer: Tokenizer, context: int, system: str) -> None:
        """`system` is for a request that has no system prompt of its own."""
        self._tokenizer, self._context, self._system = tokenizer, context, system
        self._renderers = functools.lru_cache(maxsize=32)(self._make_renderer)
        # A long prompt takes a while, which must hold up neither the loop nor the engine's threads.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "prompts")

    def renderer(self, query: Query, thinking: bool) -> Renderer:
        """The renderer for the query's tools."""
        return self._renderers(json.dumps(query.schemas), thinking)

    async def prompt(
        self, query: Query, renderer: Renderer, known: int = 0, ids: Sequence[int] = ()
    ) -> list[int]:
        """The ids up to the reply, however many they are.

        If the first `known` messages end in a reply whose context was recorded, `ids` are that context. Only
        what follows is rendered then.
        """
        size = len(json.dumps([query.messages, query.schemas], ensure_ascii=False))
        if (least := max(size // MAX_CHARACTERS_PER_TOKEN, len(query.messages))) > self._context:
            raise ContextFull(least, self._context)
        if known:
            work = functools.partial(_extend, renderer, ids, query.messages[known - 1 :])
        else:
            work = functools.partial(_afresh, renderer, with_system(query.messages, self._system))
        return await asyncio.wrap_future(self._thread.submit(work))

    def room(self, prompt: Sequence[int], *limits: int | None) -> int:
        """The most tokens that a reply may have, under those limits that are set. Raises ContextFull."""
        if len(prompt) >= self._context:
            raise ContextFull(len(prompt), self._context)
        return min([self._context - len(prompt), *filter(None, limits)])

    def _make_renderer(self, schemas: str, thinking: bool) -> Renderer:
        return Renderer(self._tokenizer, read_tools(schemas), thinking)


def _afresh(renderer: Renderer, messages: Sequence[Message]) -> list[int]:
    return renderer.history(as_played(messages, renderer))


def _extend(renderer: Renderer, ids: Sequence[int], messages: Sequence[Message]) -> list[int]:
    """`messages` are the reply with which `ids` end, and what follows it."""
    reply, *observation = as_played(messages, renderer)
    closing = renderer.closing(ids[-1])
    return [*ids, *closing, *renderer.after_reply(calls_of(reply), observation, summary_next=False)]
