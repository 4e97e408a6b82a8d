"""Every way to close a session inside a process that goes on, and what that frees."""

import asyncio
import gc
import threading
import time
import weakref
from collections import Counter

import anyio
import numpy as np
import psutil
import pytest

import engine
from tests.scheduling.helpers import (
    get_engine_threads,
    get_scalar,
    submit_double,
    submit_endless,
    submit_failing,
)
from tests.support import COUNT, DOUBLE, TIMEOUT_SECONDS, f32, occupy_workers, wait_until


@pytest.fixture
def disabled_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_close_drains_and_then_refuses(session):
    callback_jobs = []
    jobs = [submit_double(session, i, callback_jobs.append) for i in range(100)]
    session.close()
    assert Counter(callback_jobs) == Counter(jobs)
    assert [get_scalar(job) for job in jobs] == [2 * i for i in range(100)]
    session.close()
    asyncio.run(session.aclose())
    for call in (
        lambda: submit_double(session),
        lambda: session.add_graph("new", DOUBLE),
        lambda: session.submit("double", {"x": f32(1)}),
        session.flush,
        session.stats,
    ):
        with pytest.raises(engine.SessionClosedError):
            call()
    jobs[0].add_done_callback(callback_jobs.append)
    assert len(callback_jobs) == 101


@pytest.mark.parametrize("arguments", [{"drain": False}, {"timeout": 0.02}])
def test_close_can_cancel(session, arguments):
    callback_jobs = []
    jobs = [submit_endless(session, callback_jobs.append) for _ in range(100)]
    session.close(**arguments)
    assert Counter(callback_jobs) == Counter(jobs)
    assert all(job.cancelled() for job in jobs)


def test_a_stuck_callback_does_not_outlast_the_timeout(session):
    release = threading.Event()
    submit_double(session, 1, lambda job: release.wait(TIMEOUT_SECONDS))
    start_time = time.monotonic()
    session.close(timeout=0.01)
    session.close()
    assert time.monotonic() - start_time < 3
    release.set()


def test_leaving_with_by_an_exception_cancels(session):
    job = submit_endless(session)
    with pytest.raises(ZeroDivisionError), session:
        raise ZeroDivisionError
    assert job.cancelled()


@pytest.mark.parametrize("when", ["in the body", "while draining"])
def test_leaving_async_with_by_cancellation_cancels(session, run_async, when):
    async def main():
        callback_jobs = []
        with anyio.move_on_after(0.02) as scope:
            async with session:
                job = submit_endless(session, callback_jobs.append)
                if when == "in the body":
                    await anyio.sleep_forever()
        assert scope.cancelled_caught
        assert job.cancelled()
        assert callback_jobs == [job]

    run_async(main)


def test_aclose_leaves_the_loop_running(session, run_async):
    async def main():
        job = submit_endless(session)
        async with anyio.create_task_group() as group:
            group.start_soon(session.aclose)
            group.start_soon(session.aclose)
            await anyio.sleep(0.01)
            assert job.cancel()

    run_async(main)
    assert session.closed


def make_closing_callback(kind, session, returned):
    def sync_callback(job):
        session.close()
        returned.append(job)

    async def blocking(job):
        sync_callback(job)

    async def awaiting(job):
        await session.aclose()
        returned.append(job)

    return {"plain": sync_callback, "async, blocking": blocking, "async": awaiting}[kind]


parametrize_callback_kind = pytest.mark.parametrize("kind", ["plain", "async, blocking", "async"])


@parametrize_callback_kind
def test_every_callback_on_an_engine_thread_closes(session, kind, caplog):
    returned = []
    with occupy_workers(session):
        jobs = [
            submit_double(session, 1, make_closing_callback(kind, session, returned))
            for _ in range(300)
        ]
    wait_until(lambda: len(returned) == 300)
    assert Counter(returned) == Counter(jobs)
    assert [get_scalar(job) for job in jobs] == [2] * 300
    assert not caplog.records


