"""Freeing variables with ``delete_variable``, ``remove_graph`` and ``replace=True``."""

import gc
import os
import sys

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
from tests.support import DOUBLE, RUNNING_SUM, f32, occupy_workers

CYCLE_COUNT = int(os.environ.get("ENGINE_TEST_CYCLES", 300))


def get_variable_bytes(session):
    return session.stats()["variable_bytes"]


@pytest.fixture(params=["session", "stream"])
def scope(request, session):
    return session if request.param == "session" else session.open_stream()


def test_unbound_variable_is_freed_and_can_change_type(session, scope):
    empty_checkpoint = scope.save_state()
    scope.set_variable_async("cache", np.ones(1000))
    before = scope.get_variable_async("cache")
    scope.delete_variable_async("cache")
    assert scope.save_state() == empty_checkpoint
    assert (before.result().size, get_variable_bytes(session)) == (1000, 0)
    for call in scope.get_variable, scope.delete_variable:
        with pytest.raises(engine.NotFoundError, match="no variable 'cache'"):
            call("cache")
    with pytest.raises(engine.InvalidArgumentError, match="must be text"):
        scope.delete_variable(["cache"])
    scope.set_variable("cache", np.array(["text"], object))
    assert read_variables(scope) == {"cache": "text"}


def test_bound_variable_falls_back_to_initial(session, scope):
    add_append(session)
    scope.delete_variable("seen")
    scope.run_graph("append", {"x": np.ones(100)})
    scope.delete_variable("seen")
    assert (read_variables(scope), get_variable_bytes(session)) == ({"seen": []}, 0)
    assert scope.run_graph("append", {"x": [2]})["y"].tolist() == [2]


def test_deletion_affects_only_its_own_scope(session):
    session.add_graph("scale", SCALE, variables={"w": Variable(initial=[2])})
    first, second = session.open_stream(), session.open_stream()
    for scope, value in (session, 3), (first, 4), (second, 5):
        scope.set_variable("w", [value])
    first.delete_variable("w")
    assert [read_variables(scope)["w"] for scope in (session, first, second)] == [3, 3, 5]
    session.delete_variable("w")
    assert [read_variables(scope)["w"] for scope in (session, first, second)] == [2, 2, 5]


def test_deletion_follows_a_pending_restore_and_can_be_cancelled(session, scope):
    add_sum(session)
    with occupy_workers(session):
        submit_sum(scope, 1)
        scope.restore_state_async({"total": f32(5), "new": f32(7)})
        scope.delete_variable_async("new")
        assert scope.delete_variable_async("total").cancel()
    assert read_variables(scope) == {"total": 5}


def test_deletion_respects_max_variable_bytes(make_session):
    session = make_session(max_variable_bytes=40)
    session.add_graph("double", DOUBLE, variables={"x": Variable(initial=np.ones(10))})
    session.set_variable("x", [2])
    session.set_variable("other", f32(3))
    with pytest.raises(engine.VariableLimitError):
        session.delete_variable("x")
    assert read_variables(session) == {"x": 2, "other": 3}


@pytest.mark.parametrize("removal", ["remove_graph", "replace"])
def test_only_unwritten_unbound_variables_are_freed(session, removal):
    def remove_bindings(graph_name):
        if removal == "replace":
            session.add_graph(graph_name, DOUBLE, replace=True)
        else:
            session.remove_graph(graph_name)

    add_pair(session)
    session.add_graph("scale", SCALE, variables={"w": Variable(name="b")})
    session.run_op("pair", "count")
    remove_bindings("pair")
    assert (read_variables(session), get_variable_bytes(session)) == ({"a": 1, "b": 0}, 8)
    remove_bindings("scale")
    assert engine.read_checkpoint(session.save_state()).variables == {"a": 1}
    session.delete_variable("a")
    assert (read_variables(session), get_variable_bytes(session)) == ({}, 0)


def test_pending_jobs_keep_the_initial_values_of_a_removed_graph(session, scope):
    add_pair(session)
    with occupy_workers(session):
        fetch = scope.get_outputs_async("pair", ["a2"])
        job, read = submit_pair(scope, 1), scope.get_variable_async("b")
        save = scope.save_state_async(op=engine.CheckpointOp("pair", before_save="count"))
        session.remove_graph_async("pair")
    assert (fetch.result(), get_y(job), read.result()) == ({"a2": 1}, 2, 2)
    assert engine.read_checkpoint(save.result()).variables == {"a": 2, "b": 2}
    assert get_variable_bytes(session) == 8


def cycle_graph(session, name):
    session.add_graph(name, RUNNING_SUM, variables={"total": Variable("next", [0], name=name)})
    with session.open_stream() as stream:
        stream.run_graph(name, {"x": [1]})
        session.remove_graph(name)


def cycle_shared_graph(session, name):
    session.add_graph(name, RUNNING_SUM, variables={"total": Variable("next", name="total")})
    session.remove_graph(name)


def cycle_variable(session, name):
    session.set_variable(name, f32(1))
    session.delete_variable(name)


@pytest.mark.parametrize("run_cycle", [cycle_graph, cycle_shared_graph, cycle_variable])
def test_cycles_leave_no_objects_behind(session, run_cycle):
    def count_blocks_after_cycles(indices):
        for index in indices:
            run_cycle(session, f"tenant{index}")
        session.flush()
        gc.collect()
        return sys.getallocatedblocks()

    add_sum(session)
    checkpoint = session.save_state()
    block_count = count_blocks_after_cycles(range(100))
    growth = count_blocks_after_cycles(range(100, 100 + CYCLE_COUNT)) - block_count
    assert growth < CYCLE_COUNT / 2
    assert (get_variable_bytes(session), session.save_state()) == (4, checkpoint)
