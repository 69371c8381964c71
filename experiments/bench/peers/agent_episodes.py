"""The agent-shaped workload, which every contender plays. Standard library only.

Groups of 8 share a prompt, and all prompts share a preamble. Lengths and delays come from one seed. The
replies are whatever the contender samples, and they stay in the context.
"""

import random
from typing import NamedTuple

GROUP, PREAMBLE = 8, 160
PROMPTS = (200, 1500, 700)  # tokens, with the preamble
CONTEXT, SLOTS = 2560, 16


class Turn(NamedTuple):
    reply: int  # tokens to sample
    tool_s: float  # then the tool takes this long
    observation: list[int]


class Episode(NamedTuple):
    prompt: list[int]
    turns: list[Turn]


def episodes(warm_up: bool = False) -> list[Episode]:
    rng = random.Random(0)

    def text(size: int) -> list[int]:
        return [rng.randrange(100, 49000) for _ in range(size)]

    def turn() -> Turn:
        # Most replies and observations are short, and a few are long.
        reply, observation = (min(round(rng.lognormvariate(mean, 0.7)), 96) + 1 for mean in (2.7, 3.2))
        return Turn(reply, min(rng.expovariate(2), 3), text(observation))

    preamble = text(PREAMBLE)
    prompts = [preamble + text(size - PREAMBLE) for size in PROMPTS]
    found = [Episode(p, [turn() for _ in range(rng.randint(2, 12))]) for p in prompts for _ in range(GROUP)]
    return [each._replace(turns=each.turns[:1]) for each in found[:GROUP]] if warm_up else found
