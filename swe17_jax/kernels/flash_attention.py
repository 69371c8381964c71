"""What the TPU's and the GPU's flash attention share: the gradient's rule, and which blocks to visit.

The algorithm is FlashAttention-2 (arXiv 2307.08691). The kernels are ours because no library's public
interface takes a tree's mask in less than T × T space. Segment ids cannot say that branches share a prompt,
so splash attention, cuDNN and `tokamax.dot_product_attention` would each need the dense mask. Nor do they
return the largest logit, which QK-clip needs.

The backward pass is two kernels, one for the queries and one for the keys and values. That costs two more
products than a fused kernel, but each result is summed by one program in a fixed order, with no atomic
operation, so a step gives the same bits every time.
"""

import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

# A rematerialisation policy that saves this name does not run the forward kernel again.
RESIDUALS = "attention_residuals"

# Where a running maximum starts. It is finite so that a block in which a query sees nothing gives no NaN.
LOWEST = -1e30

_LENGTH_UNIT = 128  # every kernel has blocks that divide it


class Inputs(NamedTuple):
    """A batch of packed rows. Query head n reads key-value head n // (N / H)."""

    q_BTNC: jax.Array
    k_BSHC: jax.Array
    v_BSHC: jax.Array
    ends_BS: jax.Array


class Kernels(Protocol):
    """The two passes of flash attention on one kind of accelerator."""

    def forward(self, inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the mixed values [B, T, N, C], and the logits' log-sum-exp and maximum, both [B, N, T]."""

    def backward(
        self, inputs: Inputs, do_BTNC: jax.Array, logsumexp_BNT: jax.Array, delta_BNT: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the gradients of q, k and v. `delta` is the result's dot product with its gradient `do`."""


def flash_attention(
    kernels: Kernels, q_BTNC: jax.Array, k_BSHC: jax.Array, v_BSHC: jax.Array, ends_BS: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the mixed values [B, T, N, C], and each query's largest logit [B, T, N]."""
    length = ends_BS.shape[1]
    extra = -length % _LENGTH_UNIT
    q, k, v = (jnp.pad(x, [(0, 0), (0, extra), (0, 0), (0, 0)]) for x in (q_BTNC, k_BSHC, v_BSHC))
    ends = jnp.pad(ends_BS.astype(jnp.int32), [(0, 0), (0, extra)], constant_values=length + extra)
    mixed_BTNC, peaks_BNT = _attend(kernels, Inputs(q, k, v, ends))
    return mixed_BTNC[:, :length], jax.lax.stop_gradient(peaks_BNT).swapaxes(1, 2)[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernels: Kernels, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    return _forward(kernels, inputs)[0]


def _forward(kernels: Kernels, inputs: Inputs) -> tuple[tuple[jax.Array, jax.Array], tuple]:
    mixed_BTNC, logsumexp_BNT, peaks_BNT = kernels.forward(inputs)
    mixed_BTNC, logsumexp_BNT = (checkpoint_name(x, RESIDUALS) for x in (mixed_BTNC, logsumexp_BNT))
    return (mixed_BTNC, peaks_BNT), (inputs, mixed_BTNC, logsumexp_BNT)


def _backward(kernels: Kernels, saved: tuple, gradients: tuple[jax.Array, jax.Array]) -> tuple[Inputs]:
    (inputs, mixed_BTNC, logsumexp_BNT), do_BTNC = saved, gradients[0]
    delta_BNT = (mixed_BTNC.astype(jnp.float32) * do_BTNC.astype(jnp.float32)).sum(-1).swapaxes(1, 2)
    return (Inputs(*kernels.backward(inputs, do_BTNC, logsumexp_BNT, delta_BNT), None),)  # type: ignore[arg-type]


_attend.defvjp(_forward, _backward)


def visible_blocks(ends_BS: jax.Array, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
    """Cuts the mask into blocks of this many queries and keys, without building it.

    Returns two boolean arrays [B, query blocks, key blocks]: whether any of a block is visible, and whether
    all of it is.
    """
    rows, length = ends_BS.shape
    first_query, first_key = jnp.arange(0, length, queries)[:, None], jnp.arange(0, length, keys)
    last_query, last_key = first_query + queries - 1, first_key + keys - 1
    ends = ends_BS.reshape(rows, 1, -1, keys)
    some = (first_key <= last_query) & (first_query < ends.max(-1))
    whole = (last_key <= first_query) & (last_query < ends.min(-1))
    return some, whole


def product(x: jax.Array, y: jax.Array, transpose: bool = False) -> jax.Array:
    """x @ y, or x @ y.T, inside a kernel. It multiplies in the dtype of `y`, and sums in float32."""
    precision = jax.lax.Precision.HIGHEST if y.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    axes = ((1,), (1 if transpose else 0,)), ((), ())
    return jax.lax.dot_general(x.astype(y.dtype), y, axes, precision, jnp.float32)
