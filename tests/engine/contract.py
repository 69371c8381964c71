"""What every engine must do. A subclass names its `kind`, and its module has a `site` fixture."""

import asyncio
import dataclasses

import numpy as np

from swe17_jax.errors import InputError
from swe17_jax.records import Group, Request
from swe17_jax.store.groups import check_group
from tests.engine.test_jax_engine import generate, kept_sets, run
from tests.engine.vllm.site import LENGTH, SAMPLING
from tests.recipe import reference
from tests.support.groups import episode, sampled_segment


def request(seed, length=40, max_tokens=8, **changes):
    prompt = tuple(np.random.default_rng(length).integers(0, 512, length).tolist())
    return dataclasses.replace(Request(prompt, max_tokens, frozenset(), seed), **changes)


def logits(model, prompt, tokens, sampling=SAMPLING):
    row = [*prompt, *tokens]
    found = np.float64(model.logits([row + [0] * (-len(row) % LENGTH)]))[0]
    return found[len(prompt) - 1 : len(row) - 1] / sampling.temperature


def errors(model, prompt, samples, sampling=SAMPLING):
    """Between each recorded log-probability and the model's, over the recorded set."""
    rows = zip(
        logits(model, prompt, samples.tokens, sampling), samples.tokens, kept_sets(samples), strict=True
    )
    ours = [row[token] - reference.logsumexp(row[kept] if len(kept) else row) for row, token, kept in rows]
    return np.abs(ours - samples.logprobs)


def assert_of_version(site, version, requests, results):
    for asked, samples in zip(requests, results, strict=True):
        assert samples.versions.tolist() == [version] * asked.max_tokens
        assert errors(site.models[version], asked.prompt, samples).max() < 1e-3
        assert errors(site.models[version - 1], asked.prompt, samples).max() > 0.1


class Contract:
    kind: str

    def play(self, site, requests, **settings):
        async def scenario():
            engine, _ = await site.start(self.kind, **settings)
            return await generate(engine, requests, return_exceptions=True)

        return run(scenario())

    def test_records_follow_the_model_and_make_a_valid_group(self, site):
        requests = [request(2**64 - 1 - seed, (40, 1, 70)[seed % 3], 6 + seed) for seed in range(9)]
        results = self.play(site, requests)
        assert_of_version(site, 0, requests, results)
        for asked, samples in zip(requests, results, strict=True):
            for row, kept in zip(
                logits(site.models[0], asked.prompt, samples.tokens), kept_sets(samples), strict=True
            ):
                assert set(kept) == set(np.argsort(-row)[: len(kept)])
        episodes = [
            episode(0.0, sampled_segment(a.prompt, s)) for a, s in zip(requests, results, strict=True)
        ]
        check_group(Group("", tuple(episodes)), vocab_size=512, context=LENGTH, max_kept=SAMPLING.max_kept)

    def test_tokens_are_drawn_as_often_as_their_records_say(self, site):
        results = self.play(site, [request(seed, 5, 1) for seed in range(200)])
        kept = results[0].kept_ids
        counts = [sum(samples.tokens[0] == token for samples in results) for token in kept]
        expected = reference.softmax(logits(site.models[0], request(0, 5).prompt, [0])[0, kept])
        assert (
            len(kept) > 2 and sum(counts) == 200 and reference.chi_square(np.array(counts), expected) > 1e-3
        )

    def test_a_seed_fixes_a_reply_which_ends_at_its_first_stop_id(self, site):
        first, again, other = (
            s.tokens.tolist() for s in self.play(site, [request(0), request(0), request(1)])
        )
        assert first == again != other
        (cut,) = self.play(site, [request(0, stop_ids=frozenset({first[3], first[-1]}))])
        assert cut.tokens.tolist() == first[: min(map(first.index, (first[3], first[-1]))) + 1]

    def test_top_p_of_one_records_no_sets(self, site):
        sampling = dataclasses.replace(SAMPLING, top_p=1)
        (samples,) = self.play(site, [request(0)], sampling=sampling)
        assert not samples.kept_sizes.any() and not samples.capped.any()
        assert errors(site.models[0], request(0).prompt, samples, sampling).max() < 1e-3

    def test_a_bad_request_is_refused_alone(self, site):
        bad = [request(0, prompt=(512,)), request(0, max_tokens=LENGTH), request(-1)]
        *refused, samples = self.play(site, [*bad, request(0, LENGTH - 8)])
        assert all(isinstance(error, InputError) for error in refused) and len(samples.tokens) == 8

    def test_a_context_goes_on_over_turns(self, site):
        async def scenario():
            (engine, _), prompt = await site.start(self.kind), request(0).prompt
            for _ in range(3):
                samples = await engine.generate(asked := request(0, prompt=prompt, context="mine"))
                assert_of_version(site, 0, [asked], [samples])
                prompt = (*prompt, *samples.tokens.tolist(), 5, 6, 7)
            engine.release("mine")

        run(scenario())

    def test_after_each_update_a_known_prompt_follows_the_new_version_and_not_the_old(self, site):
        async def scenario():
            (engine, move_to), requests = await site.start(self.kind), [request(0, 70), request(1, 70)]
            for version in (0, 1, 2, 1):  # an evaluation may go back
                assert await move_to(version)
                assert_of_version(site, version, requests, await generate(engine, requests))

        run(scenario())

    def test_a_reply_in_flight_outlasts_an_update_and_no_token_claims_a_later_version(self, site):
        async def scenario():
            engine, move_to = await site.start(self.kind)
            moved, played = asyncio.create_task(move_to(1)), []

            async def play(length):
                while not moved.done():
                    played.append((asked := request(len(played), 4, length), await engine.generate(asked)))

            await asyncio.gather(play(120), play(101), play(83))  # so that they are never all between replies
            return played

        mixed = [(asked, samples) for asked, samples in run(scenario()) if len(set(samples.versions)) == 2]
        assert mixed
        for asked, samples in mixed:
            old, off = samples.versions == 0, errors(site.models[0], asked.prompt, samples)
            assert len(samples.tokens) == asked.max_tokens and (np.diff(samples.versions) >= 0).all()
            assert off[old].max() < 1e-3 and (off[~old & (samples.kept_sizes > 1)][:1] > 1e-3).all()

    def test_a_pause_holds_requests(self, site):
        async def scenario():
            engine, move_to = await site.start(self.kind)
            engine.pause(True)
            held = asyncio.create_task(engine.generate(request(0)))
            assert await move_to(1) and not held.done()
            engine.pause(False)
            assert_of_version(site, 1, [request(0)], [await held])

        run(scenario())
