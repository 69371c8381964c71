"""TPU devices to compile for, on a machine that has none."""

import importlib.util
import os
import re

import jax
from jax.experimental import topologies

from swe17_jax.errors import InputError, require

# Bytes that a program may use on a chip, as the compiler counts them.
HBM = {
    name: int(gib * 2**30) for name, gib in {"v4": 30.75, "v5e": 15.75, "v5p": 95.74, "v6e": 31.25}.items()
}

# Without the first, libtpu asks the cloud's metadata server what machine this is.
_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}


def chip_memory(topology: str) -> int:
    """The bytes of memory in each chip of a topology."""
    named = re.fullmatch(r"(\w+):[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}", topology)
    if not named or named[1] not in HBM:
        raise InputError(
            f"--topology is {topology!r}, not one like v5p:4x4x4 or v6e:2x4, of {', '.join(HBM)}"
        )
    return HBM[named[1]]


def compile_only_devices(topology: str, slices: int) -> list[jax.Device]:
    """Before JAX is first used, so that it takes no real accelerator."""
    require(importlib.util.find_spec("libtpu"), "planning needs the TPU compiler: pip install 'jax[tpu]'")
    os.environ |= _ENVIRONMENT
    jax.config.update("jax_platforms", "cpu")
    options = {"num_slices": slices} if slices > 1 else {}
    try:
        return topologies.get_topology_desc(topology, "tpu", **options).devices
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"there is no topology {topology}: {str(error).partition(chr(10))[0]}") from None
