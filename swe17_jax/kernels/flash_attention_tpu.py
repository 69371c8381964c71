"""Flash attention with a tree's mask for a TPU, in Pallas.

A kernel's grid runs over a list of the mask's visible blocks, so a hidden block costs nothing. The blocks
that add to one result are consecutive in the list, and that result stays in vector memory meanwhile.
In a kernel's shapes, Q is a block's queries and K its keys.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from swe17_jax.kernels.flash_attention import LOWEST, Inputs, product, visible_blocks

Ref = Any


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Reads the list of visible blocks. An entry is a flat index into [rows, outer blocks, inner blocks]."""

    block: int  # tokens on a side
    blocks: int  # in a row

    def visits(self, visible: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the list, padded to the size of a causal mask's, and how long it really is."""
        most = len(visible) * self.blocks * (self.blocks + 1) // 2
        return jnp.argsort(~visible.ravel(), stable=True)[:most], visible.sum(dtype=jnp.int32)

    def place(self, entry: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns an entry's row, outer block and inner block."""
        run, inner = jax.lax.div(entry, self.blocks), jax.lax.rem(entry, self.blocks)
        return jax.lax.div(run, self.blocks), jax.lax.rem(run, self.blocks), inner

    def edges(self, visits_ref: Ref) -> tuple[jax.Array, jax.Array]:
        """Returns whether this program is its outer block's first, and whether it is the last."""
        step, final = pl.program_id(1), pl.num_programs(1) - 1
        before, own, after = (
            jax.lax.div(visits_ref[at], self.blocks)
            for at in (jnp.maximum(step - 1, 0), step, jnp.minimum(step + 1, final))
        )
        return (step == 0) | (before != own), (step == final) | (after != own)

    def masked(self, logits: jax.Array, visits_ref: Ref, ends: jax.Array, query_axis: int) -> jax.Array:
        """Hides the logits that the mask does. The outer block is along the first axis."""
        _, *starts = self.place(visits_ref[pl.program_id(1)])
        index = [
            start * self.block + jax.lax.broadcasted_iota(jnp.int32, logits.shape, axis)
            for axis, start in enumerate(starts)
        ]
        query, key = index[query_axis], index[1 - query_axis]
        return jnp.where((key <= query) & (query < jnp.broadcast_to(ends, logits.shape)), logits, -jnp.inf)

    def spec(self, array: Any, outer: bool, head: Callable[..., Any], axis: int = 2) -> pl.BlockSpec:
        """Gives a program the outer or the inner block of an array [B, heads, ...], cut along `axis`.

        `head` picks the head from the grid's indices other than the step.
        """

        def index(first: jax.Array, step: jax.Array, *rest: Any) -> tuple:
            *others, visits_ref = rest
            row, outer_block, inner_block = self.place(visits_ref[step])
            block = outer_block if outer else inner_block
            return row, head(first, *others), *((block, 0) if axis == 2 else (0, block))

        shape = (self.block, array.shape[3]) if axis == 2 else (array.shape[2], self.block)
        return pl.BlockSpec((None, None, *shape), index)


def _forward_kernel(grid: _Grid, visits_ref: Ref, *refs: Ref) -> None:
    q_ref, k_ref, v_ref, ends_ref, out_ref, logsumexp_ref, peak_ref, total_ref, mixed_ref = refs
    first, last = grid.edges(visits_ref)

    @pl.when(first)
    def start() -> None:
        peak_ref[...] = jnp.full(peak_ref.shape, LOWEST, jnp.float32)
        total_ref[...] = jnp.zeros(total_ref.shape, jnp.float32)
        mixed_ref[...] = jnp.zeros(mixed_ref.shape, jnp.float32)

    logits_QK = grid.masked(product(q_ref[...], k_ref[...], transpose=True), visits_ref, ends_ref[...], 0)
    peak_Q1 = jnp.maximum(peak_ref[...], logits_QK.max(1, keepdims=True))
    weights_QK, decay_Q1 = jnp.exp(logits_QK - peak_Q1), jnp.exp(peak_ref[...] - peak_Q1)
    peak_ref[...] = peak_Q1
    total_ref[...] = total_ref[...] * decay_Q1 + weights_QK.sum(1, keepdims=True)
    mixed_ref[...] = mixed_ref[...] * decay_Q1 + product(weights_QK, v_ref[...])

    @pl.when(last)
    def finish() -> None:
        out_ref[...] = (mixed_ref[...] * (1 / total_ref[...])).astype(out_ref.dtype)
        logsumexp_ref[...] = peak_ref[...] + jnp.log(total_ref[...])


def _queries_kernel(grid: _Grid, visits_ref: Ref, *refs: Ref) -> None:
    q_ref, k_ref, v_ref, ends_ref, do_ref, logsumexp_ref, delta_ref, dq_ref, sum_ref = refs
    first, last = grid.edges(visits_ref)

    @pl.when(first)
    def start() -> None:
        sum_ref[...] = jnp.zeros(sum_ref.shape, jnp.float32)

    logits_QK = grid.masked(product(q_ref[...], k_ref[...], transpose=True), visits_ref, ends_ref[...], 0)
    weights_QK = jnp.exp(logits_QK - logsumexp_ref[...])
    dlogits_QK = weights_QK * (product(do_ref[...], v_ref[...], transpose=True) - delta_ref[...])
    sum_ref[...] += product(dlogits_QK, k_ref[...])

    @pl.when(last)
    def finish() -> None:
        dq_ref[...] = sum_ref[...].astype(dq_ref.dtype)


def _keys_kernel(grid: _Grid, visits_ref: Ref, *refs: Ref) -> None:
    """The grid's last axis runs over the query heads that share this key-value head."""
    q_ref, k_ref, v_ref, ends_ref, do_ref, logsumexp_ref, delta_ref, dk_ref, dv_ref, dk_sum, dv_sum = refs
    first, last = grid.edges(visits_ref)

    @pl.when(first & (pl.program_id(2) == 0))
    def start() -> None:
        dk_sum[...] = jnp.zeros(dk_sum.shape, jnp.float32)
        dv_sum[...] = jnp.zeros(dv_sum.shape, jnp.float32)

    logits_KQ = grid.masked(product(k_ref[...], q_ref[...], transpose=True), visits_ref, ends_ref[...], 1)
    weights_KQ = jnp.exp(logits_KQ - logsumexp_ref[...])
    dlogits_KQ = weights_KQ * (product(v_ref[...], do_ref[...], transpose=True) - delta_ref[...])
    dk_sum[...] += product(dlogits_KQ, q_ref[...])
    dv_sum[...] += product(weights_KQ, do_ref[...])

    @pl.when(last & (pl.program_id(2) == pl.num_programs(2) - 1))
    def finish() -> None:
        dk_ref[...] = dk_sum[...].astype(dk_ref.dtype)
        dv_ref[...] = dv_sum[...].astype(dv_ref.dtype)


@dataclasses.dataclass(frozen=True)
class TpuKernels:
    """The TPU's `flash_attention.Kernels`. With `interpret`, any device runs them, slowly."""

    block: int = 512  # tokens on a block's side, or the largest part of that which divides the row
    interpret: Any = False  # as `pallas_call` takes it

    def forward(self, inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
        """See `flash_attention.Kernels`."""
        grid, visible = self._grid(inputs.ends_BS)
        q, k, v = (x.swapaxes(1, 2) for x in inputs[:3])
        mixed = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), v.dtype)
        column = jax.ShapeDtypeStruct((*q.shape[:3], 1), jnp.float32)
        mixed_BNTC, logsumexp_BNT1, peaks_BNT1 = self._call(
            _forward_kernel,
            grid,
            visible,
            heads=(q.shape[1],),
            inputs=_by_queries(grid, q, k, v, inputs.ends_BS),
            outputs=[(x, grid.spec(x, True, _same_head)) for x in (mixed, column, column)],
            sums=(1, v.shape[3]),
        )
        return mixed_BNTC.swapaxes(1, 2), logsumexp_BNT1[..., 0], peaks_BNT1[..., 0]

    def backward(
        self, inputs: Inputs, do_BTNC: jax.Array, logsumexp_BNT: jax.Array, delta_BNT: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """See `flash_attention.Kernels`."""
        grid, visible = self._grid(inputs.ends_BS)
        q, k, v, do = (x.swapaxes(1, 2) for x in (*inputs[:3], do_BTNC))
        columns = do, logsumexp_BNT[..., None], delta_BNT[..., None]
        (dq,) = self._call(
            _queries_kernel,
            grid,
            visible,
            heads=(q.shape[1],),
            inputs=_by_queries(grid, q, k, v, inputs.ends_BS)
            + [(x, grid.spec(x, True, _same_head)) for x in columns],
            outputs=[(q, grid.spec(q, True, _same_head))],
            sums=(q.shape[3],),
        )
        group = q.shape[1] // k.shape[1]

        def query_head(head: jax.Array, member: jax.Array) -> jax.Array:
            return head * group + member

        keys = [(x, grid.spec(x, True, _same_head)) for x in (k, v)]
        ends, lines = inputs.ends_BS[:, None, :, None], (logsumexp_BNT[:, :, None], delta_BNT[:, :, None])
        dk, dv = self._call(
            _keys_kernel,
            grid,
            visible.swapaxes(1, 2),
            heads=(k.shape[1], group),
            inputs=[
                (q, grid.spec(q, False, query_head)),
                *keys,
                (ends, grid.spec(ends, True, _only_head)),
                (do, grid.spec(do, False, query_head)),
                *((x, grid.spec(x, False, query_head, axis=3)) for x in lines),
            ],
            outputs=keys,
            sums=(k.shape[3], v.shape[3]),
        )
        return dq.swapaxes(1, 2), dk.swapaxes(1, 2), dv.swapaxes(1, 2)

    def _grid(self, ends_BS: jax.Array) -> tuple[_Grid, jax.Array]:
        length = ends_BS.shape[1]
        block = math.gcd(length, self.block)
        return _Grid(block, length // block), visible_blocks(ends_BS, block, block)[0]

    def _call(
        self,
        kernel: Callable[..., None],
        grid: _Grid,
        visible: jax.Array,
        heads: tuple[int, ...],
        inputs: Sequence[tuple[jax.Array, pl.BlockSpec]],
        outputs: Sequence[tuple[Any, pl.BlockSpec]],
        sums: Sequence[int],
    ) -> Sequence[jax.Array]:
        """Runs a kernel over the visible blocks. `sums` are the widths of its float32 accumulators."""
        visits, count = grid.visits(visible)
        axes: Any = (heads[0], count, *heads[1:])
        semantics: Any = ("parallel", *["arbitrary"] * len(heads))
        return pl.pallas_call(
            functools.partial(kernel, grid),
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in outputs],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=axes,
                in_specs=[spec for _, spec in inputs],
                out_specs=[spec for _, spec in outputs],
                scratch_shapes=[pltpu.VMEM((grid.block, width), jnp.float32) for width in sums],
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
            interpret=self.interpret,
            name=f"flash_attention{kernel.__name__}",
        )(visits, *(x for x, _ in inputs))


def _same_head(head: jax.Array, *_: jax.Array) -> jax.Array:
    return head


def _only_head(*_: jax.Array) -> int:
    return 0


def _by_queries(
    grid: _Grid, q_BNTC: jax.Array, k_BHSC: jax.Array, v_BHSC: jax.Array, ends_BS: jax.Array
) -> list[tuple[jax.Array, pl.BlockSpec]]:
    """The inputs of a kernel whose outer blocks are queries."""
    group, ends = q_BNTC.shape[1] // k_BHSC.shape[1], ends_BS[:, None, None]
    return [
        (q_BNTC, grid.spec(q_BNTC, True, _same_head)),
        *((x, grid.spec(x, False, lambda head: jax.lax.div(head, group))) for x in (k_BHSC, v_BHSC)),
        (ends, grid.spec(ends, False, _only_head, axis=3)),
    ]
