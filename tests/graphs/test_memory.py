"""Memory is bounded and released, and a failed allocation fails only its job."""

import contextlib
import gc
import logging
import resource
import tempfile
import time
from collections import deque
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import psutil
import pytest

import engine
from engine.runtime import session_pool
from engine.runtime.ort_session import OrtSession
from tests.graphs.models import layers, run_in_subprocess
from tests.support import (
    LOOKUP,
    RUNNING_SUM,
    TIMEOUT_SECONDS,
    f32,
    occupy_workers,
    parse_model,
    wait_until,
)

MB = 2**20
HEAP_TOP_MB = 70
"""glibc may keep up to 64 MB at the end of a thread's heap, whatever it is asked."""
CHAIN = parse_model("""
    g (float[N, L] x) => (float[N, 1] y) <int64[1] axes = {1}> {
        a = Neg(x)  b = Add(a, x)  c = Sub(b, a)  y = ReduceMax(c, axes) }""")
SPREAD = parse_model("""
    g (float[1] x, int64[1] size) => (float[1] y) { all = Expand(x, size)  y = ReduceMax(all) }""")
FILL = parse_model("g (float[1] x, int64[1] size) => (float[?] y) { y = Expand(x, size) }")


def get_resident_bytes():
    return psutil.Process().memory_info().rss


def wait_for_release(baseline_bytes, margin_mb=20):
    wait_until(lambda: get_resident_bytes() < baseline_bytes + margin_mb * MB)


def run_random_lengths_then_a_large_job():
    rng = np.random.default_rng(0)

    def run_jobs(count):
        inputs = ({"x": np.ones((1, n), np.float32)} for n in rng.integers(1, 20_000, count))
        deque(session.map("g", inputs), maxlen=0)

    with engine.Session() as session:
        session.add_graph("g", CHAIN)
        run_jobs(5_000)
        baseline_bytes = get_resident_bytes()
        run_jobs(15_000)
        wait_for_release(baseline_bytes, 10)
        assert session.run_graph("g", {"x": np.ones((1, 40 * MB), np.float32)})["y"] == 1
        wait_for_release(baseline_bytes)


def run_small_inputs_with_large_tensors():
    with engine.Session() as session:
        for name, proto in ("spread", SPREAD), ("fill", FILL):
            session.add_graph(name, proto)
            for _ in range(20):  # the engine comes to expect a quick run
                session.run_graph(name, {"x": [1], "size": [1]})
            time.sleep(0.6)
            baseline_bytes = get_resident_bytes()
            assert session.run_graph(name, {"x": [1], "size": [50 * MB]})["y"][-1] == 1
            wait_for_release(baseline_bytes)


def run_large_job_amid_small_ones():
    with engine.Session() as session:
        session.add_graph("g", CHAIN)
        small = {"x": np.ones((1, 10), np.float32)}
        session.run_graph("g", small)
        baseline_bytes = get_resident_bytes()
        session.run_graph("g", {"x": np.ones((1, 12 * MB), np.float32)})
        wait_until(
            lambda: (
                session.run_graph("g", small) and get_resident_bytes() < baseline_bytes + 20 * MB
            )
        )


def retain_small_results():
    with engine.Session() as session:
        session.add_graph("g", FILL)
        session.run_graph("g", {"x": [1], "size": [1]})
        baseline_bytes = get_resident_bytes()
        session.run_graph("g", {"x": [1], "size": [50 * MB]})
        retained = [session.run_graph("g", {"x": [2], "size": [n]})["y"] for n in (1, 2 * MB)]
        wait_for_release(baseline_bytes, 30)
    wait_for_release(baseline_bytes, 30)
    assert all((result == 2).all() for result in retained)


def build_for_smaller_shapes():
    with engine.Session() as session:
        session.add_graph("g", CHAIN)
        baseline_bytes = get_resident_bytes()
        session.build_graph("g", {"x": (1, 20 * MB)})
        session.build_graph("g", {"x": (1, 10)})
        wait_for_release(baseline_bytes)


@pytest.mark.parametrize(
    "scenario",
    [
        run_random_lengths_then_a_large_job,
        run_small_inputs_with_large_tensors,
        run_large_job_amid_small_ones,
        retain_small_results,
        build_for_smaller_shapes,
    ],
)
def test_memory_is_released(scenario):
    run_in_subprocess(scenario)


