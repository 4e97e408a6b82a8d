"""A job under every event loop, and in every construct that takes an awaitable."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trio

import engine
from tests.scheduling.helpers import (
    get_graph_stats,
    get_scalar,
    submit_double,
    submit_endless,
    submit_failing,
    wait_until_async,
)
from tests.support import ENDLESS, TIMEOUT_SECONDS, f32, occupy_workers


def test_results_and_errors(session, run_async):
    async def main():
        jobs = [submit_double(session, i) for i in range(1500)]
        assert [(await job)["y"].item() for job in jobs] == [2 * i for i in range(1500)]
        assert await jobs[0] is jobs[0].result()
        with pytest.raises(engine.ExecutionError, match="lookup"):
            await submit_failing(session)

    run_async(main)


def test_blocking_calls_work_on_a_loop(session, run_async):
    async def main():
        assert session.run_graph("double", {"x": f32(2)})["y"] == 4

    run_async(main)


def test_many_tasks_await_one_job(session, run_async):
    recorded = []

    async def wait(job):
        recorded.append((await job)["y"].item())

    async def main():
        async with anyio.create_task_group() as group:
            with occupy_workers(session):
                job = submit_double(session, 3)
                for _ in range(5):
                    group.start_soon(wait, job)
                await anyio.wait_all_tasks_blocked()

    run_async(main)
    assert recorded == [6] * 5


def test_start_soon_accepts_run_graph_async(session, run_async):
    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(session.run_graph_async, "double", {"x": f32(1)})
        assert get_graph_stats(session, "double")["succeeded"] == 1
        async with anyio.create_task_group() as group:
            group.start_soon(session.run_graph_async, "count", {"n": ENDLESS})
            await wait_until_async(lambda: get_graph_stats(session, "count")["running"])
            group.cancel_scope.cancel()
        assert get_graph_stats(session, "count")["cancelled"] == 1

    run_async(main)


def test_a_group_cancelled_before_its_task_starts_cancels_the_job(session, run_async):
    async def main():
        job = submit_endless(session)
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: job)
            group.cancel_scope.cancel()
        assert job.cancelled()

    run_async(main)


def test_trio_nursery_accepts_run_graph_async(session):
    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.run_graph_async, "count", {"n": ENDLESS})
            await wait_until_async(lambda: get_graph_stats(session, "count")["running"])
            nursery.cancel_scope.cancel()

    trio.run(main)
    assert get_graph_stats(session, "count")["cancelled"] == 1


def test_a_cancel_scope_cancels_the_job_and_a_shield_keeps_it(session, run_async):
    async def main():
        job = submit_endless(session)
        with anyio.move_on_after(0.01) as scope:
            await job
        assert scope.cancelled_caught
        assert job.cancelled()
        with anyio.CancelScope() as scope:
            scope.cancel()
            with anyio.CancelScope(shield=True):
                assert (await submit_double(session))["y"] == 2

    run_async(main)


def test_external_cancellation_raises_job_cancelled_error(session, run_async):
    async def main():
        job = submit_endless(session)
        threading.Timer(0.01, job.cancel).start()
        with pytest.raises(engine.JobCancelledError):
            await job

    run_async(main)


def test_asyncio_constructs(session):
    async def main():
        job = submit_double(session, 2)
        results = await asyncio.gather(job, job, submit_failing(session), return_exceptions=True)
        assert [result["y"] for result in results[:2]] == [4, 4]
        assert isinstance(results[2], engine.ExecutionError)
        assert (await asyncio.wait_for(submit_double(session), TIMEOUT_SECONDS))["y"] == 2
        task = asyncio.create_task(submit_double(session))
        assert "Task" in repr(task)
        assert task.get_stack() == []
        assert (await task)["y"] == 2
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(submit_double(session, i)) for i in range(3)]
        assert [task.result()["y"] for task in tasks] == [0, 2, 4]
        ready = asyncio.as_completed([submit_double(session, i) for i in range(3)])
        assert sorted([(await one)["y"].item() for one in ready]) == [0, 2, 4]

    asyncio.run(main())
    assert asyncio.run(submit_double(session))["y"] == 2


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("wrap", [asyncio.create_task, asyncio.gather])
def test_cancelling_a_task_cancels_its_job(session, wrap, started):
    async def main():
        task = wrap(job := submit_endless(session))
        if started:
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert job.cancelled()

    asyncio.run(main())


def test_asyncio_timeouts_cancel_unless_shielded(session):
    async def main():
        first, second, third = (
            submit_endless(session),
            submit_endless(session),
            submit_endless(session),
        )
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(first, 0.01)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await second
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(third), 0.01)
        assert (first.cancelled(), second.cancelled(), third.done()) == (True, True, False)

    asyncio.run(main())


def test_a_failure_in_a_task_group_cancels_the_other_jobs(make_loaded_session):
    session = make_loaded_session(workers=2)
    slow = submit_endless(session)

    async def main():
        async with asyncio.TaskGroup() as group:
            group.create_task(slow)
            group.create_task(submit_failing(session))

    with pytest.RaisesGroup(engine.ExecutionError):
        asyncio.run(main())
    assert slow.cancelled()


def test_several_loops_and_threads_share_a_session(make_loaded_session):
    session = make_loaded_session(workers=2)
    shared = submit_double(session, 21)

    async def main():
        values = [(await submit_double(session, i))["y"].item() for i in range(100)]
        return values, (await shared)["y"].item()

    def blocking(_):
        return [get_scalar(submit_double(session, i)) for i in range(100)], get_scalar(shared)

    runners = [lambda f: asyncio.run(f()), trio.run, blocking] * 2
    with ThreadPoolExecutor(6) as pool:
        outcomes = list(pool.map(lambda runner: runner(main), runners))
    assert outcomes == [([2 * i for i in range(100)], 42)] * 6


def test_a_wait_that_times_out_leaves_the_job_running(session):
    with occupy_workers(session):
        job = submit_double(session)
        for wait in job.result, job.exception:
            with pytest.raises(TimeoutError) as exception_info:
                wait(0.001)
            assert not isinstance(exception_info.value, engine.EngineError)
        assert repr(job).endswith("(run_graph of graph 'double'): pending>")
    assert get_scalar(job) == 2
    assert job.exception() is None
