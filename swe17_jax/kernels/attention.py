"""Attention within a packed row: the plain reference, the choice of kernel, and the split over devices.

A row is a forest in depth-first order: token s is seen by the tokens s <= t < ends[s]. Queries come already
scaled. `KERNELS[name](q, k, v, ends)` runs one implementation on one device, and `attend` runs it on a mesh.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from swe17_jax.distributed.sharding import mesh_axes, on_each_device, spec
from swe17_jax.kernels.flash_attention import flash_attention
from swe17_jax.kernels.flash_attention_gpu import GpuKernels
from swe17_jax.kernels.flash_attention_tpu import TpuKernels

PLAIN, TPU, GPU, SMALL_GPU = "plain", "tpu", "gpu", "small gpu"

_QUERIES = 1024  # whose scores the reference holds at once
_SHORT_PART = 128


def scores(q_BTHGC: jax.Array, k_BHSC: jax.Array) -> jax.Array:
    """Returns the logits as [B, H, T, G, S], the order that the product gives without a transpose."""
    return _product(q_BTHGC.swapaxes(1, 2), k_BHSC, 3)


def _product(x_BHTGN: jax.Array, y_BHSC: jax.Array, axis: int) -> jax.Array:
    numbers = ((4,), (axis,)), ((0, 1), (0, 1))
    return jax.lax.dot_general(x_BHTGN.astype(y_BHSC.dtype), y_BHSC, numbers, "highest", jnp.float32)


def _masked(scores_BHTGS: jax.Array, mask_BTS: jax.Array) -> jax.Array:
    return jnp.where(mask_BTS[:, None, :, None], scores_BHTGS, -jnp.inf)


def _mask(index_T: jax.Array, ends_BS: jax.Array) -> jax.Array:
    return (jnp.arange(ends_BS.shape[-1]) <= index_T[:, None]) & (index_T[:, None] < ends_BS[..., None, :])


def _plain_part(
    q_BTHGC: jax.Array, index_T: jax.Array, k_BHSC: jax.Array, v_BHSC: jax.Array, ends_BS: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Attention for the queries whose places in the row are `index_T`."""
    scores_BHTGS = _masked(scores(q_BTHGC, k_BHSC), _mask(index_T, ends_BS))
    peaks_BHTG = jax.lax.stop_gradient(scores_BHTGS.max(-1))
    weights = jnp.exp(scores_BHTGS - peaks_BHTG[..., None])
    # Dividing after the product, and not before, divides C numbers for each query and not S.
    mixed = _product(weights, v_BHSC, 2) / weights.sum(-1, keepdims=True)
    return mixed.astype(v_BHSC.dtype).swapaxes(1, 2), peaks_BHTG.swapaxes(1, 2)


