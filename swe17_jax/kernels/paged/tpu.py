"""Paged attention on a TPU: JAX's ragged kernel, which takes decoding and prefill in one call."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from swe17_jax.kernels.paged.base import Kernel, Pages, Runs

_LANES = 128
# A block's sizes. They keep the kernel's buffers within the 16 MiB of vector memory that it has by default.
_POSITIONS, _QUERY_ROWS = 512, 512


class _Reads(NamedTuple):
    real_T: jax.Array
    lengths_R: jax.Array
    table_RN: jax.Array
    bounds: jax.Array  # [R + 1]: where each run begins
    runs: jax.Array  # [1]


@dataclasses.dataclass(frozen=True)
class TpuKernel(Kernel):
    """Holds each head's key beside its value, in one array.

    The kernel wants keys and values of one size, a multiple of 128, and 1, 2, 4 or a multiple of 8 heads.
    Others are padded. A latent vector is stored twice: at the end of the key, and as the value.
    """

    head_axis: ClassVar[int] = 1

    @property
    def _padded_heads(self) -> int:
        return next((count for count in (1, 2, 4) if count >= self.heads), self.heads + -self.heads % 8)

    @property
    def _channels(self) -> int:
        size = self.key_size + self.value_size if self.latent else max(self.key_size, self.value_size)
        return size + -size % _LANES

    def _pad(self, x_TH: jax.Array) -> jax.Array:
        heads, channels = (0, self._padded_heads - self.heads), (0, self._channels - x_TH.shape[-1])
        return jnp.pad(x_TH, [(0, 0), heads, *[(0, 0)] * (x_TH.ndim - 3), channels])

    def page_shapes(self) -> list[tuple[int, ...]]:
        """Returns the shape of a page."""
        return [(self.page_size, 2 * self._padded_heads, self._channels)]

    def write(
        self, pages: Pages, page_T: jax.Array, offset_T: jax.Array, k_THC: jax.Array, v_THC: jax.Array
    ) -> Pages:
        """Stores each token's keys and values, interleaved by head."""
        if self.latent:
            k_THC = jnp.concatenate([k_THC, v_THC], -1)
        both = jnp.stack([self._pad(k_THC), self._pad(v_THC)], 2).reshape(len(page_T), -1, self._channels)
        return (pages[0].at[page_T, offset_T].set(both, mode="drop"),)

    def prepare(self, runs: Runs, tokens: int) -> _Reads:
        """Restates the runs. The kernel always starts to fetch a first one, so an empty pass is given one."""
        sizes_R, lengths_R = runs.sizes_R.at[0].max(1), runs.lengths_R.at[0].max(1)
        bounds = jnp.cumulative_sum(sizes_R, include_initial=True)
        real_T = jnp.arange(tokens) < runs.sizes_R.sum()
        return _Reads(real_T, lengths_R, runs.table_RN, bounds, jnp.sum(sizes_R > 0)[None])

    def attend(self, pages: Pages, first: jax.Array, reads: _Reads, *queries_THGC: jax.Array) -> jax.Array:
        """Calls the kernel."""
        q_THGC = self._pad(jnp.concatenate(queries_THGC, -1).astype(pages[0].dtype))
        tokens, heads = len(q_THGC), self._padded_heads * self.group
        mixed = ragged_paged_attention(
            q_THGC.reshape(tokens, heads, -1),
            pages[0],
            reads.lengths_R,
            first + reads.table_RN,
            reads.bounds,
            reads.runs,
            num_kv_pages_per_block=min(max(_POSITIONS // self.page_size, 1), reads.table_RN.shape[1]),
            num_queries_per_block=min(max(_QUERY_ROWS // heads, 8), 32, tokens),
        )
        mixed_THGC = mixed.reshape(q_THGC.shape)[:, : self.heads, :, : self.value_size]
        return jnp.where(reads.real_T[:, None, None, None], mixed_THGC, 0)
