"""The settings for a role's devices and processes."""

import dataclasses

from swe17_jax.errors import require
from swe17_jax.options import Scope, option


@dataclasses.dataclass(frozen=True)
class DeviceConfig:
    """The precision of the computation, and how the model is split over the devices."""

    dtype: str = option(
        "auto",
        "Of the computation. auto: float32 on a CPU, else bfloat16.",
        choices=("auto", "float32", "bfloat16"),
    )
    data_parallel: int = option(
        0, "Whole copies of the model. 0: one for each TPU slice.", scope=Scope.CHANGEABLE
    )
    expert_parallel: int = option(
        0, "Devices that share out the experts. 0: as the model's size needs.", scope=Scope.CHANGEABLE
    )
    context_parallel: int = option(
        0,
        "The trainer's devices that share one sequence. 0: as the context's length needs.",
        scope=Scope.CHANGEABLE,
    )
    tensor_parallel: int = option(
        0,
        "Devices that split each matrix product. 0: as the model's size needs. FSDP gets the rest.",
        scope=Scope.CHANGEABLE,
    )

    def __post_init__(self) -> None:
        for name in ("data_parallel", "expert_parallel", "context_parallel", "tensor_parallel"):
            require(getattr(self, name) >= 0, f"devices.{name} must be at least 0")


@dataclasses.dataclass(frozen=True)
class WorldConfig:
    """How the processes of one role find each other."""

    coordinator: str = option(
        "", "For a role of several processes: HOST:PORT of process 0, or auto on a TPU pod or under Slurm."
    )
    processes: int = option(1, "With HOST:PORT, how many there are.")
    process: int = option(0, "With HOST:PORT, this one's number.")
    timeout_s: int = option(100, "If one is silent for this long, all exit, to be started again.")

    def __post_init__(self) -> None:
        if self.coordinator in ("", "auto"):
            alone = (self.processes, self.process) == (1, 0)
            require(alone, "world.processes and world.process need --world.coordinator=HOST:PORT")
        else:
            host, _, port = self.coordinator.rpartition(":")
            require(
                host and port.isdigit(), f"world.coordinator is {self.coordinator!r}, not HOST:PORT or auto"
            )
        require(0 <= self.process < self.processes, "world.process must be from 0 to world.processes - 1")
        require(self.timeout_s >= 1, "world.timeout_s must be at least 1")
