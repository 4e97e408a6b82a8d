"""A long mixed load that checks every job: `python -m tests.benchmarks.soak [--jobs 10000000]`.

Stateless jobs, stream steps and updates of a variable, with cancellations, timeouts, failures,
checkpoints and reloads. Exactly `--jobs` graph jobs are submitted. Exits with an error if a job is
lost or incorrect, if a callback runs twice, or if the thread or descriptor count grows. The final
count is printed in every case. Reads /proc, so it needs Linux.
"""

import argparse
import asyncio
import gc
import logging
import os
import random
import threading
import time
import traceback
from collections import Counter
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

import engine
from engine.graphs.loader_pool import MAX_CONCURRENT_LOADS
from tests.support import parse_model

CALLER_COUNT = 32
BURST_SIZE = 16
WARM_UP_FRACTION = 0.1
STALL_TIMEOUT_SECONDS = 60
VALID_INDEX, INVALID_INDEX = np.array([0]), np.array([9])


class Injection(Enum):
    """The failure that is injected into a job."""

    NONE = auto()
    INVALID_INDEX = auto()
    TIMEOUT = auto()
    CANCELLATION = auto()


INJECTIONS = [Injection.INVALID_INDEX, Injection.TIMEOUT, *[Injection.CANCELLATION] * 2]
INJECTIONS += [Injection.NONE] * (200 - len(INJECTIONS))


def create_add_model(addend):
    """Return a model of ``x + addend``, which fails if ``index`` is not 0."""
    return parse_model(f"""
        add (int64[N] x, int64[N] index) => (int64[N] y) <int64[1] table = {{{addend}}}> {{
            addend = Gather(table, index)
            y = Add(x, addend)
        }}""")


SUM_MODEL = parse_model("""
    sum (int64[N] x, int64[N] index, int64[N] total) => (int64[N] y, int64[N] next)
        <int64[1] table = {0}> {
        zero = Gather(table, index)
        step = Add(x, zero)
        next = Add(total, step)
        y = Identity(next)
    }""")


class ResourceUsage(NamedTuple):
    native_thread_count: int
    python_thread_count: int
    descriptor_count: int
    resident_megabytes: float


def get_resource_usage():
    gc.collect()
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return ResourceUsage(
        len(os.listdir("/proc/self/task")),
        threading.active_count(),
        len(os.listdir("/proc/self/fd")),
        page_count * os.sysconf("SC_PAGE_SIZE") / 1e6,
    )


