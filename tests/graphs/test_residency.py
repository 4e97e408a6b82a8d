"""Lazy loading, ``idle_timeout``, ``max_model_bytes``, concurrent loads and health."""

import contextlib
import gc
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import engine
from engine.model import compiled
from tests.graphs.models import layers, plus, run_in_subprocess
from tests.support import (
    COUNT,
    DOUBLE,
    ENDLESS,
    RUNNING_SUM,
    TIMEOUT_SECONDS,
    make_reference_runner,
    occupy_workers,
    parse_model,
    wait_until,
)

WIDTH = 128
INPUTS = {"x": np.linspace(0, 1, WIDTH, dtype=np.float32)[None]}
SEEDED = parse_model("g () => (float[2] y) { y = RandomUniform<shape = [2], seed = 1.0>() }")
TOTAL = {"total": engine.Variable("next", [0.0])}


@pytest.fixture(scope="module")
def model_bytes():
    with engine.Session() as session:
        session.add_graph("g", layers(WIDTH))
        return session.list_graphs()["g"].resident_bytes


@pytest.fixture
def intercept_loads(monkeypatch):
    """A context in which ``function()`` precedes the creation of each session of a graph."""
    functions, create_session = [], compiled.CompiledModel.create_session

    def call_and_create(*arguments, **options):
        for function in list(functions):
            function()
        return create_session(*arguments, **options)

    @contextlib.contextmanager
    def intercept(function):
        functions.append(function)
        try:
            yield
        finally:
            functions.remove(function)

    monkeypatch.setattr(compiled.CompiledModel, "create_session", call_and_create)
    return intercept


@pytest.fixture
def pause_load(intercept_loads):
    """A context that blocks the next load, and gives an event that is set when one is blocked."""

    @contextlib.contextmanager
    def pause():
        reached, resume = threading.Event(), threading.Event()

        def block_once():
            if not reached.is_set():
                reached.set()
                assert resume.wait(TIMEOUT_SECONDS)

        with intercept_loads(block_once):
            try:
                yield reached
            finally:
                resume.set()

    return pause


@pytest.fixture(params=["lazy", "evicted"])
def add_unloaded(request, session):
    def add(name, model, **options):
        if request.param == "lazy":
            session.add_graph(name, model, lazy=True, **options)
        else:
            session.add_graph(name, model, idle_timeout=0, **options)
            wait_until_unloaded(session, name)
        assert session.list_graphs()[name] == engine.GraphStatus("unloaded", None, 0)

    return add


def wait_until_unloaded(session, name):
    wait_until(lambda: session.list_graphs()[name].state == "unloaded")


def list_ready_names(session):
    return {name for name, status in session.list_graphs().items() if status.state == "ready"}


def assert_exact(result, model):
    np.testing.assert_array_equal(result["y"], make_reference_runner(model)(INPUTS)["y"])


def test_lazy_graph_validates_inputs_before_it_is_loaded(session, pause_load):
    model = layers(WIDTH)
    with pause_load() as reached:
        session.add_graph("g", model, lazy=True)
        assert session.describe("g").inputs["x"].shape == ("N", WIDTH)
        assert not reached.is_set()
        with pytest.raises(engine.InvalidArgumentError, match="'x'"):
            session.run_graph_async("g", {"x": np.ones((1, 3))})
        jobs = [session.run_graph_async("g", INPUTS) for _ in range(20)]
    for job in jobs:
        assert_exact(job.result(), model)
    assert session.list_graphs()["g"].state == "ready"
    assert session.describe("g").batching.enabled


def test_jobs_wait_for_a_load_under_their_deadlines(session, add_unloaded, pause_load):
    add_unloaded("g", plus(1))
    with pause_load() as reached:
        waiting, cancelled = (session.run_graph_async("g", {"x": [1]}) for _ in range(2))
        assert reached.wait(TIMEOUT_SECONDS)
        assert session.list_graphs()["g"].state == "loading"
        assert session.get_health().ready
        assert cancelled.cancel()
        with pytest.raises(engine.DeadlineExceededError):
            session.run_graph("g", {"x": [1]}, timeout=0.01)
    assert waiting.result()["y"] == 2


