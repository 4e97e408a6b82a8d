"""The loops that submit jobs and time them: one per interface, shared by all runners.

Per job a driver reads the clock twice and stores two values, well under a microsecond in all.
Each runs one job before the timer starts, so that lazily created threads exist.
"""

import asyncio
import queue
import random
import selectors
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from time import perf_counter

import trio

from tests.benchmarks.collation import Feed
from tests.benchmarks.measurement import Measurement
from tests.benchmarks.runner import CallStyle, Runner

TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Scenario:
    """One runner, with its settings, under one load."""

    runner: Runner
    settings: dict
    caller_count: int
    arrivals_per_second: float | None = None

    def open_call(self, style: CallStyle):
        return self.runner.open_call(style, self.caller_count, **self.settings)

    def cycle_jobs(self) -> Iterator[tuple[int, Feed]]:
        """Return an infinite iterator over the workload's jobs, with their indices."""
        return cycle(list(enumerate(self.runner.workload.jobs)))


def drive_asyncio(scenario: Scenario, measurement: Measurement) -> None:
    asyncio.run(_await_jobs(scenario, measurement, CallStyle.ASYNCIO, _gather_asyncio))


def drive_uvloop(scenario: Scenario, measurement: Measurement) -> None:
    import uvloop

    uvloop.run(_await_jobs(scenario, measurement, CallStyle.ASYNCIO, _gather_asyncio))


def drive_trio(scenario: Scenario, measurement: Measurement) -> None:
    trio.run(_await_jobs, scenario, measurement, CallStyle.TRIO, _gather_trio)


async def _gather_asyncio(run_caller: Callable, caller_count: int) -> None:
    await asyncio.gather(*(run_caller() for _ in range(caller_count)))


async def _gather_trio(run_caller: Callable, caller_count: int) -> None:
    async with trio.open_nursery() as nursery:
        for _ in range(caller_count):
            nursery.start_soon(run_caller)


async def _await_jobs(
    scenario: Scenario, measurement: Measurement, style: CallStyle, gather: Callable
) -> None:
    """Each caller awaits one job after another; with recurrent state, as stream steps."""
    record_latency, results = measurement.latencies.append, measurement.results
    jobs = scenario.cycle_jobs()
    recurrent_state = scenario.runner.workload.recurrent_state

    async def run_caller():
        deadline = measurement.deadline
        while True:
            with open_caller() as call:
                for index, feed in (
                    list(islice(jobs, recurrent_state.step_count)) if recurrent_state else jobs
                ):
                    start_time = perf_counter()
                    results[index] = await call(feed)
                    end_time = perf_counter()
                    record_latency(end_time - start_time)
                    if end_time > deadline:
                        return

    with scenario.open_call(style) as shared_call:
        open_caller = partial(
            scenario.runner.open_stream if recurrent_state else nullcontext, shared_call
        )
        with open_caller() as call:
            await call(next(scenario.cycle_jobs())[1])
        measurement.start_timer()
        await gather(run_caller, scenario.caller_count)
        measurement.stop_timer()


def drive_callbacks(scenario: Scenario, measurement: Measurement) -> None:
    """One thread keeps `caller_count` jobs in flight. A job's latency ends in its callback."""
    record_latency, results = measurement.latencies.append, measurement.results
    jobs = scenario.cycle_jobs()
    completions = queue.SimpleQueue()

    def handle_completion(index, start_time, future):
        record_latency(perf_counter() - start_time)
        completions.put((index, future))

    def collect_result():
        index, future = completions.get(timeout=TIMEOUT_SECONDS)
        results[index] = future.result()

    with scenario.open_call(CallStyle.CALLBACK) as submit:
        submit(next(scenario.cycle_jobs())[1], completions.put)
        completions.get(timeout=TIMEOUT_SECONDS).result()
        measurement.start_timer()
        for index, feed in islice(jobs, scenario.caller_count):
            submit(feed, partial(handle_completion, index, perf_counter()))
        for index, feed in jobs:
            collect_result()
            if (start_time := perf_counter()) > measurement.deadline:
                break
            submit(feed, partial(handle_completion, index, start_time))
        for _ in range(scenario.caller_count - 1):
            collect_result()
        measurement.stop_timer()


