"""The accelerators that `swe17 plan` knows, with their makers' published figures."""

import dataclasses
import os

from swe17_jax.errors import InputError

GIB = 2**30
# JAX takes this share of a GPU's memory, unless one of these variables gives another.
_GPU_SHARE = 0.75
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@dataclasses.dataclass(frozen=True)
class Chip:
    """One accelerator's memory and peak rates."""

    platform: str  # "gpu" or "tpu"
    kind: str  # as JAX's `device_kind` gives it
    memory: int  # bytes, less what the driver or the runtime keeps
    flops: float  # a second, of dense bfloat16 matrix products
    memory_bandwidth: float  # bytes a second, as are the next two
    link_bandwidth: float  # outwards: NVLink within a machine, or both ways round a ring of a TPU slice
    network_bandwidth: float  # a chip's share of the network between machines or slices

    def usable_memory(self) -> int:
        """Returns the bytes that a JAX process in this environment would get."""
        return int(self.memory * _gpu_share()) if self.platform == "gpu" else self.memory


# The GPUs are the SXM parts, with a 400 Gb/s network card each.
CHIPS = {
    "h100": Chip("gpu", "NVIDIA H100 80GB HBM3", 79 * GIB, 989e12, 3.35e12, 450e9, 50e9),
    "h200": Chip("gpu", "NVIDIA H200", 139 * GIB, 989e12, 4.8e12, 450e9, 50e9),
    "v4": Chip("tpu", "TPU v4", int(30.75 * GIB), 275e12, 1.2e12, 90e9, 6.25e9),
    "v5e": Chip("tpu", "TPU v5 lite", int(15.75 * GIB), 197e12, 0.819e12, 90e9, 3.125e9),
    "v5p": Chip("tpu", "TPU v5", int(95.74 * GIB), 459e12, 2.765e12, 180e9, 6.25e9),
    "v6e": Chip("tpu", "TPU v6 lite", int(31.25 * GIB), 918e12, 1.64e12, 180e9, 12.5e9),
}


def _gpu_share() -> float:
    for name in _SHARE_VARIABLES:
        if text := os.environ.get(name):
            try:
                share = float(text)
            except ValueError:
                share = 0.0
            if not 0 < share <= 1:
                raise InputError(f"{name} is {text!r}, not a number above 0 and at most 1")
            return share
    return _GPU_SHARE
