"""The JAX engine: drives the scheduler and the jitted steps from an asyncio loop."""

import asyncio
import time
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from swe17_jax.distributed.operations import Operation, on_all_processes
from swe17_jax.distributed.sharding import ways
from swe17_jax.engine.config import EngineConfig, check_request
from swe17_jax.engine.native.job import Job
from swe17_jax.engine.native.passes import Pass, Result, Sizes
from swe17_jax.engine.native.shards import Shards
from swe17_jax.engine.native.steps import Decoder
from swe17_jax.errors import Error, require
from swe17_jax.model.config import ModelConfig
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.records import Request, Samples, WeightChange


class JaxEngine:
    """Implements `protocols.Engine` for contexts of up to `length` tokens.

    Each step is a pass that `Shards` plans on the host and `Decoder` computes on the devices.
    If it spans processes, the leader alone schedules, and the others take each step on its word.

    One that is `serving` gives each request its own temperature and top-p, and keeps its prefix cache while
    it is idle. Its samples are not for training.
    """

    def __init__(
        self,
        config: EngineConfig,
        model: ModelConfig,
        sampling: SamplingConfig,
        length: int,
        dtype: DTypeLike,
        mesh: Mesh,
        serving: bool = False,
    ) -> None:
        self._model, self._length, self._serving = model, length, serving
        platform = mesh.devices.flat[0].platform
        self.sizes = Sizes.of(config, length, ways(mesh, "batch"), platform, bool(model.recurrent))
        self._decoder = Decoder(model, sampling, self.sizes, dtype, mesh, serving)
        self._shards = Shards(self.sizes, model.routing_shape, serving)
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
        check_request(request, self._model.vocab_size, self._length)
        job = Job(request)
        result = self._results[job] = asyncio.get_running_loop().create_future()
        self._shards.submit(job)
        if self._pump is None:
            self._pump = asyncio.create_task(self._run())
        return await result

    def release(self, context: Hashable) -> None:
        """Frees the pages that were kept for a context."""
        self._shards.release(context)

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
            self._shards.forget_prefixes()
            return time.monotonic() - start

    def pause(self, paused: bool) -> None:
        """Holds or releases all requests."""
        (self._released.clear if paused else self._released.set)()

    async def _run(self) -> None:
        try:
            while not self._shards.idle:
                await self._released.wait()
                async with self._device:
                    self._drop_cancelled()
                    if self._shards.idle or not self._released.is_set():  # paused while it waited
                        continue
                    for job in await self._step():
                        if (result := self._results.pop(job)).cancelled():
                            self.release(job.request.context)
                        else:
                            result.set_result(job.samples())
        except Exception as error:  # every caller must hear of it, or it would wait for ever
            self._failed = True
            self._shards = Shards(self.sizes, self._model.routing_shape, self._serving)
            for result in self._results.values():
                if not result.done():
                    result.set_exception(error)
            self._results.clear()
        finally:
            self._pump = None

    async def _step(self) -> list[Job]:
        failed, self._failed = self._failed, False
        results = await asyncio.to_thread(self._advance, failed, self._shards.plan())
        if results is None:
            raise Error(f"the weights of version {self._version} give logits that are not finite")
        assert self._version is not None
        return self._shards.record(results, self._version)

    def _drop_cancelled(self) -> None:
        if cancelled := {job for job, result in self._results.items() if result.cancelled()}:
            self._shards.drop(cancelled)
            for job in cancelled:
                del self._results[job]

    def _apply_here(self, first: bool) -> None:
        while self._staged:
            self._staged.pop(0)()
        if first:
            self._decoder.warm_up()

    def _advance_here(self, clear: bool, parts: list[Pass]) -> list[Result] | None:
        if clear:
            self._decoder.clear()
        return self._decoder.run(parts)
