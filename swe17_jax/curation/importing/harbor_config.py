"""The fields of a Harbor task's task.toml that matter here, and those that we cannot honour."""

import re
import shlex
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from swe17_jax.curation.importing.rows import Unsupported
from swe17_jax.errors import InputError, require


class Phase(msgspec.Struct):
    """The [agent], [verifier] or [solution] table of task.toml."""

    timeout_sec: float = 600.0
    env: dict[str, str] = {}
    user: str | int = "root"
    network_mode: str = ""
    environment_mode: str = ""
    environment: dict[str, Any] | None = None
    collect: list[Any] = []


class Healthcheck(msgspec.Struct):
    """How to tell that the task's services are up."""

    command: str
    interval_sec: float = 5.0
    start_period_sec: float = 0.0
    retries: int = 3


class Environment(msgspec.Struct):
    """The [environment] table of task.toml."""

    docker_image: str = ""
    workdir: str = ""
    memory_mb: int = 0
    memory: Any = None  # the older spelling, such as "2G"
    os: str = "linux"
    network_mode: str = ""
    gpus: int = 0
    tpu: Any = None
    mcp_servers: list[Any] = []
    skills_dir: str = ""
    healthcheck: Healthcheck | None = None
    allow_internet: bool = True  # the older spelling of network_mode
    env: dict[str, str] = {}


class Config(msgspec.Struct):
    """The whole of task.toml."""

    environment: Environment = msgspec.field(default_factory=Environment)
    verifier: Phase = msgspec.field(default_factory=Phase)
    agent: Phase = msgspec.field(default_factory=Phase)
    solution: Phase = msgspec.field(default_factory=Phase)
    steps: list[Any] = []

    def unsupported(self) -> Iterator[str]:
        """Yields a reason for each feature that the task uses and that cannot be run here."""
        place, verifier = self.environment, self.verifier
        features = {
            "steps: it has several steps": self.steps,
            "mcp_servers: it needs MCP servers": place.mcp_servers,
            "gpus: it needs an accelerator": place.gpus or place.tpu,
            f"os: it needs {place.os[:40]}": place.os.lower() != "linux",
            "env: it sets variables for the agent": place.env,
            "network: it needs listed hosts": "allowlist"
            in (p.network_mode for p in (place, verifier, self.agent)),
            "user: it does not run as root": {str(verifier.user), str(self.agent.user)} - {"root", "0"},
            "verifier_environment: its tests have a container of their own": (
                verifier.environment is not None
                or verifier.environment_mode == "separate"
                or verifier.collect
            ),
        }
        return (name for name, used in features.items() if used)

    def allows_network(self, phase: Phase) -> bool:
        """Whether Harbor gives the agent, or the verifier, the network."""
        default = "public" if self.environment.allow_internet else "no-network"
        return (phase.network_mode or self.environment.network_mode or default) == "public"

    def memory_mb(self) -> int:
        """The task's memory limit in MB, from either spelling."""
        if not isinstance(size := self.environment.memory, str):
            return self.environment.memory_mb
        found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?) ?([GMK])", size.strip().upper())
        if not found:
            raise InputError(f"task.toml: memory is {size[:40]!r}, not a size such as '2G'")
        return int(float(found[1]) * {"G": 1024, "M": 1, "K": 1 / 1024}[found[2]])


def parse(text: str) -> Config:
    """Parses and checks the text of a task.toml."""
    try:
        return msgspec.convert(tomllib.loads(text), Config, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"task.toml: {error}") from None


def exports(env: Mapping[str, str]) -> str:
    """Shell lines that set the variables. One read from the host gets its default, so no secret is stored."""
    lines = []
    for name, value in env.items():
        require(re.fullmatch(r"[A-Za-z_]\w*", name), f"task.toml: {name[:40]!r} cannot name a variable")
        if found := re.fullmatch(r"\$\{([^}:]+)(?::-(.*))?\}", value):
            if found[2] is None:
                raise Unsupported(f"env: it needs {found[1][:40]} from the host")
            value = found[2]
        lines.append(f"export {name}={shlex.quote(value)}\n")
    return "".join(lines)
