"""Flash attention with a tree's mask for a GPU, in Pallas on Triton.

A program owns one block of queries, or of keys, and loops over a list of the other side's visible blocks:
first those that need no mask, and then the rest. In a kernel's shapes, Q is a block's queries and K its keys.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from swe17_jax.kernels.flash_attention import LOWEST, Inputs, product, visible_blocks

Ref = Any

_LOG2_E = math.log2(math.e)
_NARROWEST = 16  # of the matrices that Triton multiplies


class Tile(NamedTuple):
    """The size of a kernel's programs."""

    own: int  # tokens that a program owns
    step: int  # tokens of the other side that it reads at a time
    warps: int
    stages: int  # how many steps' loads are in flight


def _exp(x: jax.Array, offset: jax.Array) -> jax.Array:
    """exp(x − offset), as one fused multiply-add and the hardware's own base-2 exponential."""
    return jnp.exp2(x * _LOG2_E - offset * _LOG2_E)


def _pieces(channels: int) -> list[pl.Slice]:
    """Triton's arrays have sides that are powers of two, so a head of 192 channels is read as 128 and 64."""
    sizes = [1 << bit for bit in reversed(range(channels.bit_length())) if channels >> bit & 1]
    return [pl.Slice(sum(sizes[:number]), size) for number, size in enumerate(sizes)]


def _load(ref: Ref, *index: Any) -> list[jax.Array]:
    return [ref[*index, piece] for piece in _pieces(ref.shape[-1])]


def _store(ref: Ref, pieces: Sequence[jax.Array]) -> None:
    for piece, value in zip(_pieces(ref.shape[-1]), pieces, strict=True):
        ref[:, piece] = value.astype(ref.dtype)


def _zeros(ref: Ref) -> list[jax.Array]:
    return [jnp.zeros((ref.shape[0], piece.size), jnp.float32) for piece in _pieces(ref.shape[-1])]


def _pairs(xs: Sequence[jax.Array], ys: Sequence[jax.Array]) -> jax.Array:
    """The dot product of every row of x with every row of y."""
    return functools.reduce(jnp.add, (product(x, y, transpose=True) for x, y in zip(xs, ys, strict=True)))


def _add_products(sums: Sequence[jax.Array], x: jax.Array, ys: Sequence[jax.Array]) -> list[jax.Array]:
    return [total + product(x, y) for total, y in zip(sums, ys, strict=True)]


def _index(first: jax.Array, size: int) -> jax.Array:
    return first + jnp.arange(size, dtype=jnp.int32)


def _masked(logits: jax.Array, query: jax.Array, key: jax.Array, ends: jax.Array) -> jax.Array:
    return jnp.where((key <= query) & (query < ends), logits, -jnp.inf)


