import asyncio
import dataclasses
import random

import jax
import ml_dtypes
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native import steps
from swe17_jax.engine.native.engine import JaxEngine
from swe17_jax.engine.native.steps import Decoder
from swe17_jax.engine.native.weights import DeviceWeights
from swe17_jax.errors import Error, InputError
from swe17_jax.recipe.sampling import SamplingConfig, draw
from swe17_jax.records import Request
from tests.recipe import reference
from tests.support.checkpoints import KIMI, tiny_model

OLD, NEW = tiny_model(0), tiny_model(1)
SAMPLING = SamplingConfig(top_p=0.8, temperature=0.8, max_kept=8)
LENGTH = 48
DRAW = jax.jit(draw, static_argnums=2)


def weights(model=OLD):
    return {name: array.copy() for name, array in flatten_dict(model.params, sep="/").items()}


def request(seed, length=9, max_tokens=10, stop_ids=()):
    """Requests of one length have one prompt."""
    prompt = tuple(np.random.default_rng(length).integers(0, OLD.config.vocab_size, length).tolist())
    return Request(prompt, max_tokens, frozenset(stop_ids), seed)


MIXED = [request(seed, (9, 1, 32, 2, 9)[seed % 5], (16, 3, 1, 7)[seed % 4]) for seed in range(11)]


async def start(model=OLD, *, sampling=SAMPLING, length=LENGTH, dtype="float32", mesh=None, **settings):
    mesh = mesh or make_mesh(jax.devices()[:1])
    engine = JaxEngine(EngineConfig(4, **settings), model.config, sampling, length, dtype, mesh)
    await engine.update(weights(model), 0)
    return engine


async def generate(engine, requests, **options):
    return await asyncio.gather(*map(engine.generate, requests), **options)


async def cold(requests, model=OLD, **options):
    return await generate(await start(model, **options), requests)


def run(coroutine):
    """The limit only turns a hang into a failure."""
    return asyncio.run(asyncio.wait_for(coroutine, 300))


def watch_passes(monkeypatch):
    """The number of tokens in each pass from now on."""
    sizes, method = [], Decoder.run

    def counted(self, parts):
        sizes.append(sum(len(run.tokens) for part in parts for run in part.runs))
        return method(self, parts)

    monkeypatch.setattr(Decoder, "run", counted)
    return sizes


def pause_at(engine, monkeypatch, count):
    """Pauses the engine during its `count`th pass, and then sets the event that it returns."""
    loop, reached, calls, method = asyncio.get_running_loop(), asyncio.Event(), [], Decoder.run

    def counted(*args):
        calls.append(None)
        if len(calls) == count:
            loop.call_soon_threadsafe(lambda: (engine.pause(True), reached.set()))
        return method(*args)

    monkeypatch.setattr(Decoder, "run", counted)
    return reached


def scaled_logits(asked, samples, model=OLD, sampling=SAMPLING):
    """At each sampled position, from one pass with no cache."""
    tokens = [*asked.prompt, *samples.tokens]
    logits = np.float64(model.logits([tokens + [0] * (-len(tokens) % LENGTH)]))[0]
    return logits[len(asked.prompt) - 1 : len(tokens) - 1] / sampling.temperature


def kept_sets(samples):
    return np.split(samples.kept_ids, np.cumsum(samples.kept_sizes)[:-1])


def assert_follows_the_model(asked, samples):
    assert len(samples.tokens) == asked.max_tokens
    for i, (logits, kept) in enumerate(zip(scaled_logits(asked, samples), kept_sets(samples), strict=True)):
        p = reference.softmax(logits)
        order = np.argsort(-p)
        size = np.searchsorted(np.cumsum(p[order]), SAMPLING.top_p) + 1
        assert kept.tolist() == order[: min(size, SAMPLING.max_kept)].tolist()
        assert samples.tokens[i] in kept
        assert samples.capped[i] == (size > SAMPLING.max_kept)
        expected = np.log(p[samples.tokens[i]] / p[kept].sum()), reference.entropy(p)
        np.testing.assert_allclose((samples.logprobs[i], samples.entropy[i]), expected, atol=2e-4)


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        for name in ("tokens", "kept_ids", "kept_sizes", "capped"):
            np.testing.assert_array_equal(getattr(a, name), getattr(b, name))
        np.testing.assert_allclose((a.logprobs, a.entropy), (b.logprobs, b.entropy), atol=1e-4)


