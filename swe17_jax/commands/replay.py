"""`swe17 replay`: recomputes a run from its ledger, and compares the result with what was published."""

import dataclasses
import json
import math
from typing import Any

import jax
from jax.sharding import Mesh

from swe17_jax.commands.flags import parse
from swe17_jax.config import OBJECTIVE_HELP
from swe17_jax.distributed import world
from swe17_jax.distributed.config import DeviceConfig, WorldConfig
from swe17_jax.distributed.operations import follow
from swe17_jax.distributed.processes import joined
from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.errors import Error
from swe17_jax.options import flatten, option, override, section
from swe17_jax.run.devices import check_devices
from swe17_jax.run.load import StoredRun, read_stored
from swe17_jax.run.roles import make_method, trainer_mesh
from swe17_jax.store.backends import RUN_DIR_HELP, open_store
from swe17_jax.train.audit import Audit, audit
from swe17_jax.train.step import Method


@dataclasses.dataclass(frozen=True)
class ReplayConfig:
    """The flags of `swe17 replay`."""

    run_dir: str = option("", RUN_DIR_HELP)
    from_step: int = option(-1, "The step of the checkpoint to start from. -1 is the earliest that is kept.")
    objective: str = option("", OBJECTIVE_HELP)
    json: bool = option(False, "Print one JSON object.")
    world: WorldConfig = section(WorldConfig)


def replay(config: ReplayConfig) -> Audit:
    """Recomputes the run, on a mesh and with settings as near to its own as this machine allows."""
    store = open_store(config.run_dir)
    check_devices(DeviceConfig())
    run = read_stored(store, config.run_dir)

    def set_up(settings: dict[str, Any]) -> Method:
        flags = {name: settings[name] for name in flatten(run.config) if name in settings}
        flags["devices.dtype"] = settings.get("dtype", run.config.devices.dtype)
        flags["objective"] = config.objective
        then = dataclasses.replace(run, config=override(run.config, flags))
        return make_method(then, _nearest_mesh(then, settings.get("mesh")))

    return audit(store, None if config.from_step == -1 else config.from_step, set_up)


def _nearest_mesh(run: StoredRun, shape: object) -> Mesh:
    """The mesh that a ledger entry lists, if this machine has the devices, and otherwise the default."""
    if isinstance(shape, list) and len(shape) in (4, 5) and all(isinstance(n, int) and n > 0 for n in shape):
        data, _, expert, tensor, context = [*shape, 1][:5]
        count = math.prod(shape)
        if count == jax.device_count() or (count < jax.device_count() and world.size() == 1):
            return make_mesh(jax.devices()[:count], data=data, expert=expert, context=context, tensor=tensor)
    return trainer_mesh(run, DeviceConfig())


def main(title: str, argv: list[str]) -> None:
    """Runs the command."""
    config = parse(title, argv, ReplayConfig())
    with joined(config.world):
        result = replay(config)
        follow()  # only the leader prints
        _show(result, config.json)


def _show(result: Audit, as_json: bool) -> None:
    verdict = "matches what was published" if result.matches else "no match"
    text = f"From step {result.from_step} to step {result.to_step}: digest {result.digest}, {verdict}"
    print(json.dumps(dataclasses.asdict(result)) if as_json else text)
    if not result.matches:
        unlike = f". Unlike in the run: {', '.join(result.differences)}" if result.differences else ""
        raise Error("; ".join(result.problems[:4]) + unlike)
