"""Which unblocked jobs run next. No threads; the scheduler's lock guards it.

Jobs that could share a run wait in one batch queue. The highest priority goes first; within it,
the graph that has had the least worker time; within that, its batch queues go round-robin.
"""

import math
from collections import deque
from collections.abc import Hashable
from heapq import heappop, heappush, heapreplace
from typing import Any

from engine.batching.policy import BatchPlan
from engine.scheduling.batch import Batch
from engine.scheduling.job import Job
from engine.scheduling.metrics import GraphMetrics

LATE_PRIORITY = -math.inf
"""For jobs that are expected to miss their deadline. They run only if nothing else can."""

_MAX_DEADLINE_MARGIN_SECONDS = 0.025
"""What a job needs beyond its run, for waits for the GIL and for a core."""
_MAX_CREDIT_SECONDS = 0.05
"""What a graph may catch up on after higher priorities have kept it waiting."""


class BatchQueue(deque[Job[Any]]):
    """An entry whose job's location is no longer this queue is stale, and is skipped."""

    __slots__ = ("key", "priority", "stale_count")

    key: Hashable
    priority: float
    stale_count: int

    def remove_job(self, job: Job[Any]) -> None:
        job._location = None
        self.stale_count += 1
        if 2 * self.stale_count > len(self):
            jobs = [job for job in self if job._location is self]
            self.clear()
            self.extend(jobs)
            self.stale_count = 0


type _GraphEntry = tuple[float, float, int, GraphMetrics, deque[BatchQueue]]
"""The negated priority, the graph's worker time, a serial, the graph, and its batch queues."""


class ReadyQueue:
    def __init__(self) -> None:
        self.queues: dict[Hashable, BatchQueue] = {}
        """One that cancellations have emptied stays until it reaches the front."""
        self._graph_queues: dict[tuple[float, GraphMetrics], deque[BatchQueue]] = {}
        self._heap: list[_GraphEntry] = []
        self._blocked_entries: list[_GraphEntry] = []
        """Of the graphs that are running as many batches as they may."""
        self._paused_entries: dict[GraphMetrics, list[_GraphEntry]] = {}
        """Of the graphs that may run none. Completions of other graphs do not revisit them."""
        self._serial = 0
        self.virtual_seconds = 0.0
        """The worker time at which a graph that has been idle joins, so that it saves up none."""

    def enqueue_job(self, job: Job[Any], priority: float, at_front: bool = False) -> BatchQueue:
        key = (job._batch_key, priority) if priority else job._batch_key
        queue = self.queues.get(key)
        if queue is None:
            queue = self._create_queue(key, priority, job._source.metrics)
        job._location = queue
        if at_front:
            queue.appendleft(job)
        else:
            queue.append(job)
        return queue

    def find_next_queue(self) -> BatchQueue | None:
        """The queue to serve next. Its first entry is not stale."""
        heap = self._heap
        while heap:
            negated_priority, used_seconds, serial, metrics, queues = heap[0]
            queue = queues[0]
            while queue.stale_count and queue and queue[0]._location is not queue:
                queue.popleft()
                queue.stale_count -= 1
            if not queue:
                self._remove_front_queue()
            elif metrics.running_batch_count >= metrics.max_running_batches:
                self._block_front_graph(metrics)
            elif used_seconds != metrics.used_seconds and len(heap) > 1:
                heapreplace(heap, (negated_priority, metrics.used_seconds, serial, metrics, queues))
            else:
                return queue
        return None

    def take_batch(self, queue: BatchQueue, plan: BatchPlan, now: float) -> Batch:
        """Fill a batch from the queue that ``find_next_queue`` has just returned."""
        _, _, _, metrics, queues = self._heap[0]
        batch = Batch(metrics, plan, now)
        jobs, signatures, inputs = batch.jobs, batch.signatures, batch.inputs
        free_count, free_size = plan.max_job_count, plan.max_size
        late_jobs = []
        while queue and free_count:
            job = queue.popleft()
            if job._location is not queue:
                queue.stale_count -= 1
                continue
            signature = job._signature
            if signature.size > free_size and jobs:
                queue.appendleft(job)
                break
            if job._timer is not None and queue and _is_late(job, queue, plan, now):
                late_jobs.append(job)
                continue
            free_count -= 1
            free_size -= signature.size
            job._location = batch
            jobs.append(job)
            signatures.append(signature)
            inputs.append(job._inputs)
        batch.live_count = len(jobs)
        if queue:
            queues.rotate(-1)
        else:
            self._remove_front_queue()
        for job in late_jobs:
            self.enqueue_job(job, LATE_PRIORITY, at_front=True)
        if metrics.used_seconds > self.virtual_seconds:
            self.virtual_seconds = metrics.used_seconds
        elif metrics.used_seconds < self.virtual_seconds - _MAX_CREDIT_SECONDS:
            metrics.used_seconds = self.virtual_seconds - _MAX_CREDIT_SECONDS
        return batch

    def unblock_graphs(self) -> None:
        """Call when a graph may have come under its ``max_running_batches``."""
        while self._blocked_entries:
            heappush(self._heap, self._blocked_entries.pop())

    def resume_graph(self, metrics: GraphMetrics) -> None:
        """Call when the graph's ``max_running_batches`` has been set."""
        self._blocked_entries += self._paused_entries.pop(metrics, ())
        self.unblock_graphs()

    def _block_front_graph(self, metrics: GraphMetrics) -> None:
        if metrics.max_running_batches:
            return self._blocked_entries.append(heappop(self._heap))
        self._paused_entries.setdefault(metrics, []).append(heappop(self._heap))
        if metrics.on_paused is not None:
            metrics.on_paused()

    def _create_queue(self, key: Hashable, priority: float, metrics: GraphMetrics) -> BatchQueue:
        queue = self.queues[key] = BatchQueue()
        queue.key, queue.priority, queue.stale_count = key, priority, 0
        queues = self._graph_queues.get((priority, metrics))
        if queues is None:
            queues = self._graph_queues[priority, metrics] = deque()
            if metrics.used_seconds < self.virtual_seconds:
                metrics.used_seconds = self.virtual_seconds
            self._serial += 1
            heappush(self._heap, (-priority, metrics.used_seconds, self._serial, metrics, queues))
        queues.append(queue)
        return queue

    def _remove_front_queue(self) -> None:
        _, _, _, metrics, queues = self._heap[0]
        queue = queues.popleft()
        del self.queues[queue.key]
        if not queues:
            heappop(self._heap)
            del self._graph_queues[queue.priority, metrics]


def _is_late(job: Job[Any], queue: BatchQueue, plan: BatchPlan, now: float) -> bool:
    """Under overload the oldest jobs are about to expire. Running them would waste the workers."""
    if queue.priority == LATE_PRIORITY or plan.expected_seconds == math.inf:
        return False
    deadline: float = job._timer[0]
    margin = min((deadline - job._submit_time) / 4, _MAX_DEADLINE_MARGIN_SECONDS)
    return deadline < now + 2 * plan.expected_seconds + margin
