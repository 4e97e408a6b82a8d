"""Streams: their own state, their order, batching across them, and closing."""

import asyncio
import contextlib
import gc
import math
import queue
import sysconfig
import tracemalloc

import numpy as np
import pytest

import engine
from engine import Variable
from tests import zoo
from tests.state.graphs import (
    SCALE,
    add_append,
    add_pair,
    add_sum,
    get_y,
    read_variables,
    submit_pair,
    submit_sum,
)
from tests.support import (
    LOOKUP,
    TIMEOUT_SECONDS,
    Pause,
    f32,
    make_reference_runner,
    occupy_workers,
    wait_until,
)

INITIAL_VAD_STATE = np.zeros((2, 1, 128), np.float32)


def test_interleaved_streams_keep_their_own_sums(session):
    add_sum(session)
    session.set_variable("total", [1000])
    a, b = session.open_stream(), session.open_stream()
    jobs = [
        submit_sum(a, 1),
        submit_sum(b, 10),
        submit_sum(a, 1),
        submit_sum(b, 10),
        submit_sum(a, 1),
    ]
    assert [get_y(job) for job in jobs] == [1, 10, 2, 20, 3]
    assert [scope.get_variable("total") for scope in (session, a, b)] == [1000, 3, 20]


def test_read_only_variable_falls_back_from_stream_to_session(session):
    session.add_graph("scale", SCALE, variables={"w": Variable(initial=[2])})
    stream = session.open_stream()
    with occupy_workers(session):
        jobs = [stream.run_graph_async("scale", {"x": [[1]]})]
        for scope, w in (session, 3), (stream, 4), (session, 5):
            scope.set_variable_async("w", [w])
            jobs.append(stream.run_graph_async("scale", {"x": [[1]]}))
    assert [get_y(job) for job in jobs] == [2, 3, 4, 4]
    assert [read_variables(s)["w"] for s in (session, stream, session.open_stream())] == [5, 4, 5]


def test_stream_sees_a_variable_that_a_pending_restore_creates(session):
    add_sum(session)
    with occupy_workers(session):
        submit_sum(session, 1)
        session.restore_state_async({"total": f32(0), "new": f32(7)})
        job = session.open_stream().get_variable_async("new")
    assert job.result() == 7


def test_state_grows_per_stream(session):
    add_append(session)
    streams = [session.open_stream() for _ in range(6)]
    with occupy_workers(session):
        for step in range(6):
            for stream in streams[step:]:
                stream.run_graph_async("append", {"x": f32(step)})
    assert [s.get_variable("seen").tolist() for s in streams] == [[*range(n)] for n in range(1, 7)]


