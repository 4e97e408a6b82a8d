"""Every type and kind of graph that onnxruntime runs."""

import numpy as np
import pytest
from onnx import helper

import engine
from tests import zoo
from tests.graphs.models import identity, of_nodes, tensor
from tests.support import TIMEOUT_SECONDS, f32, make_reference_runner, occupy_workers, parse_model

PLAIN = ["bool", "float16", "float32", "float64"]
PLAIN += [f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)]
EXOTIC = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
ML = '"": 21, "ai.onnx.ml": 3'


@pytest.mark.parametrize("dtype", [*PLAIN, *EXOTIC, "object"])
def test_round_trip_alone_and_batched(session, dtype):
    session.add_graph("g", identity(dtype, ["N", 3]))
    assert session.describe("g").inputs["x"].dtype == dtype
    grid = np.arange(12).reshape(3, 4).T
    grid = (grid.astype(str) if dtype == "object" else grid).astype(dtype)
    inputs = [grid, grid[:0], grid[1:2], grid[::-1], np.tile(grid, (10_000, 1))] * 2
    with occupy_workers(session):
        jobs = [session.run_graph_async("g", {"x": x}) for x in inputs]
    for job, x in zip(jobs, inputs, strict=True):
        y = job.result(TIMEOUT_SECONDS)["y"]
        assert (y.dtype, y.shape, y.flags.writeable) == (x.dtype, x.shape, True)
        assert (y == x).all()


@pytest.mark.parametrize("shape", [(), (3,), (3, 3)])
@pytest.mark.parametrize("dtype", [*EXOTIC, "int4", "uint4"])
def test_low_precision_types_keep_their_values(session, dtype, shape):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        helper.make_node("Cast", ["x"], ["upcast"], to=1),
        helper.make_node("Cast", ["z"], ["downcast"], to=code),
    ]
    inputs = [tensor("x", dtype, shape), tensor("z", np.float32, shape)]
    outputs = [tensor("upcast", np.float32, shape), tensor("downcast", dtype, shape)]
    session.add_graph("g", of_nodes(nodes, inputs, outputs))
    values = (np.arange(np.prod(shape)).reshape(shape) % 7 + 1).tolist()
    result = session.run_graph("g", {"x": values, "z": values})
    assert result["downcast"].dtype == dtype
    assert result["upcast"].tolist() == result["downcast"].tolist() == values


def test_bfloat16_beside_text(session):
    text = """g (bfloat16[N] x, string[M] words) => (float[N] y, string[M] same) {
        y = Cast<to = 1>(x)  same = Identity(words) }"""
    session.add_graph("g", parse_model(text))
    inputs = {"x": [1.5], "words": ["é"]}
    assert session.run_graph("g", inputs) == {"y": 1.5, "same": "é"}
    with pytest.raises(engine.ExecutionError, match=r"'words'.*returns bfloat16"):
        session.run_graph("g", inputs, outputs=["x", "same"])


@pytest.mark.parametrize(("kind", "items"), [("float", [[1, 2], [3]]), ("string", [["a"], []])])
def test_sequences(session, kind, items):
    text = f"g (seq({kind}[N]) x) => (seq({kind}[N]) y) {{ y = Identity(x) }}"
    session.add_graph("g", parse_model(text))
    for x in items, []:
        assert [item.tolist() for item in session.run_graph("g", {"x": x})["y"]] == x
    for bad in 3, [None], [[object()]]:
        with pytest.raises(engine.InvalidArgumentError, match="'x' must be seq"):
            session.run_graph_async("g", {"x": bad})


def test_a_sequence_is_captured(session):
    session.add_graph("g", parse_model("g (seq(float) x) => (seq(float) y) { y = Identity(x) }"))
    x = [f32(1)]
    with occupy_workers(session):
        job = session.run_graph_async("g", {"x": x})
        x.pop()[0] = 2
    assert job.result(TIMEOUT_SECONDS)["y"] == [1]


def test_maps(session):
    text = """g (map(string, float) x) => (float[1, 2] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) }"""
    session.add_graph("in", parse_model(text, ML))
    assert session.run_graph("in", {"x": {"b": 2}})["y"].tolist() == [[0, 2]]
    assert session.run_graph("in", session.describe("in").zeros())["y"].tolist() == [[0, 0]]
    with pytest.raises(engine.InvalidArgumentError, match=r"map\(string, float32"):
        session.run_graph_async("in", {"x": {1: 2.0}})
    session.add_graph("out", zoo.forest())
    inputs = session.describe("out").random({"x": (3, 32)}, seed=1)
    name = "output_probability"
    assert (
        session.run_graph("out", inputs)[name] == make_reference_runner(zoo.forest())(inputs)[name]
    )


def test_optionals(session):
    text = """g (optional(float[N]) x) => (bool has, optional(float[N]) y) {
        has = OptionalHasElement(x)  y = Identity(x) }"""
    session.add_graph("g", parse_model(text))
    assert session.run_graph("g", {"x": [2]}) == {"has": True, "y": 2}
    assert session.run_graph("g", {"x": None}) == {"has": False, "y": None}
    assert session.run_graph("g", {}) == {"has": False, "y": None}


def test_a_graph_with_no_input(session):
    session.add_graph(
        "g", parse_model("g () => (float[2] y) { y = Constant<value = float[2] {1, 2}>() }")
    )
    session.build_graph("g", {})
    session.run_graph("g", {})["y"][:] = 0
    assert session.run_graph("g", {})["y"].tolist() == [1, 2]


def test_an_overridable_initializer(session):
    text = "g (float[N] x, float[1] k = {10}) => (float[N] y) { y = Add(x, k) }"
    session.add_graph("g", parse_model(text))
    info = session.describe("g")
    assert (info.inputs.names, info.optional_inputs.names) == (("x",), ("k",))
    extras = [{}, {"k": [1]}, {}, {"k": [2]}]
    with occupy_workers(session):
        jobs = [session.run_graph_async("g", {"x": [1], **extra}) for extra in extras]
    assert [job.result(TIMEOUT_SECONDS)["y"] for job in jobs] == [11, 2, 11, 3]


def test_a_library_of_custom_operators(session):
    library = zoo.custom_operator_library()
    text = "g (string[N] x) => (string[N] y) { y = ai.onnx.contrib.StringUpper(x) }"
    proto = parse_model(text, '"": 21, "ai.onnx.contrib": 1')
    assert "StringUpper" in engine.check_model_support(proto).reason
    session.add_graph("g", proto, custom_ops=[library])
    assert session.run_graph("g", {"x": ["abc"]})["y"].tolist() == ["ABC"]
    assert session.get_outputs("g", ["y"], {"x": ["d"]})["y"].tolist() == ["D"]
    assert "StringUpper" in session.describe("g").batching.reason
    with pytest.raises(engine.InvalidArgumentError, match=r"custom_ops.*nope\.so"):
        session.add_graph("h", proto, custom_ops=["nope.so"])