def drive_bursts(scenario: Scenario, measurement: Measurement) -> None:
    """One thread submits `caller_count` callback jobs at once, waits for all, and repeats."""
    record_latency, results = measurement.latencies.append, measurement.results
    jobs = scenario.cycle_jobs()

    def run_burst(submit, job_count, record_latency):
        futures, all_completed = [], threading.Event()

        def handle_completion(index, future):
            record_latency(perf_counter() - start_time)
            futures.append((index, future))
            if len(futures) == job_count:
                all_completed.set()

        start_time = perf_counter()
        for index, feed in islice(jobs, job_count):
            submit(feed, partial(handle_completion, index))
        if not all_completed.wait(TIMEOUT_SECONDS):
            raise TimeoutError(
                f"{len(futures)} of {job_count} callbacks ran in {TIMEOUT_SECONDS} s"
            )
        for index, future in futures:
            results[index] = future.result()

    with scenario.open_call(CallStyle.CALLBACK) as submit:
        run_burst(submit, 1, lambda latency: None)
        measurement.start_timer()
        while not measurement.latencies or perf_counter() < measurement.deadline:
            run_burst(submit, scenario.caller_count, record_latency)
        measurement.stop_timer()


def drive_threads(scenario: Scenario, measurement: Measurement) -> None:
    """Each caller is a thread that blocks on one job after another."""
    record_latency, results = measurement.latencies.append, measurement.results
    jobs = scenario.cycle_jobs()
    barrier = threading.Barrier(scenario.caller_count, action=measurement.start_timer)

    def run_caller():
        barrier.wait()
        deadline = measurement.deadline
        for index, feed in jobs:
            start_time = perf_counter()
            results[index] = call(feed)
            end_time = perf_counter()
            record_latency(end_time - start_time)
            if end_time > deadline:
                return measurement.stop_timer()

    with (
        scenario.open_call(CallStyle.BLOCKING) as call,
        ThreadPoolExecutor(scenario.caller_count) as pool,
    ):
        call(next(scenario.cycle_jobs())[1])
        for future in [pool.submit(run_caller) for _ in range(scenario.caller_count)]:
            future.result()


def drive_map(scenario: Scenario, measurement: Measurement) -> None:
    """Map over successive lists of `caller_count` jobs. A job's latency starts with its list."""
    record_latency, results = measurement.latencies.append, measurement.results
    jobs = scenario.cycle_jobs()
    with scenario.open_call(CallStyle.MAP) as call:
        list(call([next(scenario.cycle_jobs())[1]]))
        measurement.start_timer()
        while (start_time := perf_counter()) < measurement.deadline:
            indices, feeds = zip(*islice(jobs, scenario.caller_count), strict=True)
            for index, result in zip(indices, call(feeds), strict=True):
                results[index] = result
                record_latency(perf_counter() - start_time)
        measurement.stop_timer()


def drive_open_loop(scenario: Scenario, measurement: Measurement) -> None:
    """Jobs arrive as a Poisson process, each in a new task, regardless of pending jobs.

    A job's latency starts at its scheduled arrival, so it includes any stall of the loop.
    """
    record_latency, results = measurement.latencies.append, measurement.results
    sample_interval = partial(
        random.Random(measurement.round_index).expovariate, scenario.arrivals_per_second
    )

    async def await_job(call, index, feed, arrival_time):
        results[index] = await call(feed)
        record_latency(perf_counter() - arrival_time)

    async def generate_arrivals():
        with scenario.open_call(CallStyle.ASYNCIO) as call:
            await call(next(scenario.cycle_jobs())[1])
            measurement.start_timer()
            arrival_time = measurement.start_time
            async with asyncio.TaskGroup() as tasks:
                for index, feed in scenario.cycle_jobs():
                    if (delay := arrival_time - perf_counter()) > 0:
                        await asyncio.sleep(delay)
                    tasks.create_task(await_job(call, index, feed, arrival_time))
                    if (arrival_time := arrival_time + sample_interval()) > measurement.deadline:
                        break
            measurement.stop_timer()

    # `select` has microsecond resolution. `epoll` rounds up to a millisecond, which would be most
    # of a small model's latency.
    loop_factory = partial(asyncio.SelectorEventLoop, selectors.SelectSelector())
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(generate_arrivals())
