"""The highest throughput of plain onnxruntime on batches that are collated in advance."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, cycle, islice

from tests.benchmarks.collation import get_sequence_length
from tests.benchmarks.machine import CORE_COUNT
from tests.benchmarks.measurement import wait_until_idle
from tests.benchmarks.workloads import Workload


@dataclass(frozen=True, order=True)
class UpperBound:
    jobs_per_second: float
    batch_size: int
    thread_count: int


def find_upper_bound(workload: Workload, max_batch_size: int, seconds: float) -> UpperBound:
    """Increase the batch size until throughput drops, then try one and all intra-op threads."""
    best = last = _measure_throughput(workload, 1, 1, seconds)
    while workload.collator and last.batch_size * 4 <= max_batch_size:
        last = _measure_throughput(workload, last.batch_size * 4, 1, seconds)
        if last.jobs_per_second < 0.85 * best.jobs_per_second:  # A drop that exceeds the noise.
            break
        best = max(best, last)
    return max(
        best, *(_measure_throughput(workload, best.batch_size, n, seconds) for n in (1, CORE_COUNT))
    )


def _measure_throughput(
    workload: Workload, batch_size: int, thread_count: int, seconds: float
) -> UpperBound:
    run, collator = workload.get_session(thread_count).run, workload.collator
    worker_count, feeds = CORE_COUNT // thread_count, workload.complete_feeds
    feeds = list(islice(cycle(feeds), max(len(feeds), batch_size * worker_count)))
    if collator and collator.pads:
        feeds.sort(key=get_sequence_length)
    batches = [
        (len(group), collator.collate_feeds(group) if collator else group[0])
        for group in batched(feeds, batch_size, strict=False)
    ]

    def run_worker(worker_index: int) -> float:
        job_count, start_time = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start_time) < seconds:
            # Only complete passes are timed, as jobs differ in cost.
            for row_count, batch in batches[worker_index::worker_count]:
                run(None, batch)
                job_count += row_count
        return job_count / elapsed

    run(None, batches[-1][1])
    wait_until_idle()
    with ThreadPoolExecutor(worker_count) as pool:
        return UpperBound(sum(pool.map(run_worker, range(worker_count))), batch_size, thread_count)
