"""The scheduler under random arrivals, cancellations, evictions and updates, with NumPy for a device."""

import collections
import dataclasses
import random

import numpy as np
import pytest

from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native import drafts
from swe17_jax.engine.native.job import Job
from swe17_jax.engine.native.passes import Result, Sizes
from swe17_jax.engine.native.shards import Shards
from swe17_jax.errors import InputError
from swe17_jax.recipe.sampling import Draw
from swe17_jax.records import Request

STOP, LENGTH = 0, 60


def next_token(context, seed):
    """The model. It often repeats itself, so that some drafts hold."""
    chance = hash((context, seed))
    return context[-3] if chance % 4 and len(context) >= 3 else chance // 4 % 7


def expert(context):
    return hash(context) % 1000


def one_at_a_time(request):
    context = request.prompt
    while len(context) < len(request.prompt) + request.max_tokens:
        context += (next_token(context, request.seed),)
        if context[-1] in request.stop_ids:
            break
    return context


class Device:
    """One shard. Like a real key, an entry depends on all that came before it, and on the weights."""

    def __init__(self, sizes):
        self.sizes, self.entries, self.fed = sizes, {}, 0
        self.states = {-1: ((), float("inf"))}  # by cell: the tokens taken in, and their oldest version

    def place(self, run, position):
        column, offset = divmod(position, self.sizes.page_size)
        assert 0 <= run.pages[column] < self.sizes.pages
        return run.pages[column], offset

    def step(self, runs, version, oldest):
        """Every run writes, and then every run reads, as in a layer."""
        written = {self.place(r, r.start + i): (r, i) for r in runs for i in range(len(r.tokens))}
        assert len(written) == sum(len(run.tokens) for run in runs), "two runs write to one place"
        self.fed += len(written)
        for place in written:
            self.entries.pop(place, None)

        def entry(place):
            if place not in self.entries:
                run, i = written[place]
                before = entry(self.place(run, run.start + i - 1))[0] if run.start + i else ()
                self.entries[place] = (*before, run.tokens[i]), version
            return self.entries[place]

        tokens, routing, states = [], [], {}
        for run in runs:
            read = [entry(self.place(run, position)) for position in range(run.start + len(run.tokens))]
            assert [context for context, _ in read] == [read[-1][0][: i + 1] for i in range(len(read))]
            assert min(made for _, made in read) >= oldest[run.seed], "keys from before the episode began"
            routing += [expert(context) for context, _ in read[run.start :]]
            tokens += [next_token(context, run.seed) for context, _ in read[len(read) - run.draws :]]
            if self.sizes.cells:
                (source, target), whole = run.cells, read[-1][0]
                assert self.states[source][0] == whole[: run.start], "the state of other tokens"
                assert self.states[source][1] >= oldest[run.seed], "a state from before the episode began"
                assert 0 <= target < self.sizes.cells and target not in states
                states[target] = (
                    whole[: len(whole) - max(run.draws - 1, 0)],
                    min(self.states[source][1], version),
                )
        self.states |= states
        return tokens, routing

    def run(self, part, steps, version, oldest):
        assert len(part.runs) <= self.sizes.slots and all(run.tokens for run in part.runs)
        assert sum(len(run.tokens) for run in part.runs) <= self.sizes.widths[-1]
        runs, made = part.runs, []
        for _ in range(steps):
            made.append(self.step(runs, version, oldest))
            runs = [
                run._replace(tokens=[token], start=run.start + 1) if run.start + 1 < run.room else run
                for run, token in zip(runs, made[-1][0], strict=False)
            ]
        for source, target in part.copies:
            for offset in range(self.sizes.page_size):
                self.entries[target, offset] = self.entries.get((source, offset))
        tokens, routing = (np.array(x, int) for x in zip(*made, strict=True))
        return Result(Draw(*[tokens] * 4, tokens[..., None]), routing[..., None, None])


