"""By default a result has plain onnxruntime's bits. `tolerance` allows the rest."""

import logging

import numpy as np
import pytest
from onnx import numpy_helper

import engine
from engine.analysis import kernels
from tests import zoo
from tests.batching.support import (
    assert_batches,
    assert_solo_results,
    count_batched_runs,
    run_queued,
)
from tests.support import make_reference_runner, parse_model, wait_until

pytestmark = pytest.mark.usefixtures("greedy_policy")

LOG_MEL_SILENCE = np.log(1e-10)
TIME_NORMALIZATION = parse_model("""
    g (float[N, T, 16] x) => (float[N, T, 16] y) <int64[1] time = {1}, float epsilon = {1e-5}> {
        [mean] mean = ReduceMean(x, time)
        centered = Sub(x, mean)
        squared = Mul(centered, centered)
        variance = ReduceMean(squared, time)
        deviation = Sqrt(variance)
        divisor = Add(deviation, epsilon)
        y = Div(centered, divisor)
    }""")
TIME_SUM = parse_model("""
    g (float[N, 50, 16] x) => (float[N, 16] y) <int64[1] time = {1}> {
        y = ReduceSum<keepdims = 0>(x, time)
    }""")
LINEAR_CLASSIFIER = parse_model(
    """g (float[N, 2] x) => (int64[N] label, float[N, 2] scores) {
        [classifier] label, scores = ai.onnx.ml.LinearClassifier<
            classlabels_ints = [0, 1], coefficients = [0.1, 0.7, -0.3, 0.9], intercepts = [0.1, 0.2]
        >(x)
    }""",
    '"": 21, "ai.onnx.ml": 3',
)


def draw_feeds(*shape, count=8):
    rng = np.random.default_rng(0)
    return [{"x": rng.standard_normal((1, *shape), np.float32)} for _ in range(count)]


def make_nan_feed():
    x = np.ones((1, 8, 4), np.float32)
    x[0, 1:3, 0] = np.nan, 9
    return {"x": x}


def make_reduction(op, dtype="float"):
    return parse_model(f"""g ({dtype}[N, 8, 4] x) => ({dtype}[N, 4] y) <int64[1] time = {{1}}> {{
        [reduction] y = {op}<keepdims = 0>(x, time)
    }}""")


@pytest.mark.parametrize(
    ("source", "feed", "node_name"),
    [
        (TIME_NORMALIZATION, {"x": np.full((1, 50, 16), LOG_MEL_SILENCE, np.float32)}, "mean"),
        (make_reduction("ReduceMax"), make_nan_feed(), "reduction"),
        (
            make_reduction("ReduceSum", "int64"),
            {"x": 2**55 + np.arange(32).reshape(1, 8, 4) ** 3},
            "reduction",
        ),
        (LINEAR_CLASSIFIER, draw_feeds(2)[0], "classifier"),
    ],
    ids=["log-mel silence", "maximum beside NaN", "large integers", "linear classifier"],
)
def test_graph_with_variant_kernel_runs_job_by_job(session, source, feed, node_name):
    session.add_graph("g", source)
    assert_solo_results(session, source, [feed] * 32, rounds=2)
    batching = session.describe("g").batching
    assert not batching.enabled
    assert f"node {node_name!r}" in batching.reason
    assert not count_batched_runs(session)


def test_analysis_reads_the_optimized_graph(session):
    """onnxruntime moves the reduction across the transposition, to a middle axis."""
    source = parse_model("""g (float[N, 48, 16] x) => (float[N, 16] y) <int64[1] last = {-1}> {
        transposed = Transpose<perm = [0, 2, 1]>(x)
        y = ReduceSum<keepdims = 0>(transposed, last)
    }""")
    session.add_graph("g", source)
    assert "middle axis" in session.describe("g").batching.reason
    session.add_graph("g", source, optimization="none", replace=True)
    assert session.describe("g").batching.enabled


def test_alignment_is_decided_for_each_shape(session):
    source = parse_model("g (float[N, T] x) => (float[N, T] y) { y = Log(x) }")
    session.add_graph("g", source)
    assert_solo_results(session, source, draw_feeds(7), rounds=3)
    wait_until(lambda: "multiple of 4" in session.describe("g").batching.reason)
    assert not count_batched_runs(session)
    wait_until(lambda: run_queued(session, draw_feeds(8)) and count_batched_runs(session))
    assert_solo_results(session, source, draw_feeds(8), rounds=3)


@pytest.mark.parametrize(
    "options",
    [{"config": {"session.disable_prepacking": "1"}}, {"variables": {"w0": engine.Variable()}}],
)
def test_product_with_unpacked_weights_is_not_batched(session, options):
    session.add_graph("g", zoo.tiny_mlp(), **options)
    assert "not batch-invariant" in session.describe("g").batching.reason


def test_explicit_threads_batch_only_thread_invariant_graphs(session):
    session.add_graph("forest", zoo.forest(), threads=2)
    assert "with threads=2" in session.describe("forest").batching.reason
    session.add_graph("g", zoo.wide_mlp(), threads=2)
    assert_batches(session, zoo.wide_mlp(), draw_feeds(32))