def test_state_and_ops_work_on_an_unloaded_graph(session, add_unloaded):
    add_unloaded("g", RUNNING_SUM, variables=TOTAL, ops={"step": {"total": "next"}})
    session.set_variable("total", [10.0])
    stream = session.open_stream()
    steps = [stream.run_graph_async("g", {"x": [1]}) for _ in range(3)]
    session.run_op_async("g", "step", {"x": [5]})
    checkpoint = session.save_state_async()
    job = session.run_graph_async("g", {"x": [2]})
    assert [step.result()["y"] for step in steps] == [1, 2, 3]
    assert job.result()["y"] == 17
    session.restore_state(checkpoint.result())
    assert session.get_variable("total") == 15


def test_inner_tensors_of_an_unloaded_graph_can_be_fetched(session, add_unloaded):
    add_unloaded("g", layers(WIDTH, depth=2))
    actual = session.get_outputs("g", ["h1"], INPUTS)["h1"]
    assert_exact({"y": actual}, layers(WIDTH))


@pytest.mark.parametrize("call", ["close", "remove_graph", "replace"])
def test_accepted_jobs_finish_on_the_version_that_accepted_them(session, add_unloaded, call):
    add_unloaded("g", plus(1))
    with occupy_workers(session):
        jobs = [session.run_graph_async("g", {"x": [1]}) for _ in range(3)]
        if call == "replace":
            session.add_graph("g", plus(2), replace=True, lazy=True)
        elif call == "remove_graph":
            session.remove_graph_async("g")
    if call == "close":
        session.close()
    assert [job.result(TIMEOUT_SECONDS)["y"] for job in jobs] == [2] * 3
    if call == "replace":
        assert session.run_graph("g", {"x": [1]})["y"] == 3


def test_build_graph_loads_the_graph(session, add_unloaded, intercept_loads):
    add_unloaded("g", plus(1))
    loaded = threading.Event()
    with intercept_loads(loaded.set):
        session.build_graph("g")
    assert loaded.is_set()
    assert session.run_graph("g", {"x": [1]})["y"] == 2


def test_failed_load_fails_the_waiting_jobs_and_is_retried(session, add_unloaded, intercept_loads):
    def raise_error():
        raise MemoryError("no memory for the test")

    add_unloaded("g", plus(1))
    with intercept_loads(raise_error), pytest.raises(engine.ExecutionError, match="no memory for"):
        session.run_graph("g", {"x": [1]})
    status, health = session.list_graphs()["g"], session.get_health()
    assert status.state == "failed"
    assert health == engine.Health(True, False, (status.error,))
    assert session.run_graph("g", {"x": [1]})["y"] == 2
    assert session.get_health() == engine.Health(True, True)


def test_source_that_changed_before_the_first_load_fails_jobs(session, tmp_path):
    onnx.save(plus(1), path := tmp_path / "model.onnx")
    session.add_graph("g", path, lazy=True)
    onnx.save(plus(1000), tmp_path / "new.onnx")
    (tmp_path / "new.onnx").replace(path)
    with pytest.raises(engine.InvalidModelError, match="changed between add_graph and the first"):
        session.run_graph("g", {"x": [1]})
    assert session.needs_rebuild("g")
    session.build_graph("g")
    assert session.run_graph("g", {"x": [1]})["y"] == 1001


def test_evicted_graph_does_not_depend_on_its_source(session, tmp_path):
    onnx.save(model := layers(WIDTH), path := tmp_path / "model.onnx")
    session.add_graph("g", path, idle_timeout=0.01)
    path.unlink()
    for _ in range(2):
        wait_until_unloaded(session, "g")
        assert_exact(session.run_graph("g", INPUTS), model)


