"""A job of many rows that runs in slices gets the result of an unsliced run."""

from dataclasses import replace

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier

import engine
from engine.batching.policy import BatchPolicy
from engine.execution import batcher, executor
from engine.execution.slices import SlicedJob
from tests import zoo
from tests.batching.support import assert_results_match
from tests.support import (
    LOOKUP,
    TIMEOUT_SECONDS,
    Pause,
    intercept_runs,
    make_reference_runner,
    parse_model,
    wait_until,
)

rng = np.random.default_rng(0)
SLICE_ROWS = 8
MIXED_AXES = parse_model("""
    g (float[2, N, 3] x, float[3] shift) => (float[2, N, 3] y, float[M] flat, float[3] same)
        <int64[1] all = {-1}> {
        y = Add(x, shift)
        rows = Transpose<perm = [1, 0, 2]>(y)
        flat = Reshape(rows, all)
        same = Neg(shift)
    }""")
STRINGS = parse_model("g (string[N] x) => (string[N] y) { y = Identity(x) }")
CENTRED = parse_model("g (float[N] x) => (float[N] y) { m = ReduceMean(x)  y = Sub(x, m) }")


@pytest.fixture
def session(make_session):
    return make_session(workers=2)


@pytest.fixture
def thread_count():
    return 2


@pytest.fixture
def slice_row_counts(monkeypatch, thread_count):
    """Every job that may be sliced is. Gets the row count of each slice that starts."""
    row_counts = []

    class SlicingPolicy(BatchPolicy):
        def plan_batch(self, job, state):
            plan = super().plan_batch(replace(job, may_slice=False), state)
            if not job.may_slice:
                return plan
            return replace(plan, slice_rows=SLICE_ROWS, thread_count=thread_count, is_long=True)

    class RecordingJob(SlicedJob):
        def create_feed(self, start, stop):
            if stop - start >= SLICE_ROWS:  # the verification run has fewer
                row_counts.append(stop - start)
            return super().create_feed(start, stop)

    monkeypatch.setattr(executor, "BatchPolicy", SlicingPolicy)
    monkeypatch.setattr(batcher, "SlicedJob", RecordingJob)
    return row_counts


def run_job(session, feed):
    return session.run_graph_async("g", feed, priority=1).result(TIMEOUT_SECONDS)


def draw_normal(*shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize(
    ("source", "make_feed"),
    [
        (zoo.tiny_mlp, lambda n: {"x": draw_normal(n, 32)}),
        (zoo.forest, lambda n: {"x": draw_normal(n, 32)}),
        (lambda: MIXED_AXES, lambda n: {"x": draw_normal(2, n, 3), "shift": draw_normal(3)}),
        (lambda: STRINGS, lambda n: {"x": np.array([f"é{i}" for i in range(n)], object)}),
    ],
    ids=["mlp", "maps", "other axes", "strings"],
)
def test_any_number_of_rows(slice_row_counts, session, source, make_feed):
    session.add_graph("g", source())
    run_reference = make_reference_runner(source())
    for rows in 16, 17, 31, 100, 1001, 5000:
        feed = make_feed(rows)
        assert_results_match(result := run_job(session, feed), run_reference(feed))
        assert all(v.flags.owndata for v in result.values() if isinstance(v, np.ndarray))
    assert sum(slice_row_counts) == 16 + 17 + 31 + 100 + 1001 + 5000
    assert max(slice_row_counts) <= 2 * SLICE_ROWS
    assert session.describe("g").batching.enabled


def test_a_streams_state_is_reassembled(slice_row_counts, session):
    state = np.zeros((2, 40, 128), np.float32)
    session.add_graph("g", zoo.silero(), variables={"state": engine.Variable("stateN", state)})
    run_reference, stream = make_reference_runner(zoo.silero()), session.open_stream()

    def run_step():
        nonlocal state
        feed = {"input": draw_normal(40, 576) / 10, "sr": np.array(16000)}
        output, state = run_reference({**feed, "state": state}).values()
        assert_results_match(run_job(stream, feed), {"output": output})
        return len(slice_row_counts) > 40

    wait_until(run_step)
    np.testing.assert_array_equal(stream.get_variable("state"), state)


@pytest.mark.parametrize(
    ("source", "batching"),
    [
        (CENTRED, True),
        (CENTRED, engine.Batching(assume_independent=True)),
        (parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }"), False),
    ],
)
def test_only_proven_rows_are_sliced(slice_row_counts, session, source, batching):
    session.add_graph("g", source, batching=batching)
    for _ in range(3):
        feed = {"x": draw_normal(100)}
        assert_results_match(run_job(session, feed), make_reference_runner(source)(feed))
    assert not slice_row_counts


def test_slices_that_differ_are_not_served_and_not_repeated(slice_row_counts, session):
    def corrupt_slices(run_model, names, feed, run_options):
        return [value + (len(value) == SLICE_ROWS) for value in run_model(names, feed, run_options)]

    session.add_graph("g", zoo.tiny_mlp())
    with intercept_runs(session, "g", corrupt_slices):
        for _ in range(2):
            feed = {"x": draw_normal(16, 32)}
            assert_results_match(
                run_job(session, feed), make_reference_runner(zoo.tiny_mlp())(feed)
            )
    assert slice_row_counts == [SLICE_ROWS, SLICE_ROWS]
    assert "differed" in session.describe("g").batching.reason


def test_a_forest_whose_votes_tie_keeps_batching(slice_row_counts, session):
    """onnxruntime breaks its ties in another way on two threads."""
    x = draw_normal(500, 16)
    forest = RandomForestClassifier(100, random_state=0).fit(x, x[:, 0] + 2 * draw_normal(500) > 0)
    session.add_graph("g", proto := to_onnx(forest, x[:1], options={"zipmap": False}))
    assert_results_match(
        run_job(session, feed := {"X": draw_normal(5000, 16)}), make_reference_runner(proto)(feed)
    )
    assert slice_row_counts
    assert session.describe("g").batching.enabled


@pytest.mark.parametrize("row_index", [0, 50, 99])
def test_a_bad_row_fails_its_job_as_it_would_whole(slice_row_counts, session, row_index):
    session.add_graph("g", LOOKUP)
    session.add_graph("whole", LOOKUP, batching=False)
    valid_indices = rng.integers(0, 4, 100)
    invalid_indices = np.where(np.arange(100) == row_index, 9, valid_indices)
    errors = [
        session.run_graph_async(g, {"index": invalid_indices}).exception(TIMEOUT_SECONDS)
        for g in ("g", "whole")
    ]
    assert str(errors[0]) == str(errors[1]).replace("'whole'", "'g'")
    assert (run_job(session, {"index": valid_indices})["y"] == valid_indices + 10).all()
    assert session.describe("g").batching.enabled


def test_a_cancelled_job_starts_no_more_slices(slice_row_counts, session):
    session.add_graph("g", zoo.tiny_mlp())
    with Pause(session, "g") as pause:
        job = session.run_graph_async("g", {"x": draw_normal(1000, 32)})
        wait_until(lambda: len(pause.feeds) == 2)
        assert job.cancel()
    assert run_job(session, {"x": draw_normal(1000, 32)})["y"].shape == (1000, 10)
    assert sum(slice_row_counts[2:]) == 1000
    assert session.describe("g").batching.enabled