def test_lone_large_job_on_a_forest_keeps_its_bits(session):
    """Threads would each add a share of the trees."""
    feed = {"x": np.random.default_rng(0).standard_normal((3000, 32), np.float32)}
    session.add_graph("g", source := zoo.forest(zipmap=False))
    session.build_graph("g", {"x": feed["x"].shape})
    expected = make_reference_runner(source)(feed)["probabilities"]
    for _ in range(30):
        np.testing.assert_array_equal(session.run_graph("g", feed)["probabilities"], expected)


def test_dynamic_quantization_has_one_thread():
    """With NaN in its input, the range that it finds depends on the threads' blocks."""
    source = parse_model("""g (float[N] x) => (uint8[N] y, float scale, uint8 zero_point) {
        y, scale, zero_point = DynamicQuantizeLinear(x)
    }""")
    assert kernels.find_thread_limit(source, 2, {}).thread_count == 1


def test_run_time_check_stops_a_wrong_allowlist_entry(session, monkeypatch):
    monkeypatch.setattr(kernels, "check_batch_invariance", lambda *_: None)
    session.add_graph("g", TIME_SUM)
    assert_solo_results(session, TIME_SUM, draw_feeds(50, 16), rounds=4)
    assert "differed from a solo run" in session.describe("g").batching.reason


def test_tolerance_allows_inexact_batching(session):
    session.add_graph("g", TIME_SUM, tolerance=1e-4)
    assert_batches(session, TIME_SUM, draw_feeds(50, 16), tolerance=1e-4)


def test_tolerance_is_checked_on_constant_input(session):
    session.add_graph("g", TIME_NORMALIZATION, tolerance=1e-4)
    assert_solo_results(session, TIME_NORMALIZATION, draw_feeds(50, 16), tolerance=1e-4)
    assert "nearly constant input" in session.describe("g").batching.reason


def test_tolerance_lets_an_int8_model_batch(session):
    feeds = [zoo.minilm_inputs(f"sentence number {word}") for word in "abcdefgh"]
    batching = engine.Batching(assume_independent=True)
    session.add_graph("g", zoo.minilm_int8(), batching=batching, tolerance=0.2)
    assert_batches(session, zoo.minilm_int8(), feeds, tolerance=0.7)


def test_zero_tolerance_rules_out_padding_and_assumptions(session):
    source = parse_model("g (float[N, T] x) => (float[N, T] y) { y = Relu(x) }")
    session.add_graph("g", source, batching=engine.Batching(pad={"x": 0}), tolerance=0)
    batching = session.describe("g").batching
    assert (batching.enabled, batching.padding) == (True, False)
    assert "tolerance is 0" in batching.reason
    assumed = engine.Batching(assume_independent=True)
    session.add_graph("g", TIME_SUM, batching=assumed, tolerance=0, replace=True)
    assert not session.describe("g").batching.enabled


@pytest.mark.parametrize("tolerance", [-1, 2, float("nan"), True, "0"])
def test_invalid_tolerance_is_refused(session, tolerance):
    with pytest.raises(engine.InvalidArgumentError, match="'tolerance' must be"):
        session.add_graph("g", TIME_SUM, tolerance=tolerance)


def test_residual_keeps_its_bits_under_load(session, caplog):
    """Near the subspace, a PCA residual magnifies any change in the products' rounding."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((1024, 256)))[0].astype(np.float32)
    source = parse_model("""g (float[N, 1024] x) => (float[N, 1024] y) {
        code = MatMul(x, encoder)
        projection = MatMul(code, decoder)
        y = Sub(x, projection)
    }""")
    for name, weights in ("encoder", basis), ("decoder", basis.T.copy()):
        source.graph.initializer.append(numpy_helper.from_array(weights, name))
    feeds = [{"x": 100 * rng.standard_normal((1, 256), np.float32) @ basis.T} for _ in range(32)]
    caplog.set_level(logging.WARNING, "engine")
    session.add_graph("g", source)
    assert_batches(session, source, feeds)
    assert not caplog.records


def make_random_model(attributes=""):
    return parse_model(f"""g (float[N, 4] x) => (float[N, 4] y) {{
        noise = RandomNormalLike{attributes}(x)
        y = Add(x, noise)
    }}""")


@pytest.mark.parametrize("attributes", ["", "<seed = 3.0>"])
def test_subgraphs_repeat_no_draw(session, attributes):
    session.add_graph("g", make_random_model(attributes))
    feed = {"x": np.zeros((1, 4), np.float32)}
    draws = [session.run_graph("g", feed)["y"]]
    draws += [session.get_outputs("g", [name], feed)[name] for name in ("y", "noise")]
    assert len({draw.tobytes() for draw in draws}) == len(draws)


def test_reload_repeats_no_draw(session):
    draws = set()
    for _ in range(3):
        session.add_graph("g", make_random_model(), replace=True)
        draws.add(session.run_graph("g", {"x": np.zeros((1, 4))})["y"].tobytes())
    assert len(draws) == 3


def test_seeded_graph_draws_in_job_order(session):
    source, feeds = make_random_model("<seed = 3.0>"), draw_feeds(4, count=40)
    session.add_graph("g", source, batching=engine.Batching(assume_independent=True))
    assert "seed" in session.describe("g").batching.reason
    assert_solo_results(session, source, feeds)