@pytest.mark.slow
def test_records_follow_the_model_with_more_requests_than_slots():
    results = run(cold(MIXED))
    for asked, samples in zip(MIXED, results, strict=True):
        assert_follows_the_model(asked, samples)
    assert {bool(capped) for samples in results for capped in samples.capped} == {False, True}


@pytest.mark.slow
def test_a_prompt_of_several_prefill_chunks():
    requests = [request(0, 530, 4), request(1, 530, 4)]
    for asked, samples in zip(requests, run(cold(requests, length=534)), strict=True):
        assert_follows_the_model(asked, samples)


@pytest.mark.slow
def test_a_short_context_reads_only_its_own_pages_and_is_not_changed_by_a_long_one():
    async def scenario(*others, poisoned=False):
        engine = await start(length=300)
        if poisoned:
            decoder = engine._decoder
            decoder._cache = jax.tree.map(lambda x: x.at[:, 2:].set(np.nan), decoder._cache)
        return (await generate(engine, [request(0, 1, 20), *others]))[:1]

    assert_same(run(scenario(poisoned=True)), run(scenario(request(1, 290, 10))))


@pytest.mark.slow
def test_a_cached_prompt_is_copied_before_its_page_is_given_to_another():
    async def scenario():
        engine = await start(cache_tokens=64)
        requests = [request(0, length, 1) for length in (5, 9, 6, 7)]
        requests += [request(1, 9), request(2, 12), request(3, 9), request(4, 12)]
        for asked, samples in zip(requests, await generate(engine, requests), strict=True):
            assert_follows_the_model(asked, samples)

    run(scenario())


def test_an_engine_that_fell_idle_prefills_as_a_new_one_would(monkeypatch):
    async def scenario():
        engine = await start()
        for _ in range(2):
            await generate(engine, [request(0), request(1)])

    passes = watch_passes(monkeypatch)
    run(scenario())
    assert passes == 2 * [9, *[2] * 9, 1]


def test_results_do_not_depend_on_slot_order_or_steps_per_call():
    expected = run(cold(MIXED))
    assert_same(run(cold(MIXED[::-1]))[::-1], expected)
    assert_same(run(cold(MIXED[5:6])), expected[5:6])
    assert_same(run(cold(MIXED, steps_per_call=5)), expected)


def test_every_bit_of_the_seed_matters():
    seeds = [0, 1, 2**31, 2**32, 2**63, 2**64 - 1]
    assert len({tuple(samples.tokens) for samples in run(cold([request(seed) for seed in seeds]))}) == len(
        seeds
    )


def test_positions_draw_independently():
    flat = dataclasses.replace(OLD, params=OLD.params | {"head": 0 * OLD.params["head"]})
    results = run(cold([request(seed, 1, 47) for seed in range(8)], flat))
    assert all(len(set(samples.tokens)) > 4 for samples in results)
    counts = np.bincount(np.concatenate([samples.tokens for samples in results]), minlength=8)
    assert reference.chi_square(counts, 1 / 8) > 1e-3


def test_a_groups_prompt_is_prefilled_once(monkeypatch):
    passes = watch_passes(monkeypatch)
    results = run(cold([request(seed, length, 2 + seed % 3) for length in (9, 20) for seed in range(6)]))
    assert sum(passes) == 8 + 19 + sum(len(samples.tokens) for samples in results)


