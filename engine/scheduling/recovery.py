"""Repairs a scheduler after an exception cut a transition short, or after ``fork``.

The admitted jobs and their own fields are the record. Every queue and counter is derived from them
again, and the completions that were in progress are repeated, which is idempotent.
"""

from time import perf_counter
from typing import Any

from engine.errors import JobCancelledError, SessionClosedError
from engine.interrupts import is_lock_owned, register_recoverable
from engine.primitives import get_ident
from engine.scheduling.dependencies import DependencyTracker
from engine.scheduling.job import NEW, SETTLED, Job, format_job
from engine.scheduling.ready_queue import ReadyQueue
from engine.scheduling.scheduler import Completions, Scheduler


class SchedulerRecovery:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._is_forked = False
        register_recoverable(self)

    def recover(self) -> None:
        scheduler = self._scheduler
        if self._is_forked:
            return
        if (
            is_lock_owned(scheduler._lock)
            or get_ident() in scheduler._slots.running_batches
            or scheduler.transaction.was_aborted
        ):
            scheduler._lock.acquire()
            self._rebuild()
            scheduler.transaction.was_aborted = False
            while is_lock_owned(scheduler._lock):
                scheduler._lock.release()
        scheduler._wake_dispatchers()

    def abandon_after_fork(self) -> None:
        """In the child, where none of the threads exists and any lock may be held for ever."""
        scheduler, self._is_forked = self._scheduler, True
        scheduler._lock._at_fork_reinit()  # a lock has no public way to be reset
        scheduler.timers.stop()
        scheduler._slots.running_batches.clear()
        scheduler.is_halted = True
        reason = "the session was opened before this process forked; open a new one here"
        scheduler.close_reason = reason
        for job in scheduler._admission.jobs:
            if job._state != SETTLED:
                job._outcome, job._state = SessionClosedError(reason), SETTLED
                job._times = None, perf_counter()

    def _rebuild(self) -> None:
        scheduler = self._scheduler
        admission, manager = scheduler._admission, scheduler.callbacks
        # The jobs of this thread's batch return to the queue, so no other caller's job fails.
        self._rebuild_slots()
        for callback in list(manager.finished_callbacks)[:1]:  # its release may be half done
            if callback.held_dispatcher is None:
                for job in callback.job, *callback.other_jobs:
                    job._hold_count = 0
        jobs = sorted((job for job in admission.jobs if job._state != SETTLED), key=lambda j: j.id)
        completions: Completions = [
            (job, JobCancelledError(f"{format_job(job)} was interrupted"))
            for job in jobs
            if job._state == NEW
        ]
        completions += [each for group in scheduler._unfinished_completions for each in group]
        self._rebuild_ready_queue(jobs, {job for job, _ in completions})
        DependencyTracker.rebuild(job for job in jobs if job._state != NEW)
        scheduler._unfinished_completions[:] = [completions]
        scheduler._settle_jobs(completions)
        failures: Completions = []
        for job in jobs:
            if job._request is not None and not job._request.blocked_count:
                scheduler._start_job(job, failures)
        scheduler._settle_jobs(failures)
        scheduler._unfinished_completions.clear()
        admission.rebuild()
        scheduler._release_finished_callbacks()
        scheduler._slots.delayed_queue = None
        scheduler._slots.notify_worker()

    def _rebuild_slots(self) -> None:
        """Without this thread's batch."""
        slots, thread_id = self._scheduler._slots, get_ident()
        all_metrics = {job._source.metrics for job in list(self._scheduler._admission.jobs)}
        all_metrics.update(batch.metrics for batch in slots.running_batches.values())
        batches = [batch for key, batch in slots.running_batches.items() if key != thread_id]
        slots.free_count = slots.worker_count - sum(batch.slot_count for batch in batches)
        for metrics in all_metrics:
            own_batches = [batch for batch in batches if batch.metrics is metrics]
            metrics.running_batch_count = len(own_batches)
            metrics.running_count = sum(batch.live_count for batch in own_batches)
        slots.running_batches.pop(thread_id, None)

    def _rebuild_ready_queue(self, jobs: list[Job[Any]], completed_jobs: set[Job[Any]]) -> None:
        scheduler, ready_queue = self._scheduler, ReadyQueue()
        ready_queue.virtual_seconds = scheduler._ready_queue.virtual_seconds
        batches = list(scheduler._slots.running_batches.values())
        for job in jobs:
            if job._location not in batches:
                job._location = None
                if job._signature is not None and job not in completed_jobs:
                    ready_queue.enqueue_job(job, job._priority)
        scheduler._ready_queue = ready_queue
