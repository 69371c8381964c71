"""Each of this device's kernels in bfloat16, against its plain reference in float32."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from swe17_jax.kernels import attention, grouped_matmul, paged_attention
from swe17_jax.kernels.paged.plain import PlainKernel

_TOLERANCE = 0.02  # relative. Rounding to bfloat16 gives about 0.003.


def _random(*shapes: tuple[int, ...]) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32), jnp.bfloat16) for shape in shapes]


def _error(own: Callable[..., Any], reference: Callable[..., Any], *arrays: jax.Array) -> float:
    """The largest relative error among the results."""
    found = jax.jit(own)(*arrays)
    expected = jax.jit(reference)(*(x.astype(jnp.float32) for x in arrays))
    errors = [
        np.linalg.norm(np.asarray(x, np.float64) - y) / np.linalg.norm(y)
        for x, y in zip(*jax.device_get((jax.tree.leaves(found), jax.tree.leaves(expected))), strict=True)
    ]
    return float(np.max(errors))  # which keeps a NaN


def _attention(length: int, kv_heads: int, key_size: int) -> float:
    """A prompt with uneven branches. The gradients and the largest logits count too."""
    cuts = np.array([length // 5, length // 4, length // 2 + 3, length])
    branch = np.searchsorted(cuts, np.arange(length), "right")
    ends = np.where(branch == 0, length, cuts[branch]).astype(np.int32)[None]

    def run(kernel: str, q: jax.Array, k: jax.Array, v: jax.Array, do: jax.Array) -> Any:
        attend = attention.KERNELS[kernel]
        mixed, pull, peaks = jax.vjp(lambda *x: attend(*x, jnp.asarray(ends)), q, k, v, has_aux=True)
        return mixed, peaks, pull(do)

    sizes = (8, key_size), (kv_heads, key_size), (kv_heads, 128), (8, 128)
    q, *others = _random(*((1, length, *size) for size in sizes))
    own = functools.partial(run, attention.kernel_for(jax.devices()[0]))
    return _error(own, functools.partial(run, attention.PLAIN), q * key_size**-0.5, *others)


def _grouped_matmul(rows: int) -> float:
    """Uneven and empty groups, and rows in none. The gradients count too."""
    sizes = np.array([rows // 2, 0, 3, rows // 5, 1, 0, rows // 7, 9], np.int32)

    def run(kernel: str | None, x: jax.Array, matrices: jax.Array, dy: jax.Array) -> Any:
        y, pull = jax.vjp(
            lambda *x: grouped_matmul.grouped_matmul(x[0], x[1], jnp.asarray(sizes), kernel), x, matrices
        )
        return y, pull(dy)

    arrays = _random((rows, 512), (len(sizes), 768, 512), (rows, 768))
    return _error(functools.partial(run, None), functools.partial(run, grouped_matmul.REFERENCE), *arrays)


def _paged_attention(length: int, heads: int, group: int, key_size: int, value_size: int) -> float:
    """A pass with decoding, a draft, part of a prompt and padding, over shuffled pages."""
    latent, page, tokens = heads == 1, 64, 128
    table = np.random.default_rng(0).permutation(4 * length // page).reshape(4, -1).astype(np.int32)
    runs = paged_attention.Runs(
        jnp.array([1, 1, 4, 90]), jnp.array([length, 1, 130, length - 7]), jnp.array(table)
    )
    places = jnp.array(table.repeat(page)), jnp.arange(4 * length) % page

    def run(kind: type[paged_attention.Kernel], k: jax.Array, v: jax.Array, *queries: jax.Array) -> jax.Array:
        kernel = kind(page, heads, group, key_size, value_size, latent)
        empty = tuple(jnp.zeros((table.size, *shape), k.dtype) for shape in kernel.page_shapes())
        scaled = [q * 2**-4 for q in queries[: 1 + latent]]
        return kernel.attend(
            kernel.write(empty, *places, k, v), jnp.int32(0), kernel.prepare(runs, tokens), *scaled
        )

    sizes = key_size, value_size
    arrays = _random(
        *((4 * length, heads, size) for size in sizes), *((tokens, heads, group, size) for size in sizes)
    )
    own = paged_attention.kernel_for(jax.default_backend(), jnp.bfloat16, page, *sizes)
    return _error(functools.partial(run, own), functools.partial(run, PlainKernel), *arrays)


def check_kernels() -> dict[str, Any]:
    """Returns each kernel's relative error, or why it did not run."""
    length = 256 if jax.default_backend() == "cpu" else 4096
    cases = {
        "attention": lambda: _attention(length, 2, 128),
        "latent_attention": lambda: _attention(length, 8, 192),
        "grouped_matmul": lambda: _grouped_matmul(length),
        "paged_attention": lambda: _paged_attention(length, 8, 4, 128, 128),
        "paged_latent_attention": lambda: _paged_attention(length, 1, 16, 64, 512),
    }
    errors: dict[str, float | str] = {}
    for name, case in cases.items():
        try:
            errors[name] = case()
        except Exception as error:  # a kernel that does not compile must not hide the others' results
            traceback.print_exc()
            errors[name] = f"{type(error).__name__}: {error}"[:1000]
    return {"ok": all(isinstance(x, float) and x < _TOLERANCE for x in errors.values()), **errors}
