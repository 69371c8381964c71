"""Shares requests among the servers, keeps them at one version, and outlasts their failures."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from swe17_jax.engine.config import EngineConfig, addresses, check_request
from swe17_jax.engine.vllm import wire
from swe17_jax.engine.vllm.client import GENERATE, Client, Unavailable
from swe17_jax.engine.vllm.probe import Offers, Probe
from swe17_jax.errors import Error, require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.lora import is_frozen
from swe17_jax.progress import say, say_once
from swe17_jax.protocols import Store
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.records import Request, Samples, WeightChange
from swe17_jax.store import exports
from swe17_jax.tokenizer.text import Tokenizer

_FIRST_REST_S, _LONGEST_REST_S = 0.25, 30.0
_POLL_S, _REMIND_S = 0.2, 60.0
_GRACE_S = 30.0  # at least this long, an update waits for the other servers once one has it

_Weights = Mapping[str, np.ndarray] | None


class _Restarted(Exception):
    """A reply came from weights that no host has labelled."""


@dataclasses.dataclass(eq=False)
class _Server:
    """One server's state. After a failure it rests, and its requests go to the others."""

    client: Client
    offers: Offers | None = None  # once it has passed the probe
    current: bool = False  # it has the engine's version
    compared: bool = False  # with our model, since it was last out of reach or restarted
    reloads: int = 0
    label: str = ""  # of its weights, if they are not ours to change
    busy: int = 0
    rest_s: float = 0.0  # doubles with each failure in a row
    rested: float = 0.0  # when it may be tried again

    def rest(self, error: Unavailable) -> None:
        if (now := time.monotonic()) >= self.rested:  # the requests that fail together count once
            self.rest_s = min(max(2 * self.rest_s, _FIRST_REST_S, error.after_s), _LONGEST_REST_S)
            self.rested = now + self.rest_s
            say(f"{error}; leaving it alone for {self.rest_s:g} s")


