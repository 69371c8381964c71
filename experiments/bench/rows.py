"""Who is measured beside whom, and how each ratio follows from the figures."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

# A contender is a peer's environment, worker and arguments, or "ours" and a function of ours.py.
CONTESTS = {
    "trl": {
        "adamw": "ours step adamw",
        "trl 4": "trl trl_step 4",
        "trl 8": "trl trl_step 8",
    },
    "tunix": {"adamw": "ours step adamw", "tunix": "tunix tunix_step"},
    "generation": {
        "ours": "ours generate",
        "transformers": "trl transformers_generate",
        "vllm": "vllm vllm_generate",
    },
    "agents": {"ours": "ours agents", "vllm": "vllm vllm_generate agents"},
    "copy": {"drafts": "ours copy 7", "plain": "ours copy 0"},
    "turns": {"kept": "ours ten_turns kept", "afresh": "ours ten_turns afresh"},
    "flops": {"gradient": "ours gradient", "matmul": "ours matmul"},
    "head": {"kept": "ours head kept", "dense": "ours head dense"},
    "delta": {name: f"ours delta {name}" for name in ("xor", "ulp", "plain")},
    "pause": {name: f"ours pause {name}" for name in ("delta", "snapshot")},
}

Cost = Callable[[dict[str, Any]], float]  # of one turn; less is better


def _figure(name: str) -> Cost:
    return lambda turn: turn[name]


class Row(NamedTuple):
    contest: str
    ours: str
    theirs: str  # of several contenders whose names begin so, the fastest counts
    target: float
    cost: Cost = _figure("seconds")


ROWS = {
    "step_adamw_vs_trl": Row("trl", "adamw", "trl", 3),
    "step_adamw_vs_tunix": Row("tunix", "adamw", "tunix", 1.5),
    "step_memory_vs_trl": Row("trl", "adamw", "trl", 1, _figure("peak_bytes")),
    "generate_vs_transformers": Row("generation", "ours", "transformers", 2.5),
    "generate_vs_vllm": Row("generation", "ours", "vllm", 1.5),
    "agents_vs_vllm": Row("agents", "ours", "vllm", 1.5),
    "drafts_vs_plain": Row("copy", "drafts", "plain", 2),
    "ten_turns_vs_afresh": Row("turns", "kept", "afresh", 3),
    "flops_vs_matmul": Row("flops", "gradient", "matmul", 0.6, lambda turn: turn["seconds"] / turn["flops"]),
    "head_time_vs_dense": Row("head", "kept", "dense", 20),
    "head_memory_vs_dense": Row("head", "kept", "dense", 20, _figure("temporary_bytes")),
    "delta_encode_vs_plain": Row("delta", "xor", "plain", 1, _figure("encode_s")),
    "delta_apply_vs_plain": Row("delta", "xor", "plain", 1.5, _figure("apply_s")),
    "pause_vs_snapshot": Row("pause", "delta", "snapshot", 10),
}


def ratio(row: Row, raw: dict[str, Any]) -> float:
    """Their median cost over ours. 0 if either did not run, or they differ in sampled tokens or device."""

    def median(cost: Cost, turns: list[dict[str, Any]]) -> float:
        return statistics.median(map(cost, turns))

    contenders = raw.get(row.contest, {}).get("contenders", {})
    ran = {name: own["turns"] for name, own in contenders.items() if "error" not in own}
    rivals = [turns for name, turns in ran.items() if name.startswith(row.theirs)]
    if row.ours not in ran or not rivals:
        return 0.0
    ours, theirs = ran[row.ours], min(rivals, key=lambda turns: median(_figure("seconds"), turns))
    if len({(turn.get("sampled_tokens"), turn["accelerator"]) for turn in ours + theirs}) > 1:
        return 0.0
    return round(median(row.cost, theirs) / median(row.cost, ours), 3)


def ulp_link(raw: dict[str, Any]) -> float | None:
    """The Mbit/s below which `ulp` saves more on the link than it costs on one core at each end."""
    contenders = raw.get("delta", {}).get("contenders", {})
    xor, ulp = (contenders.get(name, {}).get("turns") for name in ("xor", "ulp"))
    if not (xor and ulp):
        return None
    fast, slow = (statistics.median(t["encode_s"] + t["apply_s"] for t in turns) for turns in (xor, ulp))
    return 8e-6 * (xor[0]["delta_bytes"] - ulp[0]["delta_bytes"]) / (slow - fast)
