"""``describe``: looking tensors up, metadata, and making inputs."""

import numpy as np
import pytest
from google.protobuf.internal import api_implementation
from onnx import helper

import engine
from tests import zoo
from tests.graphs.models import identity
from tests.support import RUNNING_SUM, f32, parse_model

MIXED = parse_model("""
    mixed (float[batch, 3] x, int64[batch, ?] ids, int32[2, 2] fixed, bool flag, string[1] text)
        => (float[batch, 3] y, int32[2, 2] z) { y = Relu(x)  z = Neg(fixed) }""")


@pytest.fixture
def info(session):
    session.add_graph("g", MIXED)
    return session.describe("g")


def test_inputs_and_outputs(info):
    assert [(s.name, s.dtype, s.shape, s.nbytes) for s in info.inputs] == [
        ("x", np.float32, ("batch", 3), None),
        ("ids", np.int64, ("batch", None), None),
        ("fixed", np.int32, (2, 2), 16),
        ("flag", np.bool_, (), 1),
        ("text", object, (1,), None),
    ]
    assert [str(spec) for spec in info.outputs] == ["float32 [batch, 3]", "int32 [2, 2]"]


def test_looking_up_by_name_or_index(info):
    assert info.inputs["fixed"] is info.inputs[2]
    assert info.outputs.index("z") == 1
    assert "x" in info.inputs
    assert "x" not in info.outputs
    with pytest.raises(engine.NotFoundError, match="no tensor 'w'; known: 'y', 'z'"):
        info.outputs["w"]


@pytest.mark.parametrize(("declared", "shown"), [(None, None), ([], ()), ([-1, 2], (None, 2))])
def test_unknown_rank_scalars_and_negative_sizes(session, declared, shown):
    session.add_graph("g", identity(np.float32, declared))
    assert session.describe("g").inputs[0].shape == shown


def test_metadata(session):
    proto = identity(np.float32)
    proto.producer_name, proto.doc_string = "maker", "text"
    helper.set_model_props(proto, {"labels": "cat,dog"})
    session.add_graph("g", proto)
    session.describe("g").metadata.clear()
    expected = {"producer_name": "maker", "description": "text", "labels": "cat,dog", "version": 0}
    assert session.describe("g").metadata.items() >= expected.items()
    if api_implementation.Type() == "python":  # that protobuf refuses all text but UTF-8
        return
    session.add_graph("latin", proto.SerializeToString().replace(b"maker", b"m\xe4ker"))
    assert session.describe("latin").metadata["labels"] == "cat,dog"


def test_variables_are_not_inputs(session):
    session.add_graph("g", RUNNING_SUM, variables={"total": engine.Variable("next", f32(0))})
    info = session.describe("g")
    assert (info.inputs.names, info.outputs.names, *info.variables) == (("x",), ("y",), "total")


def test_zero_and_random_inputs(session, info):
    shapes = {"x": (4, 3), "ids": (4, 1), "fixed": (2, 2), "flag": (), "text": (1,)}
    zeros, drawn = info.zeros({"x": (4, 3)}), info.random({"x": [4, 3]}, seed=1)
    for inputs in zeros, drawn:
        assert {name: value.shape for name, value in inputs.items()} == shapes
        assert all(inputs[spec.name].dtype == spec.dtype for spec in info.inputs)
        assert (session.run_graph("g", inputs)["y"] == inputs["x"]).all()
    assert drawn["x"].all()
    assert not zeros["x"].any()
    assert (info.random({"x": (4, 3)}, seed=1)["x"] == drawn["x"]).all()


@pytest.mark.parametrize(
    "shapes", [{"w": (1,)}, {"x": (1, 4)}, {"x": (-1, 3)}, {"x": 3}, [(1, 3)], {"x": (2**62, 3)}]
)
def test_bad_shapes(info, shapes):
    with pytest.raises(engine.InvalidArgumentError, match=r"'[wx]'|shapes"):
        info.zeros(shapes)


def test_a_published_model_runs_on_inputs_made_from_its_description(session):
    session.add_graph("g", zoo.minilm())
    inputs = session.describe("g").random({"input_ids": (2, 5)}, seed=0)
    assert session.run_graph("g", inputs)["last_hidden_state"].shape == (2, 5, 384)
