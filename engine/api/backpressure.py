"""Submitting no faster than the queue drains: waiting for capacity."""

from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any

from engine.errors import DeadlineExceededError, QueueFullError
from engine.options import check_timeout
from engine.scheduling.job import Job
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.waiting import request_capacity, withdraw_capacity_request

type Submit[T] = Callable[[float | None], Job[T]]
"""Takes the remaining timeout."""


def submit_blocking[T](scheduler: Scheduler, submit: Submit[T], timeout: float | None) -> Job[T]:
    attempts = _iterate_attempts(scheduler, submit, timeout)
    try:
        while True:
            next(attempts).result()
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        attempts.close()


async def submit_awaiting[T](
    scheduler: Scheduler, submit: Submit[T], timeout: float | None
) -> Job[T]:
    attempts = _iterate_attempts(scheduler, submit, timeout)
    try:
        while True:
            await next(attempts)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        attempts.close()


def _iterate_attempts[T](
    scheduler: Scheduler, submit: Submit[T], timeout: float | None
) -> Generator[Job[Any], None, Job[T]]:
    """Try to submit until that succeeds, yielding a job to wait for after each refusal."""
    timeout = None if timeout is None else check_timeout(timeout)
    deadline = None if timeout is None else perf_counter() + timeout
    waiter = None
    try:
        while True:
            try:
                return submit(timeout)
            except QueueFullError as error:
                if (nbytes := error.nbytes) > scheduler.max_bytes:  # it would never fit
                    raise
            yield (waiter := request_capacity(scheduler, int(nbytes), deadline))
            if deadline is not None and (timeout := deadline - perf_counter()) <= 0:
                raise DeadlineExceededError("the queue had no capacity before the job's timeout")
    except BaseException:
        if waiter is not None:
            withdraw_capacity_request(scheduler, waiter)
        raise
