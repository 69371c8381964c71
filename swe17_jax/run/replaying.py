"""Recomputes a stored run, on a mesh and with settings as near to its own as this machine allows."""

import dataclasses
from typing import Any

import jax
from jax.sharding import Mesh

from swe17_jax.options import flatten, option, override
from swe17_jax.run.roles import make_learner
from swe17_jax.run.stored import read_stored
from swe17_jax.run.stores import RUN_DIR_HELP, open_store
from swe17_jax.sharding import make_mesh
from swe17_jax.train.audit import Audit, audit
from swe17_jax.train.learner import Learner
from swe17_jax.train.plan import Plan


@dataclasses.dataclass(frozen=True)
class ReplayConfig:
    run_dir: str = option("", RUN_DIR_HELP)
    from_step: int = option(-1, "The step of the checkpoint to start from. -1 is the earliest that is kept.")
    json: bool = option(False, "Print one JSON object.")


def replay(config: ReplayConfig) -> Audit:
    store = open_store(config.run_dir)
    run = read_stored(store, config.run_dir)

    def set_up(settings: dict[str, Any]) -> tuple[Plan, Learner]:
        flags = {name: settings[name] for name in flatten(run.config) if name in settings}
        flags["devices.dtype"] = settings.get("dtype", run.config.devices.dtype)
        then = dataclasses.replace(run, config=override(run.config, flags))
        return make_learner(then, _nearest_mesh(settings.get("mesh")))

    return audit(store, None if config.from_step == -1 else config.from_step, set_up)


def _nearest_mesh(shape: object) -> Mesh:
    match shape:
        case [int(data), int(model)] if 1 <= data * model <= jax.device_count():
            return make_mesh(model, jax.devices()[: data * model])
    return make_mesh()
