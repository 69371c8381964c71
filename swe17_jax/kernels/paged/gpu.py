"""Paged attention on a GPU.

JAX's kernel decodes: it takes one token of each context, and splits a long context over many processors. No
library has a kernel for runs of several tokens or for latent attention, so those go to the one here. That
works on tiles of rows, where a row is one query head of one token. In shapes, M is the tiles.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

from swe17_jax.kernels.paged.base import Kernel, Pages, Runs

_SPLITS = 16  # the most parts of a context that are decoded in parallel


class _Tiles(NamedTuple):
    run_M: jax.Array
    first_M: jax.Array  # its first row
    size_M: jax.Array  # its number of rows; 0 if it is not used
    shift_M: jax.Array  # a token's position minus its index


class _Reads(NamedTuple):
    table_RN: jax.Array
    tiles: _Tiles
    tiled_T: jax.Array  # whether a tile has the token
    run_T: jax.Array
    decoded_T: jax.Array  # whether JAX's kernel has it
    token_R: jax.Array
    lengths_R: jax.Array  # 0 for a run that JAX's kernel skips


@dataclasses.dataclass(frozen=True)
class GpuKernel(Kernel):
    """Triton kernels. The sizes of a page, a key and a value must be powers of two, and at least 16."""

    interpret: bool = False  # run on a CPU, for tests

    @property
    def _block(self) -> int:
        """The rows of a tile, and the most positions that it reads at once. Its sums must fit registers."""
        return 64 if self.value_size <= 128 else 32

    def prepare(self, runs: Runs, tokens: int) -> _Reads:
        """Shares out the runs between the two kernels, and cuts those of ours into tiles."""
        decoded_R = (runs.sizes_R == 1) & (not self.latent)
        rows_R = jnp.where(decoded_R, 0, runs.sizes_R * self.group)
        counts_R = -(-rows_R // self._block)
        ends_R = jnp.cumsum(counts_R)
        index_M = jnp.arange(tokens * self.group // self._block + len(rows_R))
        run_M = jnp.sum(ends_R[:-1] <= index_M[:, None], -1)
        before_M = (index_M - (ends_R - counts_R)[run_M]) * self._block
        size_M = jnp.clip(rows_R[run_M] - before_M, 0, self._block)
        first_M = jnp.where(size_M > 0, runs.starts_R[run_M] * self.group + before_M, 0)
        shift_M = (runs.lengths_R - runs.sizes_R - runs.starts_R)[run_M]
        run_T, position_T = runs.locate(tokens)
        return _Reads(
            table_RN=runs.table_RN,
            tiles=_Tiles(run_M, first_M, size_M, shift_M),
            tiled_T=(position_T >= 0) & ~decoded_R[run_T],
            run_T=run_T,
            decoded_T=(position_T >= 0) & decoded_R[run_T],
            token_R=jnp.minimum(runs.starts_R, tokens - 1),
            lengths_R=jnp.where(decoded_R, runs.lengths_R, 0),
        )

    def attend(self, pages: Pages, first: jax.Array, reads: _Reads, *queries_THGC: jax.Array) -> jax.Array:
        """Calls both kernels, and takes each token's result from its own."""
        queries = [q.astype(pages[0].dtype) for q in queries_THGC]
        table_RN = first + reads.table_RN
        tiled_THGC = self._by_tiles(pages, table_RN, reads.tiles, queries)
        mixed_THGC = jnp.where(reads.tiled_T[:, None, None, None], tiled_THGC, 0)
        if self.latent:
            return mixed_THGC
        decoded_RHGC = self._decode(pages, table_RN, reads.lengths_R, queries[0][reads.token_R])
        return jnp.where(reads.decoded_T[:, None, None, None], decoded_RHGC[reads.run_T], mixed_THGC)

    def _decode(
        self, pages: Pages, table_RN: jax.Array, lengths_R: jax.Array, q_RHGC: jax.Array
    ) -> jax.Array:
        # The kernel wants heads before pages. So it is told of one head, and each of ours is a context to it.
        columns = pl.next_power_of_2(table_RN.shape[1])
        table_RN = jnp.pad(table_RN, [(0, 0), (0, columns - table_RN.shape[1])])
        table_RHN = table_RN[:, None] * self.heads + jnp.arange(self.heads)[:, None]
        keys, values = (x.reshape(1, -1, *x.shape[2:]) for x in pages)
        mixed = paged_attention(
            q_RHGC.reshape(-1, self.group, self.key_size),
            keys,
            values,
            table_RHN.reshape(-1, columns),
            jnp.repeat(lengths_R, self.heads),
            pages_per_compute_block=1,
            k_splits=min(_SPLITS, columns),
            num_warps=4,
            interpret=self.interpret,
        )
        return mixed.reshape(q_RHGC.shape)

    def _by_tiles(
        self, pages: Pages, table_RN: jax.Array, tiles: _Tiles, queries_THGC: list[jax.Array]
    ) -> jax.Array:
        tokens = len(queries_THGC[0])
        rows = tokens * self.group

        def by_row(q_THGC: jax.Array) -> jax.Array:
            """The padding lets the last tile load a whole block."""
            return jnp.pad(
                q_THGC.swapaxes(0, 1).reshape(self.heads, rows, -1), [(0, 0), (0, self._block), (0, 0)]
            )

        mixed = pl.pallas_call(
            functools.partial(_attend_tile, group=self.group, block=self._block),
            grid=(len(tiles.run_M), self.heads),
            out_shape=jax.ShapeDtypeStruct((self.heads, rows + self._block, self.value_size), pages[1].dtype),
            compiler_params=triton.CompilerParams(num_warps=8 if self.latent else 4, num_stages=2),
            interpret=self.interpret,
            name="paged_attention_by_tiles",
        )(tiles, table_RN, [by_row(q) for q in queries_THGC], pages)
        return mixed[:, :rows].reshape(self.heads, tokens, self.group, -1).swapaxes(0, 1)


