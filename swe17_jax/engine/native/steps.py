"""The engine's device state and its jitted steps. Every shape is static."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from swe17_jax.distributed.sharding import constrain, on_each_device, spec
from swe17_jax.engine.native.weights import DeviceWeights
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.kv_cache import Cache
from swe17_jax.model.transformer import Params, Transformer, to_logits
from swe17_jax.recipe.sampling import Draw, SamplingConfig, draw

T = TypeVar("T")

_PREFILL_ROWS = (16, 4, 1)  # in one pass: a program each


class Run(NamedTuple):
    """Tokens to put in a slot."""

    slot: int
    start: int
    tokens: Sequence[int]


def _prefill_width(length: int) -> int:
    """Narrow rows need less padding, and wide ones read a long cache less often."""
    return 128 if length > 4096 else 16


def _lay(rows: Sequence[Run], count: int, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens, positions and slots. Padding is put past the cache's end."""
    shape = count, _prefill_width(length)
    tokens, positions, slots = (
        np.zeros(shape, np.int32),
        np.full(shape, length, np.int32),
        np.zeros(count, np.int32),
    )
    for number, (slot, start, own) in enumerate(rows):
        tokens[number, : len(own)], positions[number, : len(own)] = own, start + np.arange(len(own))
        slots[number] = slot
    return tokens, positions, slots


def _everywhere(tree: T) -> T:
    """Replicates each array, so that every process can read it."""
    return jax.tree.map(lambda x: constrain(x, [None] * x.ndim), tree)


@functools.partial(jax.jit, static_argnames="model", donate_argnames="cache")
def _prefill(
    model: ModelConfig,
    params: Params,
    cache: Cache,
    tokens_BT: jax.Array,
    positions_BT: jax.Array,
    slots_B: jax.Array,
) -> tuple[Cache | None, jax.Array]:
    output = Transformer(model).run(params, tokens_BT, positions_BT, cache=cache, slots_B=slots_B)
    return output.cache, _everywhere(output.routing)


@functools.partial(jax.jit, static_argnames=("model", "sampling", "steps"), donate_argnames="cache")
def _decode(
    model: ModelConfig,
    sampling: SamplingConfig,
    steps: int,
    params: Params,
    cache: Cache,
    tokens_B: jax.Array,
    positions_B: jax.Array,
    seeds_B2: jax.Array,
) -> tuple[Cache, tuple[Draw, jax.Array]]:
    by_slot = spec(("batch",), tokens_B.shape)  # XLA would gather every slot's logits on every device

    def sample(seed: jax.Array, position: jax.Array, logits_V: jax.Array) -> Draw:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return draw(jax.random.fold_in(key, position), logits_V, sampling)

    def step(carry: tuple[Any, jax.Array], at_B: jax.Array) -> tuple[tuple[Any, jax.Array], Any]:
        output = Transformer(model).run(params, carry[1][:, None], at_B[:, None], cache=carry[0])
        logits_BV = constrain(to_logits(params, output.hidden[:, 0]), ("batch", "vocab"))
        drawn = on_each_device(jax.vmap(sample), by_slot, by_slot)(seeds_B2, at_B, logits_BV)
        return (output.cache, drawn.token), (drawn, output.routing[:, 0])

    (cache, _), records = jax.lax.scan(step, (cache, tokens_B), positions_B + jnp.arange(steps)[:, None])
    return cache, _everywhere(records)


_copy_slot = jax.jit(
    lambda cache, source, target: cache.fill_slot(target, cache.take_slot(source)), donate_argnums=0
)
_take_slot = jax.jit(Cache.take_slot)
_fill_slot = jax.jit(Cache.fill_slot, donate_argnums=0)


def lower(
    model: ModelConfig, sampling: SamplingConfig, steps: int, params: Params, cache: Cache
) -> dict[str, jax.stages.Lowered]:
    """The largest programs that a `Decoder` runs, for abstract arrays, under the current mesh."""
    slots = np.zeros(cache.keys.shape[1], np.int32)
    seeds = np.zeros((len(slots), 2), np.uint32)
    return {
        "decode": _decode.lower(model, sampling, steps, params, cache, slots, slots, seeds),
        "prefill": _prefill.lower(model, params, cache, *_lay([], _PREFILL_ROWS[0], cache.length)),
    }


