"""The samples of one timed measurement, and the metrics computed from them."""

import time
from dataclasses import astuple, dataclass, field

import numpy as np

_IDLE_TIMEOUT_SECONDS = 30
# Longer than the kernel scheduler's tick, at which other threads' CPU time is accounted.
_IDLE_WINDOW_SECONDS = 0.005


@dataclass(frozen=True)
class Metrics:
    jobs_per_second: float
    p50_ms: float
    p99_ms: float
    job_count: float

    @staticmethod
    def compute_median(rounds: list[Metrics]) -> Metrics:
        return Metrics(*np.median([astuple(metrics) for metrics in rounds], axis=0).tolist())


@dataclass
class Measurement:
    """What a driver records, from `start_timer` until the last job has completed."""

    seconds: float
    round_index: int = 0  # Seeds the arrival times, which are the same for all runners.
    latencies: list[float] = field(default_factory=list)
    results: dict[int, object] = field(default_factory=dict)  # The latest one, by job index.
    start_time: float = 0.0
    deadline: float = 0.0  # No caller submits again after this time.
    end_time: float = 0.0

    def start_timer(self) -> None:
        self.start_time = time.perf_counter()
        self.deadline = self.start_time + self.seconds

    def stop_timer(self) -> None:
        self.end_time = time.perf_counter()

    def compute_metrics(self) -> Metrics:
        job_count = len(self.latencies)
        p50, p99 = (np.percentile(self.latencies, [50, 99]) * 1e3).tolist()
        return Metrics(job_count / (self.end_time - self.start_time), p50, p99, job_count)


def wait_until_idle() -> None:
    """Return once no thread of this process is busy. Intra-op pools spin after their last run."""
    deadline = time.monotonic() + _IDLE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        start_cpu_time = time.process_time()
        time.sleep(_IDLE_WINDOW_SECONDS)
        if time.process_time() - start_cpu_time < _IDLE_WINDOW_SECONDS / 10:
            return
    raise TimeoutError(f"an idle runner still uses the CPU after {_IDLE_TIMEOUT_SECONDS} s")