class Bench:
    """`Shards` with its devices. A request's seed is also its context's name."""

    def __init__(self, slots=4, pages=99, shards=1, steps=1, draft_tokens=0, cells=0):
        widths = (slots, 16, 32)
        self.sizes = Sizes(
            shards, slots, 4, pages, LENGTH // 4, 1 if cells else steps, draft_tokens, widths, 16, cells
        )
        self.shards, self.devices = Shards(self.sizes, (1, 1)), [Device(self.sizes) for _ in range(shards)]
        self.version, self.oldest, self.passes = 0, {}, 0

    @property
    def fed(self):
        return sum(device.fed for device in self.devices)

    def submit(self, prompt, max_tokens, name, stop_ids=()):
        self.oldest.setdefault(name, self.version)
        self.shards.submit(job := Job(Request(tuple(prompt), max_tokens, frozenset(stop_ids), name, name)))
        return job

    def update(self):
        self.version += 1
        self.shards.forget_prefixes()

    def step(self):
        parts, self.passes = self.shards.plan(), self.passes + 1
        runs, copies = [run for part in parts for run in part.runs], any(part.copies for part in parts)
        assert runs or copies, "jobs wait, and nothing runs"
        steps = self.sizes.steps if all(len(r.tokens) == r.draws == 1 for r in runs) and not copies else 1
        pairs = zip(self.devices, parts, strict=True)
        results = [device.run(part, steps, self.version, self.oldest) for device, part in pairs]
        finished = self.shards.record(results, self.version)
        for job in finished:
            assert tuple(job.tokens.tolist()) == one_at_a_time(job.request)
        self.check_pages()
        return finished

    def drain(self):
        while not self.shards.idle:
            self.step()

    def check_pages(self):
        """Each page is free, or cached, or held by just the contexts that list it."""
        for scheduler in self.shards.schedulers:
            pool, contexts = scheduler._pool, [*scheduler._running.values(), *scheduler._waiting.values()]
            assert pool._holders == collections.Counter(page for each in contexts for page in each.pages)
            assert sorted([*pool._free, *pool._cached, *pool._holders]) == list(range(self.sizes.pages))
            if self.sizes.cells:
                assert +pool._readers == collections.Counter(each.cell for each in contexts if each.cell >= 0)

    @property
    def held(self):
        return sum(len(scheduler._pool._holders) for scheduler in self.shards.schedulers)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48))
