"""Plans and variants for selective batching, against plain onnxruntime."""

import numpy as np
import onnxruntime as ort
import psutil
import pytest

from engine.analysis.kernels import find_thread_limit, prove_batch_invariance
from engine.analysis.rows import Refusal, RowProof
from engine.analysis.selective import SelectivePlan, plan_selective_batching
from engine.model.selective import build_variant
from tests import zoo
from tests.analysis.rows.graphs import parse_graph
from tests.model.sessions import OptimizedModel, assert_bit_equal, make_session_options
from tests.zoo.decoders import export_smollm2

SEQUENCE = "float[batch, time, 8] x"
SEQUENCE_SHAPES = [(1, 3, 8), (2, 0, 8), (0, 4, 8), (3, 1, 8), (1, 1, 8)]
LAYER = "a = MatMul(x, W(8 8)); "
QUANTIZATION = "f(0.5), U()"

# The inputs, the body, the number of batched nodes, and the shape of `x` in each job.
GRAPHS = {
    "rows mix between layers": (
        SEQUENCE,
        LAYER + "b = CumSum(a, i(0)); c = MatMul(b, W(8 4)); y = Tanh(c)",
        3,
        SEQUENCE_SHAPES,
    ),
    "residual and normalization": (
        SEQUENCE,
        LAYER + "b = ms.SkipLayerNormalization(a, x, W(8), W(8)); c = LayerNormalization(b, W(8));"
        "d, e = Split<axis=2, num_outputs=2>(c); f = ms.BiasGelu(d, W(4)); y = Mul(f, e)",
        6,
        SEQUENCE_SHAPES,
    ),
    "unknown rank": (
        "float[] x",
        LAYER + "y = Tanh(a)",
        2,
        [(8,), (2, 8), (2, 0, 3, 8), (1, 2, 8)],
    ),
    "fixed batch size": ("float[1, 8] x", "y = Gemm(x, W(8 4), W(4))", 1, [(1, 8)] * 3),
    "operator without a rule": (
        "float[n] x",
        "u = Unique(x); v = Unsqueeze(u, I(1)); y = MatMul(v, W(1 8))",
        1,
        [(3,), (1,), (7,)],
    ),
    "loop that captures a stacked tensor": (
        "float[batch, 8] x",
        LAYER + "n = Size(x); y = Loop<body = b (int64 k, bool go, s) => (on, t) {"
        'on = Identity(go); u = Mul(s, W(8)); t = Add(u, a) }>(n, "", x)',
        1,
        [(1, 8), (3, 8), (0, 8)],
    ),
    "outputs that are constant or stacked": (
        SEQUENCE,
        "y = MatMul(x, W(8 8)); y1 = Neg(y); y2 = Abs(W(3))",
        2,
        SEQUENCE_SHAPES,
    ),
    "static quantization": (
        "float[batch, 8] x",
        f"q = QuantizeLinear(x, {QUANTIZATION}); y = MatMulInteger(q, U(8 4));"
        f"y1 = QLinearMatMul(q, {QUANTIZATION}, U(8 4), {QUANTIZATION}, {QUANTIZATION});"
        f"y2 = ms.QGemm(q, {QUANTIZATION}, U(8 2), {QUANTIZATION})",
        3,
        [(1, 8), (3, 8), (0, 8)],
    ),
}


def make_feeds(shapes):
    rng = np.random.default_rng(0)
    return [{"x": rng.standard_normal(shape, np.float32)} for shape in shapes]


@pytest.mark.parametrize("name", GRAPHS)
def test_variant_matches_solo_runs(name, tmp_path):
    inputs, body, batched_count, shapes = GRAPHS[name]
    optimized = OptimizedModel(parse_graph(inputs, body), tmp_path)
    plan = optimized.make_plan()
    assert len(plan.batched_nodes) == batched_count
    assert SelectivePlan.from_json(plan.to_json()) == plan
    optimized.assert_variant_is_exact(optimized.open_variant(plan, len(shapes)), make_feeds(shapes))


