"""How many compute threads a session uses, and on which onnxruntime sessions."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
import psutil
import pytest
from onnx import helper

import engine
from engine.runtime import session_pool
from engine.runtime.ort_session import OrtSession
from tests.analysis.rows.graphs import parse_graph
from tests.graphs.models import layers, plus, requires_two_cores, run_in_subprocess
from tests.support import TIMEOUT_SECONDS, make_reference_runner, run_python, wait_until

MATMUL_MODEL, FEED = layers(512, 4), {"x": np.ones((128, 512), np.float32)}


def run_on_one_cpu():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    process = psutil.Process()
    before = process.num_threads() - threading.active_count()
    with engine.Session() as session:
        session.add_graph("g", MATMUL_MODEL)
        session.build_graph("g", {"x": (128, 512)})
        for result in session.map("g", [FEED] * 5):
            np.testing.assert_allclose(
                result["y"], make_reference_runner(MATMUL_MODEL)(FEED)["y"], rtol=1e-4
            )
        assert session.stats()["workers"] == 1
        assert process.num_threads() - threading.active_count() == before


def test_one_cpu_gets_one_compute_thread():
    run_in_subprocess(run_on_one_cpu)


def run_many_small_graphs():
    process = psutil.Process()
    with engine.Session() as session:
        before = process.num_threads()
        for index in range(200):
            session.add_graph(f"g{index}", plus(index))
            assert session.run_graph(f"g{index}", {"x": [0]})["y"] == index
        assert process.num_threads() <= before + 4  # the engine's own start when first needed
        time.sleep(0.7)
        used = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - used < 0.005


def test_200_small_graphs_take_no_threads_and_no_cpu():
    run_in_subprocess(run_many_small_graphs)


class RunRecord(NamedTuple):
    session_id: int
    thread_count: int
    total_thread_count: int
    """Of all runs in progress, this one included."""


@pytest.fixture
def runs(monkeypatch):
    """A ``RunRecord`` for each onnxruntime call that is made for a job."""
    records, thread_counts, initialize = [], {}, OrtSession.__init__

    def initialize_and_intercept(self, *arguments, **keywords):
        initialize(self, *arguments, **keywords)
        run, thread_count, session_id = self.run, self.thread_count, id(self)

        def record_run(names, feed, run_options):
            if run_options is None:  # a warm-up or a kernel probe
                return run(names, feed, run_options)
            thread_counts[threading.get_ident()] = thread_count
            records.append(RunRecord(session_id, thread_count, sum(thread_counts.copy().values())))
            try:
                return run(names, feed, run_options)
            finally:
                del thread_counts[threading.get_ident()]

        self.run = record_run

    monkeypatch.setattr(OrtSession, "__init__", initialize_and_intercept)
    return records


def run_mixed_load(session, feed):
    """Lone jobs, a burst, and blocking callers on several threads. Returns the outputs."""
    session.build_graph("g", {"x": feed["x"].shape})
    results = [session.run_graph("g", feed) for _ in range(10)]
    jobs = [session.run_graph_async("g", feed) for _ in range(16)]
    with ThreadPoolExecutor(4) as callers:
        results += callers.map(session.run_graph, ["g"] * 16, [feed] * 16)
    results += [job.result(TIMEOUT_SECONDS) for job in jobs]
    return [result["y"] for result in results]


@requires_two_cores
@pytest.mark.parametrize("workers", [1, 2])
def test_workers_bounds_the_compute_threads(runs, make_session, workers):
    session = make_session(workers=workers)
    session.add_graph("g", MATMUL_MODEL)
    expected = make_reference_runner(MATMUL_MODEL)(FEED)["y"]
    assert all(np.array_equal(actual, expected) for actual in run_mixed_load(session, FEED))
    assert max(run.thread_count for run in runs) == workers
    assert max(run.total_thread_count for run in runs) == workers


@pytest.mark.parametrize(("workers", "threads"), [(2, 1), (1, 2), (4, 2)])
def test_explicit_threads_is_honoured(runs, make_session, workers, threads):
    session = make_session(workers=workers)
    session.add_graph("g", MATMUL_MODEL, threads=threads)
    run_mixed_load(session, FEED)
    assert {run.thread_count for run in runs} == {threads}
    assert max(run.total_thread_count for run in runs) <= max(workers, threads)


@requires_two_cores
def test_multi_threaded_session_is_built_for_unique_shapes(runs, make_session):
    session = make_session(workers=2)
    session.add_graph("g", MATMUL_MODEL, batching=False)
    for row_count in range(257, 400):
        session.run_graph("g", {"x": np.ones((row_count, 512), np.float32)})
        if any(run.thread_count == 2 for run in runs):
            return
    pytest.fail("no run was multi-threaded")


def make_random_model(**attributes):
    proto = layers(512, 4)
    proto.graph.node[-1].output[0] = "last"
    proto.graph.node.append(helper.make_node("RandomUniformLike", ["last"], ["y"], **attributes))
    return proto


@requires_two_cores
def test_no_draw_repeats_across_onnxruntime_sessions(runs, make_session, monkeypatch):
    """Those of the workers, the multi-threaded one, and those of another ``Session``."""

    def run_and_count_sessions():
        draws.extend(output.tobytes() for output in run_mixed_load(session, FEED))
        return len({run.session_id for run in runs})

    monkeypatch.setattr(session_pool, "_CONTENTION_SECONDS", 0)
    draws = []
    for session_count in 3, 6:
        session = make_session(workers=2)
        session.add_graph("g", make_random_model(), batching=False)
        wait_until(lambda count=session_count: run_and_count_sessions() == count)
    assert len(set(draws)) == len(draws)


def test_ort_file_with_a_random_node_repeats_no_draw(session, tmp_path):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = path = str(tmp_path / "random.ort")
    ort.InferenceSession(make_random_model().SerializeToString(), options)
    session.add_graph("g", path)
    draws = [output.tobytes() for output in run_mixed_load(session, FEED)]
    assert len(set(draws)) == len(draws)


def test_seeded_graph_draws_what_plain_onnxruntime_does(session):
    session.add_graph("g", model := make_random_model(seed=7.0))
    run_reference = make_reference_runner(model)
    jobs = [session.run_graph_async("g", FEED) for _ in range(20)]
    for job in jobs:
        np.testing.assert_array_equal(job.result(TIMEOUT_SECONDS)["y"], run_reference(FEED)["y"])


def test_set_seed_makes_draws_reproducible_with_explicit_threads():
    script = """
        import onnxruntime, engine
        from tests.support import f32, make_reference_runner, parse_model

        model = parse_model("noise (float[N] x) => (float[N] y) { y = RandomUniformLike(x) }")
        feed = {"x": f32(0, 0, 0)}
        onnxruntime.set_seed(7)
        expected = make_reference_runner(model)(feed)["y"]
        with engine.Session(threads=1) as session:
            session.add_graph("noise", model)
            assert (session.run_graph("noise", feed)["y"] == expected).all()
    """
    process = run_python(script)
    assert process.returncode == 0, process.stderr


@requires_two_cores
def test_an_int4_product_uses_threads_on_one_row_and_is_exact_on_more(runs, make_session):
    attributes = "K=2048, N=2048, bits=4, block_size=32, accuracy_level=4"
    body = f"y = ms.MatMulNBits<{attributes}>(x, U(2048 64 16), W({2048 * 64}))"
    model, session = parse_graph("float[?, 2048] x", body), make_session(workers=2)
    session.add_graph("g", model)
    run_reference, rng = make_reference_runner(model), np.random.default_rng(0)

    def check_job(row_count):
        feed = {"x": rng.standard_normal((row_count, 2048), np.float32)}
        np.testing.assert_array_equal(session.run_graph("g", feed)["y"], run_reference(feed)["y"])
        return any(run.thread_count == 2 for run in runs)

    wait_until(lambda: check_job(1))
    for _ in range(10):
        check_job(129)
