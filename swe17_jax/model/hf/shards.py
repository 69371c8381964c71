"""A folder's safetensors, mapped into memory: only the parts that are asked for are ever read."""

import json
import math
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from swe17_jax.errors import InputError, require
from swe17_jax.model.hf.quantization import FP8, INT4, PER_WORD, Quantization, scaled, unpack_int4
from swe17_jax.progress import bar
from swe17_jax.tokenizer.files import read_settings

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_FLOATS = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_FP8, _WORDS = {"F8_E4M3": ml_dtypes.float8_e4m3fn}, {"I32": np.int32}
_STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

Reader = Callable[[np.ndarray, slice], np.ndarray]  # reads some rows and, in a matrix, a span of columns


def shard_names(folder: Path) -> list[str]:
    """Returns the names of the safetensors files that hold a model's weights."""
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    require((folder / INDEX).is_file(), f"{folder} has no {WEIGHTS}; only safetensors are read")
    names = read_settings({INDEX: (folder / INDEX).read_bytes()}, INDEX).get("weight_map")
    listed = isinstance(names, dict) and all(isinstance(n, str) and Path(n).name == n for n in names.values())
    if not names or not listed:
        raise InputError(f"{folder / INDEX} needs a weight_map from tensors to the files beside it")
    return sorted(set(names.values()))


def _plain(name: str) -> str:
    """Returns a tensor's name as it would be without a vision tower beside the language model."""
    name = name.removeprefix("language_model.").replace("model.language_model.", "model.")
    return name.replace("model.blocks.", "model.layers.")


def _views(name: str, entry: dict) -> Iterator[tuple[str, dict]]:
    """A tensor as matrices and vectors: one that stacks all the experts becomes a matrix for each."""
    shape, (start, end) = entry["shape"], entry["data_offsets"]
    experts, _, kind = name.rpartition(".")
    if len(shape) == 3 and experts.endswith(".mlp.experts") and (parts := _STACKED.get(kind)):
        names = [f"{experts}.{number}.{part}.weight" for number in range(shape[0]) for part in parts]
        size, matrix = (end - start) // max(len(names), 1), [shape[1] // len(parts), shape[2]]
        for number, own in enumerate(names):
            yield (
                own,
                entry
                | {"shape": matrix, "data_offsets": [start + number * size, start + (number + 1) * size]},
            )
    elif len(shape) == 3 and name.endswith(".conv1d.weight"):
        yield name, entry | {"shape": [shape[0] * shape[1], shape[2]]}
    else:
        yield name, entry


class Shards:
    """A checkpoint's tensors by name, over all its files. `unread` holds the names not yet asked for."""

    def __init__(self, folder: Path, quantization: Quantization | None) -> None:
        self._folder, self._quantization = folder, quantization
        self._entries: dict[str, tuple[np.ndarray, dict]] = {}  # the data of its file, and its header
        names = shard_names(folder)
        with bar("Opening shards", len(names), leave=False, delay=5) as progress:
            for name in names:
                self._open(folder / name)
                progress.update()
        self.unread = set(self._entries)

    def _open(self, path: Path) -> None:
        # The library checks the file, but cannot hand FP8 to NumPy.
        try:
            with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
                data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{path} cannot be read: {error}") from None
        start = 8 + int(data[:8].view("<u8")[0])
        header, body = json.loads(data[8:start].tobytes()), data[start:]
        header.pop("__metadata__", None)
        header = dict(view for name, entry in header.items() for view in _views(_plain(name), entry))
        twice = min(header.keys() & self._entries.keys(), default=None)
        require(twice is None, f"{path} holds {twice}, and so does another shard")
        self._entries |= {name: (body, entry) for name, entry in header.items()}

    def reader(self, name: str, shape: tuple[int, ...]) -> Reader:
        """Checks a tensor's shape, dtype and scales, and returns a function that reads part of it."""
        kind = self._quantization.kind if self._quantization else ""
        block = self._quantization.block if self._quantization else (1, 1)
        blocks = tuple(math.ceil(size / step) for size, step in zip(shape, block, strict=False))
        if kind == INT4 and len(shape) == 2 and f"{name}_packed" in self._entries:
            packed = self._tensor(f"{name}_packed", (shape[0], math.ceil(shape[1] / PER_WORD)), _WORDS)
            scales = self._tensor(f"{name}_scale", blocks, _FLOATS)
            self.unread.discard(f"{name}_shape")

            def read(rows: np.ndarray, columns: slice) -> np.ndarray:
                # The format's own library multiplies in the scales' dtype.
                wide = scaled(unpack_int4(packed, rows, columns), scales, block, rows, columns)
                return wide.astype(scales.dtype)

            return read
        values = self._tensor(name, shape, _FLOATS | (_FP8 if kind == FP8 and len(shape) == 2 else {}))
        if values.itemsize == 1:
            scales = self._tensor(f"{name}_scale_inv", blocks, _FLOATS)
            return lambda rows, columns: scaled(values[rows, columns], scales, block, rows, columns)
        return lambda rows, columns: values[rows, columns] if len(shape) == 2 else values[rows]

    def _tensor(self, name: str, shape: tuple[int, ...], dtypes: dict) -> np.ndarray:
        require(name in self._entries, f"{self._folder} lacks the tensor {name}")
        data, entry = self._entries[name]
        require(
            entry["dtype"] in dtypes,
            f"{name} is stored as {entry['dtype']}, which config.json does not explain",
        )
        require(
            tuple(entry["shape"]) == shape,
            f"{name} is {tuple(entry['shape'])}, but config.json implies {shape}",
        )
        self.unread.discard(name)
        return data[slice(*entry["data_offsets"])].view(dtypes[entry["dtype"]]).reshape(shape)
