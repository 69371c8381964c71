"""Compiles a run's real programs for a TPU topology, and reports the memory that each needs on a chip."""

import dataclasses
import json
import math
import re
from collections.abc import Sequence
from typing import Any

import jax

from swe17_jax.agent.limits import most_context
from swe17_jax.commands.flags import parse
from swe17_jax.config import RunConfig
from swe17_jax.distributed.topology import chip_memory, compile_only_devices
from swe17_jax.engine.native import steps
from swe17_jax.engine.native.weights import abstract_weights
from swe17_jax.errors import Error, require
from swe17_jax.model.hf import hub
from swe17_jax.model.kv_cache import Cache
from swe17_jax.model.transformer import count_parameters
from swe17_jax.options import option
from swe17_jax.progress import say
from swe17_jax.run.devices import mesh_for
from swe17_jax.run.roles import parking_rows, rl_learner

# The compiler refuses a program that does not fit, and gives its size only in words.
_OVERFLOW = re.compile(
    r"(?:hbm\. Used |(?P<temporaries>HLO temporaries \()|Allocation \(size=)(?P<size>[\d.]+)(?P<unit>[KMGT]?)"
)

Spent = dict[str, int]  # bytes on one chip, by purpose


@dataclasses.dataclass(frozen=True)
class PlanConfig(RunConfig):
    """A run's settings, and the accelerators to plan for."""

    model: str = option("", "A hub id, a folder, or a config.json of any name. No weights are read.")
    topology: str = option("", "A TPU slice, such as v5p:8x8x16 or v6e:2x4.")
    slices: int = option(1, "How many such slices make the one mesh.")
    seq_len: int = option(0, "Tokens in a context. 0: as --agent.context says.")
    role: str = option("both", "Whose programs to compile.", choices=("both", "train", "rollout"))
    kept_per_token: int = option(
        0, "Room for kept-sets: their mean size over a row's tokens. 0: as in a run."
    )
    json: bool = option(False, "Print one JSON object.")

    def __post_init__(self) -> None:
        require(self.slices >= 1, "slices must be at least 1")
        require(min(self.seq_len, self.kept_per_token) >= 0, "seq_len and kept_per_token must be at least 0")


def plan(config: PlanConfig, devices: Sequence[jax.Device] | None = None) -> dict[str, Any]:
    """`devices` stand in for the topology's, and their own compiler for the TPU's."""
    require(config.model and config.topology, "--model and --topology are required")
    model, memory = hub.read_shape(config.model), chip_memory(config.topology)
    length = config.seq_len or most_context(config.agent, model.max_positions)
    require(length <= model.max_positions, f"a context of {length} is past the model's {model.max_positions}")
    mesh = mesh_for(model, config.devices, devices or compile_only_devices(config.topology, config.slices))
    dtype = "bfloat16" if config.devices.dtype == "auto" else config.devices.dtype
    result: dict[str, Any] = {"parameters": count_parameters(model), "topology": config.topology}
    result |= {"mesh": dict(mesh.shape), "seq_len": length, "hbm_per_chip": memory, "programs": {}}

    if config.role != "rollout":
        learner = rl_learner(config, model, length, dtype, mesh, config.kept_per_token)
        state, batch = learner.abstract_state, learner.abstract_batch()
        _, rows, row_length = batch.rows.tokens.shape
        result |= {"microbatch_tokens": rows * row_length, "kept_capacity": batch.rows.kept_ids.shape[-1]}
        held = {"masters": state.params, "gradient": state.params}
        traced, moments = learner.trace(), {"optimizer": state.optimizer}
        with jax.set_mesh(mesh):
            train = _measure(
                "train", traced["gradient"].lower(), held | {"batch": batch.rows}, moments, memory
            )
            update = _measure("update", traced["update"].lower(), held | moments, {}, memory)
        result["programs"] |= {"train": train, "update": update}
    if config.role != "train":
        slots, weights = config.engine.slots, abstract_weights(model, dtype, mesh)
        parking = parking_rows(slots, config.rollout.group_size, config.agent.max_turns)
        cache, parked = (Cache.abstract(model, count, length, dtype, mesh) for count in (slots, parking))
        result["slots"] = slots
        with jax.set_mesh(mesh):
            programs = steps.lower(model, config.sampling, config.engine.steps_per_call, weights, cache)
        for name, lowered in programs.items():
            held = {"weights": weights, "cache": cache}
            result["programs"][name] = _measure(name, lowered, held, {"parked": parked}, memory)
    most = max(sum(spent.values()) for spent in result["programs"].values())
    return result | {"bytes_per_chip": most, "fits": most <= memory}


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _measure(
    name: str, lowered: jax.stages.Lowered, held: dict[str, Any], beside: dict[str, Any], memory: int
) -> Spent:
    """Whatever the compiler needs beyond the arrays that are `held` counts as temporaries.

    Those `beside` it are on the chip too, but are not the program's.
    """
    say(f"Compiling {name}; a large model takes minutes")
    spent = {purpose: _bytes(tree) for purpose, tree in held.items()}
    try:
        used: Any = lowered.compile().memory_analysis()
        total = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        total += used.temp_size_in_bytes + used.generated_code_size_in_bytes
    except jax.errors.JaxRuntimeError as error:
        if not (found := _OVERFLOW.search(str(error))):
            raise Error(f"{name} does not compile: {str(error)[:1000]}") from None
        total = int(float(found["size"]) * 1024 ** " KMGT".index(found["unit"] or " "))
        total = max(total + sum(spent.values()) * bool(found["temporaries"]), memory + 1)
    idle = {purpose: _bytes(tree) for purpose, tree in beside.items()}
    return spent | idle | {"temporaries": max(total - sum(spent.values()), 0)}


def describe(result: dict[str, Any]) -> str:
    """The plan as text for people."""

    def gib(size: int) -> str:
        return f"{size / 2**30:.2f}"

    mesh = " × ".join(f"{size} {axis}" for axis, size in result["mesh"].items())
    lines = [
        f"{result['parameters']:,} parameters on {result['topology']} ({mesh}), {result['seq_len']:,} tokens"
    ]
    for name, spent in result["programs"].items():
        parts = ", ".join(f"{purpose} {gib(size)}" for purpose, size in spent.items())
        lines.append(f"{name}: {gib(sum(spent.values()))} GiB a chip ({parts})")
    if "kept_capacity" in result:
        lines.append(
            f"A pass of the trainer takes {result['microbatch_tokens']:,} tokens, "
            f"with room for {result['kept_capacity']:,} kept-set entries in each row"
        )
    if "slots" in result:
        lines.append(f"The engine decodes {result['slots']} sequences at once")
    verdict = "Fits" if result["fits"] else "Does not fit"
    return "\n".join(
        [*lines, f"{verdict}: {gib(result['bytes_per_chip'])} of {gib(result['hbm_per_chip'])} GiB"]
    )


def main(title: str, argv: list[str]) -> None:
    """Prints the plan, as text or JSON."""
    config = parse(f"{title} It takes the flags of `swe17 train` too.", argv, PlanConfig())
    result = plan(config)
    print(json.dumps(result) if config.json else describe(result))
