"""The kind of sandbox and its limits."""

import dataclasses

from swe17_jax.errors import require
from swe17_jax.options import option
from swe17_jax.parallel import usable_cores

KINDS = ("bubblewrap", "unisolated", "kubernetes")
NETWORKS = ("off", "verifier", "all")  # each allows what the one before it does
WORKSPACE = "/workspace"  # where commands see it, unless an image has its own
MAX_COMMAND_BYTES = 100_000  # Linux takes no argument over 128 KiB
MAX_TIMEOUT_S = 86400
MAX_FILE_MB = 64
MAX_FILES = 200_000
MAX_PROCESSES = 2048  # and threads, of one command
MAX_BUILD_MB = 16 << 10  # of a container's files, since a repository's build can be large
_PODS_AT_ONCE = 64


@dataclasses.dataclass(frozen=True)
class SandboxConfig:
    """The `--sandbox.*` flags."""

    kind: str = option(
        "bubblewrap",
        "Where model-written code runs. 'unisolated' is a bare process with the same limits, which can reach "
        "your files and the network. A task with an image gets a container, or with 'kubernetes' a pod.",
        choices=KINDS,
    )
    timeout_s: float = option(
        5.0, "Seconds for one command, or for all of a task's cases. Waiting for a core does not count."
    )
    memory_mb: int = option(1024, "MB of memory for all of a command's processes together.")
    disk_mb: int = option(1024, "MB that a sandbox's files may grow by. A container has at least 16 GB.")
    output_kb: int = option(64, "KB kept of a command's stdout, and of its stderr: the head and the tail.")
    packages: str = option("", "A folder made by `pip install --target`, from which the sandbox can import.")
    toolchains: str = option(
        "", "Folders, joined by ':', that the sandbox can read, with the bin/ of each on its PATH."
    )
    container: str = option(
        "",
        "The program that runs tasks' images: docker, podman or a path. By default, one that has the image.",
    )
    pull: bool = option(False, "Pull a task's image when it is first needed, if this machine lacks it.")
    network: str = option("off", "Who gets the network: the verifier, or the agent too.", choices=NETWORKS)
    namespace: str = option("swe17-sandboxes", "With kubernetes: where the pods are made.")
    image: str = option(
        "", "With kubernetes: the image for tasks that name none. It needs Python and pytest."
    )
    cpus: float = option(1.0, "With kubernetes: the cores of each pod.")

    @property
    def at_once(self) -> int:
        """How many grades are worth running side by side."""
        return _PODS_AT_ONCE if self.kind == "kubernetes" else usable_cores()

    def __post_init__(self) -> None:
        require(self.network in NETWORKS, f"sandbox.network is {self.network!r}, not one of {NETWORKS}")
        require(0.01 <= self.cpus <= 1024, f"sandbox.cpus is {self.cpus}, not from 0.01 to 1024")
        require(self.kind == "kubernetes" or not self.image, "sandbox.image needs --sandbox.kind=kubernetes")
        require(self.kind in KINDS, f"sandbox.kind is {self.kind!r}, not one of {KINDS}")
        require(
            0 < self.timeout_s <= MAX_TIMEOUT_S,
            f"sandbox.timeout_s is {self.timeout_s}, not in (0, {MAX_TIMEOUT_S}]",
        )
        require(self.memory_mb >= 64, f"sandbox.memory_mb is {self.memory_mb}; Python needs at least 64")
        require(self.disk_mb >= 1, f"sandbox.disk_mb is {self.disk_mb}, not at least 1")
        require(self.output_kb >= 1, f"sandbox.output_kb is {self.output_kb}, not at least 1")
