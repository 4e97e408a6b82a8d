"""``cache_directory`` restores a graph's analysis together with its compiled file."""

import numpy as np
import pytest

import engine
from engine.execution import analysis_cache, batching_setup, exactness
from tests.graphs.models import layers
from tests.support import make_reference_runner, occupy_workers, parse_model
from tests.zoo import published, samples

FIXED_BATCH = parse_model("g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")
MIXES_ROWS = parse_model("g (float[N, 4] x) => (float[N, 4] y) { y = Softmax<axis = 0>(x) }")
CASES = {
    "full": lambda: (layers(128), {"x": np.ones((1, 128), np.float32)}),
    "fixed batch": lambda: (FIXED_BATCH, {"x": np.ones((1, 4), np.float32)}),
    "refused": lambda: (MIXES_ROWS, {"x": np.ones((2, 4), np.float32)}),
    "selective": lambda: (published.minilm(), samples.minilm_inputs("A warm start.")),
}


@pytest.fixture
def analyses(monkeypatch):
    """The names of the analyses that have run."""
    names = []

    def record_calls(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: names.append(name) or function(*args))

    record_calls(exactness, "RowProof")
    record_calls(exactness, "find_thread_limit")
    record_calls(batching_setup, "make_batch_axis_dynamic")
    record_calls(batching_setup, "plan_selective_batching")
    return names


def describe_batching(directory, model, **options):
    with engine.Session(cache_directory=directory, **options) as session:
        session.add_graph("g", model)
        return session.describe("g").batching


@pytest.mark.parametrize("case", CASES)
def test_warm_start_repeats_no_analysis(make_session, tmp_path, analyses, case):
    model, inputs = CASES[case]()
    cold_info = describe_batching(tmp_path, model, threads=1)
    assert analyses
    analyses.clear()
    session = make_session(cache_directory=tmp_path, threads=1)
    session.add_graph("g", model)
    assert analyses == []
    assert session.describe("g").batching == cold_info
    with occupy_workers(session):
        jobs = [session.run_graph_async("g", inputs) for _ in range(8)]
    expected = make_reference_runner(model)(inputs)
    for job in jobs:
        np.testing.assert_equal(job.result(), expected)


def test_thread_limit_is_stored_for_each_thread_count(tmp_path, analyses):
    for thread_count, expected_count in (2, 1), (2, 1), (3, 2):
        describe_batching(tmp_path, layers(128), threads=thread_count)
        assert analyses.count("find_thread_limit") == expected_count


def test_proof_under_a_tolerance_is_not_reused_for_exact_batching(tmp_path, analyses):
    describe_batching(tmp_path, layers(128), tolerance=0.01)
    describe_batching(tmp_path, layers(128))
    assert analyses.count("RowProof") == 2


def test_changed_analysis_code_invalidates_the_results(tmp_path, analyses, monkeypatch):
    describe_batching(tmp_path, layers(128))
    monkeypatch.setattr(analysis_cache, "_hash_analysis_code", lambda: "another release")
    describe_batching(tmp_path, layers(128))
    assert analyses.count("RowProof") == 2
