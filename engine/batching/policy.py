"""The batch policy: from a queue's state and the cost model to a plan. A pure function of both.

Each parameter follows one rule: take the cheapest measured cell, unless a neighbouring cell needs
samples, in which case take that one.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from engine.batching.cost_model import CostModel, Row, get_bucket

MAX_BATCH_BYTES = 64 * 1024 * 1024
"""It also keeps the rows far below the 10**9 that the row proof assumes."""

_MAX_BATCH_SECONDS = 0.05
"""Or four lone jobs, if that is longer."""
_MAX_BATCH_DOUBLINGS = 10
_BATCH_OVERHEAD_SECONDS = 25e-6
"""To select, complete and deliver a batch, beside its measured time."""
_MIN_GAIN = 0.97
_JOIN_GAIN = 0.85
"""Lower, since no run overlaps the callers of one joint batch."""
_CHEAP_SECONDS = 0.004
"""A shorter run adds no latency of note, and its tensors fit the cache."""
_SEQUENCE_SECONDS = 0.001
"""How much of unbatched jobs one thread takes at once, and so settles together."""
_LONG_SECONDS = 200e-6
"""From this length a run is worth waking another thread."""
_GIL_BOUND_SECONDS = 25e-6
"""Shorter runs gain nothing side by side, as they would contend for the GIL."""
_MAX_DELAY_SECONDS = 0.01

type SoloReason = Literal["not_batchable", "faster_alone", "fallback"]
type Mode = Literal["sequential", "batched"]


@dataclass(slots=True)
class QueueState:
    now: float = 0.0
    queued_count: int = 1
    running_count: int = 0
    """The graph's jobs that are in running batches."""
    free_slot_count: int = 1
    expected_count: int = 0
    """How many jobs the queue will have if the callers of the last batch submit again."""
    last_completion_time: float = -math.inf
    running_start_time: float = -math.inf
    """While ``running_count`` is not 0: when the graph's oldest running batch started."""
    head_submit_time: float = math.inf
    """While ``running_count`` is not 0: when the first queued job was submitted."""


@dataclass(frozen=True, slots=True)
class JobProfile:
    """The job at the head of a queue."""

    size: int
    row_count: int = 0
    """0 if it cannot share a run."""
    max_batch_rows: float = math.inf
    may_slice: bool = False
    has_growing_state: bool = False
    """Streams that run in separate batches then differ in shape, and cannot share one again."""


@dataclass(frozen=True, slots=True)
class BatchPlan:
    mode: Mode
    max_job_count: int
    max_size: float
    """Of all jobs together. The first job is taken whatever its size."""
    thread_count: int
    expected_seconds: float
    has_known_cost: bool
    """Whether the jobs' shapes determine their cost, and it has been measured."""
    is_long: bool
    """Whether another worker should serve the queue meanwhile."""
    should_measure: bool
    slice_rows: int = 0
    """If not 0, the one job runs in slices of this many rows, one on each thread at a time."""
    not_before: float = -math.inf
    solo_reason: SoloReason | None = None
    """Why one of its jobs would run alone although others were queued with it."""


