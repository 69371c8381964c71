"""Block FP8 and packed INT4 checkpoints, which are converted to floats as they are read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from swe17_jax.errors import InputError, require

FP8, INT4 = "block FP8", "packed INT4"
PER_WORD = 8  # INT4 values in an int32


@dataclasses.dataclass(frozen=True)
class Quantization:
    """How a checkpoint's matrices are quantized."""

    kind: str
    block: tuple[int, int]  # the rows and columns that share a scale


def read_quantization(given: Any) -> Quantization | None:
    """Parses the quantization_config of a config.json, and refuses formats that are not supported."""
    if not given:
        return None
    require(isinstance(given, Mapping), f"quantization_config must be an object, not {given!r:.80}")
    method = given.get("quant_method")
    try:
        if method == "fp8":
            _expect(given, method, fmt="e4m3")
            return _blocks(FP8, given.get("weight_block_size"))
        if method == "compressed-tensors":
            _expect({"format": None, **given}, method, format="pack-quantized")
            require(
                not given.get("transform_config"), "quantization with a transform_config is not supported"
            )
            found = {_int4(group) for group in given["config_groups"].values()}
            require(len(found) == 1, "quantization with several group sizes is not supported")
            return found.pop()
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the model's {method} quantization_config is malformed: {error!r}") from None
    name = " ".join(str(given[key]) for key in ("quant_method", "quant_algo") if given.get(key)) or "unnamed"
    raise InputError(f"the quantization {name!r} is not supported; supported: {FP8}, {INT4}")


def _int4(group: Mapping[str, Any]) -> Quantization:
    weights = group["weights"]
    _expect(weights, "compressed-tensors", type="int", num_bits=4, strategy="group", symmetric=True)
    require(
        weights.get("actorder") not in ("group", "dynamic", True),
        "quantization with actorder is not supported",
    )
    return _blocks(INT4, [1, weights["group_size"]])


def _expect(given: Mapping[str, Any], method: str, **supported: object) -> None:
    for name, only in supported.items():
        value = given.get(name, only)
        require(value == only, f"{method} quantization with {name} {value!r} is not supported, only {only!r}")


def _blocks(kind: str, block: Any) -> Quantization:
    sized = isinstance(block, list) and len(block) == 2 and all(isinstance(n, int) and n > 0 for n in block)
    require(sized, f"quantization needs a block or group size for {kind}, not {block!r}")
    return Quantization(kind, tuple(block))


def unpack_int4(packed: np.ndarray, rows: np.ndarray, columns: slice) -> np.ndarray:
    """Unpacks part of an INT4 matrix. An int32 holds eight values from its low bits up, each plus 8."""
    first = columns.start // PER_WORD
    pairs = np.ascontiguousarray(packed[rows, first : -(-columns.stop // PER_WORD)]).view(np.uint8)
    values = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(rows), -1).view(np.int8) - 8
    return values[:, columns.start - first * PER_WORD : columns.stop - first * PER_WORD]


def scaled(
    values: np.ndarray, scales: np.ndarray, block: tuple[int, int], rows: np.ndarray, columns: slice
) -> np.ndarray:
    """Dequantizes to float32. `values` are those rows and columns of a matrix; `scales` covers it all."""
    own = scales[rows // block[0]].astype(np.float32)
    return values.astype(np.float32) * own[:, np.arange(columns.start, columns.stop) // block[1]]
