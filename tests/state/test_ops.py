"""Ops and fetches, which run a subgraph."""

import numpy as np
import onnx
import pytest

import engine
from engine import Variable
from tests import zoo
from tests.state.graphs import PAIR, add_pair, count_ort_sessions, read_variables, submit_pair
from tests.support import f32, make_reference_runner, occupy_workers, parse_model, wait_until


@pytest.fixture(params=["session", "stream"])
def scope(request, session):
    add_pair(session)
    yield session if request.param == "session" else session.open_stream()
    if request.param == "stream":
        assert read_variables(session) == {"a": 0, "b": 0}


def test_ops_need_only_their_own_inputs_and_follow_submission_order(session, scope):
    with occupy_workers(session):
        submit_pair(scope, 2)
        scope.run_op_async("pair", "reset")
        scope.run_op_async("pair", "count", {"index": [9]})  # the Gather would fail, if it ran
        scope.run_op_async("pair", "pick", {"index": [1]})
        job = scope.run_op_async("pair", "swap")
    assert job.result() == {}
    assert read_variables(scope) == {"a": 2, "b": 1}
    with pytest.raises(engine.InvalidArgumentError, match="missing input 'index'"):
        scope.run_op("pair", "pick")


def test_empty_op_or_fetch_does_nothing(scope):
    assert scope.run_op("pair", "") == {}
    assert scope.get_outputs("pair", []) == {}
    assert read_variables(scope) == {"a": 0, "b": 0}


def test_get_outputs_returns_any_tensor_and_commits_nothing(scope):
    submit_pair(scope, 2)
    assert scope.get_outputs("pair", ["a2", "a", "one"]) == {"a2": 2, "a": 1, "one": 1}
    fetched = scope.get_outputs("pair", ["picked", "y", "index"], {"index": [1]})
    assert fetched == {"picked": 2, "y": 5, "index": 1}
    assert read_variables(scope) == {"a": 1, "b": 3}


def test_outputs_selects_an_intermediate_tensor_and_still_commits(scope):
    assert submit_pair(scope, 1, outputs=["picked"]).result() == {"picked": 2}
    assert read_variables(scope) == {"a": 1, "b": 2}


def test_unknown_names_are_refused_with_the_known_ones(session):
    add_pair(session)
    with pytest.raises(engine.NotFoundError, match="no op 'rest'; known: 'reset'"):
        session.run_op("pair", "rest")
    with pytest.raises(engine.NotFoundError, match="no tensor 'piked'; closest: 'picked'"):
        session.get_outputs("pair", ["piked"])
    for ops in {"op": {"c": "one"}}, {"op": {"a": "two"}}:
        with pytest.raises(engine.InvalidArgumentError, match=r"no (variable 'c'|tensor 'two')"):
            session.add_graph("other", PAIR, variables={"a": Variable()}, ops=ops)


def test_op_of_the_wrong_type_changes_nothing(session):
    variables = {"a": Variable(initial=[5]), "b": Variable(initial=[5])}
    with pytest.raises(engine.EngineError, match=r"'b'.*float32"):  # noqa: PT012
        session.add_graph("g", PAIR, variables=variables, ops={"op": {"a": "one", "b": "index"}})
        session.run_op("g", "op", {"index": [0]})
    assert all(value == 5 for value in read_variables(session).values())


def test_fetch_from_a_real_model_equals_onnxruntime(session):
    proto, inputs = onnx.load(zoo.tiny_mlp()), {"x": np.ones((3, 32), np.float32)}
    session.add_graph("mlp", proto)
    proto.graph.output.add(name="hidden0")
    np.testing.assert_array_equal(
        session.get_outputs("mlp", ["hidden0"], inputs)["hidden0"],
        make_reference_runner(proto)(inputs)["hidden0"],
    )


def test_subgraph_cache_is_bounded_and_eviction_fails_no_pending_job(session):
    initial_count = count_ort_sessions()
    nodes = " ".join(f"t{i + 1} = Add(t{i}, t0)" for i in range(60))
    session.add_graph("chain", parse_model(f"chain (float[1] t0) => (float[1] t60) {{ {nodes} }}"))
    with occupy_workers(session):
        jobs = [session.get_outputs_async("chain", [f"t{i}"], {"t0": f32(1)}) for i in range(60)]
    assert [job.result()[f"t{i}"] for i, job in enumerate(jobs)] == list(range(1, 61))
    wait_until(lambda: count_ort_sessions() < initial_count + 40)