@parametrize_callback_kind
def test_every_callback_on_a_loop_closes(session, run_async, kind, caplog):
    async def main():
        returned = []
        with occupy_workers(session):
            jobs = [
                submit_double(session, 1, make_closing_callback(kind, session, returned))
                for _ in range(200)
            ]
        await session.aclose()
        while len(returned) < 200:
            await anyio.sleep(0.001)
        assert Counter(returned) == Counter(jobs)

    run_async(main)
    assert not caplog.records


def test_a_close_waits_for_the_callback_that_closed_first(session):
    closed, ended = threading.Event(), []

    def callback(job):
        session.close()
        closed.set()
        time.sleep(0.05)
        ended.append(job)

    job = submit_double(session, 1, callback)
    assert closed.wait(TIMEOUT_SECONDS)
    session.close()
    assert ended == [job]


def test_close_races_with_submitters(session):
    accepted, callback_jobs = [], []

    def run_client():
        with pytest.raises(engine.SessionClosedError):  # noqa: PT012
            while True:
                accepted.append(session.submit("double", {"x": f32(1)}, callback_jobs.append))

    threads = [threading.Thread(target=run_client) for _ in range(3)]
    for thread in threads:
        thread.start()
    wait_until(lambda: len(accepted) > 500)
    session.close(drain=False)
    for thread in threads:
        thread.join()
    assert Counter(callback_jobs) == Counter(accepted)


def test_failed_constructor_leaks_no_thread(monkeypatch):
    before, start = get_engine_threads(), threading.Thread.start
    with pytest.raises(engine.DeviceError):
        engine.Session(device="abacus")

    def start_or_fail(thread):
        if thread.name == "engine-worker-2":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    with pytest.raises(RuntimeError, match="can't start"):
        engine.Session(workers=4)
    assert get_engine_threads() <= before


@pytest.mark.usefixtures("disabled_gc")
def test_a_dropped_session_finishes_its_jobs_and_ends():
    before, callback_jobs = get_engine_threads(), []
    session = engine.Session()
    session.add_graph("double", DOUBLE)
    jobs = [submit_double(session, i, callback_jobs.append) for i in range(100)]
    del session
    wait_until(lambda: get_engine_threads() <= before)
    assert Counter(callback_jobs) == Counter(jobs)
    assert [get_scalar(job) for job in jobs] == [2 * i for i in range(100)]


@pytest.mark.usefixtures("disabled_gc")
def test_closing_frees_threads_descriptors_and_models(run_async):
    async def callback(job):
        await anyio.sleep(0)

    async def main():
        async with engine.Session() as session:
            await session.add_graph_async("double", DOUBLE)
            await session.add_graph_async("count", COUNT)
            executors = [weakref.ref(graph.executor) for graph in session._graphs.values()]
            jobs = [submit_double(session, i, callback, timeout=TIMEOUT_SECONDS) for i in range(50)]
            await anyio.to_thread.run_sync(submit_double, session, 1, callback)
            jobs.append(submit_endless(session, timeout=0.001))
        assert get_engine_threads() <= threads
        wait_until(lambda: [reference() for reference in executors] == [None, None])

    threads = get_engine_threads()
    run_async(main)
    descriptors = psutil.Process().num_fds()
    for _ in range(5):
        run_async(main)
    assert psutil.Process().num_fds() <= descriptors


@pytest.mark.usefixtures("disabled_gc")
def test_jobs_and_tensors_are_freed_by_reference_counting(make_loaded_session, run_async):
    session, references = make_loaded_session(max_queued_jobs=4), []

    def track_reference(value):
        references.append(weakref.ref(value))
        return value

    async def callback(job):
        track_reference(job.result()["y"])

    async def main():
        await track_reference(submit_double(session, 1, callback, timeout=TIMEOUT_SECONDS))
        with pytest.raises(engine.ExecutionError):
            await track_reference(submit_failing(session))
        with pytest.raises(engine.DeadlineExceededError):
            track_reference(submit_endless(session, timeout=0.001)).result()
        await session.flush_async()
        with occupy_workers(session):
            for _ in range(3):
                submit_double(session)
            with pytest.raises(engine.QueueFullError):
                session.run_graph_async("double", {"x": track_reference(np.ones(9, np.float32))})
        await session.flush_async()

    run_async(main)
    wait_until(lambda: not any(reference() for reference in references))
