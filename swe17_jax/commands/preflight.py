"""`swe17 preflight`: tries the store, the sandbox and the devices, before a role loads a model."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from swe17_jax.commands.flags import parse
from swe17_jax.commands.rollout import HostConfig
from swe17_jax.config import RunConfig
from swe17_jax.distributed import world
from swe17_jax.distributed.processes import joined
from swe17_jax.distributed.sharding import AXES, make_mesh, slices_of
from swe17_jax.errors import Error, require
from swe17_jax.model.hf import hub
from swe17_jax.options import option, override
from swe17_jax.presets import PRESETS
from swe17_jax.run.devices import check_devices, mesh_for
from swe17_jax.sandbox import check_sandbox
from swe17_jax.store.backends import RUN_DIR_HELP, open_store

_SCRATCH = "preflight"  # no key of a run begins with this


@dataclasses.dataclass(frozen=True)
class PreflightConfig(RunConfig, HostConfig):
    """The settings of both roles, so that either's flag file parses."""

    run_dir: str = option("", RUN_DIR_HELP)
    model: str = option("", "A hub id or a folder, whose config.json the mesh must divide. Empty: no check.")

    def __post_init__(self) -> None:
        """How settings go together is left to the role."""


def preflight(config: PreflightConfig) -> None:
    """Prints a line for each check. If one fails in any process, all of them fail."""
    require(config.run_dir, "--run_dir is required")
    failed = []

    def check(name: str, attempt: Callable[[], str]) -> bool:
        try:
            print(f"ok      {name}: {attempt()}", flush=True)
        except (Error, OSError, RuntimeError) as error:  # JAX raises the last when a back end does not start
            print(f"FAILED  {name}: {error}", flush=True)
            failed.append(name)
        return name not in failed

    with contextlib.ExitStack() as stack:

        def devices() -> str:
            stack.enter_context(joined(config.world))
            check_devices(config.devices)
            return _all_reduce()

        # These two come first, so that they are seen even if another process never joins.
        check("store", lambda: _store(config.run_dir))
        check("sandbox", lambda: _sandbox(config))
        if check("devices", devices) and config.model:
            check("model", lambda: _model(config))
        elif config.model:
            print("skipped model: it needs the devices", flush=True)
        require(not failed, f"preflight failed: {', '.join(failed)}")
        world.collect(None, None)  # the leader must not end the world with 0 before the others have passed


def _store(run_dir: str) -> str:
    store, folder = open_store(run_dir), f"{_SCRATCH}/{uuid.uuid4().hex}"
    written, created = keys = f"{folder}/a", f"{folder}/b"
    try:
        store.put(written, b"written")
        require(
            store.create(created, b"created"), f"a create-only write to a new key of {run_dir} was refused"
        )
        require(
            not store.create(written, b"replaced"),
            f"{run_dir} let a create-only write replace an object, so two trainers could not be told apart",
        )
        read = [store.get(key) for key in keys]
        require(read == [b"written", b"created"], f"{run_dir} did not give back what was written")
        require(tuple(store.list(folder)) == keys, f"{run_dir} did not list what was written")
    except BaseException:
        for key in keys:
            with contextlib.suppress(Error):  # the first failure is the one to report
                store.delete(key)
        raise
    for key in keys:
        store.delete(key)
    require(not store.list(folder), f"{store.url(folder)} is still listed after it was deleted")
    return f"write, create-only write, read, list and delete in {run_dir}"


def _sandbox(config: PreflightConfig) -> str:
    check_sandbox(config.sandbox)
    if config.sandbox.kind == "kubernetes" and not config.sandbox.image:
        return f"the cluster answers for the namespace {config.sandbox.namespace}"
    return f"Python starts in the {config.sandbox.kind} sandbox"


def _all_reduce() -> str:
    """Device i holds i + 1, and each must end up with the sum."""
    mesh, count = make_mesh(), jax.device_count()
    numbers, spread = np.arange(1, count + 1, dtype=np.int32), PartitionSpec(AXES)
    held = jax.make_array_from_callback(numbers.shape, NamedSharding(mesh, spread), numbers.__getitem__)
    add = jax.shard_map(lambda x: jax.lax.psum(x, AXES), mesh=mesh, in_specs=spread, out_specs=spread)
    expected = count * (count + 1) // 2
    for shard in jax.jit(add)(held).addressable_shards:
        found = shard.data.item()
        require(found == expected, f"an all-reduce gave {found} on {shard.device}, not {expected}")
    return (
        f"all-reduce over {count} × {jax.devices()[0].device_kind} "
        f"(processes: {world.size()}, slices: {slices_of(jax.devices())})"
    )


def _model(config: PreflightConfig) -> str:
    mesh = mesh_for(hub.read_shape(config.model), config.devices)
    return f"{config.model} goes on {' × '.join(f'{axis} {size}' for axis, size in mesh.shape.items())}"


def _defaults(given: dict[str, Any]) -> PreflightConfig:
    preset = PRESETS.get(given.get("preset", ""))
    return override(PreflightConfig(), dict(preset.settings) if preset else {})


def main(title: str, argv: list[str]) -> None:
    """Runs the command."""
    title += " It takes the flags of train and of rollout, and uses those that it can check."
    preflight(parse(title, argv, PreflightConfig(), _defaults))
