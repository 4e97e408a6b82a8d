"""Deadlines, priorities, and how graphs share the workers."""

import functools
import math
import time
import tracemalloc

import numpy as np
import pytest

import engine
from tests.scheduling.helpers import get_graph_stats, get_scalar, submit_double, submit_endless
from tests.support import COUNT, RUNNING_SUM, TIMEOUT_SECONDS, f32, occupy_workers, wait_until


def sort_by_start_time(jobs):
    for job in jobs:
        job.result(TIMEOUT_SECONDS)
    return sorted(jobs, key=lambda job: job.timing[1])


@pytest.mark.parametrize("queued", [False, True])
def test_a_deadline_fires_on_time(session, queued):
    lateness = []
    for _ in range(3):
        earlier_jobs = [submit_endless(session, timeout=TIMEOUT_SECONDS)] if queued else []
        job = submit_endless(session, timeout=0.03)
        with pytest.raises(engine.DeadlineExceededError, match=r"'count'.*0\.03 s"):
            job.result(TIMEOUT_SECONDS)
        submitted, _, settled = job.timing
        lateness.append(settled - submitted - 0.03)
        assert all(other.cancel() for other in earlier_jobs)
    assert 0 <= min(lateness) < 0.02
    assert get_graph_stats(session, "count")["expired"] == 3
    assert get_scalar(submit_double(session, timeout=TIMEOUT_SECONDS)) == 2


@pytest.mark.parametrize("timeout", [0, -0.001, -math.inf])
def test_zero_or_negative_timeout_expires_the_job_and_fires_its_callback(session, timeout):
    callback_jobs, inputs = [], {"x": f32(1)}
    job = submit_double(session, 1, callback_jobs.append, timeout=timeout)
    assert isinstance(job.exception(0), engine.DeadlineExceededError)
    for call in (
        lambda: session.run_graph("double", inputs, timeout=timeout),
        lambda: session.submit("double", inputs, timeout=timeout).result(),
        lambda: next(session.map("double", [inputs], timeout=timeout)),
    ):
        with pytest.raises(engine.DeadlineExceededError):
            call()
    session.flush()
    assert callback_jobs == [job]
    assert get_graph_stats(session, "double")["expired"] == 4


@pytest.mark.parametrize("timeout", [math.inf, 1e300])
def test_huge_timeout_never_expires(session, timeout):
    assert submit_double(session, timeout=timeout).result(timeout)["y"] == 2
    assert session.flush_async().result(timeout) is None
    session.close(timeout=timeout)


@pytest.mark.parametrize("timeout", [10**400, math.nan, "1"], ids=["overflow", "nan", "str"])
def test_invalid_timeout_raises_invalid_argument_error(session, timeout):
    inputs = {"x": f32(1)}
    with occupy_workers(session):
        for call in (
            functools.partial(session.run_graph_async, "double", inputs),
            functools.partial(session.run_graph, "double", inputs),
            functools.partial(session.submit, "double", inputs),
            functools.partial(session.map, "double", [inputs]),
            submit_double(session).result,
            session.flush_async().exception,
            session.close,
        ):
            with pytest.raises(engine.InvalidArgumentError, match="timeout"):
                call(timeout=timeout)
    assert not session.closed


def test_priority_is_any_integer(session):
    for priority in math.nan, math.inf, 1.5, "1", None:
        with pytest.raises(engine.InvalidArgumentError, match="priority"):
            submit_double(session, priority=priority)
    with occupy_workers(session):
        priorities = -(10**400), np.int8(1), 10**400
        jobs = [submit_double(session, priority=priority) for priority in priorities]
    assert sort_by_start_time(jobs) == jobs[::-1]


def test_timers_are_freed_with_their_jobs(session):
    tracemalloc.start()
    for _ in range(10):
        list(session.map("double", [{"x": f32(1)}] * 500, timeout=3600))
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*timers.py")])
    tracemalloc.stop()
    assert len(snapshot.traces) < 2500


def test_higher_priority_runs_first_and_equals_keep_their_order(session):
    priorities = [0, 5, -1, 5, 0, 9]
    with occupy_workers(session):
        jobs = [session.run_graph_async("count", {"n": 1}, priority=p) for p in priorities]
    assert [jobs.index(job) for job in sort_by_start_time(jobs)] == [5, 1, 3, 0, 4, 2]


def test_priority_never_reorders_state_and_predecessors_inherit_it(session):
    total = engine.Variable(update="next", initial=np.zeros(1, np.float32))
    session.add_graph("sum", RUNNING_SUM, variables={"total": total})
    with occupy_workers(session):
        other = submit_double(session, priority=5)
        steps = [
            session.run_graph_async("sum", {"x": f32(value)}, priority=priority)
            for value, priority in [(1, 0), (10, -3), (100, 9)]
        ]
    assert [get_scalar(step) for step in steps] == [1, 11, 111]
    assert sort_by_start_time([other, *steps]) == [*steps, other]


def test_a_flood_on_one_graph_does_not_starve_another(session):
    with occupy_workers(session):
        flood = [session.run_graph_async("count", {"n": 5000}) for _ in range(20)]
        light = submit_double(session)
    assert sort_by_start_time([*flood, light]).index(light) <= 1


def test_graphs_are_served_by_cost_and_not_by_count(session):
    session.add_graph("cheap", COUNT)
    with occupy_workers(session):
        expensive = [session.run_graph_async("count", {"n": 30_000}) for _ in range(10)]
        cheap = [session.run_graph_async("cheap", {"n": 1}) for _ in range(10)]
    assert sort_by_start_time([*expensive, *cheap])[-3:] == expensive[-3:]


def test_uncontended_worker_time_is_not_charged_to_a_graph(session):
    session.add_graph("flood", COUNT)
    long_job = submit_endless(session)
    wait_until(lambda: get_graph_stats(session, "count")["running"])
    time.sleep(0.3)
    long_job.cancel()
    wait_until(lambda: get_graph_stats(session, "count")["runs"])
    with occupy_workers(session):
        flood = [session.run_graph_async("flood", {"n": 1000}) for _ in range(20)]
        job = session.run_graph_async("count", {"n": 1})
    assert sort_by_start_time([*flood, job]).index(job) <= 1
