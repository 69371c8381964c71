"""Says whether a run fits a topology, and what its step would cost there."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AbstractMesh

from swe17_jax.agent.limits import most_context
from swe17_jax.distributed.sharding import ways
from swe17_jax.distributed.topology import Topology, compile_only_devices, has_tpu_compiler, read_topology
from swe17_jax.engine.native.passes import Sizes
from swe17_jax.errors import require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.hf import hub
from swe17_jax.model.transformer import count_parameters
from swe17_jax.planning import compiled, estimated
from swe17_jax.planning.config import PlanConfig
from swe17_jax.planning.flops import forward_flops, kl_flops, muon_flops, training_flops
from swe17_jax.planning.needs import Needs
from swe17_jax.planning.roofline import roofline
from swe17_jax.planning.traffic import bytes_by_kind
from swe17_jax.recipe.objective import needs_whole_episodes
from swe17_jax.run.devices import choose_mesh, on_devices
from swe17_jax.run.engine_layout import choose_engine_mesh, fit_cache, most_cache_tokens
from swe17_jax.run.footprint import Workload
from swe17_jax.run.plugin import load_objective
from swe17_jax.run.roles import kept_per_token
from swe17_jax.train.losses import replays


def plan(config: PlanConfig, devices: Sequence[jax.Device] | None = None) -> dict[str, Any]:
    """Returns what `swe17 plan --json` prints. Any `devices` stand in for the topology's."""
    require(config.model and config.topology, "--model and --topology are required")
    model, topology = (
        hub.read_shape(config.model).with_lora(config.lora),
        read_topology(config.topology, config.slices),
    )
    workload, memory = planned_workload(config, model), topology.chip.usable_memory()
    if not devices and (topology.chip.platform == "gpu" or has_tpu_compiler()):
        devices = compile_only_devices(topology)
    if config.hlo:
        require(devices, "--hlo needs the TPU compiler: pip install 'jax[tpu]'")
        Path(config.hlo).mkdir(parents=True, exist_ok=True)

    result: dict[str, Any] = {
        "parameters": count_parameters(model),
        "topology": config.topology,
        "estimate": not devices,
        "seq_len": workload.context,
        "hbm_per_chip": memory,
    }
    needs: dict[str, Needs] = {}
    if config.role != "rollout":
        mesh = choose_mesh(model, config.devices, topology.size, topology.slices, memory, workload)
        if devices:
            programs = compiled.training_programs(config, model, workload, on_devices(mesh, devices))
            needs |= {program.name: compiled.measure(program, topology) for program in programs}
        else:
            needs |= estimated.training_needs(model, workload, mesh, topology)
        result |= {"mesh": dict(mesh.shape), **_step_costs(config, model, workload, mesh, topology, needs)}
    if config.role != "train":
        dtype, platform = workload.dtype, topology.chip.platform
        mesh = choose_engine_mesh(model, config.devices, topology.size, memory, dtype)
        engine = fit_cache(config.engine, model, workload.context, dtype, mesh, platform, memory)
        sizes = Sizes.of(engine, workload.context, ways(mesh, "batch"), platform, bool(model.recurrent))
        if devices:
            programs = compiled.engine_programs(config, model, sizes, dtype, on_devices(mesh, devices))
            own = {program.name: compiled.measure(program, topology) for program in programs}
        else:
            own = estimated.engine_needs(model, sizes, dtype, mesh, platform)
        # Contexts that wait for a tool stay in the cache.
        needs |= {name: each._replace(memory=each.memory | {"parked": 0}) for name, each in own.items()}
        result |= {
            "rollout_mesh": dict(mesh.shape),
            "slots": config.engine.slots,
            "cache_tokens": sizes.cache_tokens,
            "max_cache_tokens": most_cache_tokens(model, sizes, dtype, mesh, platform, memory),
        }
        result.setdefault("mesh", dict(mesh.shape))

    for name, each in needs.items():
        if config.hlo and each.hlo:
            Path(config.hlo, f"{name}.hlo").write_text(each.hlo)
    most = max(sum(each.memory.values()) for each in needs.values())
    return result | {
        "programs": {name: each.memory for name, each in needs.items()},
        "collective_bytes": {
            name: bytes_by_kind(each.collectives)
            for name, each in needs.items()
            if each.collectives is not None
        },
        "bytes_per_chip": most,
        "fits": most <= memory,
    }


def planned_workload(config: PlanConfig, model: ModelConfig) -> Workload:
    """Returns the context, the precision and the other settings that a run with these flags would have."""
    length = config.seq_len or most_context(config.agent, model.max_positions)
    require(length <= model.max_positions, f"a context of {length} is past the model's {model.max_positions}")
    dtype = "bfloat16" if config.devices.dtype == "auto" else config.devices.dtype
    teacher = hub.read_shape(config.loss.teacher) if config.loss.teacher else None
    kept = config.kept_per_token or kept_per_token(config)
    return Workload(length, config.optimizer, dtype, kept, bool(config.loss.kl), teacher)


def _step_costs(
    config: PlanConfig,
    model: ModelConfig,
    workload: Workload,
    mesh: AbstractMesh,
    topology: Topology,
    needs: dict[str, Needs],
) -> dict[str, Any]:
    """The step is the largest that the config allows: every episode fills a row by itself."""
    rows_on_a_device, length = workload.rows(model)
    rows = rows_on_a_device * ways(mesh, "batch")
    head_rows = workload.kept_per_token if replays(config.sampling, config.loss) else model.vocab_size
    per_token = training_flops(model, length, head_rows, config.optimizer.remat != "off")
    per_token += sum(kl_flops(model, scorer, length) for scorer in workload.scorers(model).values())
    if needs_whole_episodes(load_objective(config.objective, config.loss)):
        per_token += forward_flops(model, length, head_rows)
    flops = {
        "train": rows * length * per_token,
        "update": muon_flops(model) if config.optimizer.name == "muon" else 0,
    }
    passes = -(-config.train.groups_per_step * config.rollout.group_size // rows)
    return {
        "microbatch_tokens": rows * length,
        "kept_capacity": workload.kept_per_token * length,
        "flops": flops,
        "roofline": roofline(needs, flops, topology, rows * length, passes),
    }
