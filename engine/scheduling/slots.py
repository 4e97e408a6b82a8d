"""Which workers are free, and waking them. No threads; the scheduler's lock guards it.

A running batch occupies one slot for each of its threads, whether a worker or a blocked caller
executes it. So the worker count bounds the compute threads.
"""

import threading

from engine.scheduling.batch import Batch
from engine.scheduling.ready_queue import BatchQueue
from engine.scheduling.spin import Spinner


class WorkerSlots:
    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self.free_count = worker_count
        self.running_batches: dict[int, Batch] = {}
        """By the identifier of the thread that executes each."""
        self.polling_worker_count = worker_count
        """Workers that will examine the ready queue in a moment, without being woken."""
        self.idle_workers: list[threading.Lock] = []
        """The wake lock of each."""
        self.delayed_queue: BatchQueue | None = None
        """A worker will serve it at the end of its queue delay."""
        self.delayed_job_count = 0
        """The length at which that delay ends early."""
        self.spinner = Spinner()

    def notify_worker(self, queue: BatchQueue | None = None) -> None:
        """See that a worker examines the ready queue, in which ``queue`` has grown."""
        if self.polling_worker_count or not self.free_count:
            return
        if queue is None or queue is not self.delayed_queue or len(queue) >= self.delayed_job_count:
            self.wake_worker()

    def wake_worker(self) -> None:
        self.delayed_queue = None
        if self.idle_workers:
            wake_lock = self.idle_workers[-1]  # not pop(): an interrupt can follow any call
            del self.idle_workers[-1]
            self.polling_worker_count += 1
            wake_lock.release()
            self.spinner.notify()
