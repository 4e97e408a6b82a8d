"""The one place where jobs change state. Any thread may call it.

One lock guards the jobs, the queues and the variables, and no user code runs under it. Transitions
take it without ``with``: one that an exception cuts short keeps the lock, so that no other thread
sees it half done, until ``recover`` has finished it.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass
from itertools import repeat, starmap
from sys import modules
from time import perf_counter
from typing import Any

from engine.delivery.callbacks import CallbackManager, PendingCallback
from engine.delivery.dispatchers import Delivery, Dispatcher, get_loop_dispatcher, is_in_event_loop
from engine.errors import (
    DeadlineExceededError,
    DeadlockError,
    EngineError,
    ExecutionError,
    InvalidArgumentError,
    JobCancelledError,
    QueueFullError,
    SessionClosedError,
)
from engine.interrupts import bind_is_lock_owned, create_lock, is_from_signal_handler
from engine.log import Log
from engine.primitives import HubKeepalive, get_ident, sleep_thread
from engine.scheduling.admission import AdmissionController, Barrier
from engine.scheduling.batch import Batch, JobResult
from engine.scheduling.dependencies import DependencyTracker, LockRequest
from engine.scheduling.job import COMMITTED, PENDING, SETTLED, Job, JobSource, format_job
from engine.scheduling.metrics import GraphMetrics
from engine.scheduling.ready_queue import BatchQueue, ReadyQueue
from engine.scheduling.slots import WorkerSlots
from engine.scheduling.timers import TimerThread
from engine.threads import Task, current

_SUBMISSIONS_PER_GIL_RELEASE = 128

type Callback = Callable[[Any], object]
type Completions = list[tuple[Job[Any], Any]]
"""Jobs with their outcomes: a result, a :class:`JobResult` or an exception."""


@dataclass(slots=True)
class _DeadlineTask:
    """A fraction of the size of a closure."""

    scheduler: Scheduler
    job: Job[Any]

    def __call__(self) -> None:
        if self.job._state == SETTLED:  # an interrupted submission may not have stored its timer
            return
        timeout = self.job._timer[0] - self.job._submit_time
        reason = f"did not finish within its timeout of {timeout:.4g} s"
        self.scheduler.fail_jobs((self.job,), DeadlineExceededError, reason)


class _Transaction:
    def __init__(self, scheduler: Scheduler) -> None:
        self._lock = scheduler._lock
        self._wake_dispatchers = scheduler._wake_dispatchers
        self.was_aborted = False
        """Whether an exception has cut one short since the last recovery."""

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            self.was_aborted = True
        self._lock.release()
        self._wake_dispatchers()


class Scheduler:
    def __init__(self, log: Log, worker_count: int, max_jobs: int, max_bytes: int) -> None:
        self._lock: Any = create_lock()
        self.is_reentered = bind_is_lock_owned(self._lock)
        """Whether the caller is a finalizer or a signal handler that interrupted a transaction."""
        self._admission = AdmissionController(max_jobs, max_bytes)
        self._ready_queue = ReadyQueue()
        self._slots = WorkerSlots(worker_count)
        self._next_id = 0
        self._refusal_count = 0
        self._dispatchers_to_wake: set[Dispatcher] = set()
        self._unfinished_completions: list[Completions] = []
        self.transaction = _Transaction(self)
        """In this context no job changes state but by the caller. It guards the variables too."""
        self.log = log
        self.max_jobs, self.max_bytes = max_jobs, max_bytes
        self.timers = TimerThread(self._lock)
        self.callbacks = CallbackManager(log, self._release_finished_callbacks)
        self.metrics = GraphMetrics()
        """Counts the jobs that belong to no graph."""
        self.close_reason: str | None = None
        """Why no more jobs are accepted."""
        self.is_halted = False
        """Whether the workers have been told to end."""
        self.observers: dict[object, Callback] = {}
        """By registration. Called on the callback thread with every job that settles."""
        self.keepalive = HubKeepalive(self._has_pending_jobs, log.executor.is_busy)

    # Admission

    def submit_job(
        self,
        job: Job[Any],
        callback: Callback | None = None,
        timeout: float | None = None,
        will_retry: bool = False,
    ) -> None:
        """Accept ``job``, or raise. A refusal is not counted if the caller ``will_retry``."""
        if self.is_reentered():
            return self._submit_nested_job(job, callback, timeout, will_retry)
        self._lock.acquire()
        try:
            queue = self._admit_job(job, callback, timeout, will_retry)
        except EngineError as error:
            if is_from_signal_handler(error):
                raise
            self._lock.release()
            self._refusal_count += 1
            if not self._refusal_count % _SUBMISSIONS_PER_GIL_RELEASE:
                self._release_gil()
            raise
        if queue is not None and not self._slots.polling_worker_count:
            self._slots.notify_worker(None if timeout is not None else queue)
        self._lock.release()
        if self._dispatchers_to_wake:
            self._wake_dispatchers()
        if not job.id % _SUBMISSIONS_PER_GIL_RELEASE:
            self._release_gil()

    def _submit_nested_job(
        self, job: Job[Any], callback: Callback | None, timeout: float | None, will_retry: bool
    ) -> None:
        """A finalizer or a signal handler may find the ready queue in the middle of an update.

        So the job enters a temporary one, which the timer thread merges.
        """
        ready_queue, temporary_queue = self._ready_queue, ReadyQueue()
        try:
            self._ready_queue = temporary_queue
            self._admit_job(job, callback, timeout, will_retry)
        finally:
            self._ready_queue = ready_queue
            if temporary_queue.queues or self._dispatchers_to_wake:
                self.timers.call_soon(functools.partial(self._merge_ready_queue, temporary_queue))

    def _merge_ready_queue(self, other: ReadyQueue) -> None:
        with self.transaction:
            for queue in other.queues.values():
                for job in queue:
                    if job._location is queue:
                        self._slots.notify_worker(self._ready_queue.enqueue_job(job, job._priority))

    def submit_internal_job(self, job: Job[Any], *, is_cancellable: bool = False) -> None:
        """Accept one of the session's own jobs, even if it is full or closed."""
        self._lock.acquire()
        if self._admit_job(job, None, None, is_internal=True) is not None:
            self._slots.notify_worker()
        if not is_cancellable:
            self.make_uncancellable(job)
        self._lock.release()
        self._wake_dispatchers()

    def create_signal_job[J: Job[Any]](
        self, kind: str, job_class: type[J], *, is_cancellable: bool = False
    ) -> J:
        """A job that takes no queue capacity, for the caller to settle."""
        job = job_class(self, JobSource(kind, self.metrics))
        with self.transaction:
            job.id = self._next_id
            self._next_id += 1
            job._state = PENDING if is_cancellable else COMMITTED
        return job

    def check_open(self) -> None:
        if self.close_reason:
            raise SessionClosedError(self.close_reason)

    def stop_admission(self) -> None:
        """Refuse further jobs, and wake the callers that wait for capacity."""
        with self.transaction:
            self.close_reason = self.close_reason or "the session is closed"
            self.settle_jobs([(waiter, None) for waiter in self._admission.capacity_waiters])

    def _admit_job(
        self,
        job: Job[Any],
        callback: Callback | None,
        timeout: float | None,
        will_retry: bool = False,
        is_internal: bool = False,
    ) -> BatchQueue | None:
        """Returns the job's batch queue if it is unblocked. The caller notifies a worker."""
        admission, request, source = self._admission, job._request, job._source
        is_full = (
            len(admission.jobs) >= admission.max_jobs
            or admission.nbytes + job._nbytes > admission.max_bytes
        )
        if (is_full or self.close_reason) and not is_internal:
            self._check_capacity(job, will_retry)
        if callback is not None:
            pending_callback = self._create_callback(job, callback, job._context)
        if request is not None:
            request.check_admission()
        if "gevent" in modules:
            self.keepalive.start()
        metrics = source.metrics
        if source.kind == "run_graph":
            job.step = metrics.step_count
            metrics.step_count += 1
        job.id = self._next_id
        self._next_id += 1
        metrics.submitted_count += 1
        admission.nbytes += job._nbytes
        admission.jobs.add(job)
        if callback is not None:
            self._attach_callback(pending_callback)
        if self.observers:
            self._attach_observers(job)
        if timeout is not None and timeout < math.inf:
            job._timer = self.timers.call_at(job._submit_time + timeout, _DeadlineTask(self, job))
        job._state = PENDING
        if timeout == 0:
            _DeadlineTask(self, job)()
        elif request is None:
            return self._ready_queue.enqueue_job(job, job._priority)
        else:
            return self._acquire_dependencies(job, request)
        return None

    def _check_capacity(self, job: Job[Any], will_retry: bool) -> None:
        self.check_open()
        self._release_finished_callbacks()
        try:
            self._admission.check_capacity(job, job.kind in ("run_graph", "run_op", "get_outputs"))
        except QueueFullError:
            if not will_retry or job._nbytes > self.max_bytes:
                job._source.metrics.rejected_count += 1
            raise

    def _has_pending_jobs(self) -> bool:
        return bool(self._admission.jobs) and not self.is_halted

    def _release_gil(self) -> None:
        """A thread that floods the queue would keep the GIL from event loops for 5 ms at a time."""
        if not is_in_event_loop() and not self.is_reentered():
            sleep_thread(1e-6)

    # Dependencies

    def _acquire_dependencies(self, job: Job[Any], request: LockRequest) -> BatchQueue | None:
        DependencyTracker.acquire_dependencies(job)
        request.on_queued(job)
        if not request.blocked_count:
            failures: Completions = []
            queue = self._start_job(job, failures)
            if failures:
                self._settle_jobs(failures)
            return queue
        for ahead in DependencyTracker.inherit_priority(job):
            if type(ahead._location) is BatchQueue:
                ahead._location.remove_job(ahead)
                self._slots.notify_worker(self._ready_queue.enqueue_job(ahead, ahead._priority))
        return None

    def _start_job(self, job: Job[Any], failures: Completions) -> BatchQueue | None:
        request: LockRequest = job._request
        if request.is_started:
            return None
        try:
            arguments = request.start(job)
        except (EngineError, RuntimeError) as error:  # the latter if a thread cannot start
            if is_from_signal_handler(error):
                raise
            failures.append((job, convert_to_job_error(job, error)))
            return None
        request.is_started = True
        if arguments is None:
            return None
        job._signature, job._inputs, job._batch_key = arguments
        return self._ready_queue.enqueue_job(job, job._priority)

    # Settling

    def settle_jobs(self, completions: Completions, start_time: float | None = None) -> None:
        """Give each job its outcome, unless it has settled."""
        self._lock.acquire()
        self._settle_jobs(completions, start_time)
        self._lock.release()
        self._wake_dispatchers()

    def cancel_jobs(self, jobs: Sequence[Job[Any]]) -> None:
        if self.is_reentered():
            self.timers.call_soon(functools.partial(self.cancel_jobs, jobs))
        else:
            self.fail_jobs(jobs, JobCancelledError, "was cancelled")

    def fail_jobs(
        self, jobs: Iterable[Job[Any]], error_type: type[EngineError], reason: str
    ) -> None:
        """Fail those of ``jobs`` that can still be stopped."""
        with self.transaction:
            # Latest first, so that none is started by the end of the one before it.
            pending = sorted((job for job in jobs if job._state == PENDING), key=lambda j: -j.id)
            self.settle_jobs([(job, error_type(f"{format_job(job)} {reason}")) for job in pending])

    def make_uncancellable(self, job: Job[Any]) -> bool:
        """Call before an effect that cannot be undone. False if the job was cancelled first."""
        with self.transaction:
            if job._state == PENDING:
                job._state = COMMITTED
            return job._state == COMMITTED

    def _settle_jobs(
        self,
        completions: Completions,
        start_time: float | None = None,
        batch: Batch | None = None,
        may_free_capacity: bool = True,
    ) -> None:
        """The one atomic point at which results, cancellations and deadlines race."""
        self._unfinished_completions.append(completions)
        times = start_time, perf_counter()
        admission, dispatchers = self._admission, self._dispatchers_to_wake
        released_jobs = []
        for job, outcome in completions:  # it grows as one job's end decides another's
            if job._state != SETTLED:
                if type(outcome) is not dict or job._request is not None:
                    outcome = self._resolve_outcome(job, outcome, completions)
                job._outcome = outcome
                job._times = times
                job._state = SETTLED
                job._source.metrics.settled_count += 1
                job._signature = job._inputs = job._batch_key = job._location = None
                job._request = job._context = None
                if job._timer is not None:
                    self.timers.cancel(job._timer)
            if (waiter := job._waiter) is not None:
                waiter.dispatcher.queue.append(waiter)
                dispatchers.add(waiter.dispatcher)
                job._waiter = None
            if job._listeners is not None:
                for listener in job._listeners:
                    listener.dispatcher.queue.append(listener)
                    dispatchers.add(listener.dispatcher)
                job._listeners = None
            if not job._hold_count:
                released_jobs.append(job)
        if batch is not None and batch.create_events is not None:
            self._post_events(batch, completions)
            released_jobs = [job for job in released_jobs if not job._hold_count]
        if admission.barriers:
            admission.update_barriers([job for job, _ in completions], is_delivered=False)
        admission.release_jobs(released_jobs)
        if admission.capacity_waiters and may_free_capacity:
            self._wake_capacity_waiters()
        del self._unfinished_completions[-1]

    def _resolve_outcome(self, job: Job[Any], outcome: Any, completions: Completions) -> Any:
        """The rest of settling, for a job that failed, or has state or events."""
        request: LockRequest | None = job._request
        if type(outcome) is JobResult:
            outcome = self._commit_result(job, outcome)
        if isinstance(outcome, BaseException):
            self._record_failure(job, outcome)
            if job._location is not None:
                job._location.remove_job(job)
            for follower in DependencyTracker.remove_followers(job) if request else ():
                reason = f"before it on its stream, {format_job(job)} failed: {outcome}"
                error = ExecutionError(f"{format_job(follower)} did not run: {reason}")
                completions.append((follower, error))
        if request is None:
            self._admission.capacity_waiters.pop(job, None)
            return outcome
        request.on_settled(job)
        for successor in DependencyTracker.release_dependencies(job):
            if (queue := self._start_job(successor, completions)) is not None:
                self._slots.notify_worker(queue)
        return outcome

    def _commit_result(self, job: Job[Any], result: JobResult) -> Any:
        if result.updates is not None:
            try:
                job._request.commit(result.updates)
            except (EngineError, MemoryError, RuntimeError) as error:
                if is_from_signal_handler(error):
                    raise
                return convert_to_job_error(job, error)
            result.updates = None
        for callback in result.callbacks:
            self._attach_callback(callback)
        if result.nbytes:
            self._charge_bytes(job, result.nbytes)
        return result.value

    def _record_failure(self, job: Job[Any], error: BaseException) -> None:
        if job._outcome is not None:  # recovery repeats a completion that was interrupted
            return
        counts = job._source.metrics.failure_counts
        key = "expired" if isinstance(error, DeadlineExceededError) else "failed"
        key = "cancelled" if isinstance(error, JobCancelledError) else key
        counts[key] += 1
        job._outcome = error
        if key == "cancelled":
            return
        # Not the message: onnxruntime's may quote a tensor's values.
        fields = {"graph": job.graph, "job": job.id, "call": job.kind}
        self.log.post(
            logging.WARNING, "job failed", job._context, **fields, error=type(error).__name__
        )

    def _wake_capacity_waiters(self) -> None:
        if waiters := self._admission.list_admissible_waiters():
            # They have not taken the capacity yet, and it must not be offered to the next ones.
            self._settle_jobs([(waiter, None) for waiter in waiters], may_free_capacity=False)

    # Callbacks and waiters

    def add_callback(self, job: Job[Any], function: Callback) -> None:
        callback = self._create_callback(job, function, copy_context())
        with self.transaction:
            if job._state != SETTLED:
                return self._attach_callback(callback)
            if not self.close_reason:
                self.post_callback(callback)
                return self._admission.jobs.add(job)  # so that flush and close wait for it
        if callback.dispatcher is self.callbacks.thread_dispatcher:
            callback.deliver()
            self._release_finished_callbacks()
        else:
            self.callbacks.post(callback, callback.dispatcher)

    def add_listener(self, job: Job[Any], listener: Delivery) -> bool:
        """Have ``listener`` delivered when the job settles. False if it already has."""
        with self._lock:
            if job._state == SETTLED:
                return False
            if job._listeners is None:
                job._listeners = [listener]
            else:
                job._listeners.append(listener)
            return True

    def remove_listener(self, job: Job[Any], listener: Delivery) -> None:
        with self._lock:
            if job._listeners is not None:
                job._listeners.remove(listener)

    def post_callback(self, callback: PendingCallback) -> None:
        """Queue a callback about jobs that have settled. Needs a transaction."""
        callback.dispatcher.queue.append(callback)
        self._dispatchers_to_wake.add(callback.dispatcher)
        self.hold_jobs(callback)

    def hold_jobs(self, callback: PendingCallback) -> None:
        """Keep the callback's jobs in the queue until it finishes. Needs a transaction."""
        counts, dispatcher = self.callbacks.held_counts, callback.dispatcher
        # Not get(): a signal handler may run after any call, and hold a job itself.
        counts[dispatcher] = (counts[dispatcher] if dispatcher in counts else 0) + 1  # noqa: SIM401
        callback.held_dispatcher = dispatcher
        callback.job._hold_count += 1
        for job in callback.other_jobs:
            job._hold_count += 1

    def _create_callback(
        self, job: Job[Any], function: Callback, context: Context
    ) -> PendingCallback:
        if not callable(function):
            name = type(function).__name__
            raise InvalidArgumentError(f"a callback must be callable, got a {name}")
        dispatcher = get_loop_dispatcher() or self.callbacks.thread_dispatcher
        return PendingCallback(self.callbacks, dispatcher, job, context, function, (job,))

    def _attach_callback(self, callback: PendingCallback) -> None:
        job = callback.job
        if job._listeners is None:
            job._listeners = [callback]
        else:
            job._listeners.append(callback)
        self.hold_jobs(callback)

    def _attach_observers(self, job: Job[Any]) -> None:
        manager = self.callbacks
        for observer in self.observers.values():
            self._attach_callback(
                PendingCallback(
                    manager, manager.thread_dispatcher, job, job._context, observer, (job,)
                )
            )

    def _post_events(self, batch: Batch, completions: Completions) -> None:
        create_events, batch.create_events = batch.create_events, None
        assert create_events is not None
        has_succeeded = [
            job._outcome is (outcome.value if type(outcome) is JobResult else outcome)
            for job, outcome in completions[: len(batch.jobs)]
        ]
        for callback, nbytes in create_events(has_succeeded):
            self.post_callback(callback)
            self._charge_bytes(callback.job, nbytes)

    def _charge_bytes(self, job: Job[Any], nbytes: int) -> None:
        job._nbytes += nbytes
        self._admission.nbytes += nbytes

    def _release_finished_callbacks(self) -> None:
        manager, admission = self.callbacks, self._admission
        finished, counts = manager.finished_callbacks, manager.held_counts
        self._lock.acquire()
        released_jobs = []
        while finished:
            callback = finished[0]
            if (dispatcher := callback.held_dispatcher) is not None:
                callback.held_dispatcher = None
                counts[dispatcher] -= 1
                if not counts[dispatcher]:
                    del counts[dispatcher]
                for job in (callback.job, *callback.other_jobs):
                    job._hold_count -= 1
                    if job._hold_count <= 0:
                        released_jobs.append(job)
            if finished and finished[0] is callback:  # unless a signal handler has removed it
                del finished[0]
        admission.release_jobs(released_jobs)
        if admission.capacity_waiters:
            self._wake_capacity_waiters()
        manager.has_waiters = bool(admission.barriers or admission.capacity_waiters)
        self._lock.release()
        self._wake_dispatchers()

    def _wake_dispatchers(self) -> None:
        """Wake each dispatcher that has new deliveries, once. Best with the lock released."""
        dispatchers, dispatcher = self._dispatchers_to_wake, None
        try:
            # No signal handler can run between this iterator's pop and the assignment.
            for dispatcher in starmap(dispatchers.pop, repeat((), len(dispatchers))):
                dispatcher.wake()
        except KeyError:  # another thread took the last one
            pass
        except BaseException:
            if dispatcher is not None:
                dispatchers.add(dispatcher)
            raise

    # For the other packages

    def list_jobs(self, metrics: GraphMetrics | None = None) -> list[Job[Any]]:
        """The jobs that count against the limits: all, or those of one graph."""
        with self.transaction:
            jobs = list(self._admission.jobs)  # a finalizer may submit during the loop
            return [job for job in jobs if metrics is None or job._source.metrics is metrics]

    def is_admitted(self, job: Job[Any] | None) -> bool:
        """Whether ``job`` still counts against the limits."""
        return job in self._admission.jobs

    def get_usage(self) -> tuple[int, int]:
        """The jobs and the bytes that count against the limits."""
        with self.transaction:
            self._release_finished_callbacks()
            return len(self._admission.jobs), self._admission.nbytes

    def call_after_jobs(self, metrics: GraphMetrics, task: Task) -> None:
        """Run ``task`` in the transaction in which the graph's present jobs have all settled."""
        with self.transaction:
            self._admission.add_barrier(Barrier(set(self.list_jobs(metrics)), False, task))

    def set_max_running_batches(self, metrics: GraphMetrics, count: float) -> None:
        """At 0, the graph's jobs wait in the ready queue."""
        with self.transaction:
            metrics.max_running_batches = count
            self._ready_queue.resume_graph(metrics)
            if self._ready_queue.queues:
                self._slots.notify_worker()

    def run_from_finalizer(self, task: Task) -> None:
        """Run ``task`` in a transaction: now if that cannot block, or else on the timer thread."""
        if self.is_reentered():
            return self.timers.call_soon(task)
        try:
            if not self._lock.acquire(blocking=False):
                return self.timers.call_soon(task)
            task()
            self._lock.release()
        except BaseException:  # Python discards it, so no public call will recover
            while self.is_reentered():
                self._lock.release()
            raise

    def check_may_block(self) -> None:
        """Refuse a wait that would stop the engine itself."""
        thread = current.engine_thread
        if thread is not None and not thread.may_block:
            raise DeadlockError(f"cannot wait for the engine on its own {thread.role} thread")
        if self.is_reentered() or get_ident() in self._slots.running_batches:
            raise DeadlockError(
                "cannot wait for the engine from a signal handler or finalizer that interrupted it"
            )


def convert_to_job_error(job: Job[Any], error: BaseException) -> EngineError:
    """An error for ``job`` to keep, without the frames, and so the data, that it came through."""
    if not isinstance(error, EngineError):
        return ExecutionError(f"{format_job(job)} failed: {type(error).__name__}: {error}")
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
