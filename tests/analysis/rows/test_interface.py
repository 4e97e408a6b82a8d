"""The results of `RowProof`: row axes, results per shape, and reasons."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

from engine.analysis.rows import Refusal, RowProof
from tests.analysis.rows.graphs import parse_graph
from tests.analysis.rows.test_rules import X, make_branches

MIXING = "Softmax<axis=0>(x)"


@pytest.mark.parametrize(
    ("inputs", "body", "axes"),
    [
        ("float[?, ?] x, float[2, ?, 1] h", "y = Add(x, h)", {"x": 0, "h": 1}),
        ("float[time, batch] x", "y = Neg(x)", {"x": 1}),
        ("float[?, ?] x, float[?] bias", "y = Add(x, bias)", {"x": 0, "bias": None}),
        ("float[t] bias, float[batch, t] x", "y = Add(x, bias)", {"bias": None, "x": 0}),
        ("float[n, 4] x, float[m, 4] z", "y = Add(x, z)", {"x": 0, "z": 0}),
        ("float[n, 4] x, float[m, 4] z", "y = Gemm<transB=1>(x, z)", {"x": 0, "z": None}),
        (X + ", float gain", "y = Mul(x, gain)", {"x": 0, "gain": None}),
    ],
)
def test_finds_the_row_axes(inputs, body, axes):
    proof = RowProof(parse_graph(inputs, body))
    assert proof.input_axes == axes
    assert proof.general is not None
    assert proof.decisive == frozenset()


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ("float[1, 4] x", "no input has a dynamic axis"),
        ("float[] x", "input 'x' is not a tensor of declared rank"),
        ("seq(float[n]) x", "input 'x' is not a tensor"),
        ("float[n, n] x", "axis 1 of input 'x' cannot hold rows"),
        ("float[1, time] x", "input 'x' fixes its first axis at 1"),
    ],
)
def test_refusal_names_the_input(inputs, reason):
    proof = RowProof(parse_graph(inputs, "y = Softmax(x)"))
    assert reason in proof.refusal.reason
    assert proof.input_axes == {"x": None}


def test_refusal_names_the_node():
    proof = RowProof(parse_graph(X, "[centre] y = " + MIXING))
    assert proof.refusal == Refusal("node 'centre' (Softmax) combines values from different rows")


def test_shared_inputs_get_no_row_axis():
    model = parse_graph("float[?, 4] x, float[?, 4] w", "y = Neg(x); y1 = Neg(w)")
    assert RowProof(model).general == {"y": 0, "y1": 0}
    proof = RowProof(model, shared=["w"])
    assert (proof.input_axes, proof.general) == ({"x": 0, "w": None}, {"y": 0, "y1": None})


def test_an_input_with_an_initializer_is_a_constant():
    proof = RowProof(parse_graph(X + ", int64[1] constant0", "y = ReduceSum(x, I(1))"))
    assert (proof.input_axes, proof.general) == ({"x": 0}, {"y": 0})


def test_proof_depends_on_input_value():
    proof = RowProof(
        parse_graph(X + ", int64 axis, float[4, 4] w", "a = MatMul(x, w); y = CumSum(a, axis)")
    )
    shapes = {"x": (1, 4), "axis": (), "w": (4, 4)}
    assert (proof.refusal, proof.general, proof.decisive) == (None, None, {"axis"})
    assert proof.prove(shapes, {"axis": np.array(1)}) == {"y": 0}
    assert "(CumSum)" in proof.prove(shapes, {"axis": np.array(0)}).reason


def test_proof_depends_on_axis_length():
    body = (
        "t = Shape<start=1>(x); c = Equal(t, I(777)); y = "
        + make_branches(MIXING, "Neg(x)")
        + "(c)"
    )
    proof = RowProof(parse_graph("float[batch, time] x", body))
    assert (proof.refusal, proof.general) == (None, None)
    assert proof.prove({"x": (777, 776)}, {}) == {"y": 0}
    assert "(Softmax)" in proof.prove({"x": (1, 777)}, {}).reason


def test_reshape_is_proven_for_divisible_lengths():
    proof = RowProof(parse_graph("float[batch, time] x", "y = Reshape(x, I(-1 4))"))
    assert proof.prove({"x": (1, 8)}, {}) == {"y": 0}
    assert isinstance(proof.prove({"x": (2, 6)}, {}), Refusal)


def test_reshape_rewritten_by_optimizer_is_proven_only_for_matching_sizes():
    body = "n = Shape<end=1>(x); s = Concat<axis=0>(n, I(4)); y = Reshape(x, s)"
    proof = RowProof(parse_graph("float[batch, time] x", body))
    assert proof.prove({"x": (1, 4)}, {}) == {"y": 0}
    assert isinstance(proof.prove({"x": (1, 2)}, {}), Refusal)


def test_empty_axis_is_proven_separately():
    proof = RowProof(parse_graph("float[batch, time] x", "y = Reshape(x, I(-1))"))
    assert proof.general is None
    assert proof.prove({"x": (1, 5)}, {}) == {"y": 0}
    assert isinstance(proof.prove({"x": (1, 0)}, {}), Refusal)


@pytest.mark.parametrize(("axis", "general"), [(1, {"y": 0}), (0, None)])
def test_local_functions_are_analyzed(axis, general):
    function = """<domain: "local", opset_import: ["": 21]>
        Normalise <along> (a) => (b) { b = Softmax<axis: int = @along>(a) }"""
    model = parse_graph(X, f"y = local.Normalise<along={axis}>(x)", functions=function)
    assert RowProof(model).general == general


def test_static_row_count_of_intermediate_tensor_is_refused():
    model = parse_graph(X, "a = Neg(x); s = Shape(a); y = Reshape(a, s)")
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 4]))
    assert RowProof(model).general == {"y": 0}
    model.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.FLOAT, [1, 4]))
    assert "declared shape" in RowProof(model).refusal.reason


def test_external_weights_and_huge_constants_are_known_by_shape():
    body = "h = ConstantOfShape(I(4 99999999999)); a = MatMul(x, W(4 4)); y = MatMul(a, h)"
    model = parse_graph(X, body)
    weights = model.graph.initializer[1]
    weights.ClearField("raw_data")
    weights.data_location = TensorProto.EXTERNAL
    weights.external_data.add(key="location", value="missing.bin")
    before = model.SerializeToString()
    assert RowProof(model).general == {"y": 0}
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    "body", ["y = Add(x, missing)", "y = Concat(x, x)", "y = Conv(x)", "y = Reshape(x, I(0 0 0))"]
)
def test_invalid_graph_is_refused(body):
    assert RowProof(parse_graph(X, body)).refusal is not None


def test_proving_imports_nothing():
    script = """
import sys
from engine.analysis.rows import RowProof
from tests.analysis.rows.test_rules import ACCEPTED, parse_graph
models = [parse_graph(*graph) for graph in ACCEPTED.values()]
before = set(sys.modules)
assert not any(RowProof(model).refusal for model in models)
assert set(sys.modules) == before, set(sys.modules) - before
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
