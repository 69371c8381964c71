"""A named set of accelerators, and devices that stand for them on a machine that has none."""

import dataclasses
import importlib.util
import math
import os
import re

import jax
from jax.experimental import topologies

from swe17_jax.distributed.chips import CHIPS, Chip
from swe17_jax.errors import InputError, require

NEEDS_CUDA_PLAN = "planning for GPUs needs their compiler: pip install 'swe17_jax[cuda-plan]'"

_GPUS_IN_A_MACHINE = 8
_SIZES = {"gpu": r"[1-9]\d{0,3}", "tpu": r"[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}"}

# Without the first, libtpu asks the cloud's metadata server what machine this is.
_TPU_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}

# What XLA would otherwise ask the driver, as a GpuTargetConfigProto. The H100 and H200 have one processor.
_HOPPER = """
platform_name: "CUDA"
device_description_str: "{chip.kind}"
dnn_version_info {{ major: 9 minor: 10 patch: 2 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }}
  device_memory_size: {chip.memory}
  memory_bandwidth: {chip.memory_bandwidth:.0f}
  l2_cache_size: 52428800
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}
"""


@dataclasses.dataclass(frozen=True)
class Topology:
    """Chips in equal islands. An island is a machine of GPUs or a TPU slice, and has fast links inside it."""

    name: str
    chip: Chip
    islands: int
    island_size: int

    @property
    def size(self) -> int:
        return self.islands * self.island_size

    @property
    def slices(self) -> int:
        return self.islands if self.chip.platform == "tpu" else 1


def read_topology(name: str, slices: int = 1) -> Topology:
    """Reads a name such as `h100:16` or `v5p:4x4x4`."""
    kind, _, sizes = name.partition(":")
    chip = CHIPS.get(kind)
    if not chip or not re.fullmatch(_SIZES[chip.platform], sizes):
        raise InputError(
            f"--topology is {name!r}, not one like h100:8, v5p:4x4x4 or v6e:2x4, of {', '.join(CHIPS)}"
        )
    count = math.prod(map(int, sizes.split("x")))
    if chip.platform == "tpu":
        return Topology(name, chip, slices, count)
    require(slices == 1, f"--slices is for TPUs; for more GPUs, give --topology={kind}:{count * slices}")
    machines, rest = divmod(count, min(count, _GPUS_IN_A_MACHINE))
    require(not rest, f"--topology is {name!r}, which is not whole machines of {_GPUS_IN_A_MACHINE} GPUs")
    return Topology(name, chip, machines, count // machines)


def has_tpu_compiler() -> bool:
    """Whether libtpu is installed."""
    return importlib.util.find_spec("libtpu") is not None


def compile_only_devices(topology: Topology) -> list[jax.Device]:
    """Returns devices to compile for. Call it before JAX is first used, or JAX takes any real accelerator."""
    jax.config.update("jax_platforms", "cpu")
    try:
        devices = _gpus(topology) if topology.chip.platform == "gpu" else _tpus(topology)
    except jax.errors.JaxRuntimeError as error:
        first_line = str(error).partition("\n")[0]
        raise InputError(f"there is no topology {topology.name}: {first_line}") from None
    jax.config.update("jax_enable_compilation_cache", False)  # such devices cannot load a cached program
    return devices


def _gpus(topology: Topology) -> list[jax.Device]:
    target = _HOPPER.format(chip=topology.chip)
    sizes = f"{topology.islands}x1x{topology.island_size}"  # NVLink domains, machines in each, and their GPUs
    try:
        return topologies.get_topology_desc("", "cuda", target_config=target, topology=sizes).devices
    except NotImplementedError:  # JAX has no CUDA plug-in
        raise InputError(NEEDS_CUDA_PLAN) from None


def _tpus(topology: Topology) -> list[jax.Device]:
    os.environ |= _TPU_ENVIRONMENT
    options = {"num_slices": topology.slices} if topology.slices > 1 else {}
    return topologies.get_topology_desc(topology.name, "tpu", **options).devices