def test_n_bit_products_are_batched_exactly_or_refused(tmp_path):
    batched_count = 0
    for bits, block_size in (4, 16), (4, 32), (8, 32):
        attributes = f"K=64, N=20, bits={bits}, block_size={block_size}, accuracy_level=4"
        block_count = 64 // block_size
        weights = f"U(20 {block_count} {block_size * bits // 8}), W({20 * block_count})"
        model = parse_graph("float[?, ?, 64] x", f"y = ms.MatMulNBits<{attributes}>(x, {weights})")
        (directory := tmp_path / f"{bits}_{block_size}").mkdir()
        optimized = OptimizedModel(model, directory)
        if isinstance(plan := plan_selective_batching(optimized.proto, {}), Refusal):
            assert "not batch-invariant on this CPU" in plan.reason
            continue
        feeds = make_feeds([(1, 1, 64), (2, 7, 64), (1, 0, 64), (1, 1, 64)])
        optimized.assert_variant_is_exact(optimized.open_variant(plan, 4), feeds)
        batched_count += 1
    assert batched_count


def test_tokenizer_runs_per_job(tmp_path):
    body = """t = ms.Tokenizer<mark=0, mincharnum=1, pad_value="#", separators=[" "]>(x)
        c = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=1, max_skip_count=0,
            ngram_counts=[0], ngram_indexes=[0, 1], pool_strings=["a", "b"]>(t)
        y = MatMul(c, W(2 4))"""
    optimized = OptimizedModel(parse_graph("string[n] x", body), tmp_path)
    feeds = [{"x": np.array(texts, object)} for texts in (["a b a"], ["b", "c a b b"])]
    optimized.assert_variant_is_exact(optimized.open_variant(optimized.make_plan(), 2), feeds)


@pytest.mark.parametrize("invalid_shape", [(2, 4), (1, 16), (0, 5), (3, 0), ()])
def test_job_that_fails_alone_fails_the_run(invalid_shape, tmp_path):
    optimized = OptimizedModel(parse_graph("float[] x", "y = MatMul(x, W(8 8))"), tmp_path)
    session = optimized.open_variant(optimized.make_plan(), 2)
    feeds = make_feeds([(2, 8), invalid_shape])
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        optimized.reference.run(None, feeds[1])
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        optimized.run_variant(session, feeds)


def test_each_job_can_override_an_initializer(tmp_path):
    model = parse_graph("float[batch, 8] x, float[8] constant1", LAYER + "y = Mul(a, W(8))")
    optimized, feeds = OptimizedModel(model, tmp_path), make_feeds([(1, 8), (2, 8)])
    feeds[1]["constant1"] = np.arange(8, dtype=np.float32)
    optimized.assert_variant_is_exact(optimized.open_variant(optimized.make_plan(), 2), feeds)


def test_random_nodes_do_not_repeat_draws(tmp_path):
    branch = "g () => (r) { r = RandomUniform<shape=[8]>() }"
    body = LAYER + "y = RandomNormalLike(a); n = Size(a); c = Greater(n, i(0));"
    body += f"y1 = If<then_branch = {branch}, else_branch = {branch}>(c)"
    optimized = OptimizedModel(parse_graph("float[batch, 8] x", body), tmp_path)
    sessions = [optimized.open_variant(optimized.make_plan(), 3) for _ in range(2)]
    feeds = make_feeds([(1, 8)] * 3)
    jobs = [job for session in sessions * 2 for job in optimized.run_variant(session, feeds)]
    assert len({output.tobytes() for job in jobs for output in job}) == 2 * len(jobs)


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ((SEQUENCE, "y = Tanh(x)"), "no matrix product"),
        ((SEQUENCE + ", float[8, 8] w", "y = MatMul(x, w)"), "not constant"),
        ((SEQUENCE, LAYER + "y = RandomNormalLike<seed=1.0>(a)"), "has a seed"),
        ((SEQUENCE, LAYER + "y = Tanh(a)", 10), "needs opset 11"),
    ],
)
def test_refusal_names_the_cause(graph, reason):
    assert reason in plan_selective_batching(parse_graph(*graph), {}).reason


def test_job_count_must_be_positive():
    model = parse_graph(SEQUENCE, "y = MatMul(x, W(8 8))")
    with pytest.raises(ValueError, match="job_count must be at least 1, got 0"):
        build_variant(model, plan_selective_batching(model, {}), 0)


def test_variant_computes_with_the_mapped_prepacked_weights(tmp_path):
    """A write to the prepacked bytes in the file reaches a session that is already open."""
    optimized = OptimizedModel(parse_graph("float[n, 64] x", "y = MatMul(x, W(64 64))"), tmp_path)
    session, feeds = optimized.open_variant(optimized.make_plan(), 2), make_feeds([(1, 64)] * 2)
    optimized.assert_variant_is_exact(session, feeds)
    entries = {
        entry.key: entry.value for entry in optimized.proto.graph.initializer[0].external_data
    }
    offset, length, _ = map(int, entries["prepacked_0"].partition("|")[2].split(";"))
    with open(tmp_path / entries["location"], "r+b") as file:
        file.seek(offset)
        file.write(bytes(length))
    assert not np.any(optimized.run_variant(session, feeds))


