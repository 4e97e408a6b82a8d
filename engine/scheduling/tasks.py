"""Jobs that need no worker: loading a model, reading a variable, saving a checkpoint.

They take their position in the same order as any job, and run on an executor's thread.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import Context
from time import perf_counter
from typing import Any, Protocol

from engine.delivery.callbacks import PendingCallback
from engine.delivery.dispatchers import Dispatcher
from engine.scheduling.dependencies import LockRequest, OrderedResource
from engine.scheduling.job import Job, JobSource
from engine.scheduling.scheduler import Callback, Scheduler, convert_to_job_error
from engine.threads import Task


class TaskExecutor(Protocol):
    def submit(self, task: Task) -> None: ...


class BackgroundTask(LockRequest):
    """Runs ``action(task)`` for a result, or for a ``JobResult`` whose updates are a function.

    That function is the commit: it runs in a transaction, unless the job was cancelled first.
    """

    __slots__ = ("_action", "_executor", "_has_run", "context", "job", "scheduler")

    job: Job[Any]
    """Set by ``start``. Any earlier, a refused job and its task would form a reference cycle."""
    context: Context
    """The submitter's."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: TaskExecutor,
        action: Callable[[Any], Any],
        *,
        reads: Sequence[OrderedResource] = (),
        writes: Sequence[OrderedResource] = (),
    ) -> None:
        super().__init__(reads, writes)
        self.scheduler = scheduler
        self._executor = executor
        self._action = action
        self._has_run = False

    def submit(
        self,
        source: JobSource | str,
        callback: Callback | None = None,
        *,
        nbytes: int = 0,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Job[Any]:
        job = self.create_job(source, nbytes, priority)
        self.scheduler.submit_job(job, callback, timeout)
        return job

    def submit_internal(self, source: JobSource | str) -> Job[Any]:
        """As one of the session's own jobs, which cannot be refused or cancelled."""
        self.scheduler.submit_internal_job(job := self.create_job(source))
        return job

    def create_job(self, source: JobSource | str, nbytes: int = 0, priority: int = 0) -> Job[Any]:
        if isinstance(source, str):
            source = JobSource(source, self.scheduler.metrics)
        job: Job[Any] = Job(self.scheduler, source, nbytes, priority, self)
        self.context = job._context
        return job

    def start(self, job: Job[Any]) -> None:
        self.job = job
        self._executor.submit(functools.partial(_run_action, job))

    def commit(self, updates: Task) -> None:
        updates()

    def get_priority(self) -> int:
        return int(self.job._priority)

    def get_value(self, resource: OrderedResource) -> Any:
        """A requested resource's value at this job's position in the order."""
        return resource.value if resource.holder is self.job else self.snapshots[resource]

    def create_callback(
        self, dispatcher: Dispatcher, function: Callable[..., object], *args: Any
    ) -> PendingCallback:
        """For the ``JobResult``."""
        manager = self.scheduler.callbacks
        return PendingCallback(manager, dispatcher, self.job, self.context, function, args)


def _run_action(job: Job[Any]) -> None:
    task: BackgroundTask | None = job._request
    if task is None or task._has_run:  # cancelled while it waited, or started again by recovery
        return
    task._has_run, start_time = True, perf_counter()
    try:
        outcome = task.context.copy().run(task._action, task)
    except BaseException as error:
        outcome = convert_to_job_error(job, error)
    task.scheduler.settle_jobs([(job, outcome)], start_time)
