"""The gated delta rule (Gated DeltaNet, arXiv 2412.06464), with the short convolution that feeds it.

Each value head has a state S [K, V], which every token decays, corrects and then reads:

    S ← αS,   u = β(v − Sᵀk),   S ← S + kuᵀ,   output = Sᵀq

`within_rows` does this for training, a chunk of tokens at a time. `continue_runs` does it for the engine.

In shapes, H is the key heads, G the value heads of each, C a chunk's tokens, N the chunks, R the runs, and W
the convolution's taps. X is a key head's channels: its query, its key, and its G values.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

CHUNK = 64
_FEW = 8  # a run of up to this many tokens is quicker a token at a time, beside all the others
_L2_EPS = 1e-6


class Inputs(NamedTuple):
    """What a layer's projections give, for each token."""

    x_THX: jax.Array
    log_alpha_THG: jax.Array  # float32
    beta_THG: jax.Array  # float32


class Carried(NamedTuple):
    """All that one layer remembers of each of R contexts."""

    recent_RHWX: jax.Array  # the last W - 1 inputs of the convolution
    state_RHGKV: jax.Array  # float32


class _Tokens(NamedTuple):
    q_THK: jax.Array
    k_THK: jax.Array
    v_THGV: jax.Array
    log_alpha_THG: jax.Array
    beta_THG: jax.Array


def _tokens(window: list[jax.Array], taps_HXW: jax.Array, inputs: Inputs, key_size: int) -> _Tokens:
    """Convolves, and splits the result. `window` holds each token's last W inputs, the oldest first."""
    taps_HXW, dtype = taps_HXW.astype(jnp.float32), inputs.x_THX.dtype
    x = jax.nn.silu(sum(x.astype(jnp.float32) * taps_HXW[..., i] for i, x in enumerate(window)))
    q, k, v = jnp.split(x, [key_size, 2 * key_size], -1)
    q, k = (y * jax.lax.rsqrt(jnp.sum(y * y, -1, keepdims=True) + _L2_EPS) for y in (q, k))
    v = v.reshape(*inputs.beta_THG.shape, -1)
    return _Tokens((q * key_size**-0.5).astype(dtype), k.astype(dtype), v.astype(dtype), *inputs[1:])


