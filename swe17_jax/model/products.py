"""How a layer meets its weights: their rounding, and the order of a product's operands.

XLA may repack a product's right operand, and transposes a left one that is contracted over its rows. So the
large array goes where it is left alone, and a barrier keeps the compiler from swapping it back.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@jax.custom_jvp
def _rounded(x: jax.Array) -> jax.Array:
    return jax.lax.reduce_precision(x, 8, 7)  # XLA would drop a cast there and back


# Without the product, JAX 0.12 would hand the gradient's sum on into a `shard_map`, which cannot add to it.
_rounded.defjvp(lambda primals, tangents: (_rounded(*primals), tangents[0] * 1))


def published(master: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds a float32 master to bfloat16, as the sampler has it, and holds the result in `dtype`.

    The gradient passes through unchanged. A frozen weight is bfloat16 already.
    """
    if master.dtype == jnp.uint16:  # see `lora.held_dtype`
        return jax.lax.bitcast_convert_type(master.astype(jnp.uint32) << 16, jnp.float32).astype(dtype)
    return (master if master.dtype == jnp.bfloat16 else _rounded(master)).astype(dtype)


def _pinned(left: jax.Array, right: jax.Array, axes: tuple[tuple[int, ...], tuple[int, ...]]) -> jax.Array:
    return jax.lax.optimization_barrier(jax.lax.dot_general(left, right, (axes, ((), ())), "highest"))


def _plain(x_BTI: jax.Array, w_OI: jax.Array) -> jax.Array:
    return jnp.einsum("bti,oi->bto", x_BTI, w_OI, precision="highest")


def _widening_gradients(saved: tuple[jax.Array, jax.Array], dy_BTO: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_BTI, w_OI = saved
    return jnp.matmul(dy_BTO, w_OI, precision="highest"), _pinned(x_BTI, dy_BTO, ((0, 1), (0, 1))).T


_widening = jax.custom_vjp(_plain)
_widening.defvjp(lambda *args: (_plain(*args), args), _widening_gradients)


def linear(x_BTI: jax.Array, w_OI: jax.Array) -> jax.Array:
    """Multiplies activations [B, T, inputs] by a matrix [outputs, inputs]."""
    if x_BTI.shape[1] == 1:  # decoding
        return _pinned(w_OI, x_BTI, ((1,), (2,))).transpose(1, 2, 0)
    return (_widening if len(w_OI) > w_OI.shape[1] else _plain)(x_BTI, w_OI)