@pytest.mark.parametrize("rates", [(16000, 16000), (16000, 8000)])
def test_two_silero_streams_are_batched_unless_their_rates_differ(one_worker, rates):
    one_worker.add_graph(
        "vad", zoo.silero(), variables={"state": Variable("stateN", INITIAL_VAD_STATE)}
    )
    run_reference, frames = make_reference_runner(zoo.silero()), zoo.silero_frames()[40:]
    streams, states = (
        [one_worker.open_stream() for _ in rates],
        [INITIAL_VAD_STATE, INITIAL_VAD_STATE],
    )
    for step in range(30):
        feeds = [
            {"input": frames[step + 50 * i, :, : 576 * rate // 16000], "sr": np.array(rate)}
            for i, rate in enumerate(rates)
        ]
        with occupy_workers(one_worker):
            jobs = [s.run_graph_async("vad", feed) for s, feed in zip(streams, feeds, strict=True)]
        for i, job in enumerate(jobs):
            expected = run_reference({**feeds[i], "state": states[i]})
            states[i] = expected["stateN"]
            np.testing.assert_array_equal(job.result()["output"], expected["output"])
    sizes = one_worker.stats()["graphs"]["vad"]["batch_sizes"]
    assert max(sizes) == (2 if rates[0] == rates[1] else 1)


@pytest.mark.parametrize("failure", ["fails", "expires", "is cancelled"])
def test_steps_queued_after_a_failed_step_fail(session, failure):
    add_pair(session)
    stream, other = session.open_stream(), session.open_stream()
    with occupy_workers(session):
        first = submit_pair(stream, 0)
        failed_job = submit_pair(
            stream, 9 if failure == "fails" else 0, timeout=0.2 if failure == "expires" else None
        )
        later_jobs, read = (
            [submit_pair(stream, 1), submit_pair(stream, 1)],
            stream.get_variable_async("b"),
        )
        unrelated = submit_pair(other, 2)
        if failure == "is cancelled":
            assert failed_job.cancel()
        if failure != "fails":
            assert failed_job.exception(TIMEOUT_SECONDS)
    for job in later_jobs:
        with pytest.raises(engine.ExecutionError, match=rf"on its stream, job {failed_job.id} "):
            job.result()
    assert (get_y(first), get_y(unrelated), read.result()) == (1, 3, 1)
    assert get_y(submit_pair(stream, 2)) == 4


def test_stream_orders_steps_that_have_no_state(session):
    session.add_graph("lookup", LOOKUP)
    stream = session.open_stream()
    with occupy_workers(session):
        jobs = [stream.run_graph_async("lookup", {"index": [i]}) for i in (0, 9, 1)]
    assert [job.exception() is None for job in jobs] == [True, False, False]


def test_failed_get_outputs_fails_no_later_step(session):
    add_pair(session)
    stream = session.open_stream()
    with occupy_workers(session):
        fetch, step = (
            stream.get_outputs_async("pair", ["y"], {"index": [9]}),
            submit_pair(stream, 0),
        )
    assert (type(fetch.exception()), get_y(step)) == (engine.ExecutionError, 1)


def test_closing_drains_and_frees(session):
    add_sum(session)
    with occupy_workers(session), session.open_stream() as stream:
        jobs = [submit_sum(stream, 1), submit_sum(stream, 1)]
    assert [get_y(job) for job in jobs] == [1, 2]
    assert (session.stats()["streams"], session.stats()["variable_bytes"]) == (0, 4)
    stream.close()
    for call in (
        lambda: submit_sum(stream, 1),
        lambda: stream.get_variable("total"),
        lambda: stream.set_variable("total", [1]),
        lambda: stream.run_op("sum", ""),
        lambda: stream.restore_state({"total": f32(1)}),
        lambda: session.save_state(streams={"s": stream}),
        stream.save_state,
    ):
        with pytest.raises(engine.SessionClosedError, match="the stream is closed"):
            call()


def test_exception_in_with_block_cancels_pending_steps(session):
    add_sum(session)
    jobs = []

    def raise_in_with_block(pause):
        with session.open_stream() as stream:
            jobs.extend(submit_sum(stream, 1) for _ in range(3))
            assert pause.reached.wait(TIMEOUT_SECONDS)
            raise KeyError

    with Pause(session, "sum") as pause, pytest.raises(KeyError):
        raise_in_with_block(pause)
    assert all(job.cancelled() for job in jobs)
    assert session.stats()["streams"] == 0


def test_unreferenced_streams_are_freed_without_garbage_collection(session):
    add_sum(session)
    gc.disable()
    try:
        jobs = [
            submit_sum(session.open_stream(idle_timeout=1e6 if i % 2 else None), 1)
            for i in range(10_000)
        ]
        assert {get_y(job) for job in jobs} == {1}
        wait_until(lambda: session.stats()["streams"] == 0)
    finally:
        gc.enable()
    assert session.stats()["variable_bytes"] == 4


@pytest.mark.parametrize("idle_timeout", [None, 1e6])
def test_idle_stream_costs_under_a_kilobyte(make_session, idle_timeout):
    session = make_session(threads=1)  # a multi-threaded session would be counted too
    add_sum(session)
    submit_sum(session.open_stream(), 1).result()
    tracemalloc.start()
    try:
        streams = [session.open_stream(idle_timeout=idle_timeout) for _ in range(1000)]
        for stream in streams:
            submit_sum(stream, 1).result()
        # Without the GIL, every object has a larger header.
        max_stream_bytes = (
            1400 if idle_timeout and sysconfig.get_config_var("Py_GIL_DISABLED") else 1024
        )
        max_bytes = len(streams) * (max_stream_bytes + f32(1).__sizeof__())
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < max_bytes)
    finally:
        tracemalloc.stop()


def test_idle_stream_is_evicted_and_rejects_jobs(session):
    add_sum(session)
    evicted = queue.SimpleQueue()
    stream = session.open_stream()
    with occupy_workers(session):
        job = submit_sum(stream, 3)
        stream.expire_after(0.01, lambda *arguments: evicted.put(arguments))
        with pytest.raises(queue.Empty):  # it is not idle while a step waits
            evicted.get(timeout=0.05)
    assert evicted.get(timeout=TIMEOUT_SECONDS) == (stream, {"total": 3})
    assert (get_y(job), stream.closed, session.stats()["streams"]) == (3, True, 0)
    with pytest.raises(engine.SessionClosedError, match=r"evicted after 0\.01 s"):
        submit_sum(stream, 1)


def test_unreferenced_stream_is_passed_to_async_on_evict_on_its_loop(session):
    add_sum(session)

    async def main():
        states = asyncio.Queue()

        async def on_evict(stream, values):
            await states.put(values)

        submit_sum(session.open_stream(idle_timeout=0.1, on_evict=on_evict), 3)
        async with session.open_stream() as stream:
            await stream.restore_state_async(await asyncio.wait_for(states.get(), TIMEOUT_SECONDS))
            return await submit_sum(stream, 1)

    assert asyncio.run(main()) == {"y": 4}


@pytest.mark.parametrize(("drain", "expected_total"), [(True, 11), (False, 1)])
def test_closing_the_session_passes_state_to_on_evict(session, drain, expected_total):
    add_sum(session)
    evicted = []
    options = {"idle_timeout": math.inf, "on_evict": lambda *arguments: evicted.append(arguments)}
    stream, closed, reconfigured = (session.open_stream(**options) for _ in range(3))
    closed.close()
    reconfigured.expire_after(3600)
    submit_sum(stream, 1).result()
    with occupy_workers(session):
        submit_sum(stream, 10)
        if not drain:
            session.close(drain=False)
    session.close()
    assert evicted == [(stream, {"total": expected_total})]


def test_aclose_awaits_async_on_evict_of_restored_streams(session):
    add_sum(session)
    stream, evicted = session.open_stream(), {}
    submit_sum(stream, 3)
    data = session.save_state(streams={"alice": stream})

    async def on_evict(stream, values):
        await asyncio.sleep(0)
        evicted[stream.name] = values, asyncio.get_running_loop()

    async def restore_and_close():
        async with session:
            await session.restore_state_async(data, idle_timeout=3600, on_evict=on_evict)
        assert evicted == {"alice": ({"total": 3}, asyncio.get_running_loop())}

    asyncio.run(restore_and_close())


def test_restored_streams_expire_after_idle_timeout(session):
    data = session.save_state(streams={"alice": session.open_stream()})
    stream = session.restore_state(data, idle_timeout=0.01).streams["alice"]
    wait_until(lambda: stream.closed)
    assert session.stats()["streams"] == 0


def test_idle_timeout_cancelled_while_firing_evicts_nothing(session):
    open_streams = []
    for _ in range(500):
        stream = session.open_stream(idle_timeout=0)
        with contextlib.suppress(engine.SessionClosedError):  # the timer may fire first
            stream.expire_after(None)
            open_streams.append(stream)
    marker = session.open_stream(idle_timeout=0)
    wait_until(lambda: marker.closed)
    assert open_streams
    assert not any(stream.closed for stream in open_streams)


@pytest.mark.parametrize(
    "options", [{"idle_timeout": -1}, {"on_evict": print}, {"idle_timeout": 1, "on_evict": 1}]
)
def test_invalid_expiry_options_are_refused(session, options):
    with pytest.raises(engine.InvalidArgumentError, match="idle_timeout"):
        session.open_stream(**options)
    with pytest.raises(engine.InvalidArgumentError, match="idle_timeout"):
        session.restore_state_async({}, **options)
