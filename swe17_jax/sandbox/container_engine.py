"""Containers on this machine, run by Docker or Podman."""

import collections
import contextlib
import os
import resource
import secrets
import selectors
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence

from swe17_jax.errors import SandboxError
from swe17_jax.progress import say
from swe17_jax.sandbox.config import MAX_BUILD_MB, MAX_PROCESSES, SandboxConfig
from swe17_jax.sandbox.container import CAPABILITIES, ENVIRONMENT
from swe17_jax.sandbox.procfs import ProcessTree
from swe17_jax.sandbox.shell import SHELL, STDERR, STDOUT
from swe17_jax.sandbox.watch import ContainerDisk, Watch

_PROGRAMS = ("docker", "podman")
_CALL_S = 120.0
_EXIT_S = 10.0  # for a container to end by itself

_OPTIONS = (
    *("--rm", "--interactive", "--pull=never", "--hostname=sandbox", "--log-driver=none"),
    # The shell is process 1, which nothing inside can kill.
    *("--entrypoint=bash", "--init=false", "--no-healthcheck", "--stop-timeout=0"),
    *("--user=0:0", "--security-opt=no-new-privileges", "--cap-drop=ALL", f"--pids-limit={MAX_PROCESSES}"),
    *(f"--cap-add={name}" for name in CAPABILITIES),
    *(f"--env={name}={value}" for name, value in ENVIRONMENT.items()),
    # Podman's defaults may be above our own hard limits, and then nothing starts.
    *(
        f"--ulimit={name}={min(n for n in (resource.getrlimit(limit)[1], 1 << 15) if n > 0)}"
        for name, limit in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC))
    ),
    # Both engines would pass on the host's proxies, whose addresses can hold passwords.
    *(
        f"--env={case(f'{kind}_proxy')}="
        for kind in ("http", "https", "ftp", "all", "no")
        for case in (str.lower, str.upper)
    ),
)

_pulling: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)  # by the image's name


