"""Groups for tests: made up, or sampled by the real engine."""

import asyncio

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native.engine import JaxEngine
from swe17_jax.records import Episode, Group, Request, Samples, Segment, Stop


def one_device():
    return make_mesh(devices=jax.devices()[:1])


def segment(rng, length, *, version=0, prompt=(1, 2, 3), vocab=96):
    """`length` sampled tokens, with kept-sets of one to four."""
    sets = [rng.choice(vocab, rng.integers(1, 5), replace=False) for _ in range(length)]
    tokens = np.array([rng.choice(kept) for kept in sets], np.int32)
    sizes = np.array([len(kept) for kept in sets], np.int32)
    samples = Samples(
        tokens=tokens,
        logprobs=-np.log(sizes).astype(np.float32),
        entropy=rng.random(length, np.float32),
        versions=np.full(length, version, np.int32),
        capped=sizes == 4,
        kept_sizes=sizes,
        kept_ids=np.concatenate(sets).astype(np.int32),
    )
    return sampled_segment(prompt, samples)


def sampled_segment(prompt, samples):
    positions = len(prompt) + np.arange(len(samples.tokens), dtype=np.int32)
    return Segment(np.array([*prompt, *samples.tokens], np.int32), positions, samples)


def episode(score, *segments):
    return Episode(segments, score, "reason", Stop.ERROR if score is None else Stop.SUBMITTED)


def group(scores, *, seed=0, version=0, length=6):
    rng = np.random.default_rng(seed)
    return Group("task", tuple(episode(score, segment(rng, length, version=version)) for score in scores))


def sampled_groups(model, params, sampling, count=3, size=4):
    """Real samples from `params`, of uneven lengths, with made-up scores."""

    async def sample():
        engine = JaxEngine(EngineConfig(slots=8), model.config, sampling, 64, "float32", one_device())
        await engine.update(flatten_dict(jax.device_get(params), sep="/"), 0)
        rng, groups = np.random.default_rng(0), []
        for number in range(count):
            prompt = tuple(rng.integers(0, model.config.vocab_size, 10 + 7 * number).tolist())
            requests = [Request(prompt, 8 + 5 * i, frozenset(), size * number + i) for i in range(size)]
            results = await asyncio.gather(*map(engine.generate, requests))
            episodes = (episode(float(i % 2), sampled_segment(prompt, s)) for i, s in enumerate(results))
            groups.append(Group(str(number), tuple(episodes)))
        return groups

    return asyncio.run(sample())