class SoakTest:
    def __init__(self, session, seed):
        self.session = session
        self.random = random.Random(seed)
        self.submitted_count = self.reload_count = self.model_version = self.shared_total = 0
        self.pending_callback_ids = set()
        self.outcomes, self.faults = Counter(), Counter()

    def record_callback(self, job):
        self.check_condition(job.id in self.pending_callback_ids, "duplicate callback")
        self.pending_callback_ids.discard(job.id)

    def check_condition(self, condition, fault):
        if not condition:
            self.faults[fault] += 1

    async def load_graphs(self):
        add_model = create_add_model(self.model_version + 1)
        await self.session.add_graph_async("add", add_model, replace=True)
        self.model_version += 1
        variables = {"total": engine.Variable("next", np.array([0]))}
        await self.session.add_graph_async("sum", SUM_MODEL, variables=variables, replace=True)

    async def run_burst(self, scope, graph, job_count):
        """Submit ``job_count`` jobs at once. Return ``(x, y)`` for each that succeeded."""
        submissions, follows_failed_step = [], False
        for _ in range(job_count):
            x, injection = self.random.randrange(1000), self.random.choice(INJECTIONS)
            index = INVALID_INDEX if injection is Injection.INVALID_INDEX else VALID_INDEX
            inputs = {"x": np.array([x]), "index": index}
            timeout = 0.001 if injection is Injection.TIMEOUT else None
            job = scope.run_graph_async(graph, inputs, self.record_callback, timeout=timeout)
            self.submitted_count += 1
            self.pending_callback_ids.add(job.id)
            submissions.append((job, x, injection))
        cancelled_jobs = {
            job
            for job, _, injection in submissions
            if injection is Injection.CANCELLATION and job.cancel()
        }
        results = []
        for job, x, injection in submissions:
            is_invalid = injection is Injection.INVALID_INDEX
            try:
                results.append((x, (await job)["y"].item()))
                self.check_condition(
                    not is_invalid and job not in cancelled_jobs, "unexpected success"
                )
                self.outcomes["succeeded"] += 1
            except engine.EngineError as error:
                is_expected = {
                    engine.JobCancelledError: job in cancelled_jobs,
                    engine.DeadlineExceededError: injection is Injection.TIMEOUT,
                    engine.ExecutionError: is_invalid or follows_failed_step,
                }.get(type(error))
                self.check_condition(is_expected, f"unexpected {type(error).__name__}")
                self.outcomes[type(error).__name__] += 1
                follows_failed_step = scope is not self.session
        return results

    async def run_caller(self, target_count):
        session, stream_total = self.session, 0
        stream = session.open_stream()
        # No await separates this line from the submissions, so the count cannot overshoot.
        while job_count := min(BURST_SIZE, target_count - self.submitted_count):
            percentile = self.random.randrange(100)
            if percentile < 60:
                min_version = self.model_version
                for x, y in await self.run_burst(session, "add", job_count):
                    # A reload takes effect before `model_version` is incremented.
                    is_correct = min_version <= y - x <= self.model_version + 1
                    self.check_condition(is_correct, "incorrect sum")
            elif percentile < 90:
                for x, y in await self.run_burst(stream, "sum", job_count):
                    stream_total += x
                    self.check_condition(y == stream_total, "incorrect stream state")
            elif percentile < 95:
                results = await self.run_burst(session, "sum", job_count)
                self.shared_total += sum(x for x, _ in results)
            else:  # Migrate the state to a new stream, and drop the old one without closing it.
                checkpoint = await stream.save_state_async()
                stream = session.open_stream(idle_timeout=3600)
                await stream.restore_state_async(checkpoint)

    async def run_phase(self, target_count):
        """Reload the graphs while the callers raise ``submitted_count`` to ``target_count``."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.load_graphs())
            for _ in range(CALLER_COUNT):
                tasks.create_task(self.run_caller(target_count))
        self.reload_count += 1
        await self.session.flush_async()
        self.check_condition(not self.pending_callback_ids, "missing callback")
        total = await self.session.get_variable_async("total")
        self.check_condition(total.item() == self.shared_total, "incorrect variable")

    async def run_phases(self, job_count, phase_count):
        await self.load_graphs()
        # Some threads start on first use.
        await self.session.get_outputs_async("add", ["addend"], {"index": VALID_INDEX})
        await self.session.save_state_async()
        names = [f"loader {index}" for index in range(MAX_CONCURRENT_LOADS)]
        await asyncio.gather(*[self.session.add_graph_async(name, SUM_MODEL) for name in names])
        await asyncio.gather(*map(self.session.remove_graph_async, names))
        for phase in range(1, phase_count + 1):
            await self.run_phase(job_count * phase // phase_count)
            usage = get_resource_usage()
            if phase == 1 or phase <= phase_count * WARM_UP_FRACTION:
                warm_usage = usage
            if phase % max(phase_count // 10, 1) == 0 or phase == phase_count:
                print(
                    f"{self.outcomes.total():>12,} jobs {usage.native_thread_count:>4} threads "
                    f"{usage.descriptor_count:>4} descriptors {usage.resident_megabytes:>8.1f} MB",
                    flush=True,
                )
        growth = ResourceUsage(*(a - b for a, b in zip(usage, warm_usage, strict=True)))
        # Each of the two graphs may gain an intra-op pool, which its next reload releases.
        pool_thread_count = 2 * (self.session.stats()["workers"] - 1)
        self.check_condition(growth.native_thread_count <= pool_thread_count, "native thread leak")
        self.check_condition(growth.python_thread_count <= 0, "Python thread leak")
        self.check_condition(growth.descriptor_count <= 0, "descriptor leak")
        print(f"resident memory after warm-up: {growth.resident_megabytes:+.1f} MB")

    async def detect_stall(self):
        """Raise if no job completes for ``STALL_TIMEOUT_SECONDS``: a lost job blocks its caller."""
        previous_count = None
        while previous_count != (previous_count := self.outcomes.total()):
            await asyncio.sleep(STALL_TIMEOUT_SECONDS)
        raise TimeoutError(f"no job completed in {STALL_TIMEOUT_SECONDS} s: {self.session.stats()}")


async def run_soak_test(job_count, reload_count, seed):
    """Return whether any fault was found."""
    start_time, session = time.perf_counter(), engine.Session()
    test = SoakTest(session, seed)
    try:
        async with asyncio.TaskGroup() as tasks:
            watchdog = tasks.create_task(test.detect_stall())
            await test.run_phases(job_count, reload_count)
            watchdog.cancel()
    except Exception:
        traceback.print_exc()
        test.faults["aborted"] += 1
    finally:
        completed_count, seconds = test.outcomes.total(), time.perf_counter() - start_time
        test.check_condition(completed_count == job_count, "incomplete run")
        print(
            f"{completed_count:,} of {job_count:,} jobs completed, "
            f"{test.submitted_count:,} submitted, {test.reload_count} reloads, {seconds:.0f} s"
        )
        print(f"outcomes: {dict(test.outcomes)}")
        print(f"faults: {dict(test.faults) or 'none'}", flush=True)
        await session.aclose(drain=False, timeout=STALL_TIMEOUT_SECONDS)
    return bool(test.faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=10_000_000)
    parser.add_argument("--reloads", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.jobs, options.reloads) < 1:
        parser.error(f"--jobs={options.jobs} and --reloads={options.reloads} must be at least 1")
    logging.getLogger("engine").addHandler(logging.NullHandler())  # The failures are injected.
    raise SystemExit(asyncio.run(run_soak_test(options.jobs, options.reloads, options.seed)))


if __name__ == "__main__":
    main()
