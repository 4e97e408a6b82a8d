"""Which thread executes a job. A blocked caller may, within the same limits as a worker."""

import asyncio
import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import engine
from tests.graphs.models import identity
from tests.scheduling.helpers import get_graph_stats, get_scalar, submit_double
from tests.scheduling.test_process import run_script
from tests.support import (
    ENDLESS,
    RUNNING_SUM,
    TIMEOUT_SECONDS,
    Pause,
    f32,
    intercept_runs,
    occupy_workers,
    parse_model,
    wait_until,
)

INPUTS = {"x": f32(1)}
BRANCH = parse_model("""
    g (bool is_slow, int64 n) => (float y) <float zero = {0}, float one = {1}, bool go = {1}> {
        y = If(is_slow) <
            then_branch = slow () => (float s) {
                s = Loop(n, go, zero) <body = body (int64 i, bool c, float a) => (bool d, float b) {
                    d = Identity(c)
                    b = Add(a, one)
                }>
            },
            else_branch = quick () => (float q) { q = Identity(one) }>
    }""")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(6, "caller") as pool:
        yield pool


@contextlib.contextmanager
def record_thread_names(session, name):
    """The thread of each onnxruntime call, without its number."""
    thread_names = []

    def record_run(run, *arguments):
        thread_names.append(threading.current_thread().name.rstrip("-_0123456789"))
        return run(*arguments)

    with intercept_runs(session, name, record_run):
        yield thread_names


def add_running_sum(session):
    session.add_graph("sum", RUNNING_SUM, variables={"total": engine.Variable("next", [0.0])})


def test_blocked_caller_executes_its_job_unless_it_has_a_timeout(session, pool):
    with record_thread_names(session, "double") as thread_names:
        for timeout in None, TIMEOUT_SECONDS:
            future = pool.submit(session.run_graph, "double", INPUTS, timeout=timeout)
            assert future.result(TIMEOUT_SECONDS)["y"] == 2
    assert thread_names == ["caller", "engine-worker"]
    stats = get_graph_stats(session, "double")
    assert (stats["succeeded"], stats["batch_sizes"], stats["running"]) == (2, {1: 2}, 0)
    assert submit_double(session).step == 2


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [("double", INPUTS, {"engine-worker", "MainThread"}), ("count", {"n": 1}, {"engine-worker"})],
)
def test_main_thread_executes_only_runs_of_known_cost(session, name, inputs, expected):
    with record_thread_names(session, name) as thread_names:
        for _ in range(20):
            session.run_graph(name, inputs)
    assert thread_names[0] == "engine-worker"
    assert set(thread_names) == expected


def test_async_calls_and_the_callback_thread_execute_no_model(session):
    async def main():
        for inputs in INPUTS, {"x": np.ones(2**18, np.float32)}:
            for _ in range(20):
                await session.run_graph_async("double", inputs)
                await (await session.asubmit("double", inputs))
            assert len([_ async for _ in session.amap("double", [inputs] * 20)]) == 20

    def run_blocking_calls(job):
        session.run_graph("double", INPUTS)
        results.put(list(session.map("double", [INPUTS] * 3)))

    results = queue.SimpleQueue()
    with record_thread_names(session, "double") as thread_names:
        asyncio.run(main())
        for _ in range(20):
            submit_double(session, 1, run_blocking_calls)
            assert len(results.get(timeout=TIMEOUT_SECONDS)) == 3
    assert set(thread_names) == {"engine-worker"}


def test_caller_counts_against_max_queued_jobs(make_loaded_session, pool):
    session = make_loaded_session(workers=2, max_queued_jobs=1)
    with Pause(session, "double") as pause:
        future = pool.submit(session.run_graph, "double", INPUTS)
        assert pause.reached.wait(TIMEOUT_SECONDS)
        for call in session.run_graph, session.run_graph_async:
            with pytest.raises(engine.QueueFullError):
                call("double", INPUTS)
    assert future.result(TIMEOUT_SECONDS)["y"] == 2


def test_caller_waits_for_higher_priorities(session, pool):
    jobs = []
    with occupy_workers(session):
        urgent = [session.run_graph_async("count", {"n": 1000}, priority=10) for _ in range(20)]
        future = pool.submit(session.run_graph, "double", INPUTS, jobs.append)
        wait_until(lambda: get_graph_stats(session, "double")["queued"])
    future.result(TIMEOUT_SECONDS)
    session.flush()
    assert jobs[0].timing[1] >= max(job.timing[2] for job in urgent)


def test_caller_occupies_a_worker_slot(session, pool):
    with Pause(session, "double") as pause:
        futures = [pool.submit(session.run_graph, "double", INPUTS)]
        assert pause.reached.wait(TIMEOUT_SECONDS)
        futures.append(pool.submit(session.run_graph, "double", INPUTS))
        job = submit_double(session, 2)
        wait_until(lambda: get_graph_stats(session, "double")["queued"] == 2)
        with pytest.raises(TimeoutError):
            job.result(0.05)
        assert len(pause.feeds) == 1
    assert [future.result(TIMEOUT_SECONDS)["y"] for future in futures] == [2, 2]
    assert get_scalar(job) == 4


def test_one_worker_uses_one_core_with_callers_included():
    process = run_script("""
        import numpy as np
        from concurrent.futures import ThreadPoolExecutor
        from tests.graphs.models import layers
        session = engine.Session(workers=1)
        session.add_graph("g", layers(512, 4))
        def run_jobs(count):
            for _ in range(count):
                session.run_graph("g", {"x": np.ones((512, 512), np.float32)})
        run_jobs(5)
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        run_jobs(10)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(run_jobs, [10] * 3))
        print((time.process_time() - start_cpu_time) / (time.perf_counter() - start_time))
    """)
    assert float(process.stdout) < 1.2, process.stderr