def test_no_page_leaks_or_is_shared_wrongly_and_outputs_are_a_plain_decoders(seed):
    rng = random.Random(seed)
    bench = Bench(
        slots=rng.choice([1, 3, 6]),
        pages=(LENGTH // 4 + 1, 24, 200)[seed % 3],
        shards=rng.choice([1, 1, 3]),
        steps=rng.choice([1, 3]),
        draft_tokens=(0, 4)[seed % 2],
        cells=rng.choice([6, 16]) if seed >= 24 else 0,
    )

    def text(most):
        return tuple(rng.randrange(1, 7) for _ in range(rng.randrange(most)))

    preamble, names = (1, *text(14)), iter(range(10**6))
    away, flying, routed, done = {}, set(), collections.Counter(), 0
    for _ in range(400):
        if len(away) + len(flying) < 12 and rng.random() < 0.3:
            prompt = preamble + text(12)
            away |= {next(names): prompt for _ in range(rng.randint(1, 4))}
        for name in [name for name in away if rng.random() < 0.5]:
            flying.add(bench.submit(away.pop(name), rng.randint(1, 12), name, [STOP]))
        if rng.random() < 0.1 and flying:
            flying.remove(job := rng.choice(sorted(flying, key=lambda job: job.request.seed)))
            bench.shards.drop({job})
            bench.shards.release(job.request.context)
        if rng.random() < 0.05:
            bench.update()
        for job in [] if bench.shards.idle else bench.step():
            flying.remove(job)
            name, tokens, done = job.request.context, tuple(job.tokens.tolist()), done + 1
            experts = job.samples().routing.ravel().tolist()
            first = len(tokens) - 1 - len(experts)
            assert first <= routed[name], "some token's experts were never reported"
            assert experts == [expert(tokens[: i + 1]) for i in range(first, len(tokens) - 1)]
            routed[name] = len(tokens) - 1
            if len(tokens) < LENGTH - 20 and rng.random() < 0.8:
                away[name] = tokens + text(8)
            else:
                bench.shards.release(name)
    bench.drain()
    for name in bench.oldest:
        bench.shards.release(name)
    bench.shards.plan()
    assert done > 20 and bench.held == 0


def test_a_groups_prompt_and_all_tasks_preamble_are_computed_and_held_once():
    bench, preamble = Bench(slots=8), [1, 2, 3, 4] * 4
    for name in range(8):
        bench.submit([*preamble, *[5 + name // 4] * 7], 1, name)
    bench.drain()
    # Each member of a group feeds the prompt's last token, and has a page of its own to go on in.
    assert (bench.fed, bench.held) == (16 + 2 * 6 + 8, 4 + 2 + 8)


def test_a_recurrent_model_shares_a_prompt_up_to_its_last_page_and_a_preamble_once_it_has_met_it_twice():
    bench, preamble = Bench(slots=8, cells=20), [1, 2, 3, 4] * 4
    for name in range(6):
        bench.submit([*preamble, *[4 + name // 2] * 7], 1, name)
    bench.drain()
    assert bench.fed == 2 * 16 + 3 * 4 + 6 * 3


def test_an_episode_that_waits_keeps_its_pages_through_an_update():
    bench = Bench()
    job = bench.submit([1] * 10, 5, 0)
    bench.drain()
    bench.update()
    bench.submit([*job.tokens.tolist(), 2, 2], 3, 0)
    bench.drain()
    assert bench.fed == 10 + 5 + 2 + 3 - 1


def test_under_pressure_the_longest_waiting_context_is_computed_again():
    bench = Bench(slots=1, pages=16)
    jobs = []
    for name in range(3):
        jobs.append(bench.submit([name + 1] * 23, 2, name))
        bench.drain()
    costs = []
    for name in (2, 1, 0):
        before = bench.fed
        bench.submit(jobs[name].tokens.tolist(), 1, name)
        bench.drain()
        costs.append(bench.fed - before)
    assert costs[:2] == [1, 1] and costs[2] > 1


def test_a_long_prompt_does_not_hold_up_decoding():
    bench = Bench()
    short = bench.submit([1], 20, 0)
    bench.step()
    long = bench.submit([2] * 55, 1, 1)
    while long.remaining:
        bench.step()
    assert len(short.tokens) - 1 == bench.passes > 2


@pytest.mark.parametrize(
    ("tokens", "most", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], 9, [3, 4, 5, 6]),
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], 2, [3, 4]),
        ([1, 2, 3, 9, 7, 2, 3, 8, 1, 2, 3], 1, [9]),
        ([1, 2, 8, 1, 2, 9, 1, 2], 1, [9]),
        ([1, 2, 3, 2], 4, []),
        ([1], 4, []),
    ],
    ids=["short match", "limit", "longest match", "latest match", "one token matches", "no context"],
)
def test_a_draft_is_what_followed_an_earlier_match(tokens, most, draft):
    assert drafts.propose(np.array(tokens), most) == draft


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_the_programs_are_few_at_any_length_and_a_cache_too_small_is_refused(platform):
    config = EngineConfig(draft_tokens=4)
    assert max(len(Sizes.of(config, 2**n, 1, platform).widths) for n in range(5, 21)) <= 6
    with pytest.raises(InputError, match=r"cache_tokens is 4096.*at least 8448"):
        Sizes.of(dataclasses.replace(config, cache_tokens=4096), 4096, 2, platform)
