"""A second graph updates a variable only if it names the variable explicitly."""

import pytest

import engine
from engine import Variable
from tests.state.graphs import SCALE, add_sum, get_y, submit_sum
from tests.support import RUNNING_SUM, f32, occupy_workers


@pytest.fixture(params=["session", "stream"])
def scope(request, session):
    add_sum(session)
    return session if request.param == "session" else session.open_stream()


def add_named_sum(session, graph_name, variable_name):
    variables = {"total": Variable("next", f32(0), name=variable_name)}
    session.add_graph(graph_name, RUNNING_SUM, variables=variables)


def run_sum(scope, graph_name, value):
    return get_y(scope.run_graph_async(graph_name, {"x": f32(value)}))


def assert_refused(session, cause, **options):
    advice = r"To share.*name='total'.*separate.*name='other_total'"
    with pytest.raises(engine.InvalidArgumentError, match=f"{cause}.*{advice}"):
        add_sum(session, "other", **options)


def test_second_updater_is_refused_and_both_suggestions_work(session, scope):
    assert_refused(session, "graph 'sum' already updates")
    assert_refused(session, "graph 'sum' already updates", replace=True)
    add_named_sum(session, "shared", "total")
    add_named_sum(session, "other", "other_total")
    assert [run_sum(scope, name, 1) for name in ("sum", "shared", "other")] == [1, 2, 1]


def test_op_assignment_counts_as_an_update(session):
    options = {"variables": {"total": Variable(initial=[0])}, "ops": {"load": {"total": "x"}}}
    session.add_graph("loader", RUNNING_SUM, **options)
    assert_refused(session, "graph 'loader' already updates")
    with pytest.raises(engine.InvalidArgumentError, match="graph 'loader' already updates"):
        session.add_graph("second", RUNNING_SUM, **options)
    session.add_graph("unbound", RUNNING_SUM, ops=options["ops"])
    session.run_op("unbound", "load", {"x": [3]})
    assert session.get_variable("total") == 3


def test_readers_need_no_name_but_cannot_be_replaced_by_updaters(session):
    readonly = {"total": Variable(initial=[0])}
    session.add_graph("other", RUNNING_SUM, variables=readonly)
    add_sum(session)
    assert_refused(session, "graph 'sum' already updates", replace=True)
    submit_sum(session, 5)
    session.remove_graph("sum")
    session.add_graph("late", RUNNING_SUM, variables=readonly)
    assert [run_sum(session, name, 1) for name in ("other", "late")] == [6, 6]


def test_first_updater_can_be_replaced_and_added_again_while_shared(session, scope):
    add_named_sum(session, "shared", "total")
    submit_sum(scope, 1)
    add_sum(session, replace=True)
    session.remove_graph("sum")
    session.remove_graph("shared")
    add_sum(session)
    assert get_y(submit_sum(scope, 1)) == 2


@pytest.mark.parametrize("removal", ["remove_graph", "replace"])
def test_state_of_a_removed_graph_is_protected_until_deleted(session, scope, removal):
    submit_sum(scope, 5).result()
    if removal == "replace":
        session.add_graph("sum", SCALE, replace=True)
    else:
        session.remove_graph("sum")
    assert_refused(session, "removed or replaced graph 'sum'")
    scope.delete_variable("total")
    add_sum(session, "other")
    assert run_sum(scope, "other", 1) == 1


def test_explicit_name_takes_over_the_state_of_a_removed_graph(session, scope):
    submit_sum(scope, 5)
    session.remove_graph("sum")
    add_named_sum(session, "other", "total")
    assert run_sum(scope, "other", 1) == 6


@pytest.mark.parametrize("cancel", [False, True])
def test_pending_jobs_of_a_removed_graph_protect_its_variable(session, scope, cancel):
    with occupy_workers(session):
        job = submit_sum(scope, 5)
        removal = session.remove_graph_async("sum")
        assert_refused(session, "removed or replaced graph 'sum'")
        if cancel:
            job.cancel()
    removal.result()
    if cancel:
        add_sum(session, "other")
    else:
        assert get_y(job) == 5
        assert_refused(session, "removed or replaced graph 'sum'")


def test_variable_is_released_with_the_last_stream_that_holds_it(session):
    add_sum(session)
    streams = [session.open_stream() for _ in range(2)]
    for stream in streams:
        submit_sum(stream, 5)
    session.remove_graph("sum")
    for stream in streams:
        assert_refused(session, "removed or replaced graph 'sum'")
        stream.close()
    session.set_variable("total", f32(2))
    add_sum(session, "other")
    assert run_sum(session, "other", 1) == 3
