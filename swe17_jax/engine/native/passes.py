"""A pass: what the scheduler asks the devices to compute at once, and the few sizes that one can have."""

import dataclasses
from typing import NamedTuple

import numpy as np

from swe17_jax.engine.config import EngineConfig
from swe17_jax.errors import require
from swe17_jax.recipe.sampling import Draw


class Run(NamedTuple):
    """Tokens that continue one context."""

    tokens: list[int]
    start: int  # the first one's position
    pages: list[int]  # the context's page table
    draws: int  # a token is sampled after each of the last `draws`
    seed: int
    room: int  # the positions that may be written, if the pass is repeated
    sampling: tuple[float, float]  # its request's
    cells: tuple[int, int]  # with recurrent layers: where its state is read, or -1 for none, and written


class Pass(NamedTuple):
    """One shard's part of a pass. It is plain data, so that it can be sent to other processes."""

    runs: list[Run]
    copies: list[tuple[int, int]]  # a source and a target page, to be copied after the runs


class Result(NamedTuple):
    """What one shard's runs gave, run after run. A repeated pass has several steps."""

    draws: Draw  # NumPy arrays [steps, draws, ...]
    routing: np.ndarray  # [steps, tokens, ...]: the experts of the tokens that were fed


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The engine's static sizes. But for `shards`, each is that of one shard of the cache."""

    shards: int
    slots: int
    page_size: int
    pages: int
    context_pages: int  # that the longest context takes
    steps: int  # of a pass that only decodes
    draft_tokens: int
    widths: tuple[int, ...]  # the numbers of tokens that a pass can have, rising: a compiled program each
    cheap_width: int  # up to this, a pass's time goes to reading the weights, so padding costs little
    cells: int = 0  # for the states of a model with recurrent layers

    @classmethod
    def of(
        cls, config: EngineConfig, length: int, shards: int, platform: str, recurrent: bool = False
    ) -> "Sizes":
        """Works out the sizes for contexts of up to `length` tokens."""
        slots = -(-config.slots // shards)
        # Large pages are read faster, and small ones are shared more often and waste less.
        page_size = next((size for size in (128, 64, 32) if length >= 32 * size), 16)
        context_pages = -(-length // page_size)
        least = context_pages + 1  # a context may copy its last page from another
        pages = config.cache_tokens // (shards * page_size) or max(slots * context_pages, least)
        needed = shards * least * page_size
        require(
            not 0 < config.cache_tokens < needed,
            f"engine.cache_tokens is {config.cache_tokens}, but contexts of {length} tokens need at least "
            f"{needed} on this mesh",
        )

        cheap, widest = (32, 128) if platform == "cpu" else (256, 1024)
        widths = [slots, max(2 * slots, cheap)]
        while widths[-1] < min(widest, length):
            widths.append(2 * widths[-1])
        if slots >= 16:  # for when most slots are empty
            widths.append(slots // 4)
        if (drafted := slots * (1 + config.draft_tokens)) < cheap:
            widths.append(drafted)
        return cls(
            shards,
            slots,
            page_size,
            pages,
            context_pages,
            1 if recurrent else config.steps_per_call,  # a state cannot drop what it took in after a stop
            config.draft_tokens,
            tuple(sorted(set(widths))),
            cheap,
            2 * slots + -(-slots // 2) if recurrent else 0,  # for the episodes in play, and their prefixes
        )

    @property
    def cache_tokens(self) -> int:
        """The tokens that the cache holds, in all shards."""
        return self.shards * self.pages * self.page_size

    @property
    def least_cache_tokens(self) -> int:
        """The smallest cache in which each shard can hold the longest context."""
        return self.shards * (self.context_pages + 1) * self.page_size

    def width_for(self, tokens: int) -> int:
        """The narrowest pass that holds this many tokens, or else the widest."""
        return next((width for width in self.widths if width >= tokens), self.widths[-1])

    def budget_for(self, tokens: int) -> int:
        """How many of these waiting tokens to take. A few are left for later, if that saves much padding."""
        above = self.width_for(tokens)
        below = max((width for width in self.widths if width < above), default=0)
        worthwhile = below >= max(self.slots, self.cheap_width) and tokens - below < above - tokens
        return below if worthwhile else above

    def draws_in(self, width: int) -> int:
        """The most tokens that a pass of this width samples."""
        return min(width, self.slots * (1 + self.draft_tokens))
