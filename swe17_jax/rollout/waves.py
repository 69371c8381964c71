"""Takes the clock out of multi-turn episodes, for --lockstep."""

import asyncio
import dataclasses
from collections.abc import Hashable, Sequence

from swe17_jax.agent.episode import Agent
from swe17_jax.protocols import Sampler
from swe17_jax.records import Episode, Request, Samples, Task


class _Waves:
    """Holds requests until every episode still in play has made one, and answers them all at once.

    So which slot an episode gets, and whether its cache is kept, owe nothing to how long any tool took.
    """

    def __init__(self, sampler: Sampler, episodes: int) -> None:
        self._sampler, self._playing = sampler, episodes
        self._waiting: dict[int, tuple[Request, asyncio.Future[Samples]]] = {}
        self._changed = asyncio.Event()

    async def generate(self, number: int, request: Request) -> Samples:
        self._waiting[number] = request, asyncio.get_running_loop().create_future()
        self._changed.set()
        return await self._waiting[number][1]

    def leave(self) -> None:
        self._playing -= 1
        self._changed.set()

    async def serve(self) -> None:
        while self._playing:
            if len(self._waiting) < self._playing:
                await self._changed.wait()
                self._changed.clear()
                continue
            wave = [self._waiting.pop(number) for number in sorted(self._waiting)]
            answers = await asyncio.gather(*(self._sampler.generate(request) for request, _ in wave))
            for (_, result), samples in zip(wave, answers, strict=True):
                result.set_result(samples)


@dataclasses.dataclass(frozen=True)
class _Seat:
    waves: _Waves
    sampler: Sampler
    number: int

    async def generate(self, request: Request) -> Samples:
        return await self.waves.generate(self.number, request)

    def release(self, context: Hashable) -> None:
        self.sampler.release(context)


async def play_in_waves(agent: Agent, games: Sequence[tuple[Task, int]]) -> list[Episode]:
    """An episode for each task and seed."""
    waves = _Waves(agent.sampler, len(games))

    async def play(number: int) -> Episode:
        episode = await agent.play(*games[number], _Seat(waves, agent.sampler, number))
        waves.leave()
        return episode

    episodes, _ = await asyncio.gather(asyncio.gather(*map(play, range(len(games)))), waves.serve())
    return episodes
