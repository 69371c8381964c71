"""The grouped matrix product: consecutive groups of rows, each multiplied by a matrix of its own.

In shapes, R is the rows, E the groups, I a matrix's inputs and O its outputs.

    y_RO = grouped_matmul(x_RI, matrices_EOI, sizes_E)  # with the kernel that suits the current devices
    y_RO = grouped_matmul(x_RI, matrices_EOI, sizes_E, "reference")

`jax.lax.ragged_dot` does not serve. On a CPU, and on a GPU wherever cuDNN does not take it over, it
multiplies every row by every matrix.
"""

import functools
import importlib
import re
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

REFERENCE, MEGABLOX, HOPPER = "reference", "megablox", "hopper"


class Kernel(NamedTuple):
    """The two products from which a grouped matmul and its gradients are made. Both sum in float32."""

    # (x_RI, matrices, sizes_E, transposed) gives [R, O]. The matrices are [E, O, I] if transposed, and else
    # [E, I, O]. The rows after the last group may come back as anything.
    product: Callable[[jax.Array, jax.Array, jax.Array, bool], jax.Array]
    # (a_RO, b_RI, sizes_E) gives aᵀ b over each group's rows, as [E, O, I].
    outer: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def grouped_matmul(
    x_RI: jax.Array, matrices_EOI: jax.Array, sizes_E: jax.Array, kernel: str | None = None
) -> jax.Array:
    """Multiplies the first `sizes_E[0]` rows by the first matrix, the next `sizes_E[1]` by the second, etc.

    Rows after the last group must be finite, and give zeros. No kernel uses atomics, so the result and its
    gradients have the same bits each time. `kernel` is a key of `KERNELS`.
    """
    return _grouped_matmul(x_RI, matrices_EOI, sizes_E, kernel or kernel_for(matrices_EOI))


def low_rank_matmul(x_RI: jax.Array, a_ENI: jax.Array, b_EON: jax.Array, sizes_E: jax.Array) -> jax.Array:
    """`grouped_matmul` by the matrices BA. The rank N is padded to what an accelerator's kernel takes."""
    whole = jax.ShapeDtypeStruct((*b_EON.shape[:2], a_ENI.shape[2]), a_ENI.dtype)
    padding = -a_ENI.shape[1] % {MEGABLOX: 128, HOPPER: 64, REFERENCE: 1}[kernel_for(whole)]
    a_ENI, b_EON = (
        jnp.pad(a_ENI, ((0, 0), (0, padding), (0, 0))),
        jnp.pad(b_EON, ((0, 0), (0, 0), (0, padding))),
    )
    return grouped_matmul(grouped_matmul(x_RI, a_ENI, sizes_E), b_EON, sizes_E)


