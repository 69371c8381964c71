"""Spreads jobs over the shards of the cache, each of which has a scheduler of its own."""

from collections.abc import Collection, Hashable, Sequence

from swe17_jax.engine.native.job import Job
from swe17_jax.engine.native.passes import Pass, Result, Sizes
from swe17_jax.engine.native.scheduler import Scheduler


class Shards:
    """The schedulers of all shards, which take each pass together. On one device there is one."""

    def __init__(self, sizes: Sizes, routing_shape: tuple[int, ...], serving: bool = False) -> None:
        self._sizes = sizes
        self.schedulers = [Scheduler(sizes, routing_shape, serving) for _ in range(sizes.shards)]

    @property
    def idle(self) -> bool:
        """Whether no job is queued or running."""
        return not any(scheduler.jobs for scheduler in self.schedulers)

    def submit(self, job: Job) -> None:
        """Queues a job where its context waits. A new one joins its group, unless that shard is too busy."""
        self._choose(job).submit(job)

    def release(self, name: Hashable) -> None:
        """Notes that a context will not be continued."""
        for scheduler in self.schedulers:
            scheduler.release(name)

    def drop(self, jobs: Collection[Job]) -> None:
        """Removes these jobs, whether queued or running."""
        for scheduler in self.schedulers:
            scheduler.drop(jobs)

    def forget_prefixes(self) -> None:
        """Empties the prefix caches."""
        for scheduler in self.schedulers:
            scheduler.forget_prefixes()

    def plan(self) -> list[Pass]:
        """Plans each shard's part of the next pass. The busiest decides its width."""
        budget = self._sizes.budget_for(max(scheduler.demand() for scheduler in self.schedulers))
        return [scheduler.plan(budget) for scheduler in self.schedulers]

    def record(self, results: Sequence[Result], version: int) -> list[Job]:
        """Takes each shard's result, and returns the jobs that have finished."""
        pairs = zip(self.schedulers, results, strict=True)
        return [job for scheduler, result in pairs for job in scheduler.record(result, version)]

    def _choose(self, job: Job) -> Scheduler:
        request = job.request
        for scheduler in self.schedulers:
            if scheduler.holds(request.context):
                return scheduler
        ranked = sorted(self.schedulers, key=lambda scheduler: scheduler.load)
        limit = ranked[0].load + self._sizes.slots
        for scheduler in ranked:
            if scheduler.load < limit and any(
                other.request.prompt == request.prompt for other in scheduler.jobs
            ):
                return scheduler
        return ranked[0]