class Decoder:
    """Weights and a KV cache on a mesh. Only one method may run at a time.

    Each waits for the device: dozens of queued programs with collectives can deadlock XLA's CPU runtime.
    """

    def __init__(
        self,
        model: ModelConfig,
        sampling: SamplingConfig,
        slots: int,
        length: int,
        dtype: DTypeLike,
        mesh: Mesh,
        parking: int = 0,
        steps: int = 1,
    ) -> None:
        self._model, self._sampling, self._mesh, self._steps = model, sampling, mesh, steps
        self.weights = DeviceWeights(model, dtype, mesh)
        self._empty = lambda: (
            Cache.abstract(model, rows, length, dtype, mesh).zeros() for rows in (slots, parking)
        )
        self._cache, self._parked = self._empty()

    def clear(self) -> None:
        """Empties the cache. A failed step may have consumed it, or left NaNs that no mask hides."""
        for array in (*self._cache, *self._parked):
            array.delete()
        self._cache, self._parked = self._empty()

    def warm_up(self) -> None:
        """Compiles every program, on padding. It changes nothing, if the cache is empty."""
        slots, length = self._cache.keys.shape[1], self._cache.length
        for rows in _PREFILL_ROWS:
            self._feed([], rows)
        self.copy(0, 0)
        if self._parked.keys.shape[1]:
            self.swap(0, 0)
        self.decode(np.zeros(slots, np.int32), np.full(slots, length, np.int32), np.zeros(slots, np.uint64))

    def prefill(self, runs: Sequence[Run]) -> list[np.ndarray]:
        """Feeds each run's tokens to its slot, in rows that share passes. Returns each run's routing."""
        width = _prefill_width(self._cache.length)
        rows = [
            Run(slot, start + at, tokens[at : at + width])
            for slot, start, tokens in runs
            for at in range(0, len(tokens), width)
        ]
        routing = [np.zeros((0, *self._model.routing_shape), np.int16)]
        while rows:
            # A small pass is the less efficient, so a larger one may be up to a third padding.
            count = next(count for count in _PREFILL_ROWS if 2 * count <= 3 * len(rows))
            routing += self._feed(rows[:count], count)
            del rows[:count]
        return np.split(np.concatenate(routing), np.cumsum([len(run.tokens) for run in runs]))[:-1]

    def _feed(self, rows: Sequence[Run], count: int) -> list[np.ndarray]:
        arrays = _lay(rows, count, self._cache.length)
        with jax.set_mesh(self._mesh):
            self._cache, chosen = _prefill(self._model, self.weights.params, self._cache, *arrays)
        jax.block_until_ready(self._cache)
        return [own[: len(row.tokens)] for own, row in zip(np.asarray(chosen), rows, strict=False)]

    def copy(self, source: int, target: int) -> None:
        """Copies one slot's keys and values to another."""
        with jax.set_mesh(self._mesh):
            self._cache = jax.block_until_ready(_copy_slot(self._cache, source, target))

    def swap(self, slot: int, row: int) -> None:
        """Exchanges a slot's keys and values with those of a parking row."""
        # As one program, XLA copies both caches whole.
        with jax.set_mesh(self._mesh):
            leaving = jax.block_until_ready(_take_slot(self._cache, slot))
            self._cache = _fill_slot(self._cache, slot, _take_slot(self._parked, row))
            self._parked = jax.block_until_ready(_fill_slot(self._parked, row, leaving))

    def decode(
        self, tokens_B: np.ndarray, positions_B: np.ndarray, seeds_B: np.ndarray
    ) -> tuple[Draw, np.ndarray]:
        """Feeds each slot its token and samples `steps` more.

        Returns the draws and the routing of the tokens fed, as NumPy arrays [steps, slots, ...].
        """
        seeds_B2 = seeds_B.astype("<u8").view("<u4").reshape(-1, 2)
        with jax.set_mesh(self._mesh):
            self._cache, records = _decode(
                self._model,
                self._sampling,
                self._steps,
                self.weights.params,
                self._cache,
                tokens_B,
                positions_B,
                seeds_B2,
            )
        return jax.device_get(records)
