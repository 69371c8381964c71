"""What one program needs of a chip, whether a compiler said so or a formula."""

from typing import NamedTuple

from jax.sharding import AbstractMesh, Mesh

from swe17_jax.engine.native.weights import abstract_weights
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.kv_cache import Cache
from swe17_jax.model.transformer import Params
from swe17_jax.planning.config import PlanConfig
from swe17_jax.planning.traffic import Collective
from swe17_jax.run.footprint import Spent, Workload
from swe17_jax.run.roles import parking_rows


class Needs(NamedTuple):
    memory: Spent
    collectives: list[Collective] | None  # None if they are not known
    hlo: str = ""  # the compiled program, if there is one


def engine_arrays(
    config: PlanConfig, model: ModelConfig, workload: Workload, mesh: Mesh | AbstractMesh
) -> tuple[Params, Cache, Cache]:
    """Returns the shapes and places of the engine's weights, its cache, and its parked contexts."""
    slots = config.engine.slots
    parking = parking_rows(slots, config.rollout.group_size, config.agent.max_turns)
    cache, parked = (
        Cache.abstract(model, rows, workload.context, workload.dtype, mesh) for rows in (slots, parking)
    )
    return abstract_weights(model, workload.dtype, mesh), cache, parked
