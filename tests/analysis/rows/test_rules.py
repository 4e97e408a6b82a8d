"""Graphs that must be batchable, and graphs that must not."""

import numpy as np
import pytest

from engine.analysis.rows import Refusal, RowProof
from tests.analysis.rows import reference
from tests.analysis.rows.graphs import parse_graph

X = "float[batch, 4] x"
SEQ = "float[batch, time, 4] x"
IMAGE = "float[batch, 4, 6, 6] x"
BYTES = "uint8[batch, 4] x"
N = "n = Shape<end=1>(x); "
POSITION = N + "m = Squeeze(n); p = Range(i(0), m, i(1)); "
COLUMN = POSITION + "c = Unsqueeze(p, I(1)); "
Q = "f(0.5), U()"


def make_branches(then: str, otherwise: str) -> str:
    return (
        f"If<then_branch = t () => (a) {{ a = {then} }}, "
        f"else_branch = e () => (b) {{ b = {otherwise} }}>"
    )


def make_recurrent_graph(op: str, gates: int, states: str) -> tuple[str, str]:
    return (
        "float[time, batch, 4] x, int32[batch] lengths, float[2, batch, 2] h",
        f'y, y1 = {op}<hidden_size=2, direction="bidirectional">'
        f'(x, W(2 {2 * gates} 4), W(2 {2 * gates} 2), "", lengths, {states})',
    )


