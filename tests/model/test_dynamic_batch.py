"""A graph with a dynamic batch axis gives, in a batch, the bits of the original run job by job."""

import numpy as np
import onnx
import pytest

from engine.analysis.kernels import prove_batch_invariance
from engine.analysis.rows import Refusal, RowProof
from engine.model.dynamic_batch import make_batch_axis_dynamic
from tests import zoo
from tests.analysis.rows.graphs import parse_graph
from tests.model.sessions import OptimizedModel, assert_bit_equal

DENSE = "h = MatMul(x, W(256 256)); y = Tanh(h)"

FIXED_GRAPHS = {
    "dense": ("float[1, 256] x", DENSE),
    "flattened convolution": (
        "float[1, 16, 6, 6] x",
        "c = Conv(x, W(16 16 3 3)); r = Reshape(c, I(1 -1)); y = Gemm(r, W(256 10), W(10))",
    ),
    "fusion that needs static shapes": (
        "float[1, 5, 300] x",
        "h = MatMul(x, W(300 20)); y = Add(h, W(20))",
    ),
    "folded shape computation": (
        "float[1, 4, 6] x",
        "n = Shape<end=1>(x); s = Concat<axis=0>(n, I(24)); r = Reshape(x, s); y = Softmax(r)",
    ),
    "heads folded into the batch": (
        "float[1, 5, 8] x",
        "r = Reshape(x, I(1 5 2 4)); t = Transpose<perm=[0,2,1,3]>(r); h = Reshape(t, I(2 5 4));"
        "s = Softmax(h); y = Reshape(s, I(1 40))",
    ),
    "dynamic length": ("float[1, time, 8] x", "r = Reshape(x, I(1 -1 2 4)); y = Softmax(r)"),
    "recurrent state": (
        "float[5, 1, 4] x, float[1, 1, 2] h",
        'y, y1 = GRU<hidden_size=2>(x, W(1 6 4), W(1 6 2), "", "", h)',
    ),
}


def assert_batch_is_exact(source, directory, make_feed=None):
    optimized, rng = OptimizedModel(source, directory), np.random.default_rng(0)
    dynamic = make_batch_axis_dynamic(optimized.proto)
    shapes = {
        info.name: [dim if isinstance(dim, int) else 3 for dim in info.shape]
        for info in optimized.reference.get_inputs()
    }
    input_axes = RowProof(dynamic).input_axes
    for name, axis in input_axes.items():
        shapes[name][axis] = 1
    feeds = [
        make_feed(rng) if make_feed else {n: rng.random(s, np.float32) for n, s in shapes.items()}
        for _ in range(4)
    ]
    output_axes = prove_batch_invariance(dynamic, input_axes, {}).prove(shapes, {})
    assert not isinstance(output_axes, Refusal), output_axes
    batch = {n: np.concatenate([feed[n] for feed in feeds], a) for n, a in input_axes.items()}
    actual = optimized.open_session(dynamic).run(list(output_axes), batch)
    solo_outputs = zip(*(optimized.reference.run(None, feed) for feed in feeds), strict=True)
    expected = map(np.concatenate, solo_outputs, output_axes.values(), strict=True)
    assert_bit_equal(actual, list(expected))


@pytest.mark.parametrize("name", FIXED_GRAPHS)
def test_fixed_batch_graph_is_batched(name, tmp_path):
    assert_batch_is_exact(parse_graph(*FIXED_GRAPHS[name]), tmp_path)


def test_fixed_batch_resnet_is_batched(tmp_path):
    model = onnx.load(zoo.resnet18())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert_batch_is_exact(model, tmp_path)


def test_fixed_shape_transformer_is_batched(tmp_path):
    model = onnx.load(zoo.minilm())
    for info in model.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, (1, 12), strict=True):
            dim.dim_value = size

    def make_feed(rng):
        return {info.name: rng.integers(0, 2, (1, 12)) for info in model.graph.input}

    assert_batch_is_exact(model, tmp_path, make_feed)


def test_stale_value_info_is_ignored(tmp_path):
    model = onnx.shape_inference.infer_shapes(parse_graph("float[1, 256] x", DENSE))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    assert RowProof(model).refusal is not None
    assert_batch_is_exact(model, tmp_path)


def test_placeholder_names_do_not_equate_axes(tmp_path):
    body = "a = Tanh(x); b = Transpose<perm=[1,0,2]>(a); c = Erf(b); d = Neg(c); y = Softmax(d)"
    model = parse_graph("float[n, t, 4] x", body)
    for dim in model.graph.input[0].type.tensor_type.shape.dim[:2]:
        dim.dim_param = "?"
    optimized = OptimizedModel(model, tmp_path)
    dynamic = make_batch_axis_dynamic(optimized.proto)
    rows = np.random.default_rng(0).random((5, 1, 1, 4), np.float32)
    expected = np.concatenate([optimized.reference.run(None, {"x": row})[0] for row in rows], 1)
    assert RowProof(dynamic).general == {"y": 1}
    assert_bit_equal(optimized.open_session(dynamic).run(None, {"x": rows[:, 0]}), [expected])


@pytest.mark.parametrize(
    "graph",
    [
        ("float[batch, 256] x", DENSE),
        ("float[8, 256] x", DENSE),
        ("float[1, 4] x", "y = Softmax<axis=0>(x)"),
        ("float[batch, 4] x", "y = Reshape(x, I(1 4))"),
        ("float[1, time] x", "y = Reshape(x, I(4 2))"),
        ("float[] x", DENSE),
    ],
)
def test_returns_none_if_no_edit_is_needed_or_suffices(graph, tmp_path):
    assert make_batch_axis_dynamic(OptimizedModel(parse_graph(*graph), tmp_path).proto) is None
