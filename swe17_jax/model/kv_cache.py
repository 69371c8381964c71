"""The paged KV cache, and how it lies on a mesh.

The devices along the batch axes are shards. Each shard has pages of its own, and attends for its own share of
a pass's tokens, so no attention is repeated on the devices that share out the experts. Within a shard, the
tensor axis splits the heads.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from swe17_jax.distributed.sharding import RULES, on_each_device, spec, ways
from swe17_jax.kernels.delta_rule import Carried, Inputs, continue_runs
from swe17_jax.kernels.paged_attention import Kernel, Pages, Runs, kernel_for
from swe17_jax.model.config import ModelConfig, Recurrent

BY_SHARD = PartitionSpec(RULES["batch"])  # for arrays that hold each shard's entries in turn


class Cells(NamedTuple):
    """Where each run of a pass has its recurrent state. -1 reads a state of zeros, and writes nothing."""

    sources_R: Any
    targets_R: Any
    guessed_R: Any  # how many of its last tokens the state must not take in; None if there are never any


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["pages", "writes", "reads", "states", "cells"],
    meta_fields=["kernel", "split"],
)
@dataclasses.dataclass(frozen=True)
class Cache:
    """Keys and values in pages, and any recurrent states in cells. `during` readies it for a pass.

    A pass gives the model one token in each row. With latent attention there is one head: its key is the
    rotated channels that all query heads share, and its value is the latent vector.
    """

    pages: Any  # the kernel's arrays, each [layers, shards × pages, ...]
    kernel: Kernel
    split: tuple[Any, Any]  # the mesh axes that split the key-value heads, and the query heads of each
    writes: Any = None  # during a pass: each token's page, or -1, and its offset there
    reads: Any = None  # during a pass: what the kernel prepared
    states: Any = None  # of any recurrent layers: a `Carried` of arrays [layers, shards × cells, ...]
    cells: Any = None  # during a pass: the runs' sizes, and their `Cells`

    @classmethod
    def abstract(
        cls,
        config: ModelConfig,
        pages: int,
        page_size: int,
        dtype: DTypeLike,
        mesh: Mesh | AbstractMesh,
        platform: str,
        cells: int = 0,
    ) -> "Cache":
        """Describes a cache of `pages` pages and `cells` states in each shard, without allocating it."""
        heads, sizes = config.kv_heads, (config.head_size, config.head_size)
        if config.latent:
            heads, sizes = 1, (config.latent.rope_size, config.latent.rank)
        group, parts = config.heads // heads, ways(mesh, "heads")
        split: tuple[Any, Any] = (None, None)
        if heads % parts == 0:
            heads, split = heads // parts, (RULES["heads"], None)
        elif group % parts == 0:  # each device holds every key-value head
            group, split = group // parts, (None, RULES["heads"])
        kind = kernel_for(platform, dtype, page_size, *sizes)
        cache = cls((), kind(page_size, heads, group, *sizes, latent=bool(config.latent)), split)

        def describe(page: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            shape = [len(config.attention_layers), ways(mesh, "batch") * pages, *page]
            shape[2 + kind.head_axis] *= parts if split[0] else 1
            return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, cache._place))

        states = _abstract_states(config.recurrent, cells, dtype, mesh) if config.recurrent else None
        return dataclasses.replace(
            cache, pages=tuple(map(describe, cache.kernel.page_shapes())), states=states
        )

    def zeros(self) -> "Cache":
        """Allocates an empty cache with this one's shapes and layout."""
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self)

    def during(self, runs: Runs, tokens: int, cells: Cells | None = None) -> tuple["Cache", jax.Array]:
        """Returns the cache for a pass of `tokens` in each shard, and each token's position, or -1."""

        def local(runs: Runs) -> Any:
            run_T, position_T = runs.locate(tokens)
            column_T, offset_T = divmod(position_T, self.kernel.page_size)
            page_T = jnp.where(position_T >= 0, runs.table_RN[run_T, column_T], -1)
            return (page_T, offset_T), self.kernel.prepare(runs, tokens), position_T

        writes, reads, position_B = on_each_device(local, BY_SHARD, BY_SHARD)(runs)
        return dataclasses.replace(self, writes=writes, reads=reads, cells=(runs.sizes_R, cells)), position_B

    def after(self) -> "Cache":
        """Returns the cache without what belonged to the pass."""
        return dataclasses.replace(self, writes=None, reads=None, cells=None)

    def write(self, layer: jax.Array, k_B1HC: jax.Array, v_B1HC: jax.Array) -> "Cache":
        """Stores one layer's keys and values for the tokens of the pass."""

        def local(pages: Pages, layer: jax.Array, writes: Any, new: Any) -> Pages:
            (layers, count), (page_T, offset_T) = pages[0].shape[:2], writes
            page_T = jnp.where(page_T >= 0, layer * count + page_T, layers * count)
            written = self.kernel.write(_flat(pages), page_T, offset_T, *new)
            return tuple(x.reshape(layers, count, *x.shape[1:]) for x in written)

        specs = self._place, PartitionSpec(), BY_SHARD, PartitionSpec(*BY_SHARD, self.split[0])
        new = k_B1HC[:, 0], v_B1HC[:, 0]
        pages = on_each_device(local, specs, self._place)(self.pages, layer, self.writes, new)
        return dataclasses.replace(self, pages=pages)

    def attend(self, layer: jax.Array, *queries_B1HGC: jax.Array) -> jax.Array:
        """Mixes one layer's values for each token of the pass, whose own must have been written.

        Latent attention passes second queries, whose products with the values are added to the logits.
        """

        def local(pages: Pages, layer: jax.Array, reads: Any, queries: Any) -> jax.Array:
            return self.kernel.attend(_flat(pages), layer * pages[0].shape[1], reads, *queries)

        by_head = PartitionSpec(*BY_SHARD, *self.split)
        specs = self._place, PartitionSpec(), BY_SHARD, by_head
        queries = [q[:, 0] for q in queries_B1HGC]
        return on_each_device(local, specs, by_head)(self.pages, layer, self.reads, queries)[:, None]

    def recur(self, layer: jax.Array, inputs: Inputs, taps_HXW: jax.Array) -> tuple[jax.Array, "Cache"]:
        """Passes one recurrent layer's states through the tokens, whose `inputs` are [B, 1, ...]."""

        def local(states: Any, layer: jax.Array, runs: Any, inputs: Inputs, taps_HXW: jax.Array) -> Any:
            (sizes_R, cells), (layers, count) = runs, states[0].shape[:2]
            source_R, target_R = (jnp.where(x >= 0, layer * count + x, layers * count) for x in cells[:2])
            read = [x.at[source_R].get(mode="fill", fill_value=0) for x in _flat(states)]
            before = Carried(*jax.lax.optimization_barrier(read))  # as in `copy`
            outputs, after = continue_runs(inputs, taps_HXW, before, sizes_R, cells.guessed_R)
            written = (
                x.at[target_R].set(new, mode="drop") for x, new in zip(_flat(states), after, strict=True)
            )
            return outputs, Carried(*(x.reshape(layers, count, *x.shape[1:]) for x in written))

        by_head = spec(("heads",), taps_HXW.shape[:1])
        place, by_token = PartitionSpec(None, *BY_SHARD, *by_head), PartitionSpec(*BY_SHARD, *by_head)
        specs = place, PartitionSpec(), BY_SHARD, by_token, by_head
        own = Inputs(*(x[:, 0] for x in inputs))
        outputs, states = on_each_device(local, specs, (by_token, place))(
            self.states, layer, self.cells, own, taps_HXW
        )
        return outputs[:, None], dataclasses.replace(self, states=states)

    def copy(self, source_B: jax.Array, target_B: jax.Array) -> "Cache":
        """Copies pages within each shard, in every layer. A target past the last page is skipped."""

        def local(pages: Pages, source_B: jax.Array, target_B: jax.Array) -> Pages:
            def one(x: jax.Array) -> jax.Array:
                # If XLA fused the reading into the writing, it would first copy the whole cache.
                return x.at[:, target_B].set(jax.lax.optimization_barrier(x[:, source_B]), mode="drop")

            return tuple(map(one, pages))

        copy = on_each_device(local, (self._place, BY_SHARD, BY_SHARD), self._place)
        return dataclasses.replace(self, pages=copy(self.pages, source_B, target_B))

    @property
    def _place(self) -> PartitionSpec:
        return PartitionSpec(None, *BY_SHARD, *[None] * self.kernel.head_axis, self.split[0])


def _abstract_states(sizes: Recurrent, cells: int, dtype: DTypeLike, mesh: Mesh | AbstractMesh) -> Any:
    heads, group = sizes.key_heads, sizes.value_heads // sizes.key_heads
    place = NamedSharding(mesh, PartitionSpec(None, *BY_SHARD, *spec(("heads",), (heads,), mesh)))
    outer = len(sizes.layers), ways(mesh, "batch") * cells, heads
    recent = *outer, sizes.taps - 1, 2 * sizes.key_size + group * sizes.value_size
    state = *outer, group, sizes.key_size, sizes.value_size
    described: Any = (
        jax.ShapeDtypeStruct(shape, kind, sharding=place)
        for shape, kind in ((recent, dtype), (state, jnp.float32))
    )
    return Carried(*described)


def _flat(pages: Pages) -> Pages:
    """Numbers the pages of all layers in one series. Slicing out a layer's would copy them."""
    return tuple(x.reshape(math.prod(x.shape[:2]), *x.shape[2:]) for x in pages)