def kernel_for(matrices_EOI: jax.Array | jax.ShapeDtypeStruct) -> str:
    """Names the kernel for these matrices on the current mesh's devices, or else on the default device."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    if matrices_EOI.dtype == jnp.bfloat16:
        if device.platform == "tpu" and all(size % 128 == 0 for size in matrices_EOI.shape[1:]):
            return MEGABLOX
        is_hopper = re.match(r"NVIDIA G?H\d", device.device_kind)
        if is_hopper and all(size % 64 == 0 for size in matrices_EOI.shape[1:]):
            return HOPPER
    return REFERENCE


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _grouped_matmul(x_RI: jax.Array, matrices_EOI: jax.Array, sizes_E: jax.Array, kernel: str) -> jax.Array:
    return _zero_ungrouped(KERNELS[kernel].product(x_RI, matrices_EOI, sizes_E, True), sizes_E)


def _gradients(kernel: str, saved: tuple[jax.Array, ...], dy_RO: jax.Array) -> tuple[Any, ...]:
    x_RI, matrices_EOI, sizes_E = saved
    dx_RI = KERNELS[kernel].product(dy_RO, matrices_EOI, sizes_E, False)
    return _zero_ungrouped(dx_RI, sizes_E), KERNELS[kernel].outer(dy_RO, x_RI, sizes_E), None


_grouped_matmul.defvjp(lambda *args: (_grouped_matmul(*args), args[:3]), _gradients)


def _zero_ungrouped(y_RO: jax.Array, sizes_E: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(y_RO))[:, None] < sizes_E.sum(), y_RO, 0)


def _tile_rows(rows: int, groups: int, least: int, most: int) -> int:
    """Returns a power of two near half of a mean group. Each group wastes about one tile."""
    return min(max(1 << (rows // (4 * groups)).bit_length(), least), most)


def _whole_tiles(x_RI: jax.Array, tile: int) -> jax.Array:
    return jnp.pad(x_RI, ((0, -len(x_RI) % tile), (0, 0)))


# The reference cuts each group into tiles of T rows, and does one batched product over all N tiles.


class _Tiles(NamedTuple):
    group_N: jax.Array
    row_NT: jax.Array  # R where a tile is not full
    place_R: jax.Array  # of each row, among the N × T


def _cut_into_tiles(sizes_E: jax.Array, rows: int) -> _Tiles:
    groups = len(sizes_E)
    tile = _tile_rows(rows, groups, 8, 512)
    most_tiles = min(rows, (rows + groups * (tile - 1)) // tile)
    padded_E = -(-sizes_E // tile) * tile
    ends_E, padded_ends_E = jnp.cumsum(sizes_E), jnp.cumsum(padded_E)
    shift_E = (padded_ends_E - padded_E) - (ends_E - sizes_E)

    place_NT = jnp.arange(most_tiles * tile).reshape(most_tiles, tile)
    group_N = jnp.sum(place_NT[:, :1] >= padded_ends_E[:-1], 1)
    row_NT = place_NT - shift_E[group_N, None]
    group_R = jnp.sum(jnp.arange(rows)[:, None] >= ends_E[:-1], 1)
    row_NT = jnp.where(row_NT < ends_E[group_N, None], row_NT, rows)
    return _Tiles(group_N, row_NT, jnp.arange(rows) + shift_E[group_R])


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnums=3)
def _reference_product(
    x_RI: jax.Array, matrices: jax.Array, sizes_E: jax.Array, transposed: bool
) -> jax.Array:
    tiles = _cut_into_tiles(sizes_E, len(x_RI))
    formula = "nti,noi->nto" if transposed else "nti,nio->nto"
    y_NTO = jnp.einsum(formula, _take(x_RI, tiles.row_NT), matrices[tiles.group_N], precision="highest")
    return _take(y_NTO.reshape(-1, y_NTO.shape[-1]), tiles.place_R)


@jax.jit
def _reference_outer(a_RO: jax.Array, b_RI: jax.Array, sizes_E: jax.Array) -> jax.Array:
    tiles = _cut_into_tiles(sizes_E, len(a_RO))
    a_NTO, b_NTI = _take(a_RO, tiles.row_NT), _take(b_RI, tiles.row_NT)
    each_NOI = jnp.einsum(
        "nto,nti->noi", a_NTO, b_NTI, precision="highest", preferred_element_type=jnp.float32
    )
    member_NE = jax.nn.one_hot(tiles.group_N, len(sizes_E))  # a scatter would add in no fixed order
    return jnp.einsum("ne,noi->eoi", member_NE, each_NOI, precision="highest").astype(a_RO.dtype)


# For TPUs, JAX's megablox.


def _megablox() -> Any:
    return importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")


def _megablox_tiling(rows: int, groups: int, *widths: int) -> tuple[int, ...]:
    """The largest tiles that divide the matrices and fit the 16 MiB of a core's own memory."""
    columns = (max(size for size in range(128, 1025, 128) if width % size == 0) for width in widths)
    return _tile_rows(rows, groups, 128, 512), *columns


