"""Variables of a session: declaring, reading and writing them, and the order of jobs on them."""

import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import engine
from engine import Variable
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
    DOUBLE,
    LOOKUP,
    RUNNING_SUM,
    TIMEOUT_SECONDS,
    Pause,
    f32,
    occupy_workers,
    parse_model,
)


def test_update_is_committed_and_omitted_from_the_result(session):
    add_sum(session)
    assert list(submit_sum(session, 1).result()) == ["y"]
    assert submit_sum(session, 2, outputs=["next"]).result() == {"next": 3}
    assert submit_sum(session, 4, outputs=[]).result() == {}
    assert submit_sum(session, 8, outputs=["total"]).result() == {"total": 7}
    assert session.get_all_variables() == {"total": engine.TensorSpec("total", np.float32, (1,))}
    assert read_variables(session) == {"total": 15}


def test_initializer_can_be_bound_as_a_variable(session):
    session.add_graph("lookup", LOOKUP, variables={"table": Variable()})
    assert read_variables(session) == {"table": [10, 11, 12, 13]}
    session.set_variable("table", [1, 2, 3, 4])
    assert session.run_graph("lookup", {"index": [2]}) == {"y": 3}


def test_initial_never_overwrites_a_value(session):
    session.set_variable("total", f32(5))
    add_sum(session)
    assert get_y(submit_sum(session, 1)) == 6
    add_sum(session, replace=True)
    session.remove_graph("sum")
    add_sum(session)
    assert get_y(submit_sum(session, 1)) == 7


def test_missing_value_error_suggests_set_variable(session):
    session.add_graph("sum", RUNNING_SUM, variables={"total": Variable("next")})
    with pytest.raises(engine.NotFoundError, match=r"'total' has no value.*set_variable$"):
        submit_sum(session, 1).result()
    session.set_variable("total", [1])
    assert get_y(submit_sum(session, 1)) == 2
    with pytest.raises(engine.NotFoundError, match="set_variable on the stream"):
        submit_sum(session.open_stream(), 1).result()


def test_invalid_names_and_values_are_refused(session):
    add_sum(session)
    for scope in session, session.open_stream():
        with pytest.raises(engine.NotFoundError, match="no variable 'totl'; known: 'total'"):
            scope.get_variable("totl")
        for name in 1, ["total"], None:
            with pytest.raises(engine.InvalidArgumentError, match="must be text"):
                scope.set_variable(name, 1)
            with pytest.raises(engine.InvalidArgumentError, match="must be text"):
                scope.get_variable(name)
        for value in np.zeros((1, 1)), "text", None, [object()]:
            with pytest.raises(engine.InvalidArgumentError, match="variable 'total' must be float"):
                scope.set_variable("total", value)
        with pytest.raises(engine.InvalidArgumentError, match="bound to a variable"):
            scope.run_graph("sum", {"x": f32(1), "total": f32(1)})
        assert read_variables(scope) == {"total": 0}


@pytest.mark.parametrize(
    ("text", "initial"),
    [("int64[N]", [0]), ("float[N, 2]", [[0, 0]]), ("float[N]", [1]), ("float[N]", [0, 0])],
)
def test_conflicting_declaration_is_refused_and_another_name_works(session, text, initial):
    add_sum(session)
    other = parse_model(f"other ({text} total) => ({text} y) {{ y = Add(total, total) }}")
    with pytest.raises(engine.InvalidArgumentError, match=r"'total'.*graph 'sum'.*name="):
        session.add_graph("other", other, variables={"total": Variable("y", initial)})
    session.add_graph("other", other, variables={"total": Variable("y", initial, name="separate")})
    session.run_graph("other", {})
    assert session.get_variable("separate").tolist() == (2 * np.array(initial)).tolist()
    assert session.get_variable("total") == 0


def test_jobs_of_several_graphs_commit_in_submission_order(session):
    add_sum(session)
    session.add_graph("twice", DOUBLE, variables={"x": Variable("y", name="total")})
    session.add_graph("scale", SCALE, variables={"w": Variable(name="total")})
    total, reads = 0, []
    for step in range(300):
        submit_sum(session, 1, priority=step % 7)
        session.run_graph_async("twice", {})
        total = (total + 1) * 2
        reads.append((total, session.run_graph_async("scale", {"x": [[1]]}, priority=step % 3)))
        if step % 9 == 0:
            session.set_variable_async("total", [total := step])
    assert [get_y(job) for _, job in reads] == [total for total, _ in reads]


