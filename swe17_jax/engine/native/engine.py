"""The JAX engine: drives the scheduler and the jitted steps from an asyncio loop."""

import asyncio
import functools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from swe17_jax.distributed.operations import Operation, on_all_processes
from swe17_jax.engine.config import EngineConfig, check_request
from swe17_jax.engine.native.scheduler import Admission, Job, Scheduler
from swe17_jax.engine.native.steps import Decoder, Run
from swe17_jax.errors import Error, require
from swe17_jax.model.config import ModelConfig
from swe17_jax.recipe.sampling import Draw, SamplingConfig
from swe17_jax.records import Request, Samples, WeightChange


class JaxEngine:
    """Implements `protocols.Engine` for contexts of up to `length` tokens.

    It has room to keep `parking` contexts between their turns, besides those in idle slots.
    If it spans processes, the leader alone schedules, and the others take each step on its word.
    """

    def __init__(
        self,
        config: EngineConfig,
        model: ModelConfig,
        sampling: SamplingConfig,
        length: int,
        dtype: DTypeLike,
        mesh: Mesh,
        parking: int = 0,
    ) -> None:
        self._config, self._length, self._vocab_size = config, length, model.vocab_size
        self._decoder = Decoder(
            model, sampling, config.slots, length, dtype, mesh, parking, config.steps_per_call
        )
        self._new_scheduler = functools.partial(Scheduler, config.slots, length, parking)
        self._scheduler = self._new_scheduler()
        self._version: int | None = None
        self._failed = False  # the last step did, so the cache cannot be trusted
        self._results: dict[Job, asyncio.Future[Samples]] = {}
        self._pump: asyncio.Task[None] | None = None
        self._device = asyncio.Lock()
        self._released = asyncio.Event()
        self._released.set()
        self._staged: list[Callable[[], None]] = []
        self._advance = on_all_processes(Operation.DECODE, self._advance_here)
        self._apply = on_all_processes(Operation.SWITCH_WEIGHTS, self._apply_here)

    async def generate(self, request: Request) -> Samples:
        """Queues a request, and returns its samples once it has finished."""
        require(self._version is not None, "the engine has no weights yet")
        check_request(request, self._vocab_size, self._length)
        job = Job(request)
        result = self._results[job] = asyncio.get_running_loop().create_future()
        self._scheduler.queue.append(job)
        if self._pump is None:
            self._pump = asyncio.create_task(self._run())
        return await result

    def release(self, context: Hashable) -> None:
        """Frees the cache row that was kept for a context."""
        self._scheduler.release(context)

    async def update(
        self, weights: Mapping[str, np.ndarray], version: int, changes: Sequence[WeightChange] | None = None
    ) -> float:
        """Stages new weights and switches to them. Only for an engine of one process."""
        await asyncio.to_thread(self.stage, weights, changes)
        return await self.switch(version)

    def needs(self, name: str, spans: tuple[range, ...]) -> bool:
        """Whether this process's devices hold any of that box of a parameter."""
        return self._decoder.weights.needs(name, spans)

    def stage(self, weights: Mapping[str, np.ndarray], changes: Sequence[WeightChange] | None = None) -> None:
        """Prepares new weights while decoding goes on."""
        self._staged.append(self._decoder.weights.stage(weights, changes))

    async def switch(self, version: int) -> float:
        """Applies the staged weights between two decode steps. Returns the seconds paused."""
        async with self._device:
            start = time.monotonic()
            await asyncio.to_thread(self._apply, self._version is None)
            self._version = version
            self._scheduler.forget_prompts()
            return time.monotonic() - start

    def pause(self, paused: bool) -> None:
        """Holds or releases all requests."""
        (self._released.clear if paused else self._released.set)()

    async def _run(self) -> None:
        try:
            while not self._scheduler.idle:
                await self._released.wait()
                async with self._device:
                    self._drop_cancelled()
                    if self._scheduler.idle or not self._released.is_set():  # paused while it waited
                        continue
                    for job in await self._step():
                        if (result := self._results.pop(job)).cancelled():
                            self.release(job.request.context)
                        else:
                            result.set_result(job.samples())
            # What is prefilled together decides the last bits, and a restarted host remembers nothing.
            self._scheduler.forget_prompts()
        except Exception as error:  # every caller must hear of it, or it would wait for ever
            self._failed = True
            self._scheduler = self._new_scheduler()
            for result in self._results.values():
                if not result.done():
                    result.set_exception(error)
            self._results.clear()
        finally:
            self._pump = None

    async def _step(self) -> list[Job]:
        scheduler, failed, self._failed = self._scheduler, self._failed, False
        admissions = scheduler.admit()
        tokens, positions, seeds = scheduler.inputs()
        prefilled, draws, routing = await asyncio.to_thread(
            self._advance, failed, admissions, tokens.tolist(), positions.tolist(), seeds.tolist()
        )
        # A NaN logit can rank last and leave the kept-set finite; the entropy sees the whole vocabulary.
        if not np.isfinite(draws.entropy[:, positions < self._length]).all():
            raise Error(f"the weights of version {self._version} give logits that are not finite")
        for admission, own in zip(admissions, prefilled, strict=True):
            scheduler.admitted(admission, own)
        assert self._version is not None
        return scheduler.record(draws, routing, self._version)

    def _drop_cancelled(self) -> None:
        if cancelled := {job for job, result in self._results.items() if result.cancelled()}:
            self._scheduler.drop(cancelled)
            for job in cancelled:
                del self._results[job]

    def _apply_here(self, first: bool) -> None:
        while self._staged:
            self._staged.pop(0)()
        if first:
            self._decoder.warm_up()

    def _advance_here(
        self,
        clear: bool,
        admissions: list[Admission],
        tokens: list[int],
        positions: list[int],
        seeds: list[int],
    ) -> tuple[list[np.ndarray], Draw, np.ndarray]:
        if clear:
            self._decoder.clear()
        # Prefills go together, so a copy of a prompt that is among them waits. Any other must not: a later
        # admission may take its source.
        waiting, unfilled = [], set()
        for slot, swap, source, _, prompt in admissions:
            if swap is not None:
                self._decoder.swap(slot, swap - self._config.slots)
            if source is not None:
                if source in unfilled:
                    waiting.append((source, slot))
                else:
                    self._decoder.copy(source, slot)
            if prompt or source in unfilled:
                unfilled.add(slot)
        prefilled = self._decoder.prefill([Run(each.slot, each.start, each.tokens) for each in admissions])
        for source, slot in waiting:
            self._decoder.copy(source, slot)
        inputs = np.array(tokens, np.int32), np.array(positions, np.int32), np.array(seeds, np.uint64)
        return prefilled, *self._decoder.decode(*inputs)