def test_slow_branch_after_quick_runs_blocks_no_other_job(make_loaded_session):
    session, has_fired = make_loaded_session(workers=2), threading.Semaphore(0)
    session.add_graph("g", BRANCH)
    for _ in range(200):
        session.run_graph_async("g", {"is_slow": False, "n": 1}, lambda _: has_fired.release())
        assert has_fired.acquire(timeout=TIMEOUT_SECONDS)
    slow = session.run_graph_async("g", {"is_slow": True, "n": ENDLESS}, id)
    wait_until(lambda: get_graph_stats(session, "g")["running"])
    urgent = submit_double(session, 1, lambda _: has_fired.release(), priority=10)
    assert has_fired.acquire(timeout=TIMEOUT_SECONDS)
    assert get_scalar(urgent) == 2
    assert slow.cancel()


@pytest.mark.parametrize("use_stream", [False, True])
def test_draining_close_waits_for_a_run_in_its_caller(session, pool, use_stream):
    add_running_sum(session)
    scope = session.open_stream() if use_stream else session
    with Pause(session, "sum") as pause:
        running = pool.submit(scope.run_graph, "sum", INPUTS)
        assert pause.reached.wait(TIMEOUT_SECONDS)
        if use_stream:
            scope.close()
        closing = pool.submit(session.close)
        wait_until(lambda: session.closed)
        with pytest.raises(engine.SessionClosedError):
            session.run_graph("double", INPUTS)
        assert not closing.done()
    assert running.result(TIMEOUT_SECONDS)["y"] == 1
    closing.result(TIMEOUT_SECONDS)


def test_close_timeout_terminates_a_run_in_its_caller(session, pool):
    running = pool.submit(session.run_graph, "count", {"n": ENDLESS})
    wait_until(lambda: get_graph_stats(session, "count")["running"])
    session.close(timeout=0.01)
    assert isinstance(running.exception(TIMEOUT_SECONDS), engine.JobCancelledError)


@pytest.mark.parametrize("method", ["flush", "close", "run_graph"])
def test_finalizer_that_interrupts_a_run_cannot_wait_for_it(session, pool, method):
    errors = []

    def call_then_run(run, *arguments):
        try:
            getattr(session, method)(*("count", {"n": 1}) if method == "run_graph" else ())
        except engine.DeadlockError as error:
            errors.append(error)
        return run(*arguments)

    with intercept_runs(session, "double", call_then_run):
        assert pool.submit(session.run_graph, "double", INPUTS).result(TIMEOUT_SECONDS)["y"] == 2
    assert len(errors) == 1
    assert get_scalar(submit_double(session, 3)) == 6


def test_failure_in_a_caller_is_counted_once(session, pool):
    error = pool.submit(session.run_graph, "lookup", {"index": [99]}).exception(TIMEOUT_SECONDS)
    assert isinstance(error, engine.ExecutionError)
    assert get_graph_stats(session, "lookup")["failed"] == 1


@pytest.mark.parametrize("memory_reuse", [True, False])
@pytest.mark.parametrize("size", [4, 2**21])
def test_result_shares_no_memory_with_its_input(session, pool, memory_reuse, size):
    session.add_graph("g", identity(np.float32, ["N"]), memory_reuse=memory_reuse)
    x = np.arange(2 * size, dtype=np.float32)
    for view in x[:size], x[::2], x[::-2]:
        result = pool.submit(session.run_graph, "g", {"x": view}).result(TIMEOUT_SECONDS)["y"]
        np.testing.assert_array_equal(result, view)
        assert not np.shares_memory(result, x)


def test_uncopied_inputs_are_still_converted_and_validated(session):
    assert session.run_graph("double", {"x": np.array([3], ">f4")})["y"] == 6
    with pytest.raises(engine.InvalidArgumentError, match="mask"):
        session.run_graph("double", {"x": np.ma.array(f32(3), mask=True)})


def test_input_conversion_may_use_another_session(session, make_loaded_session, pool):
    other = make_loaded_session()

    class LazyArray:
        def __array__(self, dtype=None, copy=None):
            return other.run_graph("double", INPUTS)["y"]

    future = pool.submit(session.run_graph, "double", {"x": LazyArray()})
    assert future.result(TIMEOUT_SECONDS)["y"] == 4


@pytest.mark.parametrize("workers", [1, 3])
def test_concurrent_callers_keep_step_order_and_counts(make_loaded_session, pool, workers):
    session = make_loaded_session(workers)
    add_running_sum(session)

    def run_steps(_):
        with session.open_stream() as stream:
            totals = [stream.run_graph("sum", INPUTS)["y"][0] for _ in range(300)]
        return totals, [session.run_graph("sum", INPUTS)["y"][0] for _ in range(300)]

    stream_totals, session_totals = zip(*pool.map(run_steps, range(6)), strict=True)
    assert stream_totals == (list(range(1, 301)),) * 6
    assert sorted(total for totals in session_totals for total in totals) == list(range(1, 1801))
    assert get_graph_stats(session, "sum")["succeeded"] == 3600


def test_process_exits_while_daemon_threads_execute_jobs():
    process = run_script("""
        def run_until_closed():
            try:
                while True:
                    session.run_graph("double", {"x": f32(1)})
            except engine.EngineError:
                pass
        for _ in range(5):
            threading.Thread(target=run_until_closed, daemon=True).start()
        wait_until(lambda: get_graph_stats(session, "double")["succeeded"] > 100)
    """)
    assert (process.returncode, process.stderr) == (0, "")
