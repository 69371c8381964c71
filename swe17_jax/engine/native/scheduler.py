"""Continuous batching for one shard of the cache: which tokens go into the next pass. It touches no device.

A job is queued, and then running. When it ends, its context waits with its pages for the episode's next turn.
Running jobs are served in the order of their admission. Each that decodes takes one token of the pass, the
newest takes as much of its prompt as fits, and drafts get what is left.

When pages run short, cached prefixes go first, then the contexts that have waited longest, and then the
newest running jobs. Whatever loses its pages is computed again, so no request fails for lack of them.
"""

from collections.abc import Collection, Hashable

import numpy as np

from swe17_jax.engine.native import drafts
from swe17_jax.engine.native.job import Job
from swe17_jax.engine.native.pages import Context, PagePool
from swe17_jax.engine.native.passes import Pass, Result, Run, Sizes
from swe17_jax.engine.native.states import RecurrentPool
from swe17_jax.recipe.sampling import Draw


class Scheduler:
    """Plans each pass of one shard, and records its result. `plan` and `record` must alternate."""

    def __init__(self, sizes: Sizes, routing_shape: tuple[int, ...], serving: bool = False) -> None:
        self._sizes, self._serving = sizes, serving
        pages = sizes.pages, sizes.page_size, routing_shape
        self._pool = RecurrentPool(*pages, sizes.cells) if sizes.cells else PagePool(*pages)
        self._queue: list[Job] = []
        self._running: dict[Job, Context] = {}  # the oldest first
        self._waiting: dict[Hashable, Context] = {}  # by the requests' name for them, the oldest first
        self._released: set[Hashable] = set()
        self._runs: dict[Job, Run] = {}  # of the pass under way
        self._copies: list[tuple[int, int]] = []

    @property
    def jobs(self) -> list[Job]:
        """The jobs that are running or queued."""
        return [*self._running, *self._queue]

    @property
    def load(self) -> int:
        """The number of episodes that this shard serves, whether they are sampling or waiting."""
        jobs = self.jobs
        return len(jobs) + len(self._waiting.keys() - self._released - {job.request.context for job in jobs})

    def holds(self, name: Hashable) -> bool:
        """Whether that context is waiting here."""
        return name in self._waiting and name not in self._released

    def submit(self, job: Job) -> None:
        """Queues a job."""
        self._free_released()
        if not (self._running or self._queue or self._waiting or self._serving):
            # What shares a pass decides the last bits, and a host that was restarted remembers nothing.
            self._pool.forget()
        self._queue.append(job)

    def release(self, name: Hashable) -> None:
        """Notes that a context will not be continued."""
        if name in self._waiting:
            self._released.add(name)

    def drop(self, jobs: Collection[Job]) -> None:
        """Removes these jobs, whether queued or running."""
        self._queue = [job for job in self._queue if job not in jobs]
        for job in [job for job in self._running if job in jobs]:
            self._pool.shrink(self._running.pop(job), 0)

    def forget_prefixes(self) -> None:
        """After new weights, a new context must not start from keys and values of the old."""
        self._pool.forget()

    def demand(self) -> int:
        """The most tokens that the next pass could take."""
        total = sum(len(job.tokens) - context.fed + len(job.draft) for job, context in self._running.items())
        for job in self._next_in_queue():
            context = self._continued(job)
            total += len(job.tokens) - (context.fed if context else 0)
        return total

    def plan(self, budget: int) -> Pass:
        """Chooses up to `budget` tokens for the next pass, and gives them pages."""
        self._free_released()
        self._pool.begin_pass()
        self._runs, self._copies = {}, []
        for job in list(self._running):
            while job in self._running and not self._reserve(job, self._running[job], evict=True):
                self._preempt(next(reversed(self._running)))
        for later, job in zip(reversed(range(len(self._running))), self._running, strict=True):
            budget -= self._feed(job, budget - later)
        for job in self._next_in_queue():
            if not budget or not self._admit(job):
                break
            budget -= self._feed(job, budget) if not self._awaits_copy(job) else 0
        for job in self._runs:
            budget -= self._add_draft(job, budget)
        # Contexts that share pages become neighbours, so that a kernel can read each page once for all.
        self._runs = dict(sorted(self._runs.items(), key=lambda item: self._order(item[0])))
        return Pass(list(self._runs.values()), self._copies)

    def record(self, result: Result, version: int) -> list[Job]:
        """Takes the result of the planned pass, and returns the jobs that it finishes."""
        first_token = first_draw = 0
        for job, run in self._runs.items():
            context = self._running[job]
            for step, routing in enumerate(result.routing):
                own = [x[step, first_draw : first_draw + run.draws] for x in result.draws]
                self._pool.record_routing(context, routing[first_token : first_token + len(run.tokens)])
                self._advance(job, run, Draw(*own), version)
                if not job.remaining:
                    break
            first_token, first_draw = first_token + len(run.tokens), first_draw + run.draws
        for source, target in self._copies:
            self._pool.copied(source, target)
        finished = [job for job in self._running if not job.remaining]
        for job in finished:
            self._finish(job)
        return finished

    def _free_released(self) -> None:
        """Goes by the order of waiting. That of the releases depends on the clock, and lockstep must not."""
        for name in [name for name in self._waiting if name in self._released]:
            self._close(name)
        self._released.clear()

    def _close(self, name: Hashable) -> None:
        if context := self._waiting.pop(name, None):
            self._pool.shrink(context, 0)

    def _next_in_queue(self) -> list[Job]:
        """A job for each free slot. Those whose contexts hold pages go first."""
        ranked = sorted(self._queue, key=lambda job: job.request.context not in self._waiting)
        return ranked[: self._sizes.slots - len(self._running)]

    def _continued(self, job: Job) -> Context | None:
        """The waiting context that the job's tokens extend, if there is one."""
        context = self._waiting.get(job.request.context)
        extends = context and np.array_equal(job.tokens[:-1][: context.fed], context.tokens[: context.fed])
        return context if extends else None

    def _room(self, job: Job) -> int:
        """The positions that the job needs for its tokens, and for those of a repeated pass."""
        return len(job.tokens) + min(self._sizes.steps - 1, job.remaining)

    def _reserve(self, job: Job, context: Context, evict: bool) -> bool:
        while not self._pool.grow(context, self._room(job)):
            others = [name for name, other in self._waiting.items() if other is not context]
            if not (evict and others):
                return False
            self._close(others[0])
        return True

    def _admit(self, job: Job) -> bool:
        name = job.request.context
        if context := self._continued(job):
            if not self._reserve(job, context, evict=True):
                return False
            del self._waiting[name]
            context.tokens, job.routed = job.tokens, job.routed if job.routing else context.fed
        else:
            self._close(name)
            if not (context := self._pool.open(job.tokens)):
                return False
            source = self._pool.borrow_last_page(context)
            # Evicting for a newcomer makes work, which is worth it only if the devices are short of work.
            if not self._reserve(job, context, evict=2 * len(self._running) < self._sizes.slots):
                if source is not None:
                    self._pool.let_go(source)
                self._pool.shrink(context, 0)
                return False
            if source is not None:
                self._copies.append((source, context.pages[len(context.names)]))
                context.fed = len(job.tokens) - 1
        self._queue.remove(job)
        self._running[job] = context
        return True

    def _awaits_copy(self, job: Job) -> bool:
        """Whether a job that has just been admitted must sit out this pass, which may fill its source."""
        return bool(self._copies) and self._copies[-1][1] in self._running[job].pages

    def _feed(self, job: Job, budget: int) -> int:
        """Adds a run of the tokens that the job has yet to feed. Returns their number."""
        context = self._running[job]
        end = min(len(context.tokens), context.fed + budget, *context.stops[:1])
        tokens, draws = context.tokens[context.fed : end].tolist(), int(end == len(context.tokens))
        request, source = job.request, context.cell
        while not self._pool.claim_cell(context):
            self._close(next(iter(self._waiting)))
        room, cells = self._room(job), (source, context.cell)
        self._runs[job] = Run(
            tokens, context.fed, context.pages, draws, request.seed, room, request.sampling, cells
        )
        self._pool.publish(context, end, len(request.prompt))
        return len(tokens)

    def _add_draft(self, job: Job, budget: int) -> int:
        """Extends the job's run by as much of its draft as fits. Returns the number of tokens added."""
        run, draft = self._runs[job], job.draft[:budget]
        if not (draft and run.draws and self._pool.grow(self._running[job], len(job.tokens) + len(draft))):
            return 0
        self._runs[job] = run._replace(tokens=run.tokens + draft, draws=1 + len(draft))
        return len(draft)

    def _order(self, job: Job) -> bytes:
        """Sorts by content, since which page holds what may depend on earlier work."""
        return job.tokens[: len(job.request.prompt)].tobytes()

    def _advance(self, job: Job, run: Run, draws: Draw, version: int) -> None:
        """Takes one step's draws for a run."""
        context = self._running[job]
        if not run.draws:
            context.fed += len(run.tokens)
            return
        draft = run.tokens[len(run.tokens) - run.draws + 1 :]
        for number in range(drafts.count_valid(draft, draws.token.tolist())):
            if job.remaining:
                job.add(Draw(*(x[number] for x in draws)), version)
        context.tokens, context.fed = job.tokens, len(job.tokens) - 1
        if self._sizes.cells:  # a state takes in no draft, so the accepted tokens are fed again
            context.seen, context.fed = context.fed, run.start + len(run.tokens) - len(draft)
        job.draft = drafts.propose(job.tokens, min(self._sizes.draft_tokens, job.remaining - 1))

    def _stop(self, job: Job) -> Context:
        """Takes a job out of its slot. Its tokens keep the experts that they chose first."""
        context = self._running.pop(job)
        job.routing.append(self._pool.routing(context, job.routed))
        job.routed, job.draft, context.seen = max(job.routed, context.fed, context.seen), [], 0
        return context

    def _preempt(self, job: Job) -> None:
        self._pool.shrink(self._stop(job), 0)
        self._queue.insert(0, job)

    def _finish(self, job: Job) -> None:
        context, name = self._stop(job), job.request.context
        self._pool.shrink(context, 0 if name is None else context.fed)
        if name is not None:
            self._close(name)
            self._released.discard(name)
            self._waiting[name] = context
