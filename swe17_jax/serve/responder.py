"""Answers each request by itself, with its own sampling settings."""

import dataclasses
import secrets
from collections.abc import Callable

from swe17_jax.agent.api.prompts import Prompter
from swe17_jax.agent.api.query import Query, Refusal
from swe17_jax.agent.api.reply import Reply
from swe17_jax.agent.renderer import Renderer
from swe17_jax.errors import require
from swe17_jax.options import option
from swe17_jax.protocols import Sampler
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.records import Request
from swe17_jax.tokenizer.text import Tokenizer

MAX_REQUESTS = 4096  # being answered or waiting
_COLDEST = 1e-4  # a temperature below this takes the likeliest token


@dataclasses.dataclass(frozen=True)
class ChatConfig:
    """The `--agent.*` flags of `swe17 serve`."""

    context: int = option(0, "Most tokens in a prompt and its reply. 0: the model's limit, up to 32,768.")
    max_tokens: int = option(
        0, "Most tokens in a reply, whatever a request asks for. 0: what the context leaves."
    )
    system: str = option("", "The system prompt of a request that has none.")
    thinking: bool = option(False, "Render the template with thinking on, unless a request says otherwise.")

    def __post_init__(self) -> None:
        require(
            min(self.context, self.max_tokens) >= 0, "agent.context and agent.max_tokens must be at least 0"
        )


class StatelessResponder:
    """Implements `Responder`, over an engine that is `serving`. `sampling` holds the defaults."""

    def __init__(
        self, sampler: Sampler, tokenizer: Tokenizer, config: ChatConfig, sampling: SamplingConfig
    ) -> None:
        self._sampler, self._config, self._sampling = sampler, config, sampling
        self._prompter = Prompter(tokenizer, config.context, config.system)
        self._requests = 0

    async def count(self, query: Query) -> int:
        """The number of tokens in the query's prompt."""
        return len(await self._prompter.prompt(query, self._renderer(query)))

    async def answer(self, query: Query, show: Callable[[Reply], None]) -> Reply:
        """Samples a reply, and shows it after each token."""
        require(not query.other_sampling, f"not supported: {', '.join(query.other_sampling)}")
        if self._requests >= MAX_REQUESTS:
            raise Refusal(f"{MAX_REQUESTS:,} requests are waiting already", 429)
        self._requests += 1
        try:
            return await self._sample(query, show)
        finally:
            self._requests -= 1

    async def _sample(self, query: Query, show: Callable[[Reply], None]) -> Reply:
        renderer = self._renderer(query)
        prompt = await self._prompter.prompt(query, renderer)
        room = self._prompter.room(prompt, self._config.max_tokens, query.max_tokens)
        reply = Reply(renderer, prompt, query.stop, secrets.token_hex(12))

        def watch(token: int) -> bool:
            show(reply)
            return reply.add(token)

        seed = secrets.randbits(64) if query.seed is None else query.seed % 2**64
        stop_ids, sampling = renderer.tokenizer.stop_ids, self._sampling_of(query)
        samples = await self._sampler.generate(
            Request(tuple(prompt), room, stop_ids, seed, watch=watch, sampling=sampling)
        )
        reply.close(samples.tokens.tolist())
        reply.version = int(samples.versions[-1])
        return reply

    def _renderer(self, query: Query) -> Renderer:
        return self._prompter.renderer(
            query, self._config.thinking if query.thinking is None else query.thinking
        )

    def _sampling_of(self, query: Query) -> tuple[float, float]:
        temperature = self._sampling.temperature if query.temperature is None else query.temperature
        top_p = self._sampling.top_p if query.top_p is None else query.top_p
        return (1.0, 0.0) if temperature < _COLDEST else (temperature, top_p)
