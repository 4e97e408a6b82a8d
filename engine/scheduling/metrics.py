"""A graph's share of the workers, and its statistics. The scheduler's lock guards it."""

import bisect
import copy
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import TypedDict

_MAX_SAMPLES = 1024


class Percentiles(TypedDict):
    p50: float
    p90: float
    p99: float


class GraphStats(TypedDict):
    """Counts are since the graph was added. Percentiles are over its recent runs."""

    queued: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    rejected: int
    runs: int
    """Calls into onnxruntime that gave jobs their results: one per batch, or per lone job."""
    batch_sizes: dict[int, int]
    """Jobs in a run, to the number of such runs."""
    solo_jobs: dict[str, int]
    """The jobs that ran alone, by reason."""
    queue_seconds: Percentiles
    run_seconds: Percentiles


class GraphMetrics:
    """Outlives reloads of its graph."""

    def __init__(self) -> None:
        self.step_count = 0
        self.submitted_count = 0
        self.settled_count = 0
        self.running_count = 0
        self.failure_counts: Counter[str] = Counter()
        self.rejected_count = 0
        self.executed_count = 0
        self.batch_size_counts: Counter[int] = Counter()
        """Of the runs with more than one job."""
        self.solo_counts: Counter[str] = Counter()
        """Of the jobs that ran alone although others were queued with them."""
        self.samples: deque[tuple[int, float, float]] = deque(maxlen=_MAX_SAMPLES)
        """For each batch: its job count, and the queue and run seconds of one of its jobs."""
        self.used_seconds = 0.0
        """Worker time. The graph that has had least goes next."""
        self.running_batch_count = 0
        self.max_running_batches = math.inf
        self.on_paused: Callable[[], object] | None = None
        """Called under the lock when a job would run if ``max_running_batches`` were not 0."""
        self.last_completion_time = -math.inf
        self.expected_job_count = 0
        """The jobs of the last batch, whose callers may return, plus those queued at its end."""

    def copy(self) -> GraphMetrics:
        """So that the statistics can be computed with the lock released."""
        result = GraphMetrics()
        vars(result).update({name: copy.copy(value) for name, value in vars(self).items()})
        return result

    def compute_stats(self) -> GraphStats:
        failure_counts, samples = self.failure_counts, self.samples
        batched_count = sum(size * count for size, count in self.batch_size_counts.items())
        batch_sizes = self.batch_size_counts + Counter({1: self.executed_count - batched_count})
        empty_queue_count = batch_sizes[1] - self.solo_counts.total()
        return {
            "queued": self.submitted_count - self.settled_count - self.running_count,
            "running": self.running_count,
            "succeeded": self.settled_count - failure_counts.total(),
            "failed": failure_counts["failed"],
            "cancelled": failure_counts["cancelled"],
            "expired": failure_counts["expired"],
            "rejected": self.rejected_count,
            "runs": batch_sizes.total(),
            "batch_sizes": dict(sorted(batch_sizes.items())),
            "solo_jobs": dict(self.solo_counts + Counter(empty_queue=empty_queue_count)),
            "queue_seconds": _compute_percentiles((queued, n) for n, queued, _ in samples),
            "run_seconds": _compute_percentiles((run, n) for n, _, run in samples),
        }


def _compute_percentiles(weighted_values: Iterable[tuple[float, int]]) -> Percentiles:
    samples = sorted(weighted_values) or [(0.0, 1)]
    ranks = list(itertools.accumulate(weight for _, weight in samples))

    def get_quantile(fraction: float) -> float:
        return samples[bisect.bisect_left(ranks, fraction * ranks[-1])][0]

    return {"p50": get_quantile(0.5), "p90": get_quantile(0.9), "p99": get_quantile(0.99)}