def test_threads_lose_no_update(session):
    add_sum(session)
    threads = [
        threading.Thread(target=lambda: [submit_sum(session, 1) for _ in range(500)])
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert session.get_variable("total") == 2000


def test_job_commits_all_or_nothing(session):
    add_pair(session)
    jobs = [submit_pair(session, index) for index in (0, 9, 2)]
    assert isinstance(jobs[1].exception(), engine.ExecutionError)
    assert read_variables(session) == {"a": 2, "b": 4}


def test_job_cancelled_while_it_runs_commits_nothing(session):
    add_sum(session)
    with Pause(session, "sum") as pause:
        first, second = submit_sum(session, 1), submit_sum(session, 10)
        assert pause.reached.wait(TIMEOUT_SECONDS)
        assert first.cancel()
    assert get_y(second) == 10
    assert read_variables(session) == {"total": 10}


def test_update_with_incompatible_shape_fails(session):
    model = parse_model("g (float[1] v) => (float[2] w) { w = Concat<axis = 0>(v, v) }")
    session.add_graph("grow", model, variables={"v": Variable("w", f32(1))})
    with pytest.raises(engine.ExecutionError, match=r"'v' must be float32 \[1\].*got float32 \[2"):
        session.run_graph("grow", {})
    assert read_variables(session) == {"v": 1}


@pytest.mark.parametrize("size", [1, 20_000])
def test_readers_are_batched_only_if_they_read_the_same_value(one_worker, size):
    text = f"s (float[N, 1] x, float[{size}] w) => (float[N, 1] y)"
    text += "{ m = ReduceMax(w)  y = Mul(x, m) }"
    one_worker.add_graph("scale", parse_model(text), variables={"w": Variable()})
    for _ in range(3):  # the first batches are verified against unbatched runs
        with occupy_workers(one_worker):
            jobs = []
            for w in 2, 3:
                one_worker.set_variable("w", np.full(size, w))
                jobs += [one_worker.run_graph_async("scale", {"x": [[x]]}) for x in range(8)]
        assert [get_y(job) for job in jobs] == [w * x for w in (2, 3) for x in range(8)]
    assert 1 < max(one_worker.stats()["graphs"]["scale"]["batch_sizes"]) <= 8


def test_pending_reader_delays_no_writer(session):
    session.add_graph("scale", SCALE, variables={"w": Variable(initial=[2])})
    with Pause(session, "scale") as pause:
        reader = session.run_graph_async("scale", {"x": [[1]]})
        assert pause.reached.wait(TIMEOUT_SECONDS)
        session.set_variable_async("w", [5]).result(TIMEOUT_SECONDS)
    assert get_y(reader) == 2


def test_predecessors_inherit_priority(one_worker):
    add_sum(one_worker)
    one_worker.add_graph("double", DOUBLE)
    stream = one_worker.open_stream()
    for scope in one_worker, stream:
        with occupy_workers(one_worker):
            medium_priority_job = one_worker.run_graph_async("double", {"x": f32(1)}, priority=5)
            jobs = [
                submit_sum(scope, 1, priority=-1),
                submit_sum(scope, 10),
                submit_sum(scope, 100, priority=9),
            ]
        assert [get_y(job) for job in jobs] == [1, 11, 111]
        medium_priority_job.result()
        assert jobs[-1].timing[2] <= medium_priority_job.timing[1]


def test_byte_limit_covers_the_session_and_its_streams(make_session):
    session = make_session(max_variable_bytes=40)
    add_append(session)
    stream = session.open_stream()
    session.run_graph("append", {"x": np.ones(4)})
    stream.run_graph("append", {"x": np.ones(6)})
    for scope in session, stream:
        for call in (
            lambda s: s.run_graph("append", {"x": f32(1)}),
            lambda s: s.set_variable("new", f32(1)),
            lambda s: s.restore_state({"seen": np.ones(7, np.float32)}),
        ):
            with pytest.raises(engine.VariableLimitError, match="max_variable_bytes is 40"):
                call(scope)
    assert (read_variables(session), read_variables(stream)) == (
        {"seen": [1] * 4},
        {"seen": [1] * 6},
    )
    stream.close()
    assert session.run_graph("append", {"x": np.ones(6)})["y"].shape == (10,)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
@pytest.mark.parametrize(
    ("element_count", "max_bytes", "message"),
    [(2**28, 1000, "max_variable_bytes is 1,000"), (2**59, None, "memory are available")],
)
def test_huge_broadcast_array_is_refused_before_it_is_copied(
    make_session, dtype, element_count, max_bytes, message
):
    add_sum(session := make_session(max_variable_bytes=max_bytes))
    value = np.broadcast_to(dtype(1), element_count)
    tracemalloc.start()
    try:
        for scope, name in (session, "total"), (session, "new"), (session.open_stream(), "total"):
            with pytest.raises(engine.VariableLimitError, match=f"{name!r}.*{message}"):
                scope.set_variable(name, value)
            with pytest.raises(engine.VariableLimitError, match=f"{name!r}.*{message}"):
                scope.restore_state({name: value})
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    session.set_variable("total", value[:3])
    assert read_variables(session) == {"total": [1, 1, 1]}


@pytest.mark.parametrize("size", [4, 20_000, 2_000_000])
@pytest.mark.parametrize("update", ["x", "same"])
def test_user_arrays_share_no_memory_with_variables(session, size, update):
    model = parse_model("""
        keep (float[N] x, float[M] v) => (float[M] old, float[N] same) {
            old = Identity(v)
            same = Identity(x)
        }""")
    initial, x = np.ones(size, np.float32), np.full(size, 2, np.float32)
    session.add_graph("keep", model, variables={"v": Variable(update, initial)})
    initial[:] = 0
    for array in session.get_variable("v"), *session.get_outputs("keep", ["v", "old"]).values():
        array[:] = 0
    assert (session.get_variable("v") == 1).all()
    session.run_graph("keep", {"x": x}, copy=False)
    x[:] = 3
    assert (session.get_variable("v") == 2).all()
    session.run_graph("keep", {"x": x}, outputs=[update])[update][:] = 0
    assert (session.get_variable("v") == 3).all()


@pytest.mark.parametrize(
    ("onnx_type", "dtype", "values"),
    [
        ("string", object, ["é\0", ""]),
        ("bfloat16", ml_dtypes.bfloat16, [1.5, -2]),
        ("bool", bool, [True, False]),
    ],
)
def test_variables_of_unusual_dtypes_round_trip(session, onnx_type, dtype, values):
    text = f"g ({onnx_type}[N] x, {onnx_type}[M] v) => ({onnx_type}[K] w)"
    graph = parse_model(text + "{ w = Concat<axis = 0>(v, x) }")
    session.add_graph("g", graph, variables={"v": Variable("w", np.array([], dtype))})
    for scope in session, session.open_stream():
        for _ in range(2):
            scope.run_graph("g", {"x": np.array(values, dtype)})
        assert scope.get_variable("v").tolist() == values * 2
