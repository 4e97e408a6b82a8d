"""The order among jobs that touch the same state. No threads; the scheduler's lock guards it.

Jobs queue at each ordered resource in submission order. A writer holds it until it settles. A
reader takes a snapshot of the value when it reaches the front and leaves at once, so it delays no
other job. Values are never changed in place.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from engine.scheduling.job import Job

type RunArguments = tuple[Any, tuple[Any, ...], Hashable]
"""The signature, the inputs and the batch key of a job that needs a worker."""


class OrderedResource:
    __slots__ = ("holder", "value", "waiters")

    is_gapless = False
    """Whether a writer that fails also fails the writers behind it, as a stream's steps do."""

    def __init__(self, value: Any = None) -> None:
        self.value = value
        self.holder: Job[Any] | None = None
        self.waiters: OrderedDict[Job[Any], bool] | None = None
        """Job to whether it writes. There are waiters only behind a holder."""

    def list_writers(self) -> list[Job[Any]]:
        waiting_writers = [job for job, is_write in (self.waiters or {}).items() if is_write]
        return [] if self.holder is None else [self.holder, *waiting_writers]


class LockRequest:
    """The resources that a job reads and writes. The scheduler calls these methods in order."""

    __slots__ = ("blocked_count", "is_started", "reads", "snapshots", "writes")

    def __init__(
        self, reads: Sequence[OrderedResource] = (), writes: Sequence[OrderedResource] = ()
    ) -> None:
        self.reads = reads
        self.writes = writes
        self.snapshots: dict[OrderedResource, Any] = {}
        """The value of each resource in ``reads`` at the job's position in the order."""
        self.blocked_count = 0
        self.is_started = False

    def check_admission(self) -> None:
        """Raise an ``EngineError`` to refuse the job."""

    def on_queued(self, job: Job[Any]) -> None:
        """The job has taken its position at each resource."""

    def start(self, job: Job[Any]) -> RunArguments | None:
        """The job is unblocked. Returns ``None`` if it needs no worker, or raises to fail it."""
        raise NotImplementedError

    def commit(self, updates: Any) -> None:
        """Apply all of a successful job's ``updates``, or raise and apply none."""
        raise NotImplementedError

    def on_settled(self, job: Job[Any]) -> None:
        """The job is ending, in any way, and is about to release its resources."""


class DependencyTracker:
    """Moves jobs through the queues of their resources. The resources hold all of the state."""

    @staticmethod
    def acquire_dependencies(job: Job[Any]) -> None:
        request: LockRequest = job._request
        for resource in request.writes:
            request_resource(job, resource, True)
        for resource in request.reads:
            if resource not in request.snapshots:
                request_resource(job, resource, False)

    @staticmethod
    def release_dependencies(job: Job[Any]) -> list[Job[Any]]:
        """Returns the jobs that this unblocks."""
        request: LockRequest = job._request
        unblocked_jobs: list[Job[Any]] = []
        for resource in request.writes:
            if resource.holder is job:
                resource.holder = None
                if resource.waiters is not None:
                    _grant_resource(resource, unblocked_jobs)
        if request.blocked_count:
            for resource in (*request.writes, *request.reads):
                if resource.waiters is not None:
                    resource.waiters.pop(job, None)
        return unblocked_jobs

    @staticmethod
    def remove_followers(job: Job[Any]) -> list[Job[Any]]:
        """The job has failed: remove and return the writers behind it at each gapless resource."""
        followers = []
        for resource in job._request.writes:
            waiters = resource.waiters
            if resource.is_gapless and waiters and (resource.holder is job or job in waiters):
                behind = itertools.takewhile(lambda other: other is not job, reversed(waiters))
                for follower in reversed([other for other in behind if waiters[other]]):
                    del waiters[follower]
                    followers.append(follower)
        return followers

    @staticmethod
    def inherit_priority(job: Job[Any]) -> Iterator[Job[Any]]:
        """Raise the jobs that ``job`` waits for to its priority, yielding each one raised."""
        # For each resource, the rest of one walk from its last waiter to its holder. Waiters are
        # taken latest first, so no queue is walked twice.
        walks: dict[OrderedResource, Iterator[Job[Any]]] = {}
        pending = [(-job.id, job)]
        while pending:
            _, waiter = heapq.heappop(pending)
            request: LockRequest = waiter._request
            for resource in (*request.writes, *request.reads) if request.blocked_count else ():
                if (
                    resource.holder is None
                    or not resource.waiters
                    or waiter not in resource.waiters
                ):
                    continue
                queue = itertools.chain(reversed(resource.waiters), [resource.holder])
                # Priorities never rise along a queue, so only the job just ahead is examined.
                walk = walks.setdefault(resource, queue)
                ahead = next((other for other in walk if other.id < waiter.id), None)
                if ahead is not None and ahead._priority < job._priority:
                    ahead._priority = job._priority
                    heapq.heappush(pending, (-ahead.id, ahead))
                    yield ahead

    @classmethod
    def rebuild(cls, pending_jobs: Iterable[Job[Any]]) -> None:
        """Queue the jobs again, in submission order, after an interrupt."""
        jobs = [job for job in pending_jobs if job._request is not None]
        for job in jobs:
            job._request.blocked_count = 0
            for resource in (*job._request.writes, *job._request.reads):
                resource.holder = resource.waiters = None
        for job in jobs:
            cls.acquire_dependencies(job)


def request_resource(job: Job[Any], resource: OrderedResource, is_write: bool) -> None:
    if resource.holder is not None:
        if resource.waiters is None:
            resource.waiters = OrderedDict()
        resource.waiters[job] = is_write
        job._request.blocked_count += 1
    elif is_write:
        resource.holder = job
    else:
        job._request.snapshots[resource] = resource.value


def _grant_resource(resource: OrderedResource, unblocked_jobs: list[Job[Any]]) -> None:
    while resource.waiters and resource.holder is None:
        job, is_write = resource.waiters.popitem(last=False)
        request_resource(job, resource, is_write)
        job._request.blocked_count -= 1
        if not job._request.blocked_count:
            unblocked_jobs.append(job)
    if not resource.waiters:
        resource.waiters = None  # an idle stream should cost little