def _product(pattern: str, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(pattern, a, b, precision="highest", preferred_element_type=jnp.float32)


class _Chunk(NamedTuple):
    """What a chunk does to any state S: its corrections are U = own − taken·S, and S ← decay·S + keysᵀU."""

    own_HGCV: jax.Array
    taken_HGCK: jax.Array
    keys_HGCK: jax.Array
    decay_HG: jax.Array


def _decays(tokens: _Tokens) -> tuple[jax.Array, jax.Array]:
    """The log of the decay from a chunk's start to each token, and the decay from token s to each t ≥ s."""
    total_HGC = jnp.cumsum(jnp.moveaxis(tokens.log_alpha_THG, 0, -1), -1)
    between = total_HGC[..., :, None] - total_HGC[..., None, :]
    return total_HGC, jnp.exp(jnp.where(jnp.tri(total_HGC.shape[-1], dtype=bool), between, -jnp.inf))


_matmul = functools.partial(jnp.matmul, precision="highest")


@jax.custom_vjp
def _invert(lower_CC: jax.Array) -> jax.Array:
    """(I + L)⁻¹ for matrices that are strictly lower triangular, by diagonal blocks that double in size.

    `lax.linalg.triangular_solve` would do, but two of them at once can deadlock XLA's CPU runtime.
    """
    index, size = np.arange(CHUNK), 2
    apart = index[:, None] ^ index  # two indices share a block of 2ⁿ if this is below 2ⁿ
    inverse = jnp.eye(CHUNK) - lower_CC * (apart < size)
    while size < CHUNK:
        corners = lower_CC * ((size <= apart) & (apart < 2 * size))
        inverse, size = inverse - _matmul(_matmul(inverse, corners), inverse), 2 * size
    return inverse


_invert.defvjp(
    lambda lower: (_invert(lower),) * 2, lambda inverse, d: (-_matmul(_matmul(inverse.mT, d), inverse.mT),)
)


def _summarise(tokens: _Tokens) -> _Chunk:
    """Each correction depends on the earlier ones through a triangular system, which is solved once."""
    k_CHK, dtype = tokens.k_THK, tokens.k_THK.dtype
    (total_HGC, decay_HGCC), beta_HGC = _decays(tokens), jnp.moveaxis(tokens.beta_THG, 0, -1)
    overlap_HGCC = beta_HGC[..., None] * _product("thk,shk->hts", k_CHK, k_CHK, dtype)[:, None] * decay_HGCC
    mixing_HGCC = _invert(jnp.tril(overlap_HGCC, -1)) * beta_HGC[..., None, :]
    own = _product("hgts,shgv->hgtv", mixing_HGCC, tokens.v_THGV, dtype)
    taken = _product("hgts,shk->hgtk", mixing_HGCC * jnp.exp(total_HGC)[..., None, :], k_CHK, dtype)
    keys = decay_HGCC[..., -1, :, None] * k_CHK.swapaxes(0, 1)[:, None]
    return _Chunk(own.astype(dtype), taken.astype(dtype), keys.astype(dtype), jnp.exp(total_HGC[..., -1]))


def _advance(state_HGKV: jax.Array, chunk: _Chunk) -> tuple[jax.Array, jax.Array]:
    """Returns the state after a chunk, and the chunk's corrections."""
    dtype = chunk.own_HGCV.dtype
    u_HGCV = (chunk.own_HGCV - _product("hgck,hgkv->hgcv", chunk.taken_HGCK, state_HGKV, dtype)).astype(dtype)
    added = _product("hgck,hgcv->hgkv", chunk.keys_HGCK, u_HGCV, dtype)
    return chunk.decay_HG[..., None, None] * state_HGKV + added, u_HGCV


def _read(tokens: _Tokens, state_HGKV: jax.Array, u_HGCV: jax.Array) -> jax.Array:
    """A chunk's outputs [C, H, G, V], from the state before it and its corrections."""
    (total_HGC, decay_HGCC), dtype = _decays(tokens), tokens.q_THK.dtype
    earlier = _product("thk,hgkv->hgtv", tokens.q_THK, state_HGKV, dtype) * jnp.exp(total_HGC)[..., None]
    scores_HGCC = _product("thk,shk->hts", tokens.q_THK, tokens.k_THK, dtype)[:, None] * decay_HGCC
    return jnp.moveaxis(earlier + _product("hgts,hgsv->hgtv", scores_HGCC, u_HGCV, dtype), 2, 0).astype(dtype)


def _at(x: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(x, index, keepdims=False)


def _with(x: jax.Array, index: jax.Array, new: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(x, new, index, 0)


def _no_states(chunks: _Chunk) -> jax.Array:
    """Room for the state after each chunk. Entry 0 stays zero, for the chunks that begin a sequence."""
    count, *heads, _, key_size = chunks.keys_HGCK.shape
    return jnp.zeros((count + 1, *heads, key_size, chunks.own_HGCV.shape[-1]), jnp.float32)


@jax.custom_vjp
def _chain(chunks: _Chunk, parents_N: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each chunk's state at its start, and its corrections. `parents` counts from 1, and 0 is none."""

    def step(after: jax.Array, each: tuple[jax.Array, jax.Array, _Chunk]) -> tuple[jax.Array, Any]:
        number, parent, chunk = each
        before = _at(after, parent)
        state, u = _advance(before, chunk)
        return _with(after, number + 1, state), (before.astype(u.dtype), u)

    return jax.lax.scan(step, _no_states(chunks), (jnp.arange(len(parents_N)), parents_N, chunks))[1]


def _chain_forward(chunks: _Chunk, parents_N: jax.Array) -> tuple[Any, Any]:
    before, u = _chain(chunks, parents_N)
    return (before, u), (chunks, parents_N, before)


def _chain_backward(saved: Any, cotangents: tuple[jax.Array, jax.Array]) -> tuple[_Chunk, None]:
    """JAX's own would add up all the chunks' states at every step, and not only the parent's."""
    chunks, parents_N, _ = saved

    def step(d_after: jax.Array, each: Any) -> tuple[jax.Array, _Chunk]:
        number, (chunk, parent, before), (d_read, d_u) = each
        _, pull = jax.vjp(_advance, before.astype(jnp.float32), chunk)
        d_before, d_chunk = pull((_at(d_after, number + 1), d_u))
        total = jax.lax.optimization_barrier((_at(d_after, parent) + d_before + d_read, d_chunk))
        return _with(d_after, parent, total[0]), total[1]

    each = jnp.arange(len(parents_N)), saved, cotangents
    return jax.lax.scan(step, _no_states(chunks), each, reverse=True)[1], None


_chain.defvjp(_chain_forward, _chain_backward)


def _parents(positions_BT: jax.Array, ends_BT: jax.Array) -> jax.Array:
    """For each chunk of all the rows, the latest whose last token its first sees. They count from 1."""
    rows, count = len(positions_BT), positions_BT.shape[1] // CHUNK
    number_N, last_ends_BN = jnp.arange(count), ends_BT[:, CHUNK - 1 :: CHUNK]
    sees_BNN = (number_N < number_N[:, None]) & (CHUNK * number_N[:, None] < last_ends_BN[:, None])
    own_BN = jnp.where(sees_BNN & (positions_BT[:, ::CHUNK, None] > 0), number_N + 1, 0).max(-1)
    return jnp.where(own_BN > 0, own_BN + count * jnp.arange(rows)[:, None], 0).ravel()


def within_rows(
    inputs: Inputs, taps_HXW: jax.Array, positions_BT: jax.Array, ends_BT: jax.Array, key_size: int
) -> jax.Array:
    """The outputs [B, T, H, G, V] for packed rows, whose `inputs` are [B, T, ...].

    Token s is seen by the tokens s <= t < ends[s]. Every sequence, and every branch of a tree, must begin at
    a multiple of CHUNK, both in its row and in its own positions. So each chunk continues at most one other.
    """
    rows, length = positions_BT.shape

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, -length % CHUNK)] + [(0, 0)] * (x.ndim - 2))

    parents_N = _parents(padded(positions_BT), padded(ends_BT))
    inputs = jax.tree.map(lambda x: padded(x).reshape(-1, CHUNK, *x.shape[2:]), inputs)
    reach = taps_HXW.shape[-1] - 1
    tails = jnp.pad(inputs.x_THX[:, CHUNK - reach :], [(1, 0), (0, 0), (0, 0), (0, 0)])
    # As a product, since the gradient of a gather is a scatter, which adds in no fixed order.
    chosen_NN = jax.nn.one_hot(parents_N, len(tails), dtype=tails.dtype)
    before = jnp.einsum("np,pwhx->nwhx", chosen_NN, tails, precision="highest")
    longer = jnp.concatenate([before, inputs.x_THX], 1)
    tokens = _tokens([longer[:, i : i + CHUNK] for i in range(reach + 1)], taps_HXW, inputs, key_size)
    # The backward pass makes these parts' float32 intermediates again, so that it holds few at once.
    chunks = jax.checkpoint(jax.vmap(_summarise))(tokens)
    outputs = jax.checkpoint(jax.vmap(_read))(tokens, *_chain(chunks, parents_N))
    return outputs.reshape(rows, -1, *outputs.shape[2:])[:, :length]


def continue_runs(
    inputs: Inputs, taps_HXW: jax.Array, carried: Carried, sizes_R: jax.Array, guessed_R: jax.Array | None
) -> tuple[jax.Array, Carried]:
    """The outputs [T, H, G, V] for runs that lie end to end, and what each context then carries.

    The last `guessed` tokens of a run may be rejected, so they get outputs but are not carried.
    """
    starts_R, ends_R = jnp.cumsum(sizes_R) - sizes_R, jnp.cumsum(sizes_R)
    sure_R = sizes_R if guessed_R is None else sizes_R - guessed_R
    count, reach = len(inputs.x_THX), taps_HXW.shape[-1] - 1
    recent = carried.recent_RHWX.swapaxes(1, 2).reshape(-1, *inputs.x_THX.shape[1:])
    table = jnp.concatenate([inputs.x_THX, recent])

    def input_at(run: jax.Array, offset: jax.Array) -> jax.Array:
        """An offset below 0 is before the run."""
        return table[jnp.where(offset >= 0, starts_R[run] + offset, count + (run + 1) * reach + offset)]

    run_T = jnp.sum(ends_R[:-1] <= jnp.arange(count)[:, None], -1)
    offset_T = jnp.arange(count) - starts_R[run_T]
    window = [input_at(run_T, offset_T - reach + i) for i in range(reach)]
    tokens = _tokens([*window, inputs.x_THX], taps_HXW, inputs, carried.state_RHGKV.shape[-2])
    recent_RWHX = input_at(jnp.arange(len(sizes_R))[:, None], sure_R[:, None] - reach + jnp.arange(reach))

    work = carried.state_RHGKV, jnp.zeros_like(tokens.v_THGV)
    work = _by_token(tokens, work, starts_R, jnp.where(sure_R <= _FEW, sure_R, 0))
    state, outputs = _by_chunk(tokens, work, starts_R, jnp.where(sure_R > _FEW, sure_R, 0))
    if guessed_R is not None:
        _, outputs = _by_token(tokens, (state, outputs), starts_R + sure_R, guessed_R)
    return outputs, Carried(recent_RWHX.swapaxes(1, 2), state)


_Work = tuple[jax.Array, jax.Array]  # the runs' states, and the tokens' outputs


def _take(tokens: _Tokens, index: jax.Array) -> _Tokens:
    """An index past the end gives a token of zeros, which changes no state."""
    return jax.tree.map(lambda x: x.at[index].get(mode="fill", fill_value=0), tokens)


def _by_token(tokens: _Tokens, work: _Work, starts_R: jax.Array, counts_R: jax.Array) -> _Work:
    """The rule as it is written, for all the runs side by side."""

    def step(number: jax.Array, work: _Work) -> _Work:
        state_RHGKV, outputs = work
        index_R = jnp.where(number < counts_R, starts_R + number, len(outputs))
        q, k, v, log_alpha, beta = (x.astype(jnp.float32) for x in _take(tokens, index_R))
        q, k, alpha = q[:, :, None, :, None], k[:, :, None, :, None], jnp.exp(log_alpha)[..., None]
        # Both sums are over the old state, so that it is read once for them, and once to be updated.
        u_RHGV = beta[..., None] * (v - alpha * jnp.sum(state_RHGKV * k, -2))
        output = alpha * jnp.sum(state_RHGKV * q, -2) + jnp.sum(q * k, -2) * u_RHGV
        state_RHGKV = alpha[..., None] * state_RHGKV + k * u_RHGV[..., None, :]
        return state_RHGKV, outputs.at[index_R].set(output.astype(outputs.dtype), mode="drop")

    return jax.lax.fori_loop(0, counts_R.max(), step, work)


def _by_chunk(tokens: _Tokens, work: _Work, starts_R: jax.Array, counts_R: jax.Array) -> _Work:
    """One chunk of one run at a time."""
    chunks_R = -(-counts_R // CHUNK)
    ends_R = jnp.cumsum(chunks_R)

    def step(number: jax.Array, work: _Work) -> _Work:
        states, outputs = work
        run = jnp.sum(ends_R <= number)
        offset_C = (number - ends_R[run] + chunks_R[run]) * CHUNK + jnp.arange(CHUNK)
        index_C = jnp.where(offset_C < counts_R[run], starts_R[run] + offset_C, len(outputs))
        own, before = _take(tokens, index_C), jax.lax.optimization_barrier(_at(states, run))
        state, u = _advance(before, _summarise(own))
        return _with(states, run, state), outputs.at[index_C].set(_read(own, before, u), mode="drop")

    return jax.lax.fori_loop(0, ends_R[-1], step, work)
