"""The guarantees of docs/guide.md, through every interface."""

import asyncio
import contextlib
import queue
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
import trio

import engine
from tests import zoo
from tests.contract.conftest import MAX_QUEUED_JOBS
from tests.contract.interfaces import INTERFACES, run_on_main_thread, run_with_map
from tests.support import (
    COUNT,
    DOUBLE,
    ENDLESS,
    LOOKUP,
    TIMEOUT_SECONDS,
    f32,
    make_reference_runner,
    occupy_workers,
    parse_model,
    wait_until,
)

LOOKUP_SUM = parse_model("""
    lookup_sum (int64[N] index, float[N] total) => (float[N] y, float[N] next)
    <float[4] table = {10, 11, 12, 13}> {
        value = Gather(table, index)
        next = Add(value, total)
        y = Identity(next)
    }""")
OUTCOME_COUNTERS = "queued", "running", "succeeded", "failed", "cancelled", "expired", "rejected"


def get_counts(session, name):
    """The graph's counters that are not 0."""
    stats = session.stats()["graphs"][name]
    return {key: stats[key] for key in OUTCOME_COUNTERS if stats[key]}


def wait_for_count(session, name, counter, count):
    wait_until(lambda: get_counts(session, name).get(counter, 0) >= count)


@contextlib.contextmanager
def run_in_background(function):
    """Raises the function's exception at the end of the block."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function)
        yield
        future.result()


@contextlib.contextmanager
def hold_until_queued(session, name, count):
    """No worker is free until ``count`` jobs of the graph are queued."""
    with contextlib.ExitStack() as occupation:
        occupation.enter_context(occupy_workers(session))

        def release_workers():
            with occupation:
                wait_for_count(session, name, "queued", count)

        with run_in_background(release_workers):
            yield


@contextlib.contextmanager
def observe_jobs(session, name):
    """A list that has every job of the graph, in settling order, once the block ends."""
    jobs = []
    end_observation = session.observe(lambda job: job.graph == name and jobs.append(job))
    try:
        yield jobs
        session.flush()
    finally:
        end_observation()


def test_results_are_bit_equal_to_onnxruntime_and_share_no_memory(session, run_jobs):
    session.add_graph("mlp", zoo.tiny_mlp())
    generator = np.random.default_rng(0)
    inputs = [{"x": generator.normal(size=(1 + i % 3, 32)).astype(np.float32)} for i in range(40)]
    actual = [result["y"] for result in run_jobs(session, "mlp", inputs)]
    expected = [result["y"] for result in map(make_reference_runner(zoo.tiny_mlp()), inputs)]
    for array, reference in zip(actual, expected, strict=True):
        assert (array.dtype, array.shape) == (reference.dtype, reference.shape)
        assert array.tobytes() == reference.tobytes()
        array.fill(np.nan)  # the results behind it are still to be compared


def test_errors_are_isolated_and_each_job_is_counted_once(session, run_jobs):
    session.add_graph("lookup", LOOKUP)
    inputs = [{"index": index} for index in ([0], [1], [99], [[2]], [3])]
    with observe_jobs(session, "lookup") as jobs:
        first, second, failed, invalid, last = run_jobs(session, "lookup", inputs)
    assert [result["y"].tolist() for result in (first, second, last)] == [[10], [11], [13]]
    assert type(failed) is engine.ExecutionError
    assert str(failed).startswith("graph 'lookup': ")
    assert type(invalid) is engine.InvalidArgumentError
    assert sorted(job.step for job in jobs) == [0, 1, 2, 3]
    assert get_counts(session, "lookup") == {"succeeded": 3, "failed": 1}
    stats = session.stats()["graphs"]["lookup"]
    assert sum(size * count for size, count in stats["batch_sizes"].items()) == 4
    assert stats["runs"] == sum(stats["batch_sizes"].values())


def test_jobs_start_in_priority_order(session, run_jobs):
    session.add_graph("double", DOUBLE)
    with observe_jobs(session, "double") as jobs, hold_until_queued(session, "double", 3):
        for priority in 0, 2:
            session.run_graph_async("double", {"x": [priority]}, priority=priority)
        run_jobs(session, "double", [{"x": [1]}], priority=1)
    jobs.sort(key=lambda job: job.timing[1])
    assert [job.result()["y"][0] for job in jobs] == [4, 2, 0]


def test_max_queued_jobs_is_enforced(session, run_jobs):
    session.add_graph("double", DOUBLE)
    with occupy_workers(session):
        capacity = MAX_QUEUED_JOBS - session.stats()["pending_jobs"]
        jobs = [session.run_graph_async("double", {"x": f32(i)}) for i in range(capacity)]
        if run_jobs is run_with_map:  # it waits for capacity, and is not rejected
            [error] = run_jobs(session, "double", [{"x": [0]}], timeout=0.02)
            assert type(error) is engine.DeadlineExceededError
            assert get_counts(session, "double") == {"queued": capacity}
        else:
            [error] = run_jobs(session, "double", [{"x": [0]}])
            assert type(error) is engine.QueueFullError
            assert get_counts(session, "double") == {"queued": capacity, "rejected": 1}
    assert [job.result()["y"][0] for job in jobs] == list(range(0, 2 * capacity, 2))


def test_timeout_expires_a_job_and_a_negative_one_acts_as_zero(session, run_jobs):
    session.add_graph("count", COUNT)
    with observe_jobs(session, "count") as jobs:
        errors = [run_jobs(session, "count", [{"n": 1}], timeout=t)[0] for t in (0, -1)]
    assert [job.timing[1] for job in jobs] == [None, None]  # neither started
    errors += run_jobs(session, "count", [{"n": ENDLESS}], timeout=0.02)
    assert [type(error) for error in errors] == [engine.DeadlineExceededError] * 3
    assert run_jobs(session, "count", [{"n": 3}], timeout=TIMEOUT_SECONDS) == [{"y": 3}]
    assert get_counts(session, "count") == {"expired": 3, "succeeded": 1}


@pytest.mark.parametrize("on_stream", [False, True], ids=["session", "stream"])
@pytest.mark.parametrize("interface", [name for name in INTERFACES if name != "stream"])
def test_updates_commit_in_order_and_only_on_success(session, total, interface, on_stream):
    run_jobs = INTERFACES[interface]
    session.add_graph("sum", LOOKUP_SUM, variables={"total": total})
    scope = session.open_stream() if on_stream else session
    results = run_jobs(scope, "sum", [{"index": [index]} for index in (3, 0, 2, 1)])
    assert [result["y"][0] for result in results] == [13, 23, 35, 46]
    [failed] = run_jobs(scope, "sum", [{"index": [99]}])
    [expired] = run_jobs(scope, "sum", [{"index": [0]}], timeout=0)
    assert (type(failed), type(expired)) == (engine.ExecutionError, engine.DeadlineExceededError)
    assert run_jobs(scope, "sum", [{"index": [0]}]) == [{"y": 56}]
    assert scope.get_variable(total.name) == 56
    assert session.get_variable(total.name) == (0 if on_stream else 56)


def test_cancelled_and_blocked_stream_steps_commit_nothing(session, total):
    session.add_graph("sum", LOOKUP_SUM, variables={"total": total})
    failing, cancelled = session.open_stream(), session.open_stream()
    with occupy_workers(session):
        jobs = [failing.run_graph_async("sum", {"index": [index]}) for index in (0, 99, 1)]
        assert cancelled.run_graph_async("sum", {"index": [0]}).cancel()
    assert "did not run" in str(jobs[2].exception(TIMEOUT_SECONDS))
    assert [stream.get_variable(total.name) for stream in (failing, cancelled)] == [10, 0]


# Each function submits an endless job, and cancels it in its interface's own way once it runs.


async def cancel_awaiting_task(session, wait_for_start):
    job = session.run_graph_async("count", {"n": ENDLESS})

    async def await_job():
        await job

    async with anyio.create_task_group() as group:
        group.start_soon(await_job)
        await anyio.wait_all_tasks_blocked()
        wait_for_start()
        group.cancel_scope.cancel()


def cancel_with_callback(session, wait_for_start):
    calls = queue.SimpleQueue()
    job = session.run_graph_async("count", {"n": ENDLESS}, calls.put)
    wait_for_start()
    assert job.cancel()
    assert calls.get(timeout=TIMEOUT_SECONDS) is job
    session.flush()
    assert calls.empty()


def interrupt_main_thread(run_jobs, session, wait_for_start):
    def send_interrupt():
        wait_for_start()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), run_in_background(send_interrupt):
            run_jobs(session, "count", [{"n": ENDLESS}])
    finally:
        signal.signal(signal.SIGINT, handler)


def close_stream_under_blocked_thread(session, wait_for_start):
    stream = session.open_stream()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(stream.run_graph, "count", {"n": ENDLESS})
        wait_for_start()
        stream.close(drain=False)
        assert type(future.exception(TIMEOUT_SECONDS)) is engine.JobCancelledError


def close_stream(session, wait_for_start):
    stream = session.open_stream()
    stream.run_graph_async("count", {"n": ENDLESS})
    wait_for_start()
    stream.close(drain=False)


CANCELLERS = {
    "asyncio": lambda *arguments: asyncio.run(cancel_awaiting_task(*arguments)),
    "trio": lambda *arguments: trio.run(cancel_awaiting_task, *arguments),
    "callback": cancel_with_callback,
    "main_thread": lambda *arguments: interrupt_main_thread(run_on_main_thread, *arguments),
    "other_thread": close_stream_under_blocked_thread,
    "map": lambda *arguments: interrupt_main_thread(run_with_map, *arguments),
    "stream": close_stream,
}


@pytest.mark.parametrize("interface", INTERFACES)
def test_cancellation_terminates_a_running_job(session, interface):
    session.add_graph("count", COUNT)
    CANCELLERS[interface](session, lambda: wait_for_count(session, "count", "running", 1))
    assert get_counts(session, "count") == {"cancelled": 1}
    with occupy_workers(session):  # it times out if the cancelled run still holds a worker
        pass


@pytest.mark.parametrize("drain", [True, False])
def test_close_settles_the_jobs_of_every_interface(open_session, drain):
    """All interfaces share one session, since a replica takes seconds to start."""
    others = [run_jobs for run_jobs in INTERFACES.values() if run_jobs is not run_on_main_thread]
    with open_session() as session, ThreadPoolExecutor(len(INTERFACES) + 1) as executor:
        session.add_graph("double", DOUBLE)
        occupation = contextlib.ExitStack()
        occupation.enter_context(occupy_workers(session))

        def close_session():
            with occupation:
                wait_for_count(session, "double", "queued", len(INTERFACES))
                closing = executor.submit(session.close, drain)
                wait_until(lambda: session.closed)
                if not drain:
                    closing.result()
            closing.result()

        arguments = session, "double", [{"x": [1]}]
        futures = [executor.submit(run_jobs, *arguments) for run_jobs in others]
        with run_in_background(close_session):
            outcomes = run_on_main_thread(*arguments)
        outcomes += [future.result(TIMEOUT_SECONDS)[0] for future in futures]
    kinds = Counter(o["y"][0] if isinstance(o, dict) else type(o) for o in outcomes)
    assert kinds == {2 if drain else engine.JobCancelledError: len(INTERFACES)}
    for run_jobs in INTERFACES.values():
        try:
            [outcome] = run_jobs(*arguments)
        except engine.EngineError as error:  # from `map` or `open_stream` itself
            outcome = error
        assert type(outcome) is engine.SessionClosedError
