"""``add_graph(replace=True)``: one switch, with the state carried over."""

import threading

import pytest

import engine
from tests.graphs.models import plus
from tests.support import RUNNING_SUM, TIMEOUT_SECONDS, f32, occupy_workers, parse_model, wait_until

TOTAL = {"total": engine.Variable("next", f32(0))}
RUNNING_DIFFERENCE = parse_model("""
    g (float[N] x, float[N] total) => (float[N] y, float[N] next) {
        next = Sub(total, x)  y = Identity(next) }""")


def test_earlier_jobs_finish_on_the_old_version(session):
    session.add_graph("g", plus(1))
    with occupy_workers(session):
        jobs = [session.run_graph_async("g", {"x": f32(0)}) for _ in range(3)]
        jobs.append(session.get_outputs_async("g", ["y"], {"x": f32(0)}))
        session.add_graph("g", plus(2), replace=True)
        jobs += [session.run_graph_async("g", {"x": f32(0)}) for _ in range(3)]
        jobs.append(session.get_outputs_async("g", ["y"], {"x": f32(0)}))
    assert [job.result(TIMEOUT_SECONDS)["y"] for job in jobs] == [1] * 4 + [2] * 4


def test_under_load_and_then_with_a_corrupt_file(session, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(plus(3).SerializeToString()[:-9])
    session.add_graph("g", plus(1))
    stop, jobs = threading.Event(), []

    def submit_load():
        while not stop.is_set():
            jobs.extend(session.run_graph_async("g", {"x": f32(0)}) for _ in range(50))
            jobs[-1].exception(TIMEOUT_SECONDS)

    def wait_for_more_jobs():
        count = len(jobs)
        wait_until(lambda: len(jobs) > count + 100)

    thread = threading.Thread(target=submit_load)
    thread.start()
    try:
        wait_for_more_jobs()
        session.add_graph("g", plus(2), replace=True)
        with pytest.raises(engine.InvalidModelError):
            session.add_graph("g", tmp_path / "bad.onnx", replace=True)
        wait_for_more_jobs()
    finally:
        stop.set()
        thread.join()
    results = [job.result(TIMEOUT_SECONDS)["y"].item() for job in jobs]
    assert results == sorted(results)
    assert set(results) == {1, 2}


def test_replacements_take_effect_in_order(session):
    loads = [session.add_graph_async("g", plus(k), replace=True) for k in range(5)]
    loads[-1].result(TIMEOUT_SECONDS)
    assert session.run_graph("g", {"x": [0]})["y"] == 4


def test_variables_and_streams_carry_over_in_order(session):
    session.add_graph("g", RUNNING_SUM, variables=TOTAL)
    with session.open_stream() as stream, occupy_workers(session):
        owners = [(session, 1), (stream, 10)]
        jobs = [owner.run_graph_async("g", {"x": [x]}) for owner, x in owners * 2]
        session.add_graph("g", RUNNING_DIFFERENCE, variables=TOTAL, replace=True)
        jobs += [owner.run_graph_async("g", {"x": [x]}) for owner, x in owners]
    assert [job.result(TIMEOUT_SECONDS)["y"] for job in jobs] == [1, 10, 2, 20, 1, 10]


def test_an_initializer_variable_follows_the_model_until_it_is_written(session):
    def submit_load(amount):
        session.add_graph("g", plus(amount), variables={"k": engine.Variable()}, replace=True)
        return session.run_graph_async("g", {"x": [0]})

    with occupy_workers(session):
        jobs = [submit_load(1), submit_load(2)]
    assert [job.result(TIMEOUT_SECONDS)["y"] for job in jobs] == [1, 2]
    assert session.get_variable("k") == 2
    session.set_variable("k", 7)
    assert submit_load(3).result(TIMEOUT_SECONDS)["y"] == 7


@pytest.mark.parametrize("in_stream", [False, True])
@pytest.mark.parametrize("declared", ["int64[N]", "float[3]"])
def test_a_version_that_does_not_fit_the_live_state_is_refused(session, in_stream, declared):
    session.add_graph("g", RUNNING_SUM, variables=TOTAL)
    owner = session.open_stream() if in_stream else session
    owner.run_graph("g", {"x": [1]})
    other = parse_model(f"g ({declared} total) => ({declared} next) {{ next = Neg(total) }}")
    variables = {"total": engine.Variable("next", [0, 0, 0])}
    with pytest.raises(engine.InvalidArgumentError, match=r"'total'.*float32 \[1\]"):
        session.add_graph("g", other, variables=variables, replace=True)
    assert owner.run_graph("g", {"x": [1]})["y"] == 2


def test_a_cancelled_replacement_changes_nothing(session):
    session.add_graph("g", plus(1))
    resume_event = threading.Event()
    session._core._loader.submit(["g"], resume_event.wait)
    cancelled = session.add_graph_async("g", plus(2), replace=True).cancel()
    resume_event.set()
    session.build_graph("g")
    assert cancelled
    assert session.run_graph("g", {"x": [0]})["y"] == 1