class EngineContainer:
    """Implements `shell.Container`. The engine removes it when its input ends, as when this process dies."""

    def __init__(self, config: SandboxConfig, image: str, read_only: Sequence[str] = ()) -> None:
        """The folders `read_only` are mounted where this machine has them."""
        self._config, self._image = config, image
        self._engine, self._name = engine_with(config, image), f"swe17-{secrets.token_hex(8)}"
        self._networks: list[str] = []  # from which it is cut off until the verifier runs
        self._watched: tuple[ProcessTree, ContainerDisk] | None = None
        self._last_words = b""
        memory = f"{config.memory_mb}m"
        self._client = subprocess.Popen(
            [
                *(self._engine, "run", f"--name={self._name}", *_OPTIONS),
                *(f"--memory={memory}", f"--memory-swap={memory}"),
                *(f"--volume={folder}:{folder}:ro" for folder in read_only),
                f"--network={'none' if config.network == 'off' else 'bridge'}",
                *(image, "-c", f"# {self._name}{SHELL}"),  # the first line lets the watch find the process
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            cwd=tempfile.gettempdir(),  # where an older Podman leaves a file, `oom`, if memory runs out
        )
        assert self._client.stdin and self._client.stdout and self._client.stderr
        self._input, self._pipes = self._client.stdin, selectors.PollSelector()
        self._pipes.register(self._client.stdout, selectors.EVENT_READ, STDOUT)
        self._pipes.register(self._client.stderr, selectors.EVENT_READ, STDERR)

    def send(self, data: bytes) -> None:
        """Writes to the shell's input."""
        if self._input.closed:
            raise SandboxError("the container has been removed")
        with contextlib.suppress(BrokenPipeError):  # `receive` will say why
            self._input.write(data)
            self._input.flush()

    def receive(self, timeout_s: float) -> list[tuple[int, bytes]]:
        """What the shell has written."""
        if self._input.closed or not self._pipes.get_map():
            said = self._last_words.decode(errors="replace").strip()
            raise SandboxError(f"{self._engine} cannot run {self._image!r}: {said or 'it broke off'}")
        pieces = []
        for key, _ in self._pipes.select(timeout_s):
            pieces.append((key.data, data := os.read(key.fd, 1 << 20)))
            if not data:
                self._pipes.unregister(key.fileobj)
            elif key.data == STDERR:
                self._last_words = (self._last_words + data)[-300:]
        return pieces

    def watch(self, config: SandboxConfig) -> Watch:
        """Begins to hold a command to its limits. They count the container's services too."""
        if not self._watched:  # the container has just come up, and only our own first script is running
            tree = ProcessTree(self._client.pid, f"bash\0-c\0# {self._name}")
            limit_mb = max(self._config.disk_mb, MAX_BUILD_MB)
            self._watched = tree, ContainerDisk(tree.first, limit_mb)
            if self._config.network == "verifier":
                self._disconnect()
        return Watch(config, *self._watched)

    def connect(self) -> None:
        """Gives it the network."""
        for network in self._networks:
            self._ask("network", "connect", network, self._name)

    def close(self) -> None:
        """Removes the container."""
        if self._input.closed:
            return
        with contextlib.suppress(BrokenPipeError):
            self._input.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._client.wait(_EXIT_S)
        if self._client.returncode != 0:
            _call(self._engine, "rm", "--force", "--volumes", self._name)
            self._client.kill()
        self._client.__exit__(None, None, None)

    def _disconnect(self) -> None:
        """Neither engine can connect a container that began with no network."""
        names = "{{range $name, $_ := .NetworkSettings.Networks}}{{$name}} {{end}}"
        self._networks = self._ask("inspect", f"--format={names}", self._name).split()
        if not self._networks:
            raise SandboxError(
                f"{self._engine} does not name the container's network, so it cannot be cut off"
            )
        for network in self._networks:
            self._ask("network", "disconnect", network, self._name)

    def _ask(self, *args: str) -> str:
        reply = _call(self._engine, *args)
        if reply.returncode:
            raise SandboxError(f"`{self._engine} {' '.join(args[:2])}` fails: {reply.stderr.strip()[-300:]}")
        return reply.stdout


def engine_with(config: SandboxConfig, image: str) -> str:
    """The path of an engine that has the image, after pulling it if the user allows that."""
    for engine in _installed(config.container):
        if _has(engine, image):
            return engine
    engine = working(config.container, image)
    if not config.pull:
        raise SandboxError(
            f"the image {image!r} is not here; give --sandbox.pull, or run `{_pull(engine, image)}`"
        )
    with _pulling[image]:  # a group's episodes all ask at once
        if not _has(engine, image):
            say(f"Pulling {image}")
            if subprocess.run([engine, "pull", image], stdin=subprocess.DEVNULL, stdout=STDERR).returncode:
                raise SandboxError(f"`{_pull(engine, image)}` failed")
    return engine


def working(program: str, image: str) -> str:
    """The first engine that answers. `image` is named in the error if there is none."""
    faults = []
    for engine in _installed(program):
        reply = _call(engine, "info")
        if reply.returncode == 0:
            return engine
        faults.append(f"`{engine} info` fails: {reply.stderr.strip()[-300:]}")
    absent = f"--sandbox.container={program} is not a program" if program else "neither is installed"
    raise SandboxError(
        f"the image {image!r} needs Docker or Podman, but {'; '.join(faults) or absent}\n"
        f"Once one works, get the image with `{_pull(program or _PROGRAMS[0], image)}`."
    )


def _has(engine: str, image: str) -> bool:
    return _call(engine, "image", "inspect", image).returncode == 0


def _installed(program: str) -> list[str]:
    found = map(shutil.which, [program] if program else _PROGRAMS)
    return [os.path.abspath(path) for path in found if path]


def _pull(engine: str, image: str) -> str:
    return f"{os.path.basename(engine)} pull {image}"


def _call(*argv: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_CALL_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 1, "", str(error))