ACCEPTED = {
    "mlp": (X, "a = Gemm(x, W(4 8), W(8)); b = Relu(a); c = MatMul(b, W(8 3)); y = Softmax(c)"),
    "rows times a vector": (X, "y = MatMul(x, W(4))"),
    "rows as columns": (X, "t = Transpose(x); y = MatMul(W(3 4), t)"),
    "several entries per row": (X, "y = Reshape(x, I(-1 2))"),
    "output without rows": (X, "y = Neg(x); y1 = Abs(W(3)); y2 = Shape<start=1>(x)"),
    "dead random node": (X, "r = RandomUniformLike(x); y = Neg(x)"),
    "mean over time": (SEQ, "y = ReduceMean(x, I(1))"),
    "time folded into rows": (
        SEQ,
        "a = Reshape(x, I(-1 4)); b = MatMul(a, W(4 4)); s = Shape(x); y = Reshape(b, s)",
    ),
    "rows interleaved and restored": (
        SEQ,
        "t = Transpose<perm=[1,0,2]>(x); a = Reshape(t, I(-1 4)); b = Gemm(a, W(4 4));"
        "s = Shape(t); y = Reshape(b, s)",
    ),
    "state of zeros": (
        X,
        N + "s = Concat<axis=0>(I(2), n, I(4)); z = ConstantOfShape(s); y = Add(z, x)",
    ),
    "class token": (
        SEQ,
        N + "s = Concat<axis=0>(n, I(1 1)); c = Expand(W(1 1 4), s); y = Concat<axis=1>(c, x)",
    ),
    "weights tiled per row": (
        X,
        N + "s = Concat<axis=0>(n, I(1)); t = Tile(W(1 4), s); y = Mul(x, t)",
    ),
    "slice of all rows": (X, N + "a = Slice(x, I(0), n); y = Slice(a, I(0 1), I(1000000000 3))"),
    "product of a shape": (
        SEQ,
        "s = Shape<end=2>(x); p = ReduceProd(s); t = Concat<axis=0>(p, I(4)); y = Reshape(x, t)",
    ),
    "each row gathers itself": (X, POSITION + "y = Gather(x, p)"),
    "flat index within the row": (
        X,
        COLUMN + "o = Mul(c, i(4)); r = Range(i(1), i(4), i(1)); k = Add(o, r);"
        "v = Reshape(x, I(-1)); y = Gather(v, k)",
    ),
    "each row writes to itself": (X, COLUMN + "u = Neg(x); y = ScatterND(x, c, u)"),
    "branch on a length": (
        SEQ,
        "t = Shape<start=1, end=2>(x); c = Greater(t, I(2)); y = "
        + make_branches("Neg(x)", "Abs(x)")
        + "(c)",
    ),
    "branch that no row count takes": (
        X,
        N + "c = Greater(n, I(0)); y = " + make_branches("Neg(x)", "Softmax<axis=0>(x)") + "(c)",
    ),
    "loop": (
        X,
        "y, y1 = Loop<body = b (int64 k, bool go, s) => (on, t, u) { on = Identity(go);"
        't = MatMul(s, W(4 4)); u = Add(s, x) }>(i(3), "", x)',
    ),
    "scan over time": (
        "float[batch, 5, 4] x, float[batch, 4] h",
        "y, y1 = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],"
        "body = b (s, e) => (t, u) { t = Add(s, e); u = Neg(t) }>(h, x)",
    ),
    "sequence": (
        X,
        "s = SplitToSequence<axis=1>(x, i(3)); y = SequenceAt(s, i(-1));"
        "t = SequenceConstruct(x, y); y1 = SequenceAt(t, i(0))",
    ),
    "lstm": make_recurrent_graph("LSTM", 4, "h, h"),
    "gru": make_recurrent_graph("GRU", 3, "h"),
    "rnn": make_recurrent_graph("RNN", 1, "h"),
    "unnamed time and batch": (
        "float[?, ?, 4] x",
        "y = LSTM<hidden_size=2>(x, W(1 8 4), W(1 8 2))",
    ),
    "free image size": (
        "float[batch, 4, h, w] x",
        'a = Conv<pads=[1,1,1,1]>(x, W(2 4 3 3)); b = Resize<mode="linear">(a, "", F(1 1 2 2));'
        "c = MaxPool<kernel_shape=[2,2]>(b); y = Flatten(c)",
    ),
    "resize to sizes": (IMAGE, N + 's = Concat<axis=0>(n, I(4 3 9)); y = Resize(x, "", "", s)'),
    "einsum": (SEQ, 'y = Einsum<equation="bqd,bkd->bqk">(x, x)'),
    "spectrogram": ("float[batch, 32, 1] x", "y = STFT(x, i(4), W(8))"),
    "static quantization": (X, f"q = QuantizeLinear(x, {Q}); y = DequantizeLinear(q, {Q})"),
    "quantized weights": (
        X,
        "q, s, z = DynamicQuantizeLinear(W(4 2)); w = DequantizeLinear(q, s, z); y = MatMul(x, w)",
    ),
    "quantized operators": (
        BYTES,
        f"a = QLinearMatMul(x, {Q}, U(4 4), {Q}, {Q}); b = ms.QLinearAdd(a, {Q}, x, {Q}, {Q});"
        f"c = ms.QLinearConcat<axis=1>({Q}, a, {Q}, b, {Q}); y = ms.QGemm(c, {Q}, U(8 2), {Q});"
        f"y1 = ms.QLinearSoftmax<opset=13>(b, {Q}, {Q}); y2 = ms.QLinearSigmoid(b, {Q}, {Q})",
    ),
    "quantized pooling": (
        "uint8[batch, 2, 4, 4] x",
        f"a = ms.QLinearAveragePool<kernel_shape=[2,2]>(x, {Q}, {Q});"
        f"y = ms.QLinearGlobalAveragePool(a, {Q}, {Q})",
    ),
    "four-bit weights": (
        "float[batch, 32] x",
        "y = ms.MatMulNBits<K=32, N=2, bits=4, block_size=32>(x, U(2 1 16), W(2))",
    ),
    "fused layers": (
        SEQ,
        "a = ms.FusedMatMul<transB=1>(x, W(4 4)); b = ms.BiasGelu(a, W(4)); c = ms.FastGelu(b);"
        "d = ms.SkipLayerNormalization(c, x, W(4), W(4));"
        "y = SimplifiedLayerNormalization(d, W(4))",
    ),
    "fused convolution": (IMAGE, 'y = ms.FusedConv<activation="Relu">(x, W(2 4 3 3))'),
    "fused bert": (
        "int32[batch, time] x, int32[batch, time] mask",
        "e, k = ms.EmbedLayerNormalization(x, x, W(2 4), W(8 4), W(2 4), W(4), W(4), mask);"
        "y = ms.Attention<num_heads=2>(e, W(4 12), W(12), k);"
        'y1 = ms.MultiHeadAttention<num_heads=2>(e, e, y, "", mask)',
    ),
    "rotary embedding": (
        SEQ + ", int64[batch, time] p",
        "y = ms.RotaryEmbedding(x, p, W(8 2), W(8 2));"
        "y1 = ms.RotaryEmbedding(x, I(1), W(8 2), W(8 2))",
    ),
    "distances to fixed points": (X, 'y = ms.CDist<metric="sqeuclidean">(x, W(5 4))'),
    "old softmax": (SEQ, "y = Softmax(x)", 11),
}

