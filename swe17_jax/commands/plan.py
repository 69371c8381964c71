"""`swe17 plan`: says whether a run fits a topology of GPUs or TPUs, on a machine that has none."""

import json
from collections.abc import Iterator
from typing import Any

from swe17_jax.commands.flags import parse
from swe17_jax.distributed.chips import GIB
from swe17_jax.planning.config import PlanConfig
from swe17_jax.planning.plan import plan

_ESTIMATE = (
    "This is an estimate, by formula: nothing was compiled. The TPU compiler gives exact figures, "
    "after pip install 'jax[tpu]'"
)
_BOUNDS = {"compute_s": "arithmetic", "memory_s": "memory traffic", "collectives_s": "collectives"}


def _gib(size: int) -> str:
    return f"{size / GIB:.2f}"


def _axes(mesh: dict[str, int]) -> str:
    return " × ".join(f"{size} {axis}" for axis, size in mesh.items())


def _trainer_lines(result: dict[str, Any]) -> Iterator[str]:
    yield (
        f"A pass of the trainer takes {result['microbatch_tokens']:,} tokens, "
        f"with room for {result['kept_capacity']:,} kept-set entries in each row"
    )
    step = result["roofline"]
    for name, seconds in step["programs"].items():
        line = f"{name}: {result['flops'][name]:.3g} FLOPs"
        if name in result["collective_bytes"]:
            line += f", and each chip sends {_gib(sum(result['collective_bytes'][name].values()))} GiB"
        slowest = max(seconds, key=seconds.get)
        yield f"{line}; at peak rates {seconds[slowest]:.3g} s, bound by {_BOUNDS[slowest]}"
    yield (
        f"Roofline estimate: a step of {step['step_tokens']:,} tokens takes at least {step['step_s']:.3g} s "
        f"({step['tokens_per_s']:,.0f} tokens/s). A real step is slower"
    )


def describe(result: dict[str, Any]) -> str:
    """Puts a plan into words."""
    lines = [_ESTIMATE] if result["estimate"] else []
    lines.append(
        f"{result['parameters']:,} parameters on {result['topology']} ({_axes(result['mesh'])}), "
        f"{result['seq_len']:,} tokens"
    )
    for name, spent in result["programs"].items():
        parts = ", ".join(f"{purpose} {_gib(size)}" for purpose, size in spent.items() if size)
        lines.append(f"{name}: {_gib(sum(spent.values()))} GiB a chip ({parts})")
    if "roofline" in result:
        lines += _trainer_lines(result)
    if "slots" in result:
        lines.append(
            f"The engine decodes {result['slots']} sequences at once ({_axes(result['rollout_mesh'])}). "
            f"Its cache holds {result['cache_tokens']:,} tokens, and up to {result['max_cache_tokens']:,} fit"
        )
    verdict = ("Fits" if result["fits"] else "Does not fit") + (", by estimate" if result["estimate"] else "")
    lines.append(
        f"{verdict}: {_gib(result['bytes_per_chip'])} of the {_gib(result['hbm_per_chip'])} GiB that JAX gets"
    )
    return "\n".join(lines)


def main(title: str, argv: list[str]) -> None:
    """Prints the plan, as text or JSON."""
    config = parse(f"{title} It takes the flags of `swe17 train` too.", argv, PlanConfig())
    result = plan(config)
    print(json.dumps(result) if config.json else describe(result))