def make_token_feed(model, token_count, past_count):
    rng, feed = np.random.default_rng(token_count + past_count), {}
    for info in model.graph.input:
        if "past" in info.name:
            head_count = info.type.tensor_type.shape.dim[1].dim_value
            feed[info.name] = rng.standard_normal((1, head_count, past_count, 64), np.float32)
        elif info.name == "input_ids":
            feed[info.name] = rng.integers(1000, 9000, (1, token_count))
        else:
            feed[info.name] = np.ones((1, past_count + token_count), np.int64)
    return feed


@pytest.mark.parametrize(
    ("get_path", "past_counts", "min_weight_bytes"),
    [
        (zoo.minilm, (0, 0, 0), 40e6),
        (zoo.distilgpt2, (37, 0, 5), 300e6),
        (export_smollm2, (37, 0, 5), 500e6),
    ],
    ids=["minilm", "distilgpt2", "smollm2"],
)
def test_transformer_batches_mixed_lengths(get_path, past_counts, min_weight_bytes, tmp_path):
    optimized = OptimizedModel(get_path(), tmp_path)
    plan = optimized.make_plan()
    assert plan.batched_fraction > 0.95
    assert plan.batched_weight_bytes > min_weight_bytes
    memory = psutil.Process().memory_info()
    session = optimized.open_variant(plan, 3)
    new_memory = psutil.Process().memory_info()
    private_bytes = (new_memory.rss - new_memory.shared) - (memory.rss - memory.shared)
    assert private_bytes < plan.batched_weight_bytes / 2
    lengths = zip((1, 9, 1), past_counts, strict=True)
    optimized.assert_variant_is_exact(
        session, [make_token_feed(optimized.proto, *pair) for pair in lengths]
    )


def test_vision_transformer_runs_its_convolution_per_job(tmp_path):
    optimized, rng = OptimizedModel(zoo.dinov2(), tmp_path), np.random.default_rng(0)
    plan = optimized.make_plan()
    assert "(Conv)" in plan.unbatched_nodes[0]
    feeds = [{"pixel_values": rng.random((n, 3, 224, 224), np.float32)} for n in (1, 2)]
    optimized.assert_variant_is_exact(optimized.open_variant(plan, 2), feeds)


def test_dynamic_quantization_is_refused(tmp_path):
    refusal = plan_selective_batching(OptimizedModel(zoo.minilm_int8(), tmp_path).proto, {})
    assert "(DynamicQuantizeMatMul)" in refusal.reason


def test_int4_decoder_is_batched_exactly_or_refused(tmp_path):
    optimized = OptimizedModel(export_smollm2("int4"), tmp_path)
    if isinstance(plan := plan_selective_batching(optimized.proto, {}), Refusal):
        assert "(MatMulNBits) has a kernel that is not batch-invariant on this CPU" in plan.reason
    else:
        feeds = [make_token_feed(optimized.proto, *pair) for pair in [(1, 37), (9, 0), (1, 5)]]
        optimized.assert_variant_is_exact(optimized.open_variant(plan, 3), feeds)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_decode_step_allows_one_thread_for_each_head(precision, tmp_path):
    optimized = OptimizedModel(path := export_smollm2(precision), tmp_path)
    assert find_thread_limit(optimized.proto, 16, {}, {"input_ids": (1, 1)}).thread_count == 9
    feed = make_token_feed(optimized.proto, 1, 1500)
    actual = ort.InferenceSession(path, make_session_options(9)).run(None, feed)
    assert_bit_equal(actual, optimized.reference.run(None, feed))


def test_decode_steps_of_one_shape_are_fully_batchable(tmp_path):
    optimized = OptimizedModel(export_smollm2(), tmp_path)
    feeds = [make_token_feed(optimized.proto, 1, 20) for _ in range(2)]
    feeds[1]["attention_mask"][0, -3:] = 0
    proof = prove_batch_invariance(optimized.proto, RowProof(optimized.proto).input_axes, {})
    output_axes = proof.prove({name: value.shape for name, value in feeds[0].items()}, {})
    assert set(output_axes.values()) == {0}
    batch = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
    solo_outputs = zip(*(optimized.reference.run(None, feed) for feed in feeds), strict=True)
    assert_bit_equal(optimized.reference.run(None, batch), list(map(np.concatenate, solo_outputs)))