REFUSED = {
    "mean over rows": ("ReduceMean", X, "m = ReduceMean(x, I(0)); y = Sub(x, m)"),
    "mean over rows, with time free": ("ReduceMean", "float[?, ?] x", "y = ReduceMean(x, I(0))"),
    "reduction without axes": ("ReduceMax", X, "m = ReduceMax(x); y = Div(x, m)"),
    "softmax over rows": ("Softmax", X, "y = Softmax<axis=0>(x)"),
    "old softmax over rows": ("Softmax", "float[2, 3, batch] x", "y = Softmax<axis=1>(x)", 11),
    "running sum": ("CumSum", X, "y = CumSum(x, i(0))"),
    "index of the best row": ("ArgMax", X, "y = ArgMax(x)"),
    "top rows": ("TopK", X, "y, y1 = TopK<axis=0>(x, I(1))"),
    "non-zero": ("NonZero", X, "y = NonZero(x)"),
    "pooling indices": ("MaxPool", IMAGE, "y, y1 = MaxPool<kernel_shape=[2,2]>(x)"),
    "gram matrix": ("MatMul", X, "t = Transpose(x); y = MatMul(x, t)"),
    "transposed rows times a vector": (
        "MatMul",
        "float[4, batch] x",
        "t = Transpose(x); y = MatMul(t, W(4))",
    ),
    "covariance": ("Gemm", X, "y = Gemm<transA=1>(x, x)"),
    "einsum over rows": ("Einsum", X, 'y = Einsum<equation="bi,bj">(x, x)'),
    "dynamic quantization": ("DynamicQuantizeLinear", X, "y, s, z = DynamicQuantizeLinear(x)"),
    "fused dynamic quantization": (
        "DynamicQuantizeMatMul",
        X,
        f"y = ms.DynamicQuantizeMatMul(x, U(4 2), {Q})",
    ),
    "a scale per row": ("QuantizeLinear", X, "y = QuantizeLinear<axis=0>(x, F(1 2))"),
    "training batch norm": (
        "BatchNormalization",
        X,
        "y, m, v = BatchNormalization<training_mode=1>(x, W(4), W(4), W(4), W(4))",
    ),
    "training dropout": ("Dropout", X, "t = Cast<to=9>(i(1)); y = Dropout(x, f(0.5), t)"),
    "shared noise": ("RandomNormal", X, "r = RandomNormal<shape=[4]>(); y = Add(x, r)"),
    "unknown operator": ("Mystery", X, "y = local.Mystery(x)"),
    "legacy broadcasting": ("Add", X, "y = Add<broadcast=1, axis=0>(x, W(1))", 6),
    "squeeze without axes": ("Squeeze", X, "y = Squeeze(x)"),
    "fixed axis against rows": ("Add", X, "y = Add(x, W(3 4))"),
    "rows against features": ("Add", X, "s = ReduceSum<keepdims=0>(x, I(1)); y = Add(x, s)"),
    "reshape that swaps": ("Reshape", X, "y = Reshape(x, I(4 -1))"),
    "reshape for even counts": ("Reshape", X, "y = Reshape(x, I(-1 8))"),
    "reshape for one row": ("Reshape", X, "y = Reshape(x, I(1 4))"),
    "interleaved output": ("Flatten", X, "t = Transpose(x); f = Flatten<axis=0>(t); y = Neg(f)"),
    "interleaved against plain": (
        "Add",
        X,
        "t = Transpose(x); a = Reshape(t, I(-1)); b = Reshape(x, I(-1)); y = Add(a, b)",
    ),
    "tiled rows": ("Tile", X, "y = Tile(x, I(2 1))"),
    "doubled rows": ("Concat", X, "y = Concat<axis=0>(x, x)"),
    "first thousand rows": ("Slice", X, "y = Slice(x, I(0), I(1000))"),
    "reversed rows": ("Slice", X, "y = Slice(x, I(-1), I(-9999999999), I(0), I(-1))"),
    "table cut to the row count": ("Slice", X, N + "t = Slice(W(64 4), I(0), n); y = Add(x, t)"),
    "shifted rows": ("Pad", X, "y = Pad(x, I(1 0 -1 0))"),
    "first row": ("Gather", X, "r = Gather(x, i(0)); y = Sub(x, r)"),
    "row chosen by data": ("Gather", X + ", int64[batch] k", "y = Gather(x, k)"),
    "write to the first row": (
        "ScatterND",
        X,
        "k = Unsqueeze(I(0), I(0)); y = ScatterND(x, k, W(1 4))",
    ),
    "triangle": ("Trilu", X, "y = Trilu(x)"),
    "interpolated matrix": ("Resize", X, 'y = Resize<mode="linear">(x, "", F(1 2))'),
    "divided by the row count": ("Div", X, N + "f = Cast<to=1>(n); y = Div(x, f)"),
    "row count as output": ("Size", X, "y = Size(x)"),
    "row count as a length": ("Expand", X, N + "s = Concat<axis=0>(n, n, I(4)); y = Expand(x, s)"),
    "position added": ("Range", X, COLUMN + "f = Cast<to=1>(c); y = Add(x, f)"),
    "position looked up": ("Range", X, POSITION + "y = Gather(W(64 4), p)"),
    "previous row": ("Gather", X, POSITION + "k = Add(p, i(-1)); y = Gather(x, k)"),
    "flat index into the next row": (
        "Gather",
        X,
        COLUMN + "o = Mul(c, i(4)); r = Range(i(0), i(5), i(1)); k = Add(o, r);"
        "v = Reshape(x, I(-1)); y = Gather(v, k)",
    ),
    "branch on a large row count": (
        "If",
        X,
        N + "c = Greater(n, I(5000)); y = " + make_branches("Neg(x)", "Abs(x)") + "(c)",
    ),
    "branch on data": (
        "If",
        "bool[batch] c, " + X,
        "y = " + make_branches("Neg(x)", "Abs(x)") + "(c)",
    ),
    "loop once per row": (
        "Loop",
        X,
        N + "y = Loop<body = b (int64 k, bool go, s) => (on, t) { on = Identity(go);"
        't = Neg(s) }>(n, "", x)',
    ),
    "scan over rows": (
        "Scan",
        X,
        "s, y = Scan<num_scan_inputs=1,"
        "body = b (s0, e) => (t, u) { t = Add(s0, e); u = Neg(t) }>(W(4), x)",
    ),
    "rows as time": (
        "LSTM",
        "float[batch, 1, 4] x",
        "y = LSTM<hidden_size=2>(x, W(1 8 4), W(1 8 2))",
    ),
    "vector as one sample": ("Normalizer", "float[batch] x", 'y = ml.Normalizer<norm="L1">(x)'),
    "stop words": (
        "StringNormalizer",
        "string[batch] x",
        'y = StringNormalizer<stopwords=["a"]>(x)',
    ),
    "sequence as output": ("SplitToSequence", X, "y = SplitToSequence<axis=1>(x)"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_row_independent_graph_is_accepted(name):
    model = parse_graph(*ACCEPTED[name])
    proof, rng = RowProof(model), np.random.default_rng(0)
    assert proof.refusal is None
    compared_count = reference.check_batched_runs(
        reference.create_session(model),
        proof,
        lambda row_count: reference.make_random_feed(model, proof, rng, row_count),
    )
    assert compared_count == len(reference.ROW_COUNTS)


@pytest.mark.parametrize("name", REFUSED)
def test_row_dependent_graph_is_refused_statically(name):
    expected_operator, *graph = REFUSED[name]
    proof = RowProof(parse_graph(*graph))
    assert isinstance(proof.refusal, Refusal)
    assert f"({expected_operator})" in proof.refusal.reason
    assert proof.general is None
    assert proof.prove({}, {}) == proof.refusal
