"""Paged attention in plain JAX: the reference for the other kernels, and what a CPU runs.

The work is a list of visits. In a visit, some neighbouring tokens attend to one page that they all see. So
the cost follows the live tokens, and neighbours that share a prefix, as a group does, read it only once.
In shapes, V is the visits that are made at once, and W the tokens of one.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from swe17_jax.kernels.paged.base import Kernel, Pages, Runs

_POSITIONS = 512  # that are read at once


class _Visits(NamedTuple):
    total: jax.Array  # [1]; the rest of the list is padding, with no tokens
    rows: jax.Array  # [most, 4]: the first token, the number of tokens, the page, and its first position


class _Reads(NamedTuple):
    position_T: jax.Array
    alone: _Visits  # of one token
    together: _Visits


class _Softmax(NamedTuple):
    """A softmax that is built up page by page."""

    peak_THG: jax.Array
    total_THG: jax.Array
    mixed_THGC: jax.Array


def _visit_width(tokens: int) -> int:
    """The most tokens in a visit. A small pass holds mostly groups that decode, and a large one prompts."""
    return min(tokens, 8 if tokens <= 64 else 16)


@dataclasses.dataclass(frozen=True)
class PlainKernel(Kernel):
    """Takes any shape and dtype, on any platform."""

    @property
    def _at_once(self) -> int:
        return max(_POSITIONS // self.page_size, 1)

    def prepare(self, runs: Runs, tokens: int) -> _Reads:
        """Lists the visits."""
        run_T, position_T = runs.locate(tokens)
        start_N = self.page_size * jnp.arange(runs.table_RN.shape[1])
        page_TN = jnp.where(start_N <= position_T[:, None], runs.table_RN[run_T], -1)

        # In each column, a stretch of tokens with the same page is cut into visits.
        index_T1, width = jnp.arange(tokens)[:, None], _visit_width(tokens)
        begins_TN = page_TN != jnp.roll(page_TN, 1, 0)
        ends_TN = page_TN != jnp.roll(page_TN, -1, 0)
        before_TN = index_T1 - jax.lax.cummax(jnp.where(begins_TN, index_T1, 0))
        left_TN = jax.lax.cummin(jnp.where(ends_TN, index_T1 + 1, tokens), reverse=True) - index_T1
        size_TN = jnp.where((page_TN >= 0) & (before_TN % width == 0), jnp.minimum(left_TN, width), 0)
        rows = jnp.stack(jnp.broadcast_arrays(index_T1, size_TN, page_TN, start_N), -1).reshape(-1, 4)

        def listed(wanted: jax.Array) -> _Visits:
            most = len(rows) + self._at_once
            places = jnp.where(wanted, jnp.cumsum(wanted) - 1, most)
            return _Visits(wanted.sum()[None], jnp.zeros((most, 4), int).at[places].set(rows, mode="drop"))

        return _Reads(position_T, listed(size_TN.ravel() == 1), listed(size_TN.ravel() > 1))

    def attend(self, pages: Pages, first: jax.Array, reads: _Reads, *queries_THGC: jax.Array) -> jax.Array:
        """Makes the visits, a few at a time."""
        shape, at_once = queries_THGC[0].shape[:3], self._at_once

        def visit_all(visits: _Visits, width: int, softmax: _Softmax) -> _Softmax:
            def some(number: jax.Array, softmax: _Softmax) -> _Softmax:
                rows = jax.lax.dynamic_slice_in_dim(visits.rows, number * at_once, at_once)
                token_V, size_V, page_V, start_V = rows.T
                index_W = jnp.arange(width)
                token_VW = jnp.where(index_W < size_V[:, None], token_V[:, None] + index_W, shape[0])
                last_VW = _take(reads.position_T, token_VW) - start_V[:, None]
                read = [_take(x, first + page_V) for x in pages]
                return _visit(softmax, token_VW, last_VW, queries_THGC, read)

            return jax.lax.fori_loop(0, -(-visits.total[0] // at_once), some, softmax)

        softmax = _Softmax(jnp.full(shape, -1e30), jnp.zeros(shape), jnp.zeros((*shape, self.value_size)))
        softmax = visit_all(reads.alone, 1, softmax)
        if shape[0] > 1:
            softmax = visit_all(reads.together, _visit_width(shape[0]), softmax)
        total_THG = jnp.maximum(softmax.total_THG, 1)  # only padding has a total below 1
        return (softmax.mixed_THGC / total_THG[..., None]).astype(pages[1].dtype)


def _visit(
    softmax: _Softmax,
    token_VW: jax.Array,
    last_VW: jax.Array,
    queries_THGC: tuple[jax.Array, ...],
    read_VHSC: list[jax.Array],
) -> _Softmax:
    """Adds visits to the softmax. A token sees its page up to offset `last`. Tokens past the end pad."""
    scores_VHWGS = sum(
        _product(_take(q, token_VW).swapaxes(1, 2), x, 3)
        for q, x in zip(queries_THGC, read_VHSC, strict=False)
    )
    seen_VWS = jnp.arange(read_VHSC[0].shape[2]) <= last_VW[..., None]
    scores_VHWGS = jnp.where(seen_VWS[:, None, :, None], scores_VHWGS, -jnp.inf)
    peak_THG = softmax.peak_THG.at[token_VW].max(scores_VHWGS.max(-1).swapaxes(1, 2), mode="drop")
    weights_VHWGS = jnp.exp(scores_VHWGS - _take(peak_THG, token_VW).swapaxes(1, 2)[..., None])
    decay_THG = jnp.exp(softmax.peak_THG - peak_THG)

    def add(so_far: jax.Array, new_VHW: jax.Array) -> jax.Array:
        return so_far.at[token_VW].add(new_VHW.swapaxes(1, 2), mode="drop")

    return _Softmax(
        peak_THG,
        add(softmax.total_THG * decay_THG, weights_VHWGS.sum(-1)),
        add(softmax.mixed_THGC * decay_THG[..., None], _product(weights_VHWGS, read_VHSC[1], 2)),
    )


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take(x, index, 0, mode="clip")


def _product(x_VHWGN: jax.Array, y_VHSC: jax.Array, axis: int) -> jax.Array:
    numbers = ((4,), (axis,)), ((0, 1), (0, 1))
    return jax.lax.dot_general(x_VHWGN.astype(y_VHSC.dtype), y_VHSC, numbers, "highest", jnp.float32)