def test_lazy_graph_that_binds_an_initializer_is_compiled_and_unloaded(session):
    session.add_graph("g", model := layers(WIDTH), lazy=True, variables={"w0": engine.Variable()})
    assert session.list_graphs()["g"].state == "unloaded"
    assert session.get_variable("w0").shape == (WIDTH, WIDTH)
    expected = make_reference_runner(model)(INPUTS)["y"]
    np.testing.assert_allclose(session.run_graph("g", INPUTS)["y"], expected, rtol=1e-5)


def test_least_recently_used_graph_is_evicted(make_session, model_bytes):
    session = make_session(max_model_bytes=int(2.5 * model_bytes))
    for name in "abc":
        session.add_graph(name, layers(WIDTH), lazy=True)
    for name in "abac":
        session.run_graph(name, INPUTS)
    assert list_ready_names(session) == {"a", "c"}


def test_queued_jobs_of_many_graphs_load_each_once(make_session, model_bytes, intercept_loads):
    session = make_session(workers=1, max_model_bytes=int(2.5 * model_bytes), threads=1)
    models = {f"g{seed}": layers(WIDTH, seed=seed) for seed in range(8)}
    for name, model in models.items():
        session.add_graph(name, model)
    wait_until(lambda: len(list_ready_names(session)) == 2)
    resident_counts = []
    with intercept_loads(lambda: resident_counts.append(len(list_ready_names(session)))):
        with occupy_workers(session):
            jobs = [session.run_graph_async(name, INPUTS) for _ in range(50) for name in models]
            resident_counts.clear()
        session.flush()
    for job in jobs[-len(models) :]:
        assert_exact(job.result(), models[job.graph])
    assert all(job.exception() is None for job in jobs)
    assert 6 <= len(resident_counts) <= 2 * len(models)
    assert max(resident_counts) <= 2


def test_busy_graph_does_not_starve_another(make_session):
    session = make_session(max_model_bytes=1)
    session.add_graph("busy", COUNT)
    session.add_graph("other", plus(1), lazy=True)
    stop = threading.Event()

    def flood():
        inputs = ({"n": 200} for _ in iter(stop.is_set, True))
        return {float(result["y"]) for result in session.map("busy", inputs)}

    with ThreadPoolExecutor() as executor:
        results = executor.submit(flood)
        try:
            wait_until(lambda: session.stats()["graphs"]["busy"]["succeeded"])
            assert session.run_graph("other", {"x": [1]}, timeout=TIMEOUT_SECONDS)["y"] == 2
        finally:
            stop.set()
    assert results.result() == {200}


def test_running_graph_is_not_evicted(make_session):
    session = make_session(workers=2, max_model_bytes=1)
    session.add_graph("running", COUNT)
    session.add_graph("other", plus(1), lazy=True)
    endless = session.run_graph_async("running", {"n": ENDLESS})
    wait_until(lambda: session.stats()["graphs"]["running"]["running"])
    waiting = session.run_graph_async("other", {"x": [1]})
    with pytest.raises(engine.DeadlineExceededError):
        session.run_graph("other", {"x": [1]}, timeout=0.3)
    assert list_ready_names(session) == {"running"}
    assert endless.cancel()
    assert waiting.result(TIMEOUT_SECONDS)["y"] == 2


def test_close_cancels_the_loads_that_wait_for_the_budget(make_session):
    session = make_session(workers=2, max_model_bytes=1)
    session.add_graph("running", COUNT)
    session.add_graph("other", plus(1), lazy=True)
    session.run_graph_async("running", {"n": ENDLESS})
    wait_until(lambda: session.stats()["graphs"]["running"]["running"])
    job = session.run_graph_async("other", {"x": [1]})
    session.close(drain=False)
    assert job.cancelled()