def _visits(some: jax.Array, whole: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Lists each own block's visible blocks, the whole ones first. Counts the whole ones, and all."""
    order = jnp.argsort(jnp.where(whole, 0, jnp.where(some, 1, 2)).astype(jnp.int8), -1, stable=True)
    return order, jnp.stack([whole, some], -1).sum(-2, dtype=jnp.int32)


def _each_visit(visit: Callable[..., Any], carry: Any, order_ref: Ref, counts_ref: Ref, size: int) -> Any:
    """Folds `visit(carry, first token, whether to mask)` over this program's list of blocks."""

    def step(masked: bool, number: jax.Array, carry: Any) -> Any:
        return visit(carry, pl.multiple_of(order_ref[number] * size, size), masked)

    carry = jax.lax.fori_loop(0, counts_ref[0], functools.partial(step, False), carry)
    return jax.lax.fori_loop(counts_ref[0], counts_ref[1], functools.partial(step, True), carry)


def _query_block(number: jax.Array, count: Any) -> jax.Array:
    """Late queries see the most keys. They start first, so that no long program is left for the end."""
    return count - 1 - number


def _logits(
    tile: Tile, q: Sequence[jax.Array], k: Sequence[jax.Array], query_Q: jax.Array, first: Any, ends_ref: Ref
) -> jax.Array:
    ends_K = ends_ref[pl.ds(first, tile.step)]
    return _masked(_pairs(q, k), query_Q[:, None], _index(first, tile.step)[None], ends_K[None])


def _forward_kernel(tile: Tile, order_ref: Ref, counts_ref: Ref, *refs: Ref) -> None:
    q_ref, k_ref, v_ref, ends_ref, out_ref, logsumexp_ref, peak_ref = refs
    q = _load(q_ref, slice(None))
    query_Q = _index(_query_block(pl.program_id(0), pl.num_programs(0)) * tile.own, tile.own)

    def visit(carry: tuple, first: jax.Array, masked: bool) -> tuple:
        (peak_Q, total_Q, mixed), keys = carry, pl.ds(first, tile.step)
        k = _load(k_ref, keys)
        logits_QK = _logits(tile, q, k, query_Q, first, ends_ref) if masked else _pairs(q, k)
        higher_Q = jnp.maximum(peak_Q, logits_QK.max(1))
        weights_QK, decay_Q = _exp(logits_QK, higher_Q[:, None]), jnp.exp2((peak_Q - higher_Q) * _LOG2_E)
        mixed = _add_products([x * decay_Q[:, None] for x in mixed], weights_QK, _load(v_ref, keys))
        return higher_Q, total_Q * decay_Q + weights_QK.sum(1), mixed

    start = jnp.full(tile.own, LOWEST, jnp.float32), jnp.zeros(tile.own, jnp.float32), _zeros(out_ref)
    peak_Q, total_Q, mixed = _each_visit(visit, start, order_ref, counts_ref, tile.step)
    _store(out_ref, [x / total_Q[:, None] for x in mixed])
    logsumexp_ref[...], peak_ref[...] = peak_Q + jnp.log(total_Q), peak_Q


def _queries_kernel(tile: Tile, order_ref: Ref, counts_ref: Ref, *refs: Ref) -> None:
    q_ref, k_ref, v_ref, ends_ref, do_ref, logsumexp_ref, delta_ref, dq_ref = refs
    q, do = _load(q_ref, slice(None)), _load(do_ref, slice(None))
    logsumexp_Q, delta_Q = logsumexp_ref[...], delta_ref[...]
    query_Q = _index(_query_block(pl.program_id(0), pl.num_programs(0)) * tile.own, tile.own)

    def visit(dq: list[jax.Array], first: jax.Array, masked: bool) -> list[jax.Array]:
        k, v = (_load(ref, pl.ds(first, tile.step)) for ref in (k_ref, v_ref))
        logits_QK = _logits(tile, q, k, query_Q, first, ends_ref) if masked else _pairs(q, k)
        dlogits_QK = _exp(logits_QK, logsumexp_Q[:, None]) * (_pairs(do, v) - delta_Q[:, None])
        return _add_products(dq, dlogits_QK, k)

    _store(dq_ref, _each_visit(visit, _zeros(dq_ref), order_ref, counts_ref, tile.step))


def _keys_kernel(tile: Tile, order_ref: Ref, counts_ref: Ref, *refs: Ref) -> None:
    """A program sums over all the query heads that share its key-value head."""
    q_ref, k_ref, v_ref, ends_ref, do_ref, logsumexp_ref, delta_ref, dk_ref, dv_ref = refs
    k, v, ends_K = _load(k_ref, slice(None)), _load(v_ref, slice(None)), ends_ref[...]
    key_K = _index(pl.program_id(0) * tile.own, tile.own)

    def visit(head: jax.Array, sums: tuple, first: jax.Array, masked: bool) -> tuple:
        queries = pl.ds(first, tile.step)
        q, do = _load(q_ref, queries, head), _load(do_ref, queries, head)
        logits_KQ = _pairs(k, q)
        if masked:
            logits_KQ = _masked(logits_KQ, _index(first, tile.step)[None], key_K[:, None], ends_K[:, None])
        weights_KQ = _exp(logits_KQ, logsumexp_ref[head, queries][None])
        dv = _add_products(sums[1], weights_KQ, do)
        dlogits_KQ = weights_KQ * (_pairs(v, do) - delta_ref[head, queries][None])
        return _add_products(sums[0], dlogits_KQ, q), dv

    def each_head(head: jax.Array, sums: tuple) -> tuple:
        return _each_visit(functools.partial(visit, head), sums, order_ref, counts_ref, tile.step)

    dk, dv = jax.lax.fori_loop(0, q_ref.shape[1], each_head, (_zeros(dk_ref), _zeros(dv_ref)))
    _store(dk_ref, dk)
    _store(dv_ref, dv)


@dataclasses.dataclass(frozen=True)
class GpuKernels:
    """The GPU's `flash_attention.Kernels`. With `interpret`, any device runs them, slowly."""

    large: bool = True  # the card has as much shared memory as an H100, 227 KiB for each program
    interpret: bool = False

    def tiles(self, q_BTNC: jax.Array) -> tuple[Tile, Tile]:
        """Returns the tile of the kernels that own queries, and that of the one that owns keys."""
        head_bytes = q_BTNC.shape[-1] * q_BTNC.dtype.itemsize
        if q_BTNC.dtype == jnp.float32 or head_bytes > 384:
            return Tile(32, 32, 4, 1), Tile(32, 32, 4, 1)
        if not self.large:
            return Tile(64, 32, 4, 2), Tile(64, 32, 4, 2)
        return Tile(128, 64, 8, 3), Tile(128, 64 if head_bytes <= 256 else 32, 8, 3)

    def forward(self, inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
        """See `flash_attention.Kernels`."""
        q, k, v = map(_widened, inputs[:3])
        rows, length, heads, _ = q.shape
        mixed = jax.ShapeDtypeStruct((rows, length, heads, v.shape[-1]), v.dtype)
        line = jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
        mixed_BTNC, logsumexp_BNT, peaks_BNT = self._by_queries(
            _forward_kernel, Inputs(q, k, v, inputs.ends_BS), (), (mixed, line, line)
        )
        return mixed_BTNC[..., : inputs.v_BSHC.shape[-1]], logsumexp_BNT, peaks_BNT

    def backward(
        self, inputs: Inputs, do_BTNC: jax.Array, logsumexp_BNT: jax.Array, delta_BNT: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """See `flash_attention.Kernels`."""
        q, k, v, do = map(_widened, (*inputs[:3], do_BTNC))
        wide, extra = Inputs(q, k, v, inputs.ends_BS), (do, logsumexp_BNT, delta_BNT)
        (dq,) = self._by_queries(_queries_kernel, wide, extra, (q,))
        dk, dv = self._by_keys(wide, extra)
        key_size, value_size = inputs.k_BSHC.shape[-1], inputs.v_BSHC.shape[-1]
        return dq[..., :key_size], dk[..., :key_size], dv[..., :value_size]

    def _by_queries(
        self, kernel: Callable[..., None], inputs: Inputs, extra: Sequence[Any], outputs: Sequence[Any]
    ) -> Sequence[jax.Array]:
        """Runs a program for each block of queries i, query head n and row b."""
        q, k, v, ends = inputs
        (rows, length, heads, _), tile = q.shape, self.tiles(q)[0]
        blocks, group = length // tile.own, heads // k.shape[2]
        visits = _visits(*visible_blocks(ends, tile.own, tile.step))

        def own(x: Any) -> pl.BlockSpec:
            if x.ndim == 3:
                return pl.BlockSpec((None, None, tile.own), lambda i, n, b: (b, n, _query_block(i, blocks)))
            shape = (None, tile.own, None, x.shape[-1])
            return pl.BlockSpec(shape, lambda i, n, b: (b, _query_block(i, blocks), n, 0))

        def listed(x: jax.Array) -> pl.BlockSpec:
            return pl.BlockSpec((None, None, x.shape[-1]), lambda i, n, b: (b, _query_block(i, blocks), 0))

        def whole(x: jax.Array) -> pl.BlockSpec:
            shape = (None, length, None, x.shape[-1])
            return pl.BlockSpec(shape, lambda i, n, b: (b, 0, jax.lax.div(n, group), 0))

        row = pl.BlockSpec((None, length), lambda i, n, b: (b, 0))
        specs = [*map(listed, visits), own(q), whole(k), whole(v), row, *map(own, extra)]
        call = self._call(kernel, tile, (blocks, heads, rows), specs, outputs, list(map(own, outputs)))
        return call(*visits, *inputs, *extra)

    def _by_keys(self, inputs: Inputs, extra: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Runs a program for each block of keys j, key-value head h and row b."""
        q, k, v, ends = inputs
        (rows, length, heads, _), tile = k.shape, self.tiles(q)[1]
        group = q.shape[2] // heads
        visits = _visits(*(x.swapaxes(1, 2) for x in visible_blocks(ends, tile.step, tile.own)))

        def own(x: jax.Array) -> pl.BlockSpec:
            return pl.BlockSpec((None, tile.own, None, x.shape[-1]), lambda j, h, b: (b, j, h, 0))

        def listed(x: jax.Array) -> pl.BlockSpec:
            return pl.BlockSpec((None, None, x.shape[-1]), lambda j, h, b: (b, j, 0))

        def whole(x: jax.Array) -> pl.BlockSpec:
            if x.ndim == 3:
                return pl.BlockSpec((None, group, length), lambda j, h, b: (b, h, 0))
            return pl.BlockSpec((None, length, group, x.shape[-1]), lambda j, h, b: (b, 0, h, 0))

        own_ends = pl.BlockSpec((None, tile.own), lambda j, h, b: (b, j))
        specs = [*map(listed, visits), whole(q), own(k), own(v), own_ends, *map(whole, extra)]
        call = self._call(
            _keys_kernel, tile, (length // tile.own, heads, rows), specs, (k, v), [own(k), own(v)]
        )
        return call(*visits, *inputs, *extra)

    def _call(
        self,
        kernel: Callable[..., None],
        tile: Tile,
        grid: tuple[int, ...],
        in_specs: Sequence[pl.BlockSpec],
        outputs: Sequence[Any],
        out_specs: Sequence[pl.BlockSpec],
    ) -> Callable[..., Sequence[jax.Array]]:
        return pl.pallas_call(
            functools.partial(kernel, tile),
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
            grid=grid,
            in_specs=in_specs,
            out_specs=out_specs,
            compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
            interpret=self.interpret,
            name=f"flash_attention{kernel.__name__}",
        )


def _widened(x: jax.Array) -> jax.Array:
    """Adds channels of zeros, if a head's would leave a piece too narrow to multiply."""
    return jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, -x.shape[-1] % _NARROWEST)])
