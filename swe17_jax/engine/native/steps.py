"""The engine's device state and its jitted steps. Every shape is static.

An array of a pass holds each shard's entries in turn: B is all the tokens, R the runs and D the draws.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from swe17_jax.distributed.sharding import constrain, on_each_device, spec
from swe17_jax.engine.native.passes import Pass, Result, Sizes
from swe17_jax.engine.native.weights import DeviceWeights
from swe17_jax.kernels.paged_attention import Runs
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.kv_cache import BY_SHARD, Cache, Cells
from swe17_jax.model.transformer import Params, Transformer, to_logits
from swe17_jax.recipe.sampling import Draw, SamplingConfig, draw, draw_each

_COPIES = 8  # pages that one call copies in each shard


class _Batch(NamedTuple):
    """A pass as arrays."""

    tokens_B: Any
    runs: Runs
    cells: Cells | None
    room_R: Any
    drawn_D: Any  # the token after which each draw is made, by its index in its shard
    seeds_D2: Any
    sampling_D2: Any  # each draw's temperature and top-p; None unless requests have their own


def _pack(parts: Sequence[Pass], sizes: Sizes, width: int, serving: bool = False) -> _Batch:
    """Lays out the shards' runs in arrays for a pass of this width."""
    runs, draws = (sizes.shards, min(width, sizes.slots)), (sizes.shards, sizes.draws_in(width))
    tokens = np.zeros((sizes.shards, width), np.int32)
    table = np.zeros((*runs, sizes.context_pages), np.int32)
    counts, lengths, room, guessed = np.zeros((4, *runs), np.int32)
    sources, targets = np.full((2, *runs), -1, np.int32)
    drawn, seeds = np.zeros(draws, np.int32), np.zeros(draws, "<u8")
    sampling = np.full((*draws, 2), 0.5, np.float32)  # padding must not ask for the whole vocabulary
    for shard, part in enumerate(parts):
        end = made = 0
        for number, run in enumerate(part.runs):
            size, at = len(run.tokens), (shard, number)
            tokens[shard, end : end + size] = run.tokens
            counts[at], lengths[at], room[at] = size, run.start + size, run.room
            (sources[at], targets[at]), guessed[at] = run.cells, max(run.draws - 1, 0)
            table[at][: len(run.pages)] = run.pages
            end += size
            drawn[shard, made : made + run.draws] = range(end - run.draws, end)
            seeds[shard, made : made + run.draws] = run.seed
            sampling[shard, made : made + run.draws] = run.sampling
            made += run.draws
    packed = Runs(counts.ravel(), lengths.ravel(), table.reshape(-1, sizes.context_pages))  # type: ignore[arg-type]
    seeds_D2, sampling_D2 = seeds.view("<u4").reshape(-1, 2), sampling.reshape(-1, 2) if serving else None
    cells = Cells(sources.ravel(), targets.ravel(), guessed.ravel() if sizes.draft_tokens else None)
    return _Batch(
        tokens.ravel(),
        packed,
        cells if sizes.cells else None,
        room.ravel(),
        drawn.ravel(),
        seeds_D2,
        sampling_D2,
    )


def _sample(sampling: SamplingConfig, logits_DV: jax.Array, batch: _Batch, at_D: jax.Array) -> Draw:
    """Draws a token from each row, by chance that depends only on its seed and its position."""

    def key_of(seed: jax.Array, position: jax.Array) -> jax.Array:
        return jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)

    def rows(logits_DV: jax.Array, seeds_D2: jax.Array, at_D: jax.Array, own_D2: jax.Array | None) -> Draw:
        keys_D = jax.vmap(key_of)(seeds_D2, at_D)
        if own_D2 is None:
            return jax.vmap(functools.partial(draw, config=sampling))(keys_D, logits_DV)
        return draw_each(keys_D, logits_DV, own_D2[:, 0], own_D2[:, 1], sampling.max_kept)

    # Each device takes whole rows, and its own. XLA would gather every row on every device.
    by_row = spec(("draws",), at_D.shape)
    logits_DV = constrain(logits_DV, ("batch", "vocab"))
    return on_each_device(rows, by_row, by_row)(logits_DV, batch.seeds_D2, at_D, batch.sampling_D2)


