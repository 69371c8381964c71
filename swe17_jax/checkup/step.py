"""The engine and the trainer must agree, and the same two steps must give the same bits twice."""

import asyncio
from typing import Any

import jax
import numpy as np

from swe17_jax.checkup.parts import SMALL_WITH_EXPERTS, make_learner, start_engine
from swe17_jax.engine.config import EngineConfig
from swe17_jax.model.transformer import Params, random_params
from swe17_jax.records import Request, Segment
from swe17_jax.train.packing import Example, from_segment

_LENGTH, _PROMPT, _REPLY, _GROUP = 128, 70, 24, 4
_MOST_MISMATCH = 1e-3  # as a KL. Rounding gives far less, and a wrong mask or page far more.


async def _sample(params: Params) -> list[Example]:
    engine = await start_engine(EngineConfig(_GROUP), SMALL_WITH_EXPERTS, params, _LENGTH)
    prompt, positions = tuple(range(_PROMPT)), np.arange(_PROMPT, _PROMPT + _REPLY)
    requests = (Request(prompt, _REPLY, frozenset(), seed) for seed in range(_GROUP))
    return [
        from_segment(Segment(np.array([*prompt, *samples.tokens]), positions, samples), (-1) ** number, True)
        for number, samples in enumerate(await asyncio.gather(*map(engine.generate, requests)))
    ]


def check_step() -> dict[str, Any]:
    """Samples a group from a small model with experts, and trains on it."""
    params = jax.device_get(random_params(SMALL_WITH_EXPERTS, 0))
    # The usual initial weights give nearly the same logits whatever the context, which would hide a fault.
    params = jax.tree.map(lambda x: 3 * x if x.ndim > 2 else x, params)
    learner = make_learner(SMALL_WITH_EXPERTS, _LENGTH)
    batch = learner.pack(asyncio.run(_sample(params)), _GROUP * _REPLY)
    ends = []
    for _ in range(2):
        learner.start(params)
        first, _ = learner.step(batch), learner.step(batch)
        ends.append([x.tobytes() for x in jax.device_get(jax.tree.leaves(learner.state))])
    same_bits = ends[0] == ends[1]
    ok = same_bits and first["grad_norm"] > 0 and first["mismatch_kl"] < _MOST_MISMATCH
    return {"ok": ok, "same_bits": same_bits, "mismatch_kl": first["mismatch_kl"]}
