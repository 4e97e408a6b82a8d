"""The engine's behaviour under overload: `python -m tests.benchmarks.overload`."""

import argparse
import asyncio
import contextlib
import gc
import logging
import threading
import time
import tracemalloc
from collections import deque

import numpy as np

import engine
from tests import zoo
from tests.support import occupy_workers

SINGLE_ROW_INPUTS = {"x": np.ones((1, 32), np.float32)}
MULTI_ROW_INPUTS = {"x": np.ones((32, 32), np.float32)}
OVERLOAD_FACTOR = 3
JOB_TIMEOUT_SECONDS = 0.25


@contextlib.contextmanager
def open_session(**models):
    session = engine.Session(max_queued_jobs=200_000)
    try:
        for name, model in models.items():
            session.add_graph(name, model)
        yield session
    finally:
        session.close(drain=False)


@contextlib.contextmanager
def repeat_in_background(step):
    """Call `step` repeatedly on another thread."""
    stop_event = threading.Event()

    def repeat_step():
        while not stop_event.is_set():
            step()

    thread = threading.Thread(target=repeat_step)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def saturate_graph(session, name, inputs):
    """Keep 256 jobs pending while the block runs."""
    jobs = deque()

    def refill_queue():
        while len(jobs) < 256:
            jobs.append(session.run_graph_async(name, inputs))
        jobs[128].result()
        while jobs and jobs[0].done():
            jobs.popleft()

    return repeat_in_background(refill_queue)


def measure_success_rate(session, name, seconds):
    # Wait until the queue depth and the batch size are steady.
    time.sleep(max(seconds / 2, 2 * JOB_TIMEOUT_SECONDS))
    initial_count, start_time = session.stats()["graphs"][name]["succeeded"], time.perf_counter()
    time.sleep(seconds)
    return (session.stats()["graphs"][name]["succeeded"] - initial_count) / (
        time.perf_counter() - start_time
    )


def measure_goodput(name, model, inputs, seconds):
    with open_session(graph=model) as session:
        with saturate_graph(session, "graph", inputs):
            peak_rate = measure_success_rate(session, "graph", seconds)
        session.flush()
        start_time, submitted_count = time.perf_counter(), 0

        def submit_scheduled_jobs():
            nonlocal submitted_count
            scheduled_count = (time.perf_counter() - start_time) * OVERLOAD_FACTOR * peak_rate
            for _ in range(min(int(scheduled_count) - submitted_count, 1000)):
                session.run_graph_async("graph", inputs, timeout=JOB_TIMEOUT_SECONDS)
                submitted_count += 1
            time.sleep(0.002)

        with repeat_in_background(submit_scheduled_jobs):
            goodput = measure_success_rate(session, "graph", seconds)
    print(
        f"{name} at {OVERLOAD_FACTOR}x overload, {JOB_TIMEOUT_SECONDS} s timeouts: "
        f"goodput {goodput:,.0f} jobs/s, "
        f"{goodput / peak_rate:.0%} of the peak of {peak_rate:,.0f}"
    )


def measure_light_graph_latency(seconds):
    with open_session(heavy=zoo.minilm(), light=zoo.tiny_mlp()) as session:
        latencies, rng = [], np.random.default_rng(0)
        with saturate_graph(session, "heavy", zoo.minilm_inputs(zoo.sentences()[0])):
            time.sleep(seconds / 2)
            end_time = time.perf_counter() + seconds
            while (start_time := time.perf_counter()) < end_time:
                session.run_graph("light", SINGLE_ROW_INPUTS)
                latencies.append(time.perf_counter() - start_time)
                time.sleep(rng.uniform(0, 0.01))
        batch_seconds = session.stats()["graphs"]["heavy"]["run_seconds"]
    p99 = np.percentile(latencies, 99)
    print(
        f"light graph beside a saturated heavy graph: p99 {p99 * 1e3:.1f} ms, "
        f"{p99 / batch_seconds['p50']:.2f} of the "
        f"heavy graph's median batch of {batch_seconds['p50'] * 1e3:.1f} ms "
        f"(p99 {batch_seconds['p99'] * 1e3:.1f})"
    )


def measure_loop_lag(seconds):
    async def sample_lag():
        lags, end_time = [], time.perf_counter() + seconds
        while (start_time := time.perf_counter()) < end_time:
            await asyncio.sleep(0.005)
            lags.append(time.perf_counter() - start_time - 0.005)
        return np.percentile(lags, [50, 99]) * 1e3

    def submit_job():
        with contextlib.suppress(engine.QueueFullError):
            session.run_graph_async("tiny", SINGLE_ROW_INPUTS)

    with open_session(tiny=zoo.tiny_mlp()) as session, repeat_in_background(submit_job):
        p50, p99 = asyncio.run(sample_lag())
    print(f"loop lag beside a submitting thread: p50 {p50:.1f} ms, p99 {p99:.1f} ms")


def measure_deep_queue():
    def submit_jobs(job_count):
        return [session.run_graph_async("tiny", SINGLE_ROW_INPUTS) for _ in range(job_count)]

    def measure_seconds_per_job(job_count):
        gc.collect()
        with occupy_workers(session):
            start_time = time.perf_counter()
            jobs = submit_jobs(job_count)
        session.flush()
        return (time.perf_counter() - start_time) / len(jobs)

    with open_session(tiny=zoo.tiny_mlp()) as session:
        for job_count in 10_000, 100_000:
            min_seconds = min(measure_seconds_per_job(job_count) for _ in range(3))
            print(f"time per job with {job_count:,} queued: {min_seconds * 1e6:.1f} µs")
        with occupy_workers(session):
            tracemalloc.start()
            jobs = submit_jobs(10_000)
            nbytes = tracemalloc.get_traced_memory()[0] / len(jobs) - SINGLE_ROW_INPUTS["x"].nbytes
            tracemalloc.stop()
    print(f"bytes per queued job, excluding its tensors: {nbytes:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="the duration of each measurement")
    seconds = parser.parse_args().seconds
    logging.getLogger("engine").setLevel(logging.ERROR)  # Jobs are expected to expire.
    measure_goodput("wide MLP", zoo.wide_mlp(), MULTI_ROW_INPUTS, seconds)
    measure_goodput("MiniLM", zoo.minilm(), zoo.minilm_inputs(zoo.sentences()[0]), seconds)
    measure_light_graph_latency(seconds)
    measure_loop_lag(seconds)
    measure_deep_queue()


if __name__ == "__main__":
    main()
