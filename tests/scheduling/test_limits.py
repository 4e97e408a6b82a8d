"""The queue's limits, backpressure, and what a queued job costs."""

import asyncio
import gc
import sysconfig
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import engine
from tests.scheduling.helpers import get_graph_stats, get_scalar, submit_double
from tests.support import TIMEOUT_SECONDS, f32, occupy_workers, wait_until

INPUTS = {"x": f32(1)}


def count_capacity_waiters(session):
    return len(session._core.scheduler._admission.capacity_waiters)


def test_too_many_jobs_are_refused_at_once(make_loaded_session):
    session = make_loaded_session(max_queued_jobs=3)
    with occupy_workers(session):
        jobs = [submit_double(session), submit_double(session)]
        with pytest.raises(engine.QueueFullError, match=r"'double'.*max_queued_jobs is 3"):
            submit_double(session)
        jobs[0].cancel()
        jobs[0] = submit_double(session)
    assert [get_scalar(job) for job in jobs] == [2, 2]
    assert get_graph_stats(session, "double")["rejected"] == 1


def test_too_many_bytes_are_refused_at_once(make_loaded_session):
    session, half = make_loaded_session(max_queued_bytes=1000), {"x": np.ones(150, np.float32)}
    with occupy_workers(session):
        session.run_graph_async("double", half)
        with pytest.raises(engine.QueueFullError, match="max_queued_bytes is 1,000"):
            session.run_graph_async("double", half)
    with pytest.raises(engine.QueueFullError):
        session.submit("double", {"x": np.ones(251, np.float32)})


def test_threads_wait_for_capacity_and_are_not_counted_as_rejected(make_loaded_session):
    session = make_loaded_session(max_queued_jobs=2)
    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(lambda i: session.submit("double", {"x": f32(i)}), range(400)))
    assert [get_scalar(job) for job in jobs] == [2 * i for i in range(400)]
    assert get_graph_stats(session, "double")["rejected"] == 0


def test_tasks_wait_for_capacity(make_loaded_session, run_async):
    session, results = make_loaded_session(max_queued_jobs=3), {}

    async def run_client(i):
        job = await session.asubmit("double", {"x": f32(i)}, lambda job: None)
        assert session.stats()["pending_jobs"] <= 3
        results[i] = (await job)["y"].item()

    async def main():
        async with anyio.create_task_group() as group:
            for i in range(200):
                group.start_soon(run_client, i)

    run_async(main)
    assert results == {i: 2 * i for i in range(200)}


def test_thousands_of_waiters_are_all_admitted(make_loaded_session):
    session = make_loaded_session(max_queued_jobs=1)

    async def main():
        with occupy_workers(session):
            tasks = [asyncio.create_task(session.asubmit("double", INPUTS)) for _ in range(2000)]
            await asyncio.sleep(0)
        return await asyncio.wait_for(asyncio.gather(*tasks), TIMEOUT_SECONDS)

    jobs = asyncio.run(main())
    assert [get_scalar(job) for job in jobs] == [2] * 2000


def test_the_wait_ends_with_a_timeout_a_cancellation_or_a_close(make_loaded_session, run_async):
    session = make_loaded_session(max_queued_jobs=1)

    async def main():
        with pytest.raises(engine.DeadlineExceededError):
            await session.asubmit("double", INPUTS, timeout=0.01)
        with anyio.move_on_after(0.01):
            await session.asubmit("double", INPUTS)
        assert not count_capacity_waiters(session)
        threading.Timer(0.01, session.close, [False]).start()
        with pytest.raises(engine.SessionClosedError):
            await session.asubmit("double", INPUTS)

    with occupy_workers(session):
        with pytest.raises(engine.DeadlineExceededError):
            session.submit("double", INPUTS, timeout=0.01)
        run_async(main)


def test_unused_capacity_wakes_the_next_waiter(make_loaded_session):
    session = make_loaded_session(max_queued_jobs=1)
    with ThreadPoolExecutor(2) as pool:
        with occupy_workers(session):
            failing_future = pool.submit(session.submit, "lookup", {"index": [1]})
            wait_until(lambda: count_capacity_waiters(session) == 1)
            waiting_future = pool.submit(session.submit, "double", INPUTS, timeout=TIMEOUT_SECONDS)
            wait_until(lambda: count_capacity_waiters(session) == 2)
            session.remove_graph("lookup")
        assert isinstance(failing_future.exception(TIMEOUT_SECONDS), engine.NotFoundError)
        assert get_scalar(waiting_future.result(TIMEOUT_SECONDS)) == 2


def test_waiting_for_own_callbacks_raises_deadlock_error(make_loaded_session, run_async):
    session, errors = make_loaded_session(max_queued_jobs=1), []

    def sync_callback(job):
        with pytest.raises(engine.DeadlockError) as exception_info:
            session.submit("double", INPUTS)
        errors.append(exception_info.type)

    async def async_callback(job):
        with pytest.raises(engine.DeadlockError) as exception_info:
            await session.asubmit("double", INPUTS)
        errors.append(exception_info.type)

    async def main():
        sync_callback(submit_double(session, 1, lambda job: None))
        await session.flush_async()
        submit_double(session, 1, async_callback)
        await session.flush_async()

    submit_double(session, 1, sync_callback)
    session.flush()
    run_async(main)
    assert errors == [engine.DeadlockError] * 3


def test_waiting_for_another_threads_slow_callback_is_no_deadlock(make_loaded_session):
    session, release = make_loaded_session(max_queued_jobs=2), threading.Event()
    submit_double(session, 1, lambda job: release.wait(TIMEOUT_SECONDS))

    async def main():
        submit_double(session, 1, lambda job: None)
        threading.Timer(0.15, release.set).start()
        assert get_scalar(session.submit("double", INPUTS)) == 2

    asyncio.run(main())


def test_a_stopped_loop_does_not_keep_the_queue_full(make_loaded_session):
    session, recorded = make_loaded_session(max_queued_jobs=1), []

    async def main():
        submit_double(session, 1, recorded.append)

    with asyncio.Runner() as runner:
        runner.run(main())
        assert get_scalar(session.submit("double", INPUTS, timeout=TIMEOUT_SECONDS)) == 2
    assert len(recorded) == 1


def test_a_full_queue_still_takes_a_reload_and_a_flush(make_loaded_session):
    session = make_loaded_session(max_queued_jobs=1)
    with occupy_workers(session):
        session.build_graph("double")
        flush = session.flush_async()
        assert not flush.done()
    assert flush.result(TIMEOUT_SECONDS) is None


@pytest.mark.parametrize("options", [{}, {"callback": id, "timeout": 60, "priority": 1}])
def test_a_queued_job_costs_under_a_kilobyte(session, options):
    with occupy_workers(session):
        gc.collect()
        tracemalloc.start()
        for _ in range(5000):
            session.run_graph_async("double", INPUTS, **options)
        used, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    # Without the GIL, every object has a larger header.
    assert used / 5000 < (1200 if options and sysconfig.get_config_var("Py_GIL_DISABLED") else 1024)


def test_inputs_are_copied_at_submission(session):
    with occupy_workers(session):
        jobs = [submit_double(session, i) for i in range(1000)]
        gc.collect()
        buffers = [np.ones(size, np.float32) for size in (1, 100_000)]
        overwritten = [session.run_graph_async("double", {"x": buffer}) for buffer in buffers]
        for buffer in buffers:
            buffer[:] = 9
    assert [get_scalar(job) for job in jobs] == [2 * i for i in range(1000)]
    assert all((job.result(TIMEOUT_SECONDS)["y"] == 2).all() for job in overwritten)
