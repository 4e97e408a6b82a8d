"""Reference counting alone frees tensors, streams and graphs once their jobs have ended."""

import asyncio
import contextlib
import gc
import io
import math
import tracemalloc
import weakref

import numpy as np
import pytest

import engine
from engine import CheckpointOp, Variable
from tests.state.graphs import add_sum, count_ort_sessions, submit_sum
from tests.support import TIMEOUT_SECONDS, f32, occupy_workers, parse_model, wait_until

ELEMENT_COUNT = 1_000_000
TENSOR_BYTES = 4 * ELEMENT_COUNT
MODEL = parse_model("""
    g (float[N] x, int64[1] index, float[M] v) => (float[N] y, float[N] next)
        <float[1] table = {1}, float[1] zero = {0}> {
        picked = Gather(table, index)
        next = Add(x, picked)
        total = ReduceSum(v)
        y = Add(x, total)
    }""")


@pytest.fixture(autouse=True)
def disable_garbage_collector():
    gc.disable()
    yield
    gc.enable()


def add_graph(session, **options):
    variables, ops = {"v": Variable("next", f32(0))}, {"load": {"v": "next"}}
    session.add_graph("g", MODEL, variables=variables, ops=ops, **options)


def create_inputs(index=0):
    return {"x": np.ones(ELEMENT_COUNT, np.float32), "index": [index]}


def run_blocking(session, scope):
    scope.run_graph("g", create_inputs())


def run_with_callback_and_timeout(session, scope):
    scope.run_graph_async("g", create_inputs(), lambda job: None, timeout=3600).result()


def run_awaited(session, scope):
    async def await_job():
        await scope.run_graph_async("g", create_inputs())

    asyncio.run(await_job())


def run_map(session, scope):
    list(scope.map("g", (create_inputs() for _ in range(3))))


def run_failing(session, scope):
    with contextlib.suppress(engine.ExecutionError):
        scope.run_graph("g", create_inputs(index=9))


def run_cancelled(session, scope):
    with occupy_workers(session):
        jobs = [scope.run_graph_async("g", create_inputs()) for _ in range(2)]
        assert all(job.cancel() for job in reversed(jobs))


def run_subgraphs(session, scope):
    scope.run_op("g", "load", create_inputs())
    scope.get_outputs("g", ["next"], create_inputs())


def save_and_restore(session, scope):
    scope.set_variable("v", create_inputs()["x"])
    op = CheckpointOp("g", before_save="load")
    scope.restore_state(scope.save_state(op=op, inputs=create_inputs()))
    scope.restore_state({"v": scope.get_variable("v")})


def submit_to_closed_stream(session, scope):
    (stream := session.open_stream()).close()
    with contextlib.suppress(engine.SessionClosedError):
        stream.set_variable("v", create_inputs()["x"])
    with contextlib.suppress(engine.SessionClosedError):
        stream.run_graph("g", create_inputs())


def deliver_events(session, scope):
    async def await_event(graph, tensors):
        pass

    session.add_checkpoint_graph("checkpoint")
    with (
        session.register_callback("summary", await_event),
        session.register_callback("checkpoint", lambda graph, tensors: None),
    ):
        scope.run_graph("g", create_inputs())
        scope.run_graph("checkpoint", {})


@pytest.mark.parametrize("uses_stream", [False, True])
@pytest.mark.parametrize(
    "run_workload",
    [
        run_blocking,
        run_with_callback_and_timeout,
        run_awaited,
        run_map,
        run_failing,
        run_cancelled,
        run_subgraphs,
        save_and_restore,
        submit_to_closed_stream,
        deliver_events,
    ],
)
def test_tensors_and_streams_are_freed(make_session, run_workload, uses_stream):
    session = make_session(print_to=io.StringIO())
    add_graph(session, summaries=["next"], prints=["next"], batching=False)
    scope = session.open_stream(idle_timeout=3600) if uses_stream else session
    tracemalloc.start()
    try:
        run_workload(session, scope)
        del scope
        session.delete_variable("v")
        session.flush()
        wait_until(lambda: session.stats()["streams"] == 0)
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < TENSOR_BYTES)
    finally:
        tracemalloc.stop()


def test_replaced_and_removed_graphs_are_freed(session):
    gc.collect()
    initial_count, stream = count_ort_sessions(), session.open_stream()
    for scope in session, stream:
        add_graph(session, summaries=["next"], replace=True)
        for run_workload in run_blocking, run_failing, run_map, run_subgraphs, save_and_restore:
            run_workload(session, scope)
    assert count_ort_sessions() > initial_count
    session.remove_graph("g")
    wait_until(lambda: count_ort_sessions() <= initial_count)


def test_stream_with_on_evict_keeps_a_dropped_session_open_until_eviction(make_session, tmp_path):
    session, evicted_values = engine.Session(), []
    add_sum(session)
    session.keep_checkpoints(tmp_path)
    stream = session.open_stream(
        idle_timeout=math.inf, on_evict=lambda _, values: evicted_values.append(values)
    )
    submit_sum(stream, 3).result()
    stream_reference = weakref.ref(stream)
    del session, stream
    gc.collect()
    with pytest.raises(engine.CheckpointError, match="is locked"):
        make_session().keep_checkpoints(tmp_path)
    stream_reference().expire_after(0, lambda _, values: evicted_values.append(values))
    make_session().keep_checkpoints(tmp_path, lock_timeout=TIMEOUT_SECONDS)
    assert evicted_values == [{"total": 3}]


@pytest.mark.parametrize(
    "release_stream",
    [
        lambda periodic: periodic.stop(),
        lambda periodic: periodic.resumed.streams["alice"].close(),
        lambda periodic: periodic.resumed.streams["alice"].expire_after(0),
    ],
    ids=["stop", "close", "evict"],
)
def test_resumed_stream_keeps_a_dropped_session_open_until_released(
    make_session, tmp_path, release_stream
):
    with engine.Session() as session:
        session.keep_checkpoints(tmp_path, streams={"alice": session.open_stream()})
    session = engine.Session()
    periodic = session.keep_checkpoints(tmp_path)
    session_reference = weakref.ref(session)
    del session
    gc.collect()
    assert not session_reference().closed
    release_stream(periodic)
    del periodic
    wait_until(lambda: session_reference() is None)
    make_session().keep_checkpoints(tmp_path, lock_timeout=TIMEOUT_SECONDS)
