"""The scheduler against a cache that is only lists of tokens."""

import random

import jax
import numpy as np
import pytest

from swe17_jax.engine.native import steps
from swe17_jax.engine.native.scheduler import Job, Scheduler
from swe17_jax.model.kv_cache import Cache
from swe17_jax.recipe.sampling import Draw
from swe17_jax.records import Request

SLOTS, EPISODES = 4, 9


@pytest.mark.parametrize("parking", [0, 2, EPISODES - SLOTS])
def test_a_slot_always_holds_its_requests_tokens_and_none_idles(parking):
    rng, scheduler = random.Random(parking), Scheduler(SLOTS, 999, parking)
    rows, again = [[] for _ in range(SLOTS + parking)], 0
    away = {object(): (1, 2, 3) for _ in range(EPISODES)}  # each waiting episode's next prompt
    recorded = {}  # how many tokens of each context have a routing
    for _ in range(3000):
        for key in [key for key in away if rng.random() < 0.4]:
            scheduler.queue.append(Job(Request(away.pop(key), rng.randint(1, 4), frozenset(), 0, key)))
        for admission in scheduler.admit():
            slot, swap, source, start, tokens = admission
            if swap is not None:
                rows[slot], rows[swap] = rows[swap], rows[slot]
            if source is not None:
                rows[slot] = list(rows[source])
            rows[slot][start : start + len(tokens)] = tokens
            scheduler.admitted(
                admission, np.array(tokens, int).reshape(-1, 1, 1)
            )  # a token is its own expert
            again += start == 0 and len(tokens) > 2
        assert not scheduler.queue or all(scheduler._jobs)

        for row, job, token, at in zip(rows, scheduler._jobs, *scheduler.inputs()[:2], strict=False):
            if job:
                row[at:] = [token]
                assert row == [*job.request.prompt, *(draw.token for draw in job.draws)]
        drawn = np.array([[rng.randrange(99) for _ in range(SLOTS)]])
        for job in scheduler.record(
            Draw(*[drawn] * 4, drawn[..., None]), scheduler.inputs()[0].reshape(1, -1, 1, 1), 0
        ):
            routed, fed = (
                job.samples().routing.ravel().tolist(),
                [*job.request.prompt, *job.samples().tokens[:-1]],
            )
            assert routed == fed[-len(routed) :] and recorded.get(job.request.context, 0) + len(
                routed
            ) >= len(fed)
            recorded[job.request.context] = len(fed)
            if rng.random() < 0.2:
                scheduler.release(job.request.context)
                away[object()] = (1, 2, rng.randrange(3))
            else:
                observation = [rng.randrange(99)] * rng.randrange(3)
                away[job.request.context] = (
                    *job.request.prompt,
                    *job.samples().tokens.tolist(),
                    *observation,
                )
        if rng.random() < 0.05:
            scheduler.forget_prompts()
    assert (again == 0) == (SLOTS + parking == EPISODES)


def test_parking_a_slot_copies_no_whole_cache():
    cache = Cache(*[jax.ShapeDtypeStruct((2, 64, 2, 128, 8), np.float32)] * 2)
    taken = jax.eval_shape(steps._take_slot, cache, 0)
    for compiled in (
        steps._copy_slot.lower(cache, 0, 1),
        steps._take_slot.lower(cache, 0),
        steps._fill_slot.lower(cache, 0, taken),
    ):
        assert compiled.compile().memory_analysis().temp_size_in_bytes < cache.keys.size