class BatchPolicy:
    def __init__(
        self,
        cost_model: CostModel,
        worker_count: int,
        *,
        base_thread_count: int = 1,
        has_shape_determined_cost: bool = True,
        may_overlap_runs: bool = True,
    ) -> None:
        """Without ``may_overlap_runs``, as on a GPU, a batch is not divided among workers."""
        self._costs = cost_model
        self._worker_count = worker_count
        self._base_thread_count = base_thread_count
        self._has_shape_determined_cost = has_shape_determined_cost
        self._may_overlap_runs = may_overlap_runs
        self._sequential_row: Row = "sequential", base_thread_count
        self._batched_row: Row = "batched", base_thread_count
        self._lone_plans: dict[tuple[int, int, bool], tuple[BatchPlan, int, float]] = {}
        self._max_thread_count = base_thread_count
        self.wants_more_threads = False
        """Whether a plan would have tried a multi-threaded session, had there been one."""
        self.is_batching_faster = True
        """False while no batch measures faster than its jobs alone."""

    def set_max_thread_count(self, thread_count: int) -> None:
        """That of the multi-threaded session, or the base count if there is none."""
        self._max_thread_count, self._lone_plans = thread_count, {}
        self.wants_more_threads = False

    @staticmethod
    def may_gain_from_threads(seconds: float) -> bool:
        return 2 * _GIL_BOUND_SECONDS < seconds < math.inf

    def plan_batch(self, job: JobProfile, state: QueueState) -> BatchPlan:
        if state.queued_count > 1:
            plan = (self._plan_shared_run if job.row_count else self._plan_sequence)(job, state)
            reason: SoloReason = "faster_alone" if job.row_count else "not_batchable"
            plan = replace(plan, solo_reason="fallback" if plan.mode == "batched" else reason)
        else:  # planned once for many jobs, since it takes longer than a tiny model's run
            key = job.size, state.free_slot_count, job.may_slice
            plan, version, expiry_time = self._lone_plans.get(key) or _NO_PLAN
            if version != self._costs.version or state.now >= expiry_time:
                plan = self._plan_lone_job(job, state)
        if state.running_count and job.row_count and self._should_join_running(plan, job, state):
            return replace(plan, not_before=state.running_start_time + 2 * plan.expected_seconds)
        if state.queued_count < state.expected_count and job.row_count:
            return self._add_queue_delay(plan, job, state)
        return plan

    def _plan_lone_job(self, job: JobProfile, state: QueueState) -> BatchPlan:
        costs, bucket = self._costs, get_bucket(job.size)
        plan = self._create_plan("sequential", 1, job.size, self._base_thread_count, state)
        plan = self._choose_thread_count(plan, job.size, plan.expected_seconds, state)
        if job.may_slice and _CHEAP_SECONDS < plan.expected_seconds < math.inf:
            return self._choose_slices(plan, job, state)
        if not plan.should_measure:
            rows = {self._sequential_row, ("sequential", plan.thread_count)}
            expiry_time = min(costs.get_expiry_time(row, bucket) for row in rows)
            if len(self._lone_plans) > 1024:
                self._lone_plans.clear()
            key = job.size, state.free_slot_count, job.may_slice
            self._lone_plans[key] = plan, costs.version, expiry_time
        return plan

    def _plan_sequence(self, job: JobProfile, state: QueueState) -> BatchPlan:
        """Jobs that run one after another on one thread."""
        seconds = self._costs.estimate_seconds(self._sequential_row, job.size)
        if not self._has_shape_determined_cost or 2 * seconds > _SEQUENCE_SECONDS:
            return self._plan_lone_job(job, replace(state, free_slot_count=1))
        is_gil_bound = seconds < _GIL_BOUND_SECONDS
        share = state.queued_count / (1 if is_gil_bound else state.free_slot_count)
        count = math.ceil(min(share, _SEQUENCE_SECONDS / seconds))
        plan = self._create_plan("sequential", 1, job.size, self._base_thread_count, state)
        return replace(
            plan,
            max_job_count=count,
            max_size=2 * count * job.size,
            expected_seconds=count * seconds,
            is_long=not is_gil_bound and count * seconds >= _LONG_SECONDS,
        )

    def _plan_shared_run(self, job: JobProfile, state: QueueState) -> BatchPlan:
        """Or a sequence, if the jobs are faster one by one."""
        max_size = min(job.max_batch_rows * job.size / job.row_count, MAX_BATCH_BYTES)
        max_count = min(int(max_size // job.size), state.queued_count)
        if max_count < 2:
            return self._plan_sequence(job, state)
        if job.has_growing_state:
            size, thread_count = max_count * job.size, self._base_thread_count
            return self._create_plan("batched", max_count, size, thread_count, state)
        # The share comes first: a size that is never run would never get its samples.
        share, base_count = self._get_share(job.size, max_count, state), self._base_thread_count
        size = self._choose_batch_size(job.size, share, state.now) if share > 1 else job.size
        size = int(min(size, max_size if share == max_count else share * job.size))
        count = min(size // job.size, max_count)
        if count < 2:
            plan = self._plan_sequence(job, state)
        else:
            plan = self._create_plan("batched", count, count * job.size, base_count, state)
            # Jobs behind the first may have fewer rows, so the size alone bounds the batch.
            plan = replace(plan, max_job_count=state.queued_count, max_size=size)
        is_one_round = count == share < max_count == state.queued_count and not state.running_count
        if is_one_round and plan.expected_seconds < math.inf:
            size = max_count * job.size
            whole = self._create_plan("batched", max_count, size, base_count, state)
            threaded = self._choose_thread_count(whole, size, plan.expected_seconds, state)
            return threaded if threaded.thread_count > base_count else plan
        return plan

    def _get_share(self, job_size: int, count: int, state: QueueState) -> int:
        """How many of ``count`` jobs to take, so that the other workers have some too."""
        seconds = self._costs.estimate_seconds(self._batched_row, count * job_size)
        if not self._may_overlap_runs or not 2 * _LONG_SECONDS < seconds < math.inf:
            return count
        job_seconds = seconds / count
        free_worker_count = state.free_slot_count // self._base_thread_count
        worker_count = min(free_worker_count, state.queued_count * job_seconds / _LONG_SECONDS)
        share = min(count, math.ceil(state.queued_count / max(1, int(worker_count))))
        if job_seconds < _LONG_SECONDS:
            # The callers' own time counts here. With two batches for each worker, one runs while
            # the results of the last are delivered and new jobs arrive.
            pipelined = (state.queued_count + state.running_count) / (2 * self._worker_count)
            share = min(share, math.ceil(max(pipelined, _SEQUENCE_SECONDS / job_seconds)))
        return share

    def _choose_batch_size(self, job_size: int, max_count: int, now: float) -> int:
        costs, row, min_bucket = self._costs, self._batched_row, get_bucket(job_size)
        job_seconds = costs.estimate_seconds(self._sequential_row, job_size)
        max_bucket = min(min_bucket + _MAX_BATCH_DOUBLINGS, get_bucket(job_size * max_count))
        if job_seconds == math.inf:  # a small batch shows the order of magnitude
            job_seconds = costs.estimate_seconds(row, 2 * job_size) / 2
            if job_seconds == math.inf:
                return 2 * job_size
        max_seconds = max(_MAX_BATCH_SECONDS, 4 * job_seconds)
        best_bucket, best_rate = min_bucket, job_seconds / job_size
        best_cost = best_rate * (1 + _BATCH_OVERHEAD_SECONDS / max(job_seconds, _SEQUENCE_SECONDS))
        unmeasured_bucket = max_bucket
        for bucket in range(min_bucket + 1, max_bucket + 1):
            if (rate := costs.get_rate(row, bucket)) == math.inf:
                unmeasured_bucket = min(unmeasured_bucket, bucket)
                continue
            seconds, cost = rate * (1 << bucket), rate + _BATCH_OVERHEAD_SECONDS / (1 << bucket)
            gain = 1 / _MIN_GAIN if seconds < _CHEAP_SECONDS else _MIN_GAIN
            if seconds <= max_seconds and cost < best_cost * gain:
                best_bucket, best_rate, best_cost = bucket, rate, min(cost, best_cost)
        # First as far up as stays cheap, since two tiny jobs may lose where 200 gain.
        larger = next_bucket = best_bucket + (best_rate * (2 << best_bucket) <= max_seconds)
        while best_rate * (2 << larger) <= _CHEAP_SECONDS and larger < max_bucket:
            larger += 1
        for bucket in min(larger, max_bucket), min(next_bucket, max_bucket), best_bucket - 1:
            if bucket > min_bucket and now >= costs.get_expiry_time(row, bucket):
                return 1 << bucket
        if unmeasured_bucket < best_bucket:  # skipped on the way up, and it may fit the cache
            return 1 << unmeasured_bucket
        if best_bucket > min_bucket or max_count >= 8:
            self.is_batching_faster = best_bucket > min_bucket
        # Where jobs cost under half as much as in pairs, solo runs cannot win and need no samples.
        is_baseline_due = now >= costs.get_expiry_time(self._sequential_row, min_bucket)
        if is_baseline_due and 4 * best_rate * job_size > costs.estimate_seconds(row, 2 * job_size):
            return job_size
        return 1 << best_bucket

    def _choose_thread_count(
        self, plan: BatchPlan, size: int, base_seconds: float, state: QueueState
    ) -> BatchPlan:
        """``plan`` on the multi-threaded session, if that beats ``base_seconds``."""
        costs, thread_count = self._costs, self._max_thread_count
        if state.free_slot_count < max(2, thread_count) or self._base_thread_count > 1:
            return plan
        if not self.may_gain_from_threads(plan.expected_seconds):
            return plan
        bucket, is_lone = get_bucket(size), plan.mode == "sequential"
        base_expiry_time = costs.get_expiry_time(self._sequential_row, bucket)
        if is_lone and state.now >= base_expiry_time and base_seconds < _CHEAP_SECONDS:
            return plan
        if thread_count == 1:
            self.wants_more_threads = True
            return plan
        # A long job gets one round on one thread, since its first sample may have been cold.
        has_base_sample = costs.get_rate(self._sequential_row, bucket) < math.inf
        if is_lone and has_base_sample and base_expiry_time == -math.inf:
            return plan
        row: Row = plan.mode, thread_count
        is_due = state.now >= costs.get_expiry_time(row, bucket)
        seconds = costs.estimate_seconds(row, size)
        if not is_due and seconds >= _MIN_GAIN * base_seconds:
            return plan
        return replace(
            plan,
            thread_count=thread_count,
            expected_seconds=min(seconds, plan.expected_seconds),
            should_measure=is_due or seconds >= _SEQUENCE_SECONDS,
        )

    def _choose_slices(self, whole: BatchPlan, job: JobProfile, state: QueueState) -> BatchPlan:
        """A slice's tensors stay in the cache from layer to layer, and on one core."""
        costs, best = self._costs, whole
        thread_count = state.free_slot_count if self._base_thread_count == 1 else 1
        if state.now >= costs.get_expiry_time(
            ("sequential", whole.thread_count), get_bucket(job.size)
        ):
            return whole
        row = "slices", thread_count * self._base_thread_count
        rows = job.row_count // max(2, thread_count)
        while rows >= 2 and whole.expected_seconds * rows / job.row_count > _LONG_SECONDS:
            bucket = get_bucket(int(rows * job.size / job.row_count))
            seconds = costs.get_rate(row, bucket) * job.size
            plan = replace(
                whole,
                thread_count=row[1],
                slice_rows=rows,
                expected_seconds=min(seconds, whole.expected_seconds),
            )
            if state.now >= costs.get_expiry_time(row, bucket, whole.expected_seconds):
                return plan
            if seconds < _MIN_GAIN * best.expected_seconds:
                best = plan
            rows //= 4
        return best

    def _should_join_running(self, plan: BatchPlan, job: JobProfile, state: QueueState) -> bool:
        """Whether to wait for the running batches, so that all callers share a multi-threaded one.

        Callers that submit again at once would otherwise stay in groups that each read the weights.
        """
        is_resubmitted = state.head_submit_time < state.last_completion_time + _MAX_DELAY_SECONDS
        if not (_CHEAP_SECONDS < plan.expected_seconds < math.inf and state.expected_count):
            return False
        count = state.queued_count + state.running_count
        if not is_resubmitted or count * job.row_count > job.max_batch_rows:
            return False
        size, thread_count = count * job.size, self._max_thread_count
        seconds = self._costs.get_rate(("batched", thread_count), get_bucket(size)) * size
        return (
            thread_count > self._base_thread_count and seconds < _JOIN_GAIN * plan.expected_seconds
        )

    def _add_queue_delay(self, plan: BatchPlan, job: JobProfile, state: QueueState) -> BatchPlan:
        """Wait for the callers of the last batch if one batch with them is cheaper than two.

        A small batch of a large model spends most of its time reading weights.
        """

        def estimate_seconds(count: int) -> float:
            row = self._batched_row if count > 1 else self._sequential_row
            return self._costs.estimate_seconds(row, count * job.size)

        if plan.expected_seconds < _LONG_SECONDS or plan.max_job_count < state.queued_count:
            return plan
        if plan.mode == "batched" and plan.max_size < state.queued_count * job.size:
            return plan
        max_count = min(job.max_batch_rows / job.row_count, MAX_BATCH_BYTES / job.size)
        combined_count = int(min(state.expected_count, max_count))
        if (missing_count := combined_count - state.queued_count) <= 0:
            return plan
        separate_seconds = estimate_seconds(state.queued_count) + estimate_seconds(missing_count)
        combined_seconds = estimate_seconds(combined_count)
        saved_seconds = separate_seconds - combined_seconds
        if not _LONG_SECONDS < saved_seconds < math.inf or saved_seconds < combined_seconds / 4:
            return plan
        delay = min(saved_seconds / 2, _MAX_DELAY_SECONDS)
        return replace(plan, not_before=state.last_completion_time + delay)

    def _create_plan(
        self, mode: Mode, count: int, size: int, thread_count: int, state: QueueState
    ) -> BatchPlan:
        costs, row, bucket = self._costs, (mode, thread_count), get_bucket(size)
        seconds = costs.estimate_seconds(row, size)
        is_known = self._has_shape_determined_cost and costs.get_rate(row, bucket) < math.inf
        should_measure = seconds >= _SEQUENCE_SECONDS or state.now >= costs.get_expiry_time(
            row, bucket
        )
        is_long = not is_known or seconds >= _LONG_SECONDS
        return BatchPlan(
            mode, count, size, thread_count, seconds, is_known, is_long, should_measure
        )


_NO_PLAN = BatchPlan("sequential", 1, 0, 1, math.inf, False, True, True), -1, 0.0