def list_model_resources():
    """The live onnxruntime sessions, and the models' temporary directories and mappings."""
    directory = tempfile.gettempdir()
    return [
        *(each for each in gc.get_objects() if isinstance(each, OrtSession)),
        *Path(directory).iterdir(),
        *(each for each in psutil.Process().memory_maps() if each.path.startswith(directory)),
    ]


def reload_remove_and_close(path, temporary_directory):
    gc.disable()
    tempfile.tempdir = temporary_directory
    process, inputs = psutil.Process(), {"x": np.ones((8, 1024), np.float32)}
    with engine.Session() as session:
        session.add_graph("g", SPREAD)
        baseline_bytes, descriptor_count = get_resident_bytes(), process.num_fds()
        retained = []
        for _ in range(6):
            session.add_graph("g", path, replace=True)
            session.build_graph("g", {"x": (8, 1024)})
            retained += [
                session.run_graph_async("g", inputs),
                session.get_outputs("g", ["h3"], inputs),
            ]
        retained += [session.run_graph_async("g", inputs) for _ in range(50)]
        retained += session.map("g", [inputs] * 20)
        assert len(set(map(type, list_model_resources()))) == 3
        session.remove_graph("g")
        wait_until(lambda: not list_model_resources() and process.num_fds() == descriptor_count)
        wait_for_release(baseline_bytes, HEAP_TOP_MB)
        session.add_graph("g", path)
        session.add_graph("lookup", LOOKUP)
        session.add_graph("sum", RUNNING_SUM, variables={"total": engine.Variable("next", f32(0))})
        with occupy_workers(session):
            retained += [session.run_graph_async("lookup", {"index": [i]}) for i in range(8)]
        retained.append(stream := session.open_stream())
        retained += [stream.run_graph_async("sum", {"x": [1]}), session.run_graph("g", inputs)]
        with contextlib.suppress(engine.ExecutionError):
            session.run_graph("lookup", {"index": [9]})
    assert not list_model_resources()
    wait_for_release(baseline_bytes, HEAP_TOP_MB)


def test_old_versions_are_freed_without_the_garbage_collector(tmp_path):
    onnx.save(layers(1024, 10), tmp_path / "m.onnx")
    (temporary_directory := tmp_path / "temporary").mkdir()
    run_in_subprocess(reload_remove_and_close, tmp_path / "m.onnx", temporary_directory)


def run_oversized_jobs(has_address_limit):
    logging.disable()
    with engine.Session() as session:
        session.add_graph("g", SPREAD)
        session.add_graph("chain", CHAIN)
        session.run_graph("g", {"x": f32(1), "size": [1]})
        oversized = 2**50
        if has_address_limit == "True":
            oversized, limit_bytes = 2**29, psutil.Process().memory_info().vms + 900 * MB
            resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
        sizes = [1, oversized, 10 * MB, oversized, oversized, 20 * MB, 1] * 2
        with occupy_workers(session):
            jobs = [session.run_graph_async("g", {"x": f32(3), "size": [n]}) for n in sizes]
        for job, size in zip(jobs, sizes, strict=True):
            if size == oversized:
                assert isinstance(job.exception(TIMEOUT_SECONDS), engine.ExecutionError)
                assert "alloc" in str(job.exception())
            else:
                assert job.result(TIMEOUT_SECONDS)["y"] == 3
        if has_address_limit == "True":
            with pytest.raises(engine.EngineError, match="'x'"):
                session.run_graph("chain", {"x": np.broadcast_to(f32(1), (1, 250 * MB))})
        assert session.run_graph("chain", {"x": [[1, 2]]})["y"] == 2


@pytest.mark.parametrize("has_address_limit", [False, True])
def test_a_job_too_large_to_allocate_fails_alone(has_address_limit):
    run_in_subprocess(run_oversized_jobs, has_address_limit)


def test_trim_delay_backs_off_while_the_memory_is_soon_needed_again(monkeypatch):
    now, timers, delays = 0, [], []
    monkeypatch.setattr(session_pool, "perf_counter", lambda: now)
    options = {"memory_reuse": True, "profile": None}
    ort_session = Mock()
    pool = session_pool.SessionPool(
        ort_session, None, options, 0, lambda *timer: timers.append(timer)
    )
    for idle_seconds in 0, 1, 1, 1, 60:
        now += idle_seconds
        pool.schedule_trim()
        delay, trim = timers.pop()
        delays.append(delay)
        now += delay
        trim()
    assert delays == [0.5, 2, 8, 8, 0.5]
    assert ort_session.trim_memory.call_count == 5