def _megablox_product(
    x_RI: jax.Array, matrices: jax.Array, sizes_E: jax.Array, transposed: bool
) -> jax.Array:
    rows, inputs = x_RI.shape
    tiling = _megablox_tiling(rows, len(sizes_E), inputs, matrices.shape[1 if transposed else 2])
    x_RI = _whole_tiles(x_RI, tiling[0])
    return _megablox().gmm(x_RI, matrices, sizes_E, x_RI.dtype, tiling, transpose_rhs=transposed)[:rows]


def _megablox_outer(a_RO: jax.Array, b_RI: jax.Array, sizes_E: jax.Array) -> jax.Array:
    tiling = _megablox_tiling(len(a_RO), len(sizes_E), a_RO.shape[1], b_RI.shape[1])
    a_RO, b_RI = _whole_tiles(a_RO, tiling[0]), _whole_tiles(b_RI, tiling[0])
    return _megablox().tgmm(a_RO.T, b_RI, sizes_E, a_RO.dtype, tiling)


# For the H100 and H200, JAX's Mosaic GPU kernels. They spend time on the rows after the last group too.

# Four steps of two 128 × 64 operands, and a 128 × 128 result, take 160 of the 227 KiB of shared memory.
_HOPPER_PIPELINE = {"block_k": 64, "max_concurrent_steps": 4}
_HOPPER_CORES = 132


@functools.cache
def _mosaic_gpu(name: str) -> Any:
    """Imports the module of one of those kernels, which is also a benchmark script."""
    # It imports JAX's test helpers without using them, and they would replace our handler of SIGTERM.
    helpers = "jax._src.test_util"
    stand_in = types.ModuleType(helpers)
    sys.modules.setdefault(helpers, stand_in)
    try:
        module: Any = importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}")
    finally:
        if sys.modules[helpers] is stand_in:
            del sys.modules[helpers]
    if jax.default_backend() != "gpu":  # `plan` compiles with no GPU, and the module asks one for its size
        card = types.SimpleNamespace(core_count=_HOPPER_CORES)
        module.jax = types.SimpleNamespace(**vars(jax) | {"devices": lambda: [card]})
    return module


def _hopper_block(width: int) -> int:
    return 64 if width % 128 else 128


def _hopper_columns(width: int) -> dict[str, int]:
    """Blocks that run together share rows, and up to eight blocks of columns, in the L2 cache."""
    block = _hopper_block(width)
    return {"block_n": block, "grid_block_n": max(n for n in range(1, 9) if width // block % n == 0)}


@functools.partial(jax.jit, static_argnums=3)
def _hopper_product(x_RI: jax.Array, matrices: jax.Array, sizes_E: jax.Array, transposed: bool) -> jax.Array:
    tile = _tile_rows(len(x_RI), len(sizes_E), 64, 128)
    y_RO = _mosaic_gpu("ragged_dot_mgpu").ragged_dot(
        _whole_tiles(x_RI, tile),
        matrices,
        group_sizes=sizes_E,
        transpose_rhs=transposed,
        block_m=tile,
        **_hopper_columns(matrices.shape[1 if transposed else 2]),
        **_HOPPER_PIPELINE,
    )
    return y_RO[: len(x_RI)]


@jax.jit
def _hopper_outer(a_RO: jax.Array, b_RI: jax.Array, sizes_E: jax.Array) -> jax.Array:
    return _mosaic_gpu("transposed_ragged_dot_mgpu").transposed_ragged_dot(
        _whole_tiles(a_RO, _HOPPER_PIPELINE["block_k"]),
        _whole_tiles(b_RI, _HOPPER_PIPELINE["block_k"]),
        group_sizes=sizes_E,
        block_m=_hopper_block(a_RO.shape[1]),
        **_hopper_columns(b_RI.shape[1]),
        **_HOPPER_PIPELINE,
    )


KERNELS = {
    REFERENCE: Kernel(_reference_product, _reference_outer),
    MEGABLOX: Kernel(_megablox_product, _megablox_outer),
    HOPPER: Kernel(_hopper_product, _hopper_outer),
}