def plain_attention(
    q_BTNC: jax.Array, k_BSHC: jax.Array, v_BSHC: jax.Array, ends_BS: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The reference, which a CPU runs. It makes a row's scores for a part of its queries at a time.

    Returns the mixed values [B, T, N, C], and each query's largest logit [B, T, N].
    """
    rows, length, heads, size = q_BTNC.shape
    q = q_BTNC.reshape(rows, length, k_BSHC.shape[2], -1, size)
    k, v = k_BSHC.swapaxes(1, 2), v_BSHC.swapaxes(1, 2)
    if length <= _QUERIES:  # few enough parts for each to have its own shape, and skip the keys after it
        cuts = itertools.pairwise([*range(0, length, max(_SHORT_PART, length // 4)), length])
        parts = [
            _plain_part(q[:, a:b], jnp.arange(a, b), k[:, :, :b], v[:, :, :b], ends_BS[:, :b])
            for a, b in cuts
        ]
        mixed, peaks = (jnp.concatenate(results, 1) for results in zip(*parts, strict=True))
    else:
        count = -(-length // _QUERIES)
        padded = length + -length % count
        q = jnp.pad(q, [(0, 0), (0, padded - length), (0, 0), (0, 0), (0, 0)])
        index = jnp.minimum(jnp.arange(padded), length - 1)  # so that every query sees something
        cut = q.reshape(rows, count, -1, *q.shape[2:]).swapaxes(0, 1), index.reshape(count, -1)
        results = jax.lax.map(jax.checkpoint(lambda part: _plain_part(part[0], part[1], k, v, ends_BS)), cut)
        mixed, peaks = (x.swapaxes(0, 1).reshape(rows, padded, -1)[:, :length] for x in results)
    return mixed.reshape(rows, length, heads, -1), peaks.reshape(rows, length, heads)


# Each takes and returns what `plain_attention` does.
KERNELS: dict[str, Callable[..., tuple[jax.Array, jax.Array]]] = {
    PLAIN: plain_attention,
    TPU: functools.partial(flash_attention, TpuKernels()),
    GPU: functools.partial(flash_attention, GpuKernels()),
    SMALL_GPU: functools.partial(flash_attention, GpuKernels(large=False)),
}


def kernel_for(device: Any) -> str:
    """Returns the name of the fastest implementation that a device can run."""
    if device.platform != "gpu":
        return TPU if device.platform == "tpu" else PLAIN
    generation = str(device.compute_capability).partition(".")[0]
    if generation in ("9", "10"):  # Hopper, and Blackwell's cards for data centres
        return GPU
    return PLAIN if generation in ("5", "6", "7") else SMALL_GPU  # Triton needs Ampere or later


def attend(
    q_BTNC: jax.Array, k_BSHC: jax.Array, v_BSHC: jax.Array, ends_BS: jax.Array, kernel: str
) -> tuple[jax.Array, jax.Array]:
    """Mixes the values of each token's ancestors in its row, itself included, on the current mesh.

    Returns the mixed values [B, T, N, C], and each query's largest logit [B, T, N].

    Devices on the context axis each hold a part of a row's tokens. They trade those, all to all, for a part
    of its heads over the whole row, and trade the result back (DeepSpeed-Ulysses, arXiv 2309.14509). So all
    have the same work, whatever the shape of the tree.
    """
    rows, tokens = spec(("batch", "tokens"), ends_BS.shape)
    mesh, context = jax.sharding.get_abstract_mesh(), mesh_axes(tokens)
    tensor = mesh_axes(spec(("heads",), q_BTNC.shape[2:3])[0])

    def trade(x: jax.Array, split: int, joined: int) -> jax.Array:
        return jax.lax.all_to_all(x, context, split, joined, tiled=True) if context else x

    def local(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array) -> tuple[jax.Array, jax.Array]:
        mixed, peaks = KERNELS[kernel](trade(q, 2, 1), trade(k, 2, 1), trade(v, 2, 1), ends)
        return trade(mixed, 1, 2), trade(peaks, 1, 2)

    sharers = math.prod(mesh.shape[name] for name in (*tensor, *context))
    by_head = PartitionSpec(rows, tokens, tensor or None)
    run = on_each_device(local, (by_head, by_head, by_head, PartitionSpec(rows)), by_head)
    mixed, peaks = run(*_divisible(q_BTNC, k_BSHC, v_BSHC, sharers), ends_BS)
    return mixed[:, :, : q_BTNC.shape[2]], peaks[:, :, : q_BTNC.shape[2]]


def _divisible(q_BTNC: jax.Array, k_BSHC: jax.Array, v_BSHC: jax.Array, ways: int) -> list[jax.Array]:
    """Makes the heads divide among `ways` devices, with the fewest query heads on each.

    A key-value head is copied for the devices that share out its queries. Where even the query heads do not
    divide, heads of zeros are added at the end.
    """
    kv_heads = k_BSHC.shape[2]
    group = q_BTNC.shape[2] // kv_heads
    divisors = [copies for copies in range(1, group + 1) if group % copies == 0]
    copies = min(divisors, key=lambda copies: math.ceil(kv_heads * copies / ways) * (group // copies))
    extra = -kv_heads * copies % ways

    def padded(x: jax.Array, heads: int) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, 0), (0, heads), (0, 0)]) if heads else x

    copied = (jnp.repeat(x, copies, 2) if copies > 1 else x for x in (k_BSHC, v_BSHC))
    return [padded(q_BTNC, extra * group // copies), *(padded(x, extra) for x in copied)]