class VllmEngine:
    """Implements `protocols.Engine`. Without a `store`, the servers keep the weights that they have."""

    def __init__(
        self,
        config: EngineConfig,
        model: ModelConfig,
        tokenizer: Tokenizer,
        sampling: SamplingConfig,
        length: int,
        store: Store | None = None,
    ) -> None:
        self._config, self._model, self._sampling, self._length = config, model, sampling, length
        self._store = store
        self._probe = Probe(model, tokenizer, sampling, length)
        self._servers = [_Server(Client(address, config.timeout_s)) for address in addresses(config.servers)]
        self._prefix = f"swe17-{secrets.token_hex(6)}-"  # of the labels that it gives to weights
        self._version: int | None = None
        self._staged: _Weights = None
        # Whether routing is recorded. An episode has it for every turn or none, so servers must agree.
        self._routing: bool | None = None
        self._homes: dict[Hashable, _Server] = {}  # where each context's prefix is cached
        self._answered = 0.0  # when any server last answered
        self._updating, self._released = asyncio.Lock(), asyncio.Event()
        self._released.set()

    def needs(self, name: str, spans: tuple[range, ...]) -> bool:
        """All of the weights are needed if servers are compared with our model, and otherwise none."""
        return self._config.compare

    def stage(self, weights: Mapping[str, np.ndarray], changes: Sequence[WeightChange] | None = None) -> None:
        """Keeps the weights for the comparison. A server gets its own from `swe17 export --follow`."""
        base = {name: x for name, x in (self._staged or {}).items() if is_frozen(self._model, name)}
        self._staged = {**base, **weights} if self._config.compare else None

    async def switch(self, version: int) -> float:
        """Brings the servers to a version. Returns the longest that any was paused."""
        async with self._updating:
            self._version, started = version, time.monotonic()
            while not (pauses := await self._update(self._servers, self._staged)):
                await self._wait_or_give_up(started)
            return max(pauses)

    def pause(self, paused: bool) -> None:
        """Holds or releases all requests."""
        if paused:
            self._released.clear()
        else:
            self._released.set()

    def release(self, context: Hashable) -> None:
        """Forgets which server has a context cached."""
        self._homes.pop(context, None)

    async def generate(self, request: Request) -> Samples:
        """Samples on the server that has the context, or the least busy. A failure moves to another."""
        require(self._version is not None, "the engine has no weights yet")
        check_request(request, self._model.vocab_size, self._length)
        since = time.monotonic()
        while True:
            if not self._released.is_set():
                await self._released.wait()
                since = time.monotonic()
            server = self._choose(request.context)
            samples = await self._ask(server, request) if server else None
            if samples:
                await self._released.wait()
                return samples
            if not (self._choose(None) or self._updating.locked()):
                async with self._updating:
                    # A host may be patching the staged weights by now, so they wait for the next switch.
                    weights = None if self._store else self._staged
                    await self._update([each for each in self._servers if not each.current], weights)
            await self._wait_or_give_up(max(since, self._answered), rest=not self._choose(None))

    async def _wait_or_give_up(self, since: float, rest: bool = True) -> None:
        if time.monotonic() - since > self._config.patience_s:
            raise Error(f"no server has been of use for {self._config.patience_s:g} s (--engine.patience_s)")
        await asyncio.sleep(_POLL_S if rest else 0)

    def _choose(self, context: Hashable) -> _Server | None:
        usable = [each for each in self._servers if each.current and each.rested <= time.monotonic()]
        home = self._homes.get(context)
        return home if home in usable else min(usable, key=lambda each: each.busy, default=None)

    async def _ask(self, server: _Server, request: Request) -> Samples | None:
        def version_of(label: str) -> int:
            assert self._version is not None
            if self._store is None:
                server.label = server.label or label
                if label != server.label or (
                    label.startswith("swe17-") and not label.endswith(f"-{self._version}")
                ):
                    raise wire.Unusable("has its weights changed by another process, such as a rollout host")
                return self._version
            if label.startswith(self._prefix):
                return int(label.removeprefix(self._prefix))
            if label.startswith("swe17-"):
                raise wire.Unusable("is driven by another host too; give each server to one host")
            raise _Restarted

        reloads = server.reloads
        assert server.offers
        server.busy += 1
        try:
            body = wire.body(request, self._sampling, server.offers.masks)
            choice = (await server.client.call(GENERATE, body, wire.Reply)).choices[0]
            if choice.finish_reason == "abort":
                raise Unavailable(f"{server.client.address} gave up a request")
            choice.routed_experts = choice.routed_experts if self._routing else None
            samples = wire.samples(choice, request, self._sampling, self._model, version_of)
            if self._routing and not len(samples.routing):
                raise wire.Unusable("no longer returns routing; start it with --enable-return-routed-experts")
        except Unavailable as error:
            server.compared = False
            server.rest(error)
            return None
        except _Restarted:
            if server.current and server.reloads == reloads:  # or another turn has already seen to it
                server.current = False
                say(f"{server.client.address} has restarted, and needs the current weights")
            return None
        except wire.Unusable as error:
            raise server.client.refusal(str(error)) from None
        finally:
            server.busy -= 1
        server.rest_s, self._answered = 0.0, time.monotonic()
        if request.context is not None:
            self._homes[request.context] = server
        return samples

    async def _update(self, servers: list[_Server], weights: _Weights) -> list[float]:
        """Brings servers to the engine's version. Returns how long each that got there was paused."""
        assert self._version is not None
        started, wish = time.monotonic(), exports.Wish(self._version, secrets.token_hex(6))
        # One that is resting after a busy reply is still current, and must not be left behind.
        servers = [each for each in servers if each.current or each.rested <= started]
        if servers and self._store:  # for all, since some may share an export
            await asyncio.to_thread(exports.make_wish, self._store, addresses(self._config.servers), wish)
        tasks = {asyncio.create_task(self._update_server(each, wish, weights)): each for each in servers}
        pending, pauses = set(tasks), []
        deadline: float | None = None
        try:
            while pending:
                left = None if deadline is None else max(deadline - time.monotonic(), 0)
                done, pending = await asyncio.wait(pending, timeout=left, return_when=asyncio.FIRST_COMPLETED)
                if not done:
                    break
                pauses += [pause for task in done if (pause := task.result()) is not None]
                if pauses and deadline is None:
                    deadline = time.monotonic() + max(_GRACE_S, time.monotonic() - started)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for task in pending:
            late = tasks[task]
            late.current = False
            late.rest(Unavailable(f"{late.client.address} is too slow to take version {wish.version}"))
        if pauses and self._routing is None:
            self._routing = bool(self._model.experts) and all(s.offers.routing for s in servers if s.offers)
            if self._model.experts and not self._routing:
                say("A server returns no routing (--enable-return-routed-experts), so none is replayed")
        return pauses

    async def _update_server(self, server: _Server, wish: exports.Wish, weights: _Weights) -> float | None:
        client, paused_s = server.client, 0.0
        try:
            await self._probe.check_setup(client)  # every time, so that no dead machine's export is awaited
            if self._store:
                folder = await self._await_export(self._store, client.address, wish)
                started = time.monotonic()
                await client.reload(folder, f"{self._prefix}{wish.version}")
                paused_s = time.monotonic() - started
                server.reloads += 1
            if not (server.current and server.compared):
                server.offers = await self._probe.check_sampling(client, weights)
                server.compared = weights is not None or not self._config.compare
        except Unavailable as error:
            server.current = False
            server.rest(error)
            return None
        server.current = True
        return paused_s

    async def _await_export(self, store: Store, address: str, wish: exports.Wish) -> str:
        """Waits for the folder that holds the version. The server goes on generating meanwhile."""
        started = time.monotonic()
        while (folder := await asyncio.to_thread(exports.granted, store, address, wish)) is None:
            waiting = f"`swe17 export --follow --server={address}` to write version {wish.version}"
            if (waited := time.monotonic() - started) > self._config.timeout_s:
                raise Unavailable(f"gave up waiting for {waiting}")
            if waited > 5:
                say_once(f"Waiting for {waiting} ({waited // _REMIND_S:.0f} min so far)")
            await asyncio.sleep(_POLL_S)
        return folder
