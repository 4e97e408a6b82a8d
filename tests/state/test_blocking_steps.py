"""Blocking stream steps, which the caller may execute, have the guarantees of queued steps."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import engine
from tests.state.graphs import add_append, add_pair, add_sum, get_y, read_variables, submit_sum
from tests.support import TIMEOUT_SECONDS, Pause, f32, wait_until


def run_step(stream, x):
    return stream.run_graph("sum", {"x": f32(x)})["y"].item()


@pytest.fixture
def stream(session):
    add_sum(session)
    return session.open_stream()


def test_blocking_and_queued_steps_commit_in_order_and_are_counted(session, stream):
    other_stream = session.open_stream()
    steps = [(stream, 1), (other_stream, 10)] * 2
    assert [run_step(*step) for step in steps] == [1, 10, 2, 20]
    jobs = [submit_sum(stream, 1) for _ in range(50)]
    assert run_step(stream, 1) == 53
    assert get_y(jobs[-1]) == 52
    assert session.stats()["graphs"]["sum"]["succeeded"] == 55
    assert (stream.get_variable("total"), session.get_variable("total")) == (53, 0)


def test_result_shares_no_memory_with_the_variable(stream):
    result = stream.run_graph("sum", {"x": f32(3)})
    assert list(result) == ["y"]
    result["y"][:] = -1
    assert run_step(stream, 1) == 4


def test_set_variable_waits_for_a_running_step(session, stream):
    with ThreadPoolExecutor(1) as pool, Pause(session, "sum") as pause:
        step = pool.submit(run_step, stream, 1)
        assert pause.reached.wait(TIMEOUT_SECONDS)
        write_job = stream.set_variable_async("total", f32(100))
        assert not write_job.done()
    assert (step.result(), stream.get_variable("total")) == (1, 100)


@pytest.mark.parametrize("drain", [True, False])
def test_close_drains_or_cancels_a_running_step(session, stream, drain):
    with ThreadPoolExecutor(1) as pool, Pause(session, "sum") as pause:
        step = pool.submit(run_step, stream, 1)
        assert pause.reached.wait(TIMEOUT_SECONDS)
        stream.close(drain)
    if drain:
        assert step.result() == 1
    else:
        assert isinstance(step.exception(), engine.JobCancelledError)
    wait_until(lambda: session.stats()["streams"] == 0)
    assert session.stats()["variable_bytes"] == 4


def test_threads_that_share_a_stream_lose_no_step(stream):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: run_step(stream, 1), range(2000))) == [*range(1, 2001)]


def test_failed_step_commits_nothing(session):
    add_pair(session)
    stream = session.open_stream()
    stream.run_graph("pair", {"index": [1]})
    with pytest.raises(engine.ExecutionError):
        stream.run_graph("pair", {"index": [7]})
    stream.run_graph("pair", {"index": [1]})
    assert read_variables(stream) == {"a": 2, "b": 4}


def test_growing_variable_is_limited_by_max_variable_bytes(make_session):
    add_append(session := make_session(max_variable_bytes=100))
    for _ in range(3):
        with session.open_stream() as stream:
            for step in range(1, 26):
                assert stream.run_graph("append", {"x": f32(1)})["y"].tolist() == [1] * step
            with pytest.raises(engine.VariableLimitError):
                stream.run_graph("append", {"x": f32(1)})
