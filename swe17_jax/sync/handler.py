"""An Orbax checkpoint handler that stores a tree of arrays as a snapshot, or as a delta from another."""

import dataclasses
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import unflatten_dict
from numpy.lib.array_utils import byte_bounds

from swe17_jax.errors import InputError, TooLarge, require
from swe17_jax.protocols import OBJECT_BYTES, Store
from swe17_jax.records import Needs, WeightChange
from swe17_jax.sync import parts
from swe17_jax.sync.cache import Cache
from swe17_jax.sync.chunks import CHUNK_ELEMENTS, is_plain, specs_of, to_host
from swe17_jax.sync.codec import DeltaError


class DeltaCheckpointHandler(ocp.CheckpointHandler):
    """Takes `DeltaSave` and `DeltaRestore`. Given a store, directories are folders in it."""

    def __init__(self, *, store: Store | None = None, cache: Cache | None = None) -> None:
        self._store, self._cache = store, cache

    def save(self, directory: Any, args: "DeltaSave") -> parts.Index | None:  # type: ignore[override]
        """Stores a tree as a snapshot, or as a delta from `args.base`."""
        base = None if args.base is None else _by_name(args.base)
        if base and args.update_base:
            stuck = min(base.keys() - _patchable(base), default=None)
            require(stuck is None, f"update_base needs {stuck!r} to be a writable NumPy array of its own")
        return parts.write(
            self._folder(directory),
            _by_name(args.item),
            base,
            codec=args.codec,
            dtype=args.dtype,
            update_base=args.update_base,
            elements=args.chunk_elements,
        )

    def restore(self, directory: Any, args: "DeltaRestore | None" = None) -> Any:  # type: ignore[override]
        """Reads a snapshot, or applies a delta to `args.base`, and returns the tree."""
        args, folder = args or DeltaRestore(), self._folder(directory)
        index = parts.read_index(folder)
        if args.digest not in (None, index.digest):
            raise DeltaError(f"{folder.url('')} holds weights of digest {index.digest}, not {args.digest}")
        base = {} if args.base is None else _by_name(args.base)
        if args.base is not None:
            parts.check_alike(specs_of(base), index.arrays)
        if index.base is None:
            weights = parts.load(folder, index, self._cache, args.needs)
        elif args.base is None or any(isinstance(x, jax.ShapeDtypeStruct) for x in base.values()):
            raise DeltaError(f"{folder.url('')} is a delta: restore it with a base of digest {index.base}")
        else:
            weights = base | to_host({name: base[name] for name in base.keys() - _patchable(base)})
            changes = parts.patch(folder, index, weights, self._cache, args.needs)
            if args.changes is not None:
                args.changes.extend(changes)
        if self._cache:
            self._cache.trim()
        if args.base is None:
            return weights[""] if list(weights) == [""] else unflatten_dict(weights, sep="/")
        leaves = [
            weights[name] if isinstance(x, np.ndarray) else jax.device_put(weights[name], x.sharding)
            for name, x in base.items()
        ]
        return jax.tree.unflatten(jax.tree.structure(args.base), leaves)

    def metadata(self, directory: Any) -> parts.Index:
        """The folder's index: its arrays, digests and sizes."""
        return parts.read_index(self._folder(directory))

    def _folder(self, directory: Any) -> parts.Folder:
        return _InStore(self._store, str(directory)) if self._store else _AtPath(epath.Path(directory))


@ocp.args.register_with_handler(DeltaCheckpointHandler, for_save=True)
@dataclasses.dataclass
class DeltaSave(ocp.args.CheckpointArgs):
    """The arguments of `DeltaCheckpointHandler.save`."""

    item: Any  # a tree of NumPy or JAX arrays, on any mesh
    base: Any = None  # a like tree, which the reader will have; None saves a snapshot
    _: dataclasses.KW_ONLY
    codec: str = "xor"
    dtype: Any = None  # both trees are cast to it, a chunk at a time
    update_base: bool = False  # leave `item`'s values in `base`'s NumPy arrays, ready for the next save
    chunk_elements: int = CHUNK_ELEMENTS


@ocp.args.register_with_handler(DeltaCheckpointHandler, for_restore=True)
@dataclasses.dataclass
class DeltaRestore(ocp.args.CheckpointArgs):
    """The arguments of `DeltaCheckpointHandler.restore`."""

    # The tree that a delta was saved against. The result has its structure and shardings, and a delta patches
    # its NumPy arrays in place, or not at all. For a snapshot it may hold `jax.ShapeDtypeStruct`s.
    # Without it, a snapshot is restored as nested dicts.
    base: Any = None
    _: dataclasses.KW_ONLY
    digest: str | None = None  # refuse any other weights
    changes: list[WeightChange] | None = None  # gets the places that a delta changed
    needs: Needs | None = None  # fetch only the chunks that it asks for; the rest of the result is undefined


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {
        jax.tree_util.keystr(path, simple=True, separator="/"): x
        if isinstance(x, jax.Array | jax.ShapeDtypeStruct)
        else np.asarray(x)
        for path, x in leaves
    }
    require(len(named) == len(leaves), "two of the tree's arrays have the same slash-separated path")
    for name, x in named.items():
        if not is_plain(x.dtype):
            raise InputError(f"{name!r} is an array of {x.dtype}, which has no delta")
    return named


def _patchable(arrays: dict[str, Any]) -> set[str]:
    """Writable NumPy arrays that share no memory: a tied table is in a tree twice, but is patched once."""
    writable = [name for name, x in arrays.items() if isinstance(x, np.ndarray) and x.flags.writeable]
    names, taken = set(), 0
    for (start, end), name in sorted((byte_bounds(arrays[name]), name) for name in writable):
        if start >= taken or start == end:
            names.add(name)
            taken = max(taken, end)
    return names


@dataclasses.dataclass(frozen=True)
class _InStore:
    store: Store
    folder: str

    def get(self, key: str, limit: int = OBJECT_BYTES) -> bytes | None:
        return self.store.get(f"{self.folder}/{key}", limit)

    def put(self, key: str, data: bytes) -> None:
        self.store.put(f"{self.folder}/{key}", data)

    def url(self, key: str) -> str:
        return self.store.url(f"{self.folder}/{key}")


@dataclasses.dataclass(frozen=True)
class _AtPath:
    folder: epath.Path

    def get(self, key: str, limit: int = OBJECT_BYTES) -> bytes | None:
        if not (self.folder / key).exists():
            return None
        if (self.folder / key).stat().length > limit:
            raise TooLarge(self.url(key), limit)
        return (self.folder / key).read_bytes()

    def put(self, key: str, data: bytes) -> None:
        (self.folder / key).write_bytes(data)

    def url(self, key: str) -> str:
        return str(self.folder / key)
