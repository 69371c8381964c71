"""Chooses the sandbox for a task, and checks that this machine can make it."""

import contextlib
import dataclasses
from collections.abc import Iterable

from swe17_jax.errors import SandboxError, require
from swe17_jax.protocols import Sandbox
from swe17_jax.records import Task
from swe17_jax.sandbox import container_engine
from swe17_jax.sandbox.config import SandboxConfig
from swe17_jax.sandbox.container import ContainerSandbox
from swe17_jax.sandbox.local import LocalSandbox


def open_sandbox(config: SandboxConfig, task: Task | None = None) -> Sandbox:
    """Opens a fresh sandbox with the task's limits, without its files. The caller closes it."""
    if task:
        config = dataclasses.replace(
            config,
            timeout_s=max(config.timeout_s, task.timeout_s),
            memory_mb=max(config.memory_mb, task.memory_mb),
        )
        if task.image:
            return ContainerSandbox(config, task.image, task.workdir)
    return LocalSandbox(config, task.files if task else ())


def check_sandbox(config: SandboxConfig, tasks: Iterable[Task] = ()) -> None:
    """Fails before any long work if this machine cannot make the kinds of sandbox that `tasks` need."""
    images = [task.image for task in tasks]
    if any(images):
        container_engine.working(config.container, next(filter(None, images)))
    if not images or not all(images):
        _start_python(config)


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
