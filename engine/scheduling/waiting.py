"""Waiting for other jobs: until they are delivered, or until they free capacity in the queue."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from engine.delivery.callbacks import PendingCallback
from engine.delivery.dispatchers import get_own_dispatcher
from engine.errors import DeadlockError
from engine.scheduling.admission import Barrier
from engine.scheduling.job import SETTLED, Job
from engine.scheduling.scheduler import Scheduler
from engine.threads import Task

_INLINE_DRAIN_SECONDS = 0.002
_POLL_SECONDS = 0.05
_RETRY_SECONDS = 0.25
_DEADLOCK_MESSAGE = "the queue is full of jobs whose callbacks cannot end until this call returns"


class _FlushJob(Job[None]):
    """A thread that blocks on this runs the callbacks that would otherwise wait for it."""

    __slots__ = ()

    _owner: Scheduler

    def _wait(self, timeout: float | None) -> bool:
        manager = self._owner.callbacks
        end_time = math.inf if timeout is None else perf_counter() + timeout
        while True:
            manager.adopt_stranded_callbacks()
            interval = _INLINE_DRAIN_SECONDS if manager.drain_inline() else _POLL_SECONDS
            if super()._wait(min(interval, end_time - perf_counter())):
                return True
            if perf_counter() >= end_time:
                return False


def submit_flush(
    scheduler: Scheduler, *, includes_delivery: bool, on_pass: Callable[[Task], object]
) -> Job[None]:
    """A job that ends after those admitted so far.

    When they have, ``on_pass`` is called in a transaction, with the function that ends this one.
    """
    admission = scheduler._admission
    job = scheduler.create_signal_job("flush", _FlushJob, is_cancellable=True)

    def end_flush() -> None:
        on_pass(lambda: scheduler.settle_jobs([(job, None)]))

    def poll_stopped_loops() -> None:
        with scheduler.transaction:
            barriers = [each for each in admission.barriers if each.on_pass is end_flush]
            if not barriers:
                return
            if job.done():
                return admission.barriers.remove(barriers[0])
        scheduler.callbacks.adopt_stranded_callbacks()
        scheduler.timers.call_at(perf_counter() + _POLL_SECONDS, poll_stopped_loops)

    with scheduler.transaction:
        scheduler.timers.call_soon(poll_stopped_loops)
        scheduler.callbacks.has_waiters = True
        admission.add_barrier(Barrier(set(admission.jobs), includes_delivery, end_flush))
        scheduler._release_finished_callbacks()
    return job


class _CapacityWaiter(Job[None]):
    """Settles when the queue may have capacity."""

    __slots__ = ("callback",)

    _owner: Scheduler
    callback: PendingCallback | None
    """The ``async def`` callback that is the one waiting, and so holds jobs in the queue."""

    def _wait(self, timeout: float | None) -> bool:
        dispatcher, scheduler = get_own_dispatcher(), self._owner
        try:
            if dispatcher is not None:
                dispatcher.is_blocked = True
            while not super()._wait(_POLL_SECONDS):
                scheduler.callbacks.adopt_stranded_callbacks()
                with scheduler.transaction:
                    dispatchers = scheduler.callbacks.held_counts
                    if (
                        dispatcher in dispatchers
                        and not self.done()
                        and all(other.is_blocked for other in dispatchers)
                        and all(job._state == SETTLED for job in scheduler._admission.jobs)
                    ):
                        raise DeadlockError(_DEADLOCK_MESSAGE)
        finally:
            if dispatcher is not None:
                dispatcher.is_blocked = False
        return True


def request_capacity(scheduler: Scheduler, nbytes: int, deadline: float | None) -> Job[Any]:
    """Queue for the capacity for one job of ``nbytes``, at most until ``deadline``."""
    admission, callback = scheduler._admission, scheduler.callbacks.get_current_async_callback()
    job = scheduler.create_signal_job("wait_for_capacity", _CapacityWaiter, is_cancellable=True)
    job.callback = callback
    with scheduler.transaction:
        scheduler.check_open()
        scheduler._release_finished_callbacks()
        if callback is not None and not admission.has_capacity(nbytes):
            waiters = [w for w in admission.capacity_waiters if isinstance(w, _CapacityWaiter)]
            callbacks = filter(None, (each.callback for each in (job, *waiters)))
            if admission.jobs <= {held for each in callbacks for held in each.list_held_jobs()}:
                raise DeadlockError(_DEADLOCK_MESSAGE)
            if callback.is_serial:
                deadline = min(deadline or math.inf, perf_counter() + _RETRY_SECONDS)
        admission.capacity_waiters[job] = nbytes
        scheduler.callbacks.has_waiters = True
        if deadline is not None:  # the caller then retries, and finds that it is late or stuck
            job._timer = scheduler.timers.call_at(
                deadline, lambda: scheduler.settle_jobs([(job, None)])
            )
        scheduler._release_finished_callbacks()
    return job


def withdraw_capacity_request(scheduler: Scheduler, waiter: Job[Any]) -> None:
    """Capacity that ``waiter`` was woken for goes to the next one."""
    waiter.cancel()
    scheduler._release_finished_callbacks()
