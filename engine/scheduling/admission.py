"""The jobs that count against a session's limits, and who waits for them to leave.

No threads; the scheduler's lock guards it.
"""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from engine.errors import QueueFullError
from engine.scheduling.job import SETTLED, Job
from engine.threads import Task

RESERVED_JOB_COUNT = 10_000
"""Capacity past ``max_jobs`` for saves, reloads and the like, which must work under overload."""


@dataclass(eq=False)
class Barrier:
    jobs: set[Job[Any]]
    includes_delivery: bool
    """Whether it also waits for the jobs' callbacks and events."""
    on_pass: Task
    has_passed: bool = False


class AdmissionController:
    def __init__(self, max_jobs: int, max_bytes: int) -> None:
        self.max_jobs = max_jobs
        self.max_bytes = max_bytes
        self.jobs: set[Job[Any]] = set()
        """Admitted, and not yet both settled and delivered."""
        self.nbytes = 0
        self.barriers: list[Barrier] = []
        self.capacity_waiters: OrderedDict[Job[None], int] = OrderedDict()
        """To the bytes that each needs."""

    def check_capacity(self, job: Job[Any], is_run: bool) -> None:
        """Raise ``QueueFullError`` if ``job`` does not fit."""
        if is_run:
            max_jobs, required_bytes = self.max_jobs, self.nbytes + job._nbytes
        else:  # it brings the session's own state, which may be of any size
            max_jobs = self.max_jobs + RESERVED_JOB_COUNT
            required_bytes = self.nbytes if job._nbytes else 0
        if len(self.jobs) >= max_jobs:
            reason = (
                f"{len(self.jobs):,} jobs are pending, and max_queued_jobs is {self.max_jobs:,}"
            )
        elif required_bytes > self.max_bytes:
            reason = (
                f"the job has {job._nbytes:,} bytes, {self.nbytes:,} are pending, "
                f"and max_queued_bytes is {self.max_bytes:,}"
            )
        else:
            return
        raise _create_error(f"graph {job.graph!r}: {reason}" if job.graph else reason, job._nbytes)

    def has_capacity(self, nbytes: int) -> bool:
        return len(self.jobs) < self.max_jobs and self.nbytes + nbytes <= self.max_bytes

    def release_jobs(self, jobs: Collection[Job[Any]]) -> None:
        freed_bytes = 0
        for job in jobs:
            freed_bytes += job._nbytes
            job._nbytes = 0
        self.nbytes -= freed_bytes
        self.jobs.difference_update(jobs)
        if self.barriers:
            self.update_barriers(jobs, is_delivered=True)

    def add_barrier(self, barrier: Barrier) -> None:
        self.barriers.append(barrier)
        # Only now: until the barrier is listed, a signal handler may release its jobs unseen.
        self._discard_finished_jobs(barrier)
        self.update_barriers((), is_delivered=True)

    def update_barriers(self, jobs: Collection[Job[Any]], *, is_delivered: bool) -> None:
        for barrier in list(self.barriers):
            if (is_delivered or not barrier.includes_delivery) and not barrier.has_passed:
                barrier.jobs.difference_update(jobs)
                if not barrier.jobs and not barrier.has_passed:  # a signal handler may have run
                    barrier.has_passed = True
                    barrier.on_pass()
                    self.barriers.remove(barrier)

    def list_admissible_waiters(self) -> list[Job[None]]:
        """The longest-waiting callers for whom there is capacity."""
        free_count, free_bytes = self.max_jobs - len(self.jobs), self.max_bytes - self.nbytes
        waiters: list[Job[None]] = []
        for waiter, nbytes in self.capacity_waiters.items():
            free_bytes -= nbytes
            if len(waiters) >= free_count or free_bytes < 0:
                break
            waiters.append(waiter)
        return waiters

    def rebuild(self) -> None:
        """Derive the byte count and the barriers from the jobs, after an interrupt."""
        self.jobs -= {job for job in self.jobs if job._state == SETTLED and job._hold_count <= 0}
        self.nbytes = sum(job._nbytes for job in self.jobs)
        for barrier in self.barriers:
            barrier.has_passed = False
            self._discard_finished_jobs(barrier)
        self.update_barriers((), is_delivered=True)

    def _discard_finished_jobs(self, barrier: Barrier) -> None:
        barrier.jobs &= self.jobs
        if not barrier.includes_delivery:
            barrier.jobs -= {job for job in list(barrier.jobs) if job._state == SETTLED}


def _create_error(message: str, nbytes: int) -> QueueFullError:
    """Not created where it is raised: there it would form a cycle that holds the refused inputs."""
    error = QueueFullError(message)
    error.nbytes = nbytes
    return error