@functools.partial(jax.jit, static_argnames=("model", "sampling", "width", "steps"), donate_argnames="cache")
def _step(
    model: ModelConfig,
    sampling: SamplingConfig,
    width: int,
    steps: int,
    params: Params,
    cache: Cache,
    batch: _Batch,
) -> tuple[Cache, tuple[Draw, jax.Array, jax.Array]]:
    """Feeds a pass, and samples. Returns the draws, the routing and whether all was finite, for each step.

    With several steps, every run must be one token. Each step then feeds the tokens that the last one drew.
    """
    pick = on_each_device(lambda x, index: x[index], BY_SHARD, BY_SHARD)
    # Frozen weights are held in bfloat16, whatever is computed in.
    transformer = Transformer(model, dtype=cache.pages[0].dtype if model.lora.rank else None)

    def step(carry: tuple[Cache, jax.Array], number: jax.Array) -> tuple[tuple[Cache, jax.Array], Any]:
        cache, tokens_B = carry
        lengths_R = batch.runs.lengths_R
        if steps > 1:  # a run that is past its end rewrites a position that nothing reads
            lengths_R = jnp.minimum(lengths_R + number, batch.room_R)
        cache, positions_B = cache.during(batch.runs._replace(lengths_R=lengths_R), width, batch.cells)
        output = transformer.run(params, tokens_B[:, None], positions_B[:, None], cache=cache)
        assert output.cache
        logits_DV = to_logits(
            {"head": transformer.output_head(params)}, pick(output.hidden[:, 0], batch.drawn_D)
        )
        draws = _sample(sampling, logits_DV, batch, pick(positions_B, batch.drawn_D))
        # A NaN logit can rank last and leave the kept-set finite; the entropy sees the whole vocabulary.
        finite = jnp.isfinite(output.hidden).all() & jnp.isfinite(draws.entropy).all()
        following_B = draws.token if steps > 1 else tokens_B
        return (output.cache.after(), following_B), (draws, output.routing[:, 0], finite)

    (cache, _), records = jax.lax.scan(step, (cache, batch.tokens_B), jnp.arange(steps))
    # Replicated, so that every process can read them.
    return cache, jax.tree.map(lambda x: constrain(x, [None] * x.ndim), records)


_copy_pages = jax.jit(Cache.copy, donate_argnums=0)


def abstract_cache(
    model: ModelConfig, sizes: Sizes, dtype: DTypeLike, mesh: Mesh | AbstractMesh, platform: str
) -> Cache:
    """The shape, dtype and sharding of the engine's cache."""
    return Cache.abstract(model, sizes.pages, sizes.page_size, dtype, mesh, platform, sizes.cells)


def trace(
    model: ModelConfig, sampling: SamplingConfig, sizes: Sizes, params: Params, cache: Cache
) -> dict[str, jax.stages.Traced]:
    """The largest programs that a `Decoder` runs, for abstract arrays, under the current mesh."""
    shapes = {"decode": (sizes.slots, sizes.steps), "prefill": (sizes.widths[-1], 1)}
    return {
        name: _step.trace(model, sampling, width, steps, params, cache, _pack([], sizes, width))
        for name, (width, steps) in shapes.items()
    }


class Decoder:
    """Weights and a KV cache on a mesh. Only one method may run at a time.

    Each waits for the device: dozens of queued programs with collectives can deadlock XLA's CPU runtime.
    """

    def __init__(
        self,
        model: ModelConfig,
        sampling: SamplingConfig,
        sizes: Sizes,
        dtype: DTypeLike,
        mesh: Mesh,
        serving: bool,
    ) -> None:
        self._serving = serving
        self._model, self._sampling, self._sizes, self._mesh = model, sampling, sizes, mesh
        self.weights = DeviceWeights(model, dtype, mesh)
        self._layout = abstract_cache(model, sizes, dtype, mesh, mesh.devices.flat[0].platform)
        self._cache = self._layout.zeros()

    def clear(self) -> None:
        """Empties the cache. A failed step may have consumed it, or left NaNs that no mask hides."""
        for array in jax.tree.leaves(self._cache):
            array.delete()
        self._cache = self._layout.zeros()

    def warm_up(self) -> None:
        """Compiles every program, on padding, which changes nothing."""
        for width in self._sizes.widths:
            for steps in {1, self._sizes.steps} if width <= self._sizes.slots else {1}:
                self._feed([], width, steps)
        self._copy([])

    def run(self, parts: Sequence[Pass]) -> list[Result] | None:
        """Takes each shard's part of a pass. Returns their results, or None if anything was not finite."""
        sizes = self._sizes
        width = sizes.width_for(max(sum(len(run.tokens) for run in part.runs) for part in parts))
        copies = max(len(part.copies) for part in parts)
        only_decodes = all(len(run.tokens) == run.draws == 1 for part in parts for run in part.runs)
        draws, routing, finite = self._feed(parts, width, sizes.steps if only_decodes and not copies else 1)
        for first in range(0, copies, _COPIES):
            self._copy([part.copies[first : first + _COPIES] for part in parts])
        if not finite.all():
            return None
        by_shard = zip(*(np.split(x, sizes.shards, 1) for x in (routing, *draws)), strict=True)
        return [Result(Draw(*own), experts) for experts, *own in by_shard]

    def _feed(self, parts: Sequence[Pass], width: int, steps: int) -> tuple[Draw, np.ndarray, np.ndarray]:
        batch = _pack(parts, self._sizes, width, self._serving)
        with jax.set_mesh(self._mesh):
            self._cache, records = _step(
                self._model, self._sampling, width, steps, self.weights.params, self._cache, batch
            )
        return jax.device_get(records)

    def _copy(self, copies: Sequence[Sequence[tuple[int, int]]]) -> None:
        pairs = np.full((self._sizes.shards, _COPIES, 2), (0, self._sizes.pages), np.int32)
        for shard, own in enumerate(copies):
            pairs[shard, : len(own)] = np.reshape(own, (-1, 2))
        with jax.set_mesh(self._mesh):
            self._cache = jax.block_until_ready(_copy_pages(self._cache, *pairs.reshape(-1, 2).T))
