"""Estimates the least time that a training step can take, from the chips' peak rates.

Each program takes as long as the slowest of its arithmetic, its memory traffic and its collectives, as if the
three overlapped perfectly. A real step takes longer.
"""

from typing import Any

from swe17_jax.distributed.topology import Topology
from swe17_jax.planning.needs import Needs

# How often a program must read or write each array that it holds. Activations are left out.
_TOUCHES = {
    "train": {"masters": 2, "gradient": 2},
    "update": {"masters": 2, "gradient": 2, "optimizer": 2},
}


def roofline(
    needs: dict[str, Needs], flops: dict[str, int], topology: Topology, pass_tokens: int, passes: int
) -> dict[str, Any]:
    """A step is `passes` runs of `train`, each on `pass_tokens` tokens, and one run of `update`."""
    chip, programs = topology.chip, {}
    for name, touches in _TOUCHES.items():
        moved = sum(needs[name].memory[purpose] * count for purpose, count in touches.items())
        programs[name] = {
            "compute_s": flops[name] / topology.size / chip.flops,
            "memory_s": moved / chip.memory_bandwidth,
            "collectives_s": sum(each.seconds(chip) for each in needs[name].collectives or ()),
        }
    seconds = passes * max(programs["train"].values()) + max(programs["update"].values())
    return {
        "estimate": True,
        "programs": programs,
        "passes": passes,
        "step_tokens": passes * pass_tokens,
        "step_s": seconds,
        "tokens_per_s": passes * pass_tokens / seconds,
    }
