"""Drives a ``BatchPolicy`` with a simulated clock and simulated costs."""

from collections import Counter
from dataclasses import dataclass

from engine.batching.cost_model import CostModel
from engine.batching.policy import BatchPolicy, JobProfile, QueueState

JOB_BYTES = 128
ONE_ROW_JOB = JobProfile(JOB_BYTES, 1)


@dataclass(frozen=True)
class Run:
    job_count: int
    thread_count: int = 1
    slice_rows: int = 0


class Simulation:
    """Records costs as the executor does. ``get_seconds(run)`` is the duration of a ``Run``."""

    def __init__(self, get_seconds, job=ONE_ROW_JOB, worker_count=1, **policy_options):
        self.get_seconds = get_seconds
        self.job = job
        self.costs = CostModel()
        self.policy = BatchPolicy(self.costs, worker_count, **policy_options)
        self.now = 0.0

    def plan_batch(self, queued_count=1, **state):
        state = QueueState(self.now, queued_count, last_completion_time=self.now, **state)
        return self.policy.plan_batch(self.job, state)

    def execute_batch(self, queued_count=1, **state):
        """The runs of one batch."""
        job, plan = self.job, self.plan_batch(queued_count, **state)
        count = max(1, min(plan.max_job_count, queued_count, int(plan.max_size // job.size)))
        if plan.slice_rows:
            mode, runs = "slices", [Run(1, plan.thread_count, plan.slice_rows)]
        elif plan.mode == "batched" and count > 1:
            mode, runs = "batched", [Run(count, plan.thread_count)]
        else:
            mode, runs = "sequential", [Run(1, plan.thread_count)] * count
        for run in runs:
            seconds = self.get_seconds(run)
            self.now += seconds
            share = run.slice_rows / job.row_count if run.slice_rows else 1
            if plan.should_measure or run.slice_rows:
                size = int(run.job_count * job.size * share)
                self.costs.record_run((mode, run.thread_count), size, seconds * share, self.now)
        return runs

    def find_dominant_run(self, queued_count=1, batch_count=600, **state):
        """The kind of run that takes over 80% of the time, after as many batches of warm-up."""
        seconds = Counter()
        for index in range(2 * batch_count):
            start_time, runs = self.now, self.execute_batch(queued_count, **state)
            if index >= batch_count:
                seconds[runs[0]] += self.now - start_time
        ((run, run_seconds),) = seconds.most_common(1)
        assert run_seconds > 0.8 * seconds.total(), seconds
        return run