def test_seeded_graph_is_not_evicted(make_session):
    session = make_session(max_model_bytes=1)
    session.add_graph("seeded", SEEDED, idle_timeout=0)
    session.add_graph("other", plus(1), lazy=True)
    reference = make_reference_runner(SEEDED)
    for _ in range(3):
        np.testing.assert_array_equal(session.run_graph("seeded", {})["y"], reference({})["y"])
        assert session.run_graph("other", {"x": [1]})["y"] == 2
    assert "seeded" in list_ready_names(session)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_unloading_and_removal_unmap_the_weights(make_session, tmp_path):
    def count_mappings():
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    session = make_session(cache_directory=tmp_path, max_model_bytes=1, threads=1)
    gc.disable()  # a reference cycle must not retain a model
    try:
        session.add_graph("g", layers(WIDTH), lazy=True)
        session.add_graph("other", DOUBLE, lazy=True)
        session.run_graph("g", INPUTS)
        loaded_count = count_mappings()
        session.run_graph("other", {"x": [1]})
        wait_until(lambda: count_mappings() < loaded_count)
        session.remove_graph("g")
        wait_until(lambda: count_mappings() == 0)
    finally:
        gc.enable()


def test_loads_of_different_names_overlap_and_those_of_one_name_do_not(session, pause_load):
    with pause_load() as reached:
        session.add_graph_async("slow", plus(1))
        assert reached.wait(TIMEOUT_SECONDS)
        replacement = session.add_graph_async("slow", plus(2), replace=True)
        session.add_graph("fast", plus(3))
        assert not replacement.done()
        states = {name: status.state for name, status in session.list_graphs().items()}
        assert states == {"slow": "loading", "fast": "ready"}
        assert session.get_health() == engine.Health(True, False, ("graph 'slow' is loading",))
    replacement.result()
    assert session.run_graph("slow", {"x": [0]})["y"] == 2


def test_health_does_not_wait_for_the_scheduler_lock(session):
    session.add_graph("g", DOUBLE)
    with ThreadPoolExecutor() as executor, session._scheduler.transaction:
        assert executor.submit(session.get_health).result(TIMEOUT_SECONDS).ready
        assert set(executor.submit(session.list_graphs).result(TIMEOUT_SECONDS)) == {"g"}
    session.close()
    assert session.get_health() == engine.Health(False, False, ("the session is closed",))


@pytest.mark.parametrize("options", [{"max_model_bytes": 0}, {"cache_directory": 1}])
def test_invalid_session_argument_is_refused_by_name(options):
    with pytest.raises(engine.InvalidArgumentError, match=next(iter(options))):
        engine.Session(**options)


@pytest.mark.parametrize("options", [{"lazy": "yes"}, {"idle_timeout": -1}])
def test_invalid_graph_argument_is_refused_by_name(session, options):
    with pytest.raises(engine.InvalidArgumentError, match=next(iter(options))):
        session.add_graph("g", DOUBLE, **options)


def test_initial_value_too_large_to_copy_is_refused(session):
    variables = {"total": engine.Variable("next", np.broadcast_to(np.float32(0), 2**48))}
    with pytest.raises(engine.InvalidArgumentError, match="initial value of variable 'total'"):
        session.add_graph("g", RUNNING_SUM, variables=variables)


def serve_with_little_address_space(free_megabytes):
    model, inputs = layers(1024, depth=2), {"x": np.ones((64, 1024), np.float32)}
    with engine.Session(workers=2, tolerance=1e-3, rewrite=False) as session:
        session.add_graph("g", model, batching=False)
        session.add_graph("threaded", DOUBLE, threads=16, lazy=True)
        session.run_graph("g", inputs)
        used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit = used_bytes + int(free_megabytes) * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
        session.build_graph("g", {"x": (64, 1024)})
        for _ in range(20):
            assert session.run_graph("g", inputs)["y"].shape == (64, 1024)
        with pytest.raises(engine.ExecutionError, match="RLIMIT_AS"):
            session.run_graph("threaded", {"x": [1]})


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs /proc")
def test_sessions_that_exceed_the_address_space_limit_are_not_created():
    run_in_subprocess(serve_with_little_address_space, 48)