def plain_decoder(asked, model):
    """One token at a time, each from a whole pass with no cache."""
    tokens = list(asked.prompt)
    key = jax.random.wrap_key_data(np.array([asked.seed], "<u8").view("<u4"), impl="threefry2x32")
    for _ in range(asked.max_tokens):
        logits = np.asarray(model.logits([tokens + [0] * (LENGTH - len(tokens))]))[0, len(tokens) - 1]
        tokens.append(int(DRAW(jax.random.fold_in(key, len(tokens) - 1), logits, SAMPLING).token))
    return tokens[len(asked.prompt) :]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [(OLD, {"draft_tokens": 3}), (OLD, {"steps_per_call": 5}), (tiny_model(**KIMI), {"draft_tokens": 3})],
    ids=["drafts", "several steps", "latent"],
)
def test_episodes_in_a_small_cache_equal_a_plain_decoders_through_cancels_and_updates(model, settings):
    async def episode(engine, seed):
        rng, turns = random.Random(seed), []
        prompt = request(0, 17).prompt + (seed // 3,) * (seed // 3)
        while len(prompt) + 8 <= LENGTH:
            asked = Request(prompt, rng.randint(1, 8), frozenset(), seed, seed)
            if rng.random() < 0.2:
                await engine.update(weights(model), len(turns))
            turn = asyncio.create_task(engine.generate(asked))
            if rng.random() < 0.2:
                await engine.generate(request(seed, 2, 2))
                if turn.cancel():
                    continue
            turns.append((asked, await turn))
            prompt += (*turns[-1][1].tokens.tolist(), *prompt[: rng.randrange(5)])
        engine.release(seed)
        return turns

    async def scenario():
        engine = await start(model, cache_tokens=96, **settings)
        return await asyncio.gather(*(episode(engine, seed) for seed in range(7)))

    for turns in run(scenario()):
        for asked, samples in turns:
            assert samples.tokens.tolist() == plain_decoder(asked, model)


@pytest.mark.slow
@pytest.mark.parametrize("draft_tokens", [1, 3])
def test_drafts_save_passes_and_change_no_record(monkeypatch, draft_tokens):
    """With no layer's output added, the next token depends on the last alone, so the model repeats itself."""
    silent = {name: 0 * OLD.params["layers"][name] for name in ("o", "down")}
    params = OLD.params | {"layers": OLD.params["layers"] | silent, "head": 3 * OLD.params["head"]}
    repetitive, passes = dataclasses.replace(OLD, params=params), watch_passes(monkeypatch)
    requests = [request(seed, 2, 46) for seed in range(3)]
    expected = run(cold(requests, repetitive))
    without = len(passes)
    assert_same(run(cold(requests, repetitive, draft_tokens=draft_tokens)), expected)
    assert len(passes) - without < without and sum(passes[without:]) > sum(passes[:without])


@pytest.mark.parametrize("steps_per_call", [1, 5])
def test_it_stops_at_the_first_stop_id_and_includes_it(steps_per_call):
    tokens = run(cold([request(0)]))[0].tokens.tolist()
    requests = [request(0, stop_ids=[tokens[i], tokens[-1]]) for i in range(10)]
    for asked, samples in zip(requests, run(cold(requests, steps_per_call=steps_per_call)), strict=True):
        assert samples.tokens.tolist() == tokens[: min(map(tokens.index, asked.stop_ids)) + 1]


@pytest.mark.slow
def test_top_p_of_one_records_no_sets():
    sampling = dataclasses.replace(SAMPLING, top_p=1)
    (samples,) = run(cold([request(0)], sampling=sampling))
    log_p = reference.log_softmax(scaled_logits(request(0), samples))
    np.testing.assert_allclose(samples.logprobs, log_p[np.arange(10), samples.tokens], atol=2e-4)
    assert samples.kept_sizes.tolist() == [0] * 10 and not samples.kept_ids.size and not samples.capped.any()


@pytest.mark.slow
def test_a_sharded_mesh_matches_one_device():
    async def scenario():
        engine = await start(mesh=make_mesh(tensor=2))
        results = await generate(engine, MIXED)
        for array in (engine._decoder.weights._arrays["layers/q"], *engine._decoder._cache.pages):
            assert array.addressable_shards[0].data.size == array.size // 8
        return results

    assert_same(run(scenario()), run(cold(MIXED)))


@pytest.mark.slow
def test_bfloat16_stays_near_float32():
    errors = []
    for asked, samples in zip(MIXED, run(cold(MIXED, dtype=ml_dtypes.bfloat16)), strict=True):
        logits = scaled_logits(asked, samples)
        normalisers = [
            reference.logsumexp(row[kept]) for row, kept in zip(logits, kept_sets(samples), strict=True)
        ]
        expected = logits[np.arange(len(logits)), samples.tokens] - normalisers
        errors.extend(np.abs(samples.logprobs - expected))
    assert 1e-3 < np.mean(errors) < 0.1


def test_an_episode_goes_on_across_an_update_and_a_new_one_starts_cold(monkeypatch):
    async def scenario():
        (before,), fresh = await cold([request(0)]), await cold([request(1), request(2)], NEW)
        engine = await start()
        reached = pause_at(engine, monkeypatch, 4)
        flying = asyncio.create_task(engine.generate(request(0)))
        await reached.wait()
        await engine.update(weights(NEW), 7)
        passes = watch_passes(monkeypatch)
        engine.pause(False)
        after = await generate(engine, [request(1), request(2)])
        assert_same(after, fresh)
        assert after[0].versions.tolist() == [7] * 10
        samples = await flying
        assert samples.versions.tolist() == [0] * 4 + [7] * 6
        np.testing.assert_array_equal(samples.entropy[:4], before.entropy[:4])
        assert abs(samples.entropy[4] - before.entropy[4]) > 1e-3
        assert sum(passes) == 6 + 8 + 2 * 10

    run(scenario())


def test_an_update_does_not_wait_for_the_engine_to_idle_and_keeps_the_cache():
    async def scenario():
        engine = await start()
        flying = asyncio.create_task(engine.generate(request(0, max_tokens=30)))
        for version in range(1, 4):
            await engine.update(weights(), version)
        return await flying

    samples = run(scenario())
    assert_follows_the_model(request(0, max_tokens=30), samples)
    assert (np.diff(samples.versions) >= 0).all() and samples.versions[0] < samples.versions[-1] == 3


def test_weights_are_overwritten_in_place_and_not_shared_with_the_caller():
    async def scenario():
        engine, given = await start(), weights(NEW)
        old = dict(engine._decoder.weights._arrays)
        addresses = {name: array.unsafe_buffer_pointer() for name, array in old.items()}
        await engine.update(given, 1)
        assert all(array.is_deleted() for array in old.values())
        assert {
            name: array.unsafe_buffer_pointer() for name, array in engine._decoder.weights._arrays.items()
        } == addresses
        for array in given.values():
            array.fill(0)
        assert_same(await generate(engine, [request(0)]), await cold([request(0)], NEW))

    run(scenario())


@pytest.mark.parametrize("change", [{"layers/v": None}, {"layers/v": np.zeros((2, 3), np.float32)}])
def test_weights_that_do_not_fit_are_refused_and_change_nothing(change):
    async def scenario():
        engine = await start()
        with pytest.raises(InputError, match="layers/v"):
            await engine.update({k: v for k, v in (weights(NEW) | change).items() if v is not None}, 1)
        return await engine.generate(request(0))

    samples = run(scenario())
    assert_follows_the_model(request(0), samples)
    assert not samples.versions.any()


def test_a_pause_holds_requests_old_and_new(monkeypatch):
    async def scenario():
        engine, passes = await start(), watch_passes(monkeypatch)
        reached = pause_at(engine, monkeypatch, 2)
        tasks = [asyncio.create_task(engine.generate(request(0)))]
        await reached.wait()
        tasks.append(asyncio.create_task(engine.generate(request(1, max_tokens=1))))
        for _ in range(3):  # each would let a running engine take a step
            await engine.update(weights(), 0)
        assert len(passes) == 2 and not any(task.done() for task in tasks)
        engine.pause(False)
        assert_same(await asyncio.gather(*tasks), await cold([request(0), request(1, max_tokens=1)]))

    run(scenario())


def test_a_pause_during_an_update_lets_no_step_through(monkeypatch):
    async def scenario():
        engine, passes = await start(), watch_passes(monkeypatch)
        loop, stage, tasks = asyncio.get_running_loop(), DeviceWeights.stage, []

        async def ask_then_pause():
            tasks.append(asyncio.create_task(engine.generate(request(0))))
            for _ in range(3):  # until the request waits for the device
                await asyncio.sleep(0)
            engine.pause(True)

        def interrupted(*args):
            apply = stage(*args)
            return lambda: (asyncio.run_coroutine_threadsafe(ask_then_pause(), loop).result(), apply())

        with monkeypatch.context() as patch:
            patch.setattr(DeviceWeights, "stage", interrupted)
            await engine.update(weights(), 1)
        for version in (2, 3):
            await engine.update(weights(), version)
        assert not passes
        engine.pause(False)
        assert (await tasks[0]).versions.tolist() == [3] * 10

    run(scenario())


def test_a_cancelled_request_gives_up_its_slot_and_disturbs_no_other(monkeypatch):
    async def scenario():
        engine, passes = await start(), watch_passes(monkeypatch)
        reached = pause_at(engine, monkeypatch, 2)
        kept = asyncio.create_task(engine.generate(request(0)))
        dropped = [asyncio.create_task(engine.generate(request(seed, max_tokens=30))) for seed in range(6)]
        await reached.wait()
        for task in dropped:
            task.cancel()
        engine.pause(False)
        assert_follows_the_model(request(0), await kept)
        assert_follows_the_model(request(1), await engine.generate(request(1)))
        assert len(passes) == 20

    run(scenario())


def test_a_device_failure_reaches_every_caller_and_the_engine_recovers(monkeypatch):
    step = steps._step

    def fail(*args):
        step(*args)  # the cache is donated, and so lost
        raise RuntimeError("out of device memory")

    async def scenario():
        engine = await start()
        with monkeypatch.context() as patch:
            patch.setattr(steps, "_step", fail)
            errors = await generate(engine, MIXED, return_exceptions=True)
        assert [str(error) for error in errors] == ["out of device memory"] * len(MIXED)
        assert_follows_the_model(request(0), await engine.generate(request(0)))

    run(scenario())


@pytest.mark.parametrize(
    ("name", "value"), [("layers/v", np.nan), ("layers/up", np.inf), ("head", np.nan), ("head", -np.nan)]
)
def test_weights_that_are_not_finite_reach_every_caller_and_leave_no_trace(name, value):
    async def scenario():
        engine, broken = await start(), weights()
        broken[name].flat[0] = value
        await engine.update(broken, 5)
        for error in await generate(engine, MIXED, return_exceptions=True):
            assert isinstance(error, Error) and "version 5" in str(error)
        await engine.update(weights(), 6)
        assert_same(await generate(engine, MIXED), await cold(MIXED))

    run(scenario())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prompt": ()}, "needs a prompt"),
        ({"max_tokens": 0}, "room for one token"),
        ({"prompt": (96,)}, "outside the vocabulary"),
        ({"prompt": (-1,)}, "outside the vocabulary"),
        ({"max_tokens": 40}, "context of 48"),
        ({"seed": -1}, "seed"),
        ({"seed": 2**64}, "seed"),
    ],
)
def test_a_bad_request_is_refused_alone(changes, cause):
    async def scenario():
        requests = [dataclasses.replace(request(0), **changes), request(0)]
        return await generate(await start(), requests, return_exceptions=True)

    error, samples = run(scenario())
    assert isinstance(error, InputError) and cause in str(error)
    assert len(samples.tokens) == 10
