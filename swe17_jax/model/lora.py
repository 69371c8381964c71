"""LoRA (arXiv 2106.09685): each projection W is frozen, and W + (alpha / rank)·BA is used in its place.

A and B are parameters like any others, beside W in the tree. `layer.py` declares and applies them.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np
import xxhash
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import AbstractMesh, Mesh

from swe17_jax.model.config import ModelConfig

A, B = "_lora_a", "_lora_b"  # the ends of their names
FROZEN = np.dtype(ml_dtypes.bfloat16)  # in which the other parameters are held

Tree = dict[str, Any]


def held_dtype(mesh: Mesh | AbstractMesh) -> np.dtype:
    """A CPU holds frozen weights as their bits. XLA would widen a stack of bfloat16, to read one layer."""
    return (
        np.dtype(np.uint16) if isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "cpu" else FROZEN
    )


def is_adapter(name: str) -> bool:
    """Whether a parameter of this name, or this path with slashes, is an A or a B."""
    return name.endswith((A, B))


def is_frozen(config: ModelConfig, name: str) -> bool:
    """Whether a parameter belongs to the base of a model that has adapters."""
    return bool(config.lora.rank) and not is_adapter(name)


def trained(config: ModelConfig, tree: Tree) -> Tree:
    """Of a tree like the parameters, the adapters. Without LoRA, all of it."""
    return unflatten_dict({p: x for p, x in flatten_dict(tree).items() if not is_frozen(config, p[-1])})


def frozen(config: ModelConfig, tree: Tree) -> Tree:
    """The rest of the tree."""
    return unflatten_dict({p: x for p, x in flatten_dict(tree).items() if is_frozen(config, p[-1])})


def joined(one: Tree, other: Tree) -> Tree:
    """Puts the two parts together again."""
    return unflatten_dict(flatten_dict(one) | flatten_dict(other))


def new_adapters(shapes: Tree, seed: int) -> Tree:
    """Adapters that change nothing yet: B is zero, and A is uniform within ±1/√inputs, as in PEFT."""
    rng, adapters = np.random.default_rng(seed), {}
    for path, x in sorted(flatten_dict(shapes).items()):
        if path[-1].endswith(A):
            adapters[path] = (2 * rng.random(x.shape, np.float32) - 1) / math.sqrt(x.shape[-1])
        elif path[-1].endswith(B):
            adapters[path] = np.zeros(x.shape, np.float32)
    return unflatten_dict(adapters)


def merged(weight: np.ndarray, a: np.ndarray, b: np.ndarray, scale: float, name: str) -> np.ndarray:
    """One matrix with its adapter added, in the matrix's own dtype.

    Much of an adapter's effect is less than half a bfloat16 step, and rounding to the nearest would drop it.
    So each sum is rounded up or down by chance, which keeps it on average. `name` fixes that chance.
    """
    exact = weight.astype(np.float32) + scale * (b.astype(np.float32) @ a.astype(np.float32))
    if weight.dtype != FROZEN:
        return exact.astype(weight.dtype)
    rng = np.random.default_rng(xxhash.xxh3_64_intdigest(name.encode()))
    bits = exact.view(np.uint32) + rng.integers(0, 1 << 16, exact.shape, np.uint32)
    return (bits >> 16).astype(np.uint16).view(FROZEN)
