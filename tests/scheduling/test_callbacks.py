"""Where and when a job's callback runs, and that it runs once whatever becomes of its loop."""

import asyncio
import sys
import threading

import anyio
import pytest
import uvloop

import engine
from tests.scheduling.helpers import get_scalar, submit_double, submit_endless, submit_failing
from tests.support import TIMEOUT_SECONDS, f32, occupy_workers, wait_until


def make_recorder(kind, recorded):
    def sync_callback(job):
        recorded.append((job, threading.current_thread()))

    async def async_callback(job):
        await anyio.sleep(0.001)
        sync_callback(job)

    return sync_callback if kind == "plain" else async_callback


parametrize_callback_kind = pytest.mark.parametrize("kind", ["plain", "async"])


@parametrize_callback_kind
def test_callback_runs_on_the_submitting_loop_for_every_outcome(session, run_async, kind):
    recorded = []

    async def main():
        record = make_recorder(kind, recorded)
        jobs = [
            submit_double(session, 1, record),
            submit_failing(session, record),
            submit_endless(session, record),
        ]
        jobs.append(submit_endless(session, record, timeout=0.001))
        jobs[2].cancel()
        await session.flush_async()
        return sorted(recorded, key=lambda entry: entry[0].id), jobs

    delivered, jobs = run_async(main)
    assert delivered == [(job, threading.current_thread()) for job in jobs]


@parametrize_callback_kind
def test_callback_without_a_loop_runs_on_the_callback_thread(session, kind):
    recorded = []
    job = submit_double(session, 1, make_recorder(kind, recorded))
    session.flush()
    job.add_done_callback(make_recorder(kind, recorded))
    session.flush()
    assert [entry[0] for entry in recorded] == [job, job]
    assert all(thread.name.endswith("callbacks") for _, thread in recorded)


@parametrize_callback_kind
def test_a_job_whose_loop_has_closed_still_fires(session, run_async, kind):
    recorded = []

    async def main():
        return submit_double(session, 1, make_recorder(kind, recorded))

    with occupy_workers(session):
        job = run_async(main)
    wait_until(lambda: recorded)
    session.close()
    assert [entry[0] for entry in recorded] == [job]


@parametrize_callback_kind
@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("end", ["close the session", "close the loop", "run the loop"])
def test_a_job_whose_loop_has_stopped_fires_once(session, new_loop, kind, end):
    recorded, loop = [], new_loop()

    async def main():
        return [submit_double(session, 1, make_recorder(kind, recorded))]

    with occupy_workers(session):
        (job,) = loop.run_until_complete(main())
    assert get_scalar(job) == 2
    if end == "close the loop":
        loop.close()
        wait_until(lambda: recorded)
    elif end == "run the loop":
        loop.run_until_complete(session.flush_async())
    session.close()
    assert len(recorded) == 1
    loop.close()
    assert len(recorded) == 1


def test_blocking_flush_and_close_run_callbacks_of_their_loop(session, run_async):
    async def main():
        recorded = []
        for finish in session.flush, session.close:
            jobs = [submit_double(session, i, recorded.append) for i in range(1000)]
            finish()
            assert recorded[-1000:] == jobs

    run_async(main)


@pytest.mark.parametrize("error", [ValueError("boom"), SystemExit("boom")])
@parametrize_callback_kind
def test_callback_error_on_an_engine_thread_is_logged(session, caplog, kind, error):
    def sync_callback(job):
        raise error

    async def async_callback(job):
        raise error

    job, recorded = (
        submit_double(session, 1, sync_callback if kind == "plain" else async_callback),
        [],
    )
    session.flush()
    (record,) = caplog.records
    assert (record.graph, record.job, record.exc_info[1]) == ("double", job.id, error)
    assert get_scalar(submit_double(session, 2, make_recorder(kind, recorded))) == 4
    wait_until(lambda: recorded)


def test_callback_error_on_a_loop_is_logged(session, run_async, caplog):
    async def async_callback(job):
        raise KeyError("async")

    async def main():
        submit_double(session, 1, lambda job: 1 / 0)
        submit_double(session, 1, async_callback)
        await session.flush_async()
        assert (await submit_double(session))["y"] == 2

    run_async(main)
    assert [record.error for record in caplog.records] == ["ZeroDivisionError", "KeyError"]


def test_system_exit_in_a_callback_propagates_under_asyncio(session):
    async def main():
        submit_double(session, 1, lambda job: sys.exit(3))
        await asyncio.sleep(TIMEOUT_SECONDS)

    with pytest.raises(SystemExit):
        asyncio.run(main())


def test_slow_callback_blocks_no_worker_and_holds_queue_capacity(make_loaded_session):
    session, release = make_loaded_session(max_queued_jobs=3), threading.Event()
    for value in range(3):
        assert (
            get_scalar(submit_double(session, value, lambda job: release.wait(TIMEOUT_SECONDS)))
            == 2 * value
        )
    with pytest.raises(engine.QueueFullError):
        submit_double(session)
    release.set()
    session.flush()
    assert get_scalar(submit_double(session)) == 2


def test_callback_may_block_on_the_session(session):
    recorded = []

    def callback(job):
        recorded.append(session.run_graph("double", {"x": job.result()["y"]})["y"].item())
        session.flush()

    with occupy_workers(session):
        for _ in range(600):
            submit_double(session, 1, callback)
    session.flush()
    assert recorded == [4] * 600


def test_async_callback_may_await_a_flush_of_any_session(make_loaded_session, run_async):
    session, other, recorded = make_loaded_session(), make_loaded_session(), []

    async def callback(job):
        await session.flush_async()
        submit_double(other, 1, make_recorder("async", recorded))
        await other.flush_async()
        recorded.append(len(recorded))

    async def main():
        submit_double(session, 1, callback)
        await session.flush_async()

    run_async(main)
    assert recorded[1] == 1


def test_a_refused_call_never_fires(session):
    recorded = []
    with pytest.raises(engine.InvalidArgumentError, match="callable"):
        submit_double(session, 1, "print")
    with pytest.raises(engine.InvalidArgumentError):
        session.run_graph_async("double", {"z": f32(1)}, recorded.append)
    session.close()
    assert recorded == []
