"""Attention over a paged KV cache, for passes that mix decoding with prefill.

`paged.base.Kernel` is the contract. Each platform's kernel lays out a page in its own way.
"""

import jax.numpy as jnp
from jax.typing import DTypeLike

from swe17_jax.kernels.paged.base import Kernel, Pages, Runs
from swe17_jax.kernels.paged.gpu import GpuKernel
from swe17_jax.kernels.paged.plain import PlainKernel
from swe17_jax.kernels.paged.tpu import TpuKernel

__all__ = ["Kernel", "Pages", "Runs", "kernel_for"]


def kernel_for(platform: str, dtype: DTypeLike, *sizes: int) -> type[Kernel]:
    """Chooses the kernel for a cache whose pages, keys and values have these sizes.

    The accelerators' kernels round the operands of their products, so float32 gets the plain one.
    """
    if jnp.dtype(dtype) == jnp.bfloat16:
        if platform == "tpu":
            return TpuKernel
        if platform == "gpu" and all(size >= 16 and size.bit_count() == 1 for size in sizes):
            return GpuKernel
    return PlainKernel
