"""State placement and replica crashes. tests/cluster runs this first, on the unused session."""

import os
import signal
import threading
from collections import Counter

import numpy as np
import pytest

import engine
from tests.cluster.test_cluster import is_alive
from tests.support import (
    DOUBLE,
    RUNNING_SUM,
    TIMEOUT_SECONDS,
    occupy_workers,
    parse_model,
    wait_until,
)

DIVIDE = parse_model("divide (int32[N] a, int32[N] b) => (int32[N] y) { y = Div(a, b) }")
TOTAL = {"total": engine.Variable("next", [0.0])}
DIVIDE_SUM = parse_model("""
    divide_sum (int32[N] a, int32[N] b, int32[N] sum) => (int32[N] y, int32[N] next) {
        y = Div(a, b)
        next = Add(sum, y)
    }""")
INT_MIN = np.iinfo(np.int32).min


def get_replicas(session):
    return session.stats()["replicas"]


def count_resources(session):
    return [client.call_method("count_resources") for client in session._backend.pool.clients]


def test_state_stays_on_one_replica_until_it_is_freed(session):
    session.add_graph("sum", RUNNING_SUM, variables=TOTAL)
    with session.open_stream() as stream:
        for _ in range(10):
            stream.run_graph("sum", {"x": [1]})
        assert sorted(replica["jobs"] for replica in get_replicas(session)) == [0, 10]
        wait_until(lambda: sorted(count_resources(session)) == [(1, 0), (1, 1)])
    session.remove_graph("sum")
    wait_until(lambda: count_resources(session) == [(0, 0), (0, 0)])


def test_streams_that_begin_together_are_spread_over_the_get_replicas(session):
    session.add_graph("sum", RUNNING_SUM, variables=TOTAL)
    streams = [session.open_stream() for _ in range(20)]
    session.run_graph("sum", {"x": [0]})
    with occupy_workers(session):
        jobs = [stream.run_graph_async("sum", {"x": [1]}) for stream in streams]
    assert [job.result()["y"] for job in jobs] == [1] * 20
    assert min(tensor_count for _, tensor_count in count_resources(session)) >= 5
    session.remove_graph("sum")


def test_a_second_session_shares_the_cluster_and_leaves_it_running(session, tmp_path):
    with pytest.raises(engine.DeviceError, match="0 GPUs in all"):
        engine.ray.ClusterSession(device="cuda")
    with engine.ray.ClusterSession(replicas=1, profile=tmp_path) as second:
        second.add_graph("double", DOUBLE)
        assert second.run_graph("double", {"x": [1]})["y"] == 2
        [replica] = get_replicas(second)
    assert list(tmp_path.iterdir())
    wait_until(lambda: not is_alive(replica["pid"]))
    assert len(count_resources(session)) == 2


def test_lost_state_is_an_error_until_it_is_restored(session, monkeypatch):
    session.add_graph("sum", RUNNING_SUM, variables=TOTAL)
    stream = session.open_stream()
    for scope in stream, session:
        scope.run_graph("sum", {"x": [5]})
    saved = {scope: scope.save_state() for scope in (stream, session)}
    may_reload = threading.Event()
    context = session._backend.pool.context
    reload_graphs = context.reload_graphs

    def reload_when_allowed(client):
        assert may_reload.wait(TIMEOUT_SECONDS)
        reload_graphs(client)

    monkeypatch.setattr(context, "reload_graphs", reload_when_allowed)
    for replica in get_replicas(session):
        os.kill(replica["pid"], signal.SIGKILL)
    added = session.add_graph_async("late", DOUBLE)
    wait_until(lambda: not any(replica["up"] for replica in get_replicas(session)))
    fresh = session.open_stream()
    with pytest.raises(engine.DeadlineExceededError):
        fresh.run_graph("sum", {"x": [1]}, timeout=0.05)
    may_reload.set()

    for _ in range(2):
        with pytest.raises(engine.ExecutionError, match="stream's variable 'total' was lost"):
            stream.run_graph("sum", {"x": [1]})
        with pytest.raises(engine.ExecutionError, match=r"^variable 'total' was lost"):
            session.run_graph("sum", {"x": [1]})
        with pytest.raises(engine.ExecutionError, match="'total' was lost"):
            session.save_state()
        wait_until(lambda: all(replica["up"] for replica in get_replicas(session)))
    for scope, checkpoint in saved.items():
        scope.restore_state(checkpoint)
        assert scope.run_graph("sum", {"x": [1]})["y"] == 6
    assert fresh.run_graph("sum", {"x": [1]})["y"] == 1
    added.result()
    assert session.run_graph("late", {"x": [1]})["y"] == 2


def test_a_job_that_kills_its_replica_fails_alone(session):
    session.add_graph("divide", DIVIDE)
    pairs = [(n * 3, 3) for n in range(20)]
    pairs[7] = (INT_MIN, -1)
    callback_counts = Counter()
    with occupy_workers(session):
        jobs = [
            session.run_graph_async(
                "divide", {"a": [a], "b": [b]}, lambda job: callback_counts.update([job])
            )
            for a, b in pairs
        ]
    session.flush()
    assert callback_counts == dict.fromkeys(jobs, 1)
    with pytest.raises(engine.ExecutionError, match="killed its replica 3 times"):
        jobs.pop(7).result()
    assert [job.result()["y"][0] for job in jobs] == [n for n in range(20) if n != 7]


def test_streams_that_share_a_call_with_a_crashing_job_keep_their_state(session):
    session.add_graph("steps", DIVIDE_SUM, variables={"sum": engine.Variable("next", [0])})
    wait_until(lambda: all(replica["up"] for replica in get_replicas(session)))
    session.get_outputs("steps", ["y"], {"a": [1], "b": [1]})
    for _ in range(3):  # so that its cost is known, and its jobs share a call
        session.run_graph("steps", {"a": [1], "b": [1]})
    streams = [session.open_stream() for _ in range(9)]
    with occupy_workers(session):
        for stream in streams[:-1]:
            stream.run_graph_async("steps", {"a": [6], "b": [2]})
        crashing_job = streams.pop().run_graph_async("steps", {"a": [INT_MIN], "b": [-1]})
    with pytest.raises(engine.ExecutionError, match="killed its replica"):
        crashing_job.result()
    assert [stream.get_variable("sum") for stream in streams] == [3] * 8
    wait_until(lambda: all(replica["up"] for replica in get_replicas(session)))
