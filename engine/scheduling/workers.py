"""The worker threads. Each selects a batch, executes it, and completes its jobs together.

A thread that blocks on its own job takes a free worker slot and does the same (caller-runs), which
saves two thread wake-ups. A greenlet does not, since that would block its hub.
"""

import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from engine.batching.policy import QueueState
from engine.errors import EngineError
from engine.interrupts import is_from_signal_handler
from engine.primitives import (
    SimpleQueue,
    allocate_lock,
    get_hub,
    get_ident,
    get_main_thread_ident,
    sleep,
)
from engine.scheduling.batch import Batch, BatchRunner, CancelToken
from engine.scheduling.job import SETTLED, Job
from engine.scheduling.ready_queue import BatchQueue
from engine.scheduling.recovery import SchedulerRecovery
from engine.scheduling.scheduler import Callback, Scheduler, convert_to_job_error
from engine.threads import MAX_SLEEP_SECONDS, EngineThread, Task, current

_MAX_PREPAID_SECONDS = 0.01
_MAX_MAIN_THREAD_SECONDS = 0.05
"""Ctrl-C does not reach the main thread inside onnxruntime."""


class WorkerPool:
    def __init__(
        self, scheduler: Scheduler, create_cancel_token: Callable[[], CancelToken]
    ) -> None:
        self._scheduler = scheduler
        self._slots = scheduler._slots
        self._lock = scheduler._lock
        self._create_cancel_token = create_cancel_token
        self._cancel_tokens: list[CancelToken] = []
        self._queue_state = QueueState()
        self._delay_end_time = 0.0
        self._shared_tasks: deque[Task] = deque()
        self._main_thread_id = get_main_thread_ident()
        self.recovery = SchedulerRecovery(scheduler)
        self.threads = [
            EngineThread(f"worker-{index}", self._run_worker)
            for index in range(self._slots.worker_count)
        ]

    def stop(self) -> None:
        with self._scheduler.transaction:
            self._scheduler.is_halted = True
            while self._slots.idle_workers:
                self._slots.wake_worker()

    def wait_for_batches(self, deadline: float | None) -> bool:
        """Whether the batches of all other threads, callers included, end by ``deadline``."""
        while self._slots.running_batches.copy().keys() - {get_ident()}:
            if deadline is not None and perf_counter() >= deadline:
                return False
            sleep(0.001)
        return True

    # Caller-runs

    def submit_and_run(self, job: Job[Any], callback: Callback | None) -> None:
        """Admit the job of a caller that is about to block, and execute it if it is next."""
        scheduler, lock = self._scheduler, self._lock
        if scheduler.is_reentered():
            scheduler.check_may_block()
        lock.acquire()
        try:
            batch_queue = scheduler._admit_job(job, callback, None)
        except EngineError as error:
            if not is_from_signal_handler(error):
                lock.release()
            raise
        self._run_in_caller(batch_queue, 1, math.inf)

    def submit_chunk(
        self,
        jobs: Sequence[Job[Any]],
        callback: Callback | None,
        timeout: float | None,
        max_run_seconds: float,
    ) -> int:
        """Admit the first of ``jobs``, up to a refusal, and return their count.

        The caller executes them if that is expected to take at most ``max_run_seconds``.
        """
        scheduler, batch_queue, count = self._scheduler, None, 0
        if scheduler.is_reentered():
            scheduler.check_may_block()
        self._lock.acquire()
        try:
            for job in jobs:
                batch_queue = scheduler._admit_job(job, callback, timeout, True) or batch_queue
                count += 1
        except EngineError as error:
            if is_from_signal_handler(error):
                raise
        self._run_in_caller(batch_queue, count, max_run_seconds)
        return count

    def _run_in_caller(
        self, own_queue: BatchQueue | None, job_count: int, max_seconds: float
    ) -> None:
        """Entered with the lock, which it releases. The caller's jobs end ``own_queue``."""
        thread_id, batch = get_ident(), None
        if (
            own_queue is not None
            and max_seconds
            and thread_id not in self._slots.running_batches
            and get_hub() is None
        ):
            if thread_id == self._main_thread_id:
                if len(own_queue) <= job_count:  # an interrupt must not delay other callers' jobs
                    max_seconds = min(max_seconds, _MAX_MAIN_THREAD_SECONDS)
                    batch = self._select_batch(own_queue, max_seconds)
            elif current.engine_thread is None:
                batch = self._select_batch(own_queue, max_seconds)
        if batch is None or self._scheduler._ready_queue.queues:
            self._slots.notify_worker(own_queue if batch is None else None)
        self._lock.release()
        if batch is not None:
            self._complete_batch(batch, self._execute_batch(batch), is_worker=False)
        elif self._scheduler._dispatchers_to_wake:
            self._scheduler._wake_dispatchers()

    # The job path

    def _select_batch(
        self, caller_queue: BatchQueue | None = None, max_seconds: float = math.inf
    ) -> Batch | None:
        """Take the next batch, and its slots. Needs the lock.

        A caller gets it only if it is all of ``caller_queue``, and takes at most ``max_seconds``.
        """
        ready_queue, slots, state = self._scheduler._ready_queue, self._slots, self._queue_state
        while slots.free_count and (batch_queue := ready_queue.find_next_queue()) is not None:
            if caller_queue is not None and batch_queue is not caller_queue:
                return None
            job = batch_queue[0]
            metrics, other_queue_count = job._source.metrics, len(ready_queue.queues) - 1
            state.now = now = perf_counter()
            state.queued_count = len(batch_queue) - batch_queue.stale_count
            state.running_count = metrics.running_count
            # The slots that other queues will occupy are not free to share this one.
            state.free_slot_count = (
                max(1, slots.free_count - other_queue_count)
                if other_queue_count
                else slots.free_count
            )
            may_wait = not other_queue_count and job._priority <= 0 and job._timer is None
            state.expected_count = metrics.expected_job_count if may_wait else 0
            state.last_completion_time = metrics.last_completion_time
            runner: BatchRunner = job._signature.runner
            plan = runner.plan_batch(job._signature, job._inputs, state)
            slot_count = plan.thread_count
            if slot_count > slots.free_count:
                if slots.running_batches:
                    return None
                slot_count = slots.free_count  # the user has set more threads than workers
            if caller_queue is not None:
                is_bounded = plan.has_known_cost and plan.expected_seconds <= max_seconds
                is_allowed = is_bounded or max_seconds == math.inf
                if not is_allowed or plan.not_before > now or plan.max_job_count < len(batch_queue):
                    return None
            elif plan.not_before > now:
                slots.delayed_queue, slots.delayed_job_count = batch_queue, state.expected_count
                self._delay_end_time = plan.not_before
                return None
            batch = ready_queue.take_batch(batch_queue, plan, now)
            if not batch.jobs:  # all were late
                continue
            batch.queue_key, batch.slot_count = batch_queue.key, slot_count
            tokens = self._cancel_tokens
            batch.cancel_token = tokens.pop() if tokens else self._create_cancel_token()
            if plan.slice_rows:
                batch.run_in_parallel = self._run_in_parallel
            # Charged up front, or every free worker would select the same graph.
            batch.charged_seconds = min(plan.expected_seconds, _MAX_PREPAID_SECONDS)
            metrics.used_seconds += batch.charged_seconds
            metrics.running_batch_count += 1
            metrics.running_count += batch.live_count
            slots.free_count -= slot_count
            slots.running_batches[get_ident()] = batch
            return batch
        return None

    def _execute_batch(self, batch: Batch) -> list[Any]:
        runner: BatchRunner = batch.signatures[0].runner
        try:
            return runner.execute_batch(batch)
        except Exception as error:  # such as no memory for a batch; the worker must go on
            if is_from_signal_handler(error):
                raise
            return [convert_to_job_error(job, error) for job in batch.jobs]

    def _complete_batch(self, batch: Batch, outcomes: list[Any], is_worker: bool) -> None:
        scheduler, slots, metrics, jobs = self._scheduler, self._slots, batch.metrics, batch.jobs
        now, count, start_time = perf_counter(), len(outcomes), batch.start_time
        seconds = now - start_time
        run_seconds = seconds if batch.batch_sizes else seconds / count
        sample = count, start_time - jobs[count // 2]._submit_time, run_seconds
        completions = [(jobs[0], outcomes[0])] if count == 1 else list(zip(jobs, outcomes))  # noqa: B905
        self._lock.acquire()
        ready_queue = scheduler._ready_queue
        for job in reversed(jobs[count:]) if count < len(jobs) else ():
            if job._location is batch:
                batch.remove_job(job)
                ready_queue.enqueue_job(job, job._priority, at_front=True)
        metrics.samples.append(sample)
        metrics.executed_count += count
        for size in batch.batch_sizes:
            metrics.batch_size_counts[size] += 1
        if batch.plan.solo_reason is not None:
            metrics.solo_counts[batch.plan.solo_reason] += count - sum(batch.batch_sizes)
        metrics.used_seconds += seconds - batch.charged_seconds
        metrics.running_batch_count -= 1
        metrics.last_completion_time = now
        if ready_queue.queues:
            metrics.expected_job_count = count + len(ready_queue.queues.get(batch.queue_key, ()))
            ready_queue.unblock_graphs()
        else:
            metrics.expected_job_count = count
            if metrics.used_seconds > ready_queue.virtual_seconds:
                ready_queue.virtual_seconds = metrics.used_seconds  # no other graph had jobs
        slots.free_count += batch.slot_count
        if is_worker and batch.plan.is_long:
            slots.polling_worker_count += 1
        scheduler._settle_jobs(completions, start_time, batch)
        metrics.running_count -= batch.live_count
        del slots.running_batches[get_ident()]
        if not batch.cancel_token.terminate:
            self._cancel_tokens.append(batch.cancel_token)
        if not is_worker and ready_queue.queues:
            slots.notify_worker()
        self._lock.release()
        if scheduler._dispatchers_to_wake:
            scheduler._wake_dispatchers()

    # The threads

    def _run_worker(self) -> None:
        scheduler, slots, lock = self._scheduler, self._slots, self._lock
        wake_lock = allocate_lock()
        wake_lock.acquire()
        is_woken = functools.partial(wake_lock.acquire, False)
        should_spin = False
        while not scheduler.is_halted:
            with lock:
                shared_task = self._shared_tasks.popleft() if self._shared_tasks else None
                batch, self._delay_end_time = None, 0.0
                # If another worker is about to poll, two would only contend for the GIL.
                if not shared_task and slots.polling_worker_count == 1:
                    batch = self._select_batch()
                if batch is None or batch.plan.is_long:
                    slots.polling_worker_count -= 1
                if batch is not None and batch.plan.is_long and scheduler._ready_queue.queues:
                    slots.notify_worker()
                elif batch is None and not shared_task:
                    if scheduler.is_halted:
                        return
                    slots.idle_workers.append(wake_lock)
                delay_end_time = self._delay_end_time
            if batch is not None:
                self._complete_batch(batch, self._execute_batch(batch), is_worker=True)
                should_spin = not batch.plan.is_long and batch.slot_count < slots.worker_count
                batch = None
            elif shared_task:
                shared_task()
                with lock:
                    slots.polling_worker_count += 1
                shared_task = None
            elif delay_end_time:
                self._wait_for_queue_delay(wake_lock, delay_end_time)
            elif not (should_spin and slots.spinner.wait(is_woken)):
                while not wake_lock.acquire(timeout=MAX_SLEEP_SECONDS):
                    pass
                should_spin = False

    def _wait_for_queue_delay(self, wake_lock: threading.Lock, end_time: float) -> None:
        if not wake_lock.acquire(timeout=max(end_time - perf_counter(), 0)):
            with self._lock:
                if not wake_lock.acquire(False):
                    self._slots.delayed_queue = None
                    self._slots.idle_workers.remove(wake_lock)
                    self._slots.polling_worker_count += 1

    def _run_in_parallel(self, task: Task, helper_count: int) -> None:
        """For a batch that holds a slot for each helper. ``task`` must not raise on a worker."""
        finished: SimpleQueue[None] = SimpleQueue()

        def run_on_worker() -> None:
            task()
            finished.put(None)

        with self._scheduler.transaction:
            for _ in range(helper_count):
                self._shared_tasks.append(run_on_worker)
                self._slots.wake_worker()
        task()
        with self._scheduler.transaction:
            while run_on_worker in self._shared_tasks:
                self._shared_tasks.remove(run_on_worker)
                helper_count -= 1
        for _ in range(helper_count):
            finished.get()


def wait_for_own_job[T](job: Job[T]) -> T:
    """The result of a job that nobody else holds, which an exception therefore cancels."""
    try:
        return job.result()
    finally:
        if job._state != SETTLED:
            job.cancel()
        del job  # it holds its error, which holds this frame
