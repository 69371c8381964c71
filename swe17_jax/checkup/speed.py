"""How fast one device trains and decodes Qwen3-0.6B's shape. A CPU gets a toy model."""

import asyncio
import time
from typing import Any

import jax
import numpy as np

from swe17_jax.checkup.parts import QWEN3_0_6B, SMALL_WITH_EXPERTS, make_learner, start_engine
from swe17_jax.distributed.chips import CHIPS, Chip
from swe17_jax.engine.config import EngineConfig
from swe17_jax.model.transformer import compute_dtype, count_parameters, random_params
from swe17_jax.planning.flops import training_flops
from swe17_jax.records import Request
from swe17_jax.train.packing import Example

_SEQUENCES, _KEPT = 4, 4  # in a step; and the size of each token's kept-set
_REPLY = 64


def _chip() -> Chip | None:
    return next((chip for chip in CHIPS.values() if chip.kind == jax.devices()[0].device_kind), None)


def measure_training() -> dict[str, Any]:
    """Times a Muon step on sequences that share nothing, and in which every token is trained."""
    model, length = (SMALL_WITH_EXPERTS, 128) if jax.default_backend() == "cpu" else (QWEN3_0_6B, 16384)
    rng, learner = np.random.default_rng(0), make_learner(model, length)

    def example() -> Example:
        tokens = rng.integers(model.vocab_size, size=length, dtype=np.int32)
        kept = (tokens[1:, None] + np.arange(_KEPT, dtype=np.int32)) % model.vocab_size
        log_mu, sizes = np.full(length - 1, -np.log(_KEPT), np.float32), np.full(length - 1, _KEPT, np.int32)
        return Example(tokens, np.arange(1, length), 1.0, log_mu, sizes, kept.ravel())

    batch = learner.pack([example() for _ in range(_SEQUENCES)], _SEQUENCES * length)
    learner.start(random_params(model, 0))
    learner.step(batch)  # compiles
    start = time.perf_counter()
    metrics = learner.step(batch)
    rate = _SEQUENCES * length / (time.perf_counter() - start)
    result: dict[str, Any] = {"ok": 0 < metrics["grad_norm"] < np.inf}
    result |= {"length": length, "tokens_per_s": round(rate)}
    if chip := _chip():
        result["share_of_peak_flops"] = round(rate * training_flops(model, length, _KEPT) / chip.flops, 3)
    return result


def measure_decoding() -> dict[str, Any]:
    """Times the second turn of contexts that share nothing. A pass reads the weights and every context."""
    on_cpu = jax.default_backend() == "cpu"
    model, slots, length = (SMALL_WITH_EXPERTS, 2, 128) if on_cpu else (QWEN3_0_6B, 32, 2048)
    prompts = np.random.default_rng(0).integers(model.vocab_size, size=(slots, length - _REPLY - 1)).tolist()

    async def second_turn() -> float:
        engine = await start_engine(EngineConfig(slots, 8), model, random_params(model, 0), length)

        async def turn(number: int, tokens: int) -> None:
            request = Request(tuple(prompts[number]), tokens, frozenset(), number, number)
            prompts[number] += (await engine.generate(request)).tokens.tolist()

        await asyncio.gather(*(turn(number, 1) for number in range(slots)))
        start = time.perf_counter()
        await asyncio.gather(*(turn(number, _REPLY) for number in range(slots)))
        return time.perf_counter() - start

    passes_per_s = _REPLY / asyncio.run(second_turn())
    cached = slots * (length - _REPLY // 2) * model.layers * 2 * model.kv_heads * model.head_size
    bytes_per_s = passes_per_s * (count_parameters(model) + cached) * compute_dtype("auto").itemsize
    result: dict[str, Any] = {"ok": True, "slots": slots, "length": length}
    result |= {"tokens_per_s": round(slots * passes_per_s), "gb_per_s": round(bytes_per_s / 1e9, 1)}
    if chip := _chip():
        result["share_of_peak_bandwidth"] = round(bytes_per_s / chip.memory_bandwidth, 3)
    return result
