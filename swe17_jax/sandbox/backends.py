"""Chooses the sandbox for a task, and checks that this machine can make it."""

import contextlib
import dataclasses
import functools
import importlib.util
import re
from collections.abc import Iterable

from swe17_jax.errors import BrokenTask, SandboxError, require
from swe17_jax.progress import say
from swe17_jax.protocols import Sandbox
from swe17_jax.records import Task
from swe17_jax.sandbox import container_engine
from swe17_jax.sandbox.config import NETWORKS, SandboxConfig
from swe17_jax.sandbox.container import ContainerSandbox
from swe17_jax.sandbox.local import LocalSandbox, toolchains

_NO_TASK = Task("", "", {}, {})
_NAMED = 10  # tasks in a message


def open_sandbox(
    config: SandboxConfig, task: Task | None = None, *, for_verifier: bool = False, for_harness: bool = False
) -> Sandbox:
    """Opens a fresh sandbox with the task's limits, without its files. The caller closes it."""
    task = task or _NO_TASK
    if _lacks_network(config, task):
        raise SandboxError(
            f"task {task.id!r} needs the network; --sandbox.network={task.network_for} allows it"
        )
    config = dataclasses.replace(
        config,
        timeout_s=max(config.timeout_s, task.timeout_s),
        memory_mb=max(config.memory_mb, task.memory_mb),
        network=_network(config, task, for_verifier),
    )
    if config.kind != "kubernetes" and not task.image:
        return LocalSandbox(config, task.files)
    task = dataclasses.replace(task, image=task.image or _default_image(config))
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,511}", task.image):
        raise BrokenTask(f"{task.image!r:.80} is not the name of an image")
    if config.kind == "kubernetes":
        _require_client()
        from swe17_jax.sandbox.pods import Pod

        return ContainerSandbox(config, task, functools.partial(Pod, config, task.image))
    # A task's image does not have the user's harness.
    mounted = toolchains(config) if for_harness else ()
    start = functools.partial(container_engine.EngineContainer, config, task.image, mounted)
    return ContainerSandbox(config, task, start, mounted)


def check_sandbox(config: SandboxConfig, tasks: Iterable[Task] = ()) -> None:
    """Fails before any long work if this machine cannot make the kinds of sandbox that `tasks` need."""
    tasks = list(tasks)
    if refused := [task for task in tasks if _lacks_network(config, task)]:
        names = ", ".join(task.id for task in refused[:_NAMED]) + (", ..." if len(refused) > _NAMED else "")
        needed = max((task.network_for for task in refused), key=NETWORKS.index)
        message = f"{len(refused)} tasks need the network, which --sandbox.network={needed} allows: {names}"
        require(len(refused) < len(tasks), message)
        say(f"Warning: {message}")
    images = [task.image for task in tasks]
    if config.kind == "kubernetes":
        _require_client()
        from swe17_jax.sandbox import pods

        pods.sweep(config.namespace)
        if not all(images) or config.image:
            _start_python(config)
        return
    if any(images):
        container_engine.working(config.container, next(filter(None, images)))
    if not images or not all(images):
        _start_python(config)


def _lacks_network(config: SandboxConfig, task: Task) -> bool:
    return task.network_for in NETWORKS and NETWORKS.index(task.network_for) > NETWORKS.index(config.network)


def _network(config: SandboxConfig, task: Task, for_verifier: bool) -> str:
    """One sandbox's own setting. It stays "verifier" only if the sandbox will be handed to the verifier."""
    if task.network_for == "nobody":
        return "off"
    if config.network == "verifier" and not task.in_place:
        return "all" if for_verifier else "off"
    return config.network


def _default_image(config: SandboxConfig) -> str:
    if not config.image:
        raise SandboxError("a task without an image needs --sandbox.image, to run in a pod")
    return config.image


def _require_client() -> None:
    if not importlib.util.find_spec("kubernetes"):
        raise SandboxError("--sandbox.kind=kubernetes needs `pip install 'swe17_jax[kubernetes]'`")


def _start_python(config: SandboxConfig) -> None:
    with contextlib.closing(open_sandbox(config)) as sandbox:
        try:
            outcome = sandbox.run([sandbox.python, "-S", "-B", "-c", "import math"])
        except SandboxError as error:
            reason = str(error)
        else:
            require(not outcome.timed_out, f"--sandbox.timeout_s={config.timeout_s} is too short for Python")
            if outcome.exit_code == 0:
                return
            reason = outcome.stderr.strip()[-300:] or f"Python exited with status {outcome.exit_code}"
    message = f"the {config.kind} sandbox cannot start: {reason}"
    if config.kind == "bubblewrap":
        message += (
            "\nOn a disposable machine, --sandbox.kind=unisolated runs the model's code as a bare process: "
            "the same limits, but with access to your files and the network."
        )
    raise SandboxError(message)