def _attend_tile(
    tiles: Any, table: Any, queries: Any, pages: Any, out: Any, *, group: int, block: int
) -> None:
    """Flash attention for one tile and one key-value head. The arguments are references to whole arrays."""
    head, page_size = pl.program_id(1), pages[0].shape[2]
    run, first, size, shift = (x[pl.program_id(0)] for x in tiles)
    rows, step = pl.ds(first, block), min(block, page_size)
    own = [q[head, rows, :] for q in queries]
    positions = shift + jax.lax.div(first + jnp.arange(block), group)

    def visit(number: jax.Array, softmax: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, mixed = softmax
        start = number * step
        page, offset = table[run, jax.lax.div(start, page_size)], jax.lax.rem(start, page_size)
        read = [x[page, head, pl.ds(offset, step), :] for x in pages]
        scores = sum(_dot(q, x.T) for q, x in zip(own, read, strict=False))
        scores = jnp.where(start + jnp.arange(step)[None, :] <= positions[:, None], scores, -1e30)
        higher = jnp.maximum(peak, scores.max(-1))
        weights, decay = jnp.exp(scores - higher[:, None]), jnp.exp(peak - higher)
        mixed = mixed * decay[:, None] + _dot(weights.astype(read[1].dtype), read[1])
        return higher, total * decay + weights.sum(-1), mixed

    @pl.when(size > 0)
    def _() -> None:
        last = shift + jax.lax.div(first + size - 1, group)
        empty = jnp.full(block, -1e30, jnp.float32), jnp.zeros(block), jnp.zeros((block, out.shape[-1]))
        _, total, mixed = jax.lax.fori_loop(0, jax.lax.div(last, step) + 1, visit, empty)
        result = (mixed / total[:, None]).astype(out.dtype)
        triton.store(out.at[head, rows, :], result, mask=(jnp.arange(block) < size)[:, None])


def _dot(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.dot(x, y, preferred_element_type=jnp.float32)
