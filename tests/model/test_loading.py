"""Loading, editing and summarizing models."""

import random
import time

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from engine.errors import InvalidModelError
from engine.model import compile_model, load_model, read_model_summary
from engine.options import BUILT_IN_OPTIONS
from engine.runtime.ort_session import WEIGHTS_FILE, OrtSession
from engine.tensors.spec import TensorSpec
from tests import zoo
from tests.graphs.models import layers, of_nodes, save_external, tensor
from tests.model.support import FEED, LARGE, assert_exact, compile_source, make_model_runner
from tests.support import make_reference_runner, parse_model


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a whole ONNX model"),
        (LARGE.SerializeToString()[:-500], "ends too early"),
        (bytes(5_000_000), "not a protobuf"),
    ],
    ids=["empty", "text", "truncated", "zeros"],
)
@pytest.mark.parametrize("read", [load_model, read_model_summary])
def test_unreadable_model_names_its_cause(read, data, message):
    with pytest.raises(InvalidModelError, match=message):
        read(data, None)


def test_damaged_model_loads_or_is_refused():
    rng, data, refused_count = random.Random(0), layers(2, 3).SerializeToString(), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        try:
            read_model_summary(bytes(damaged), None)
            compile_source(bytes(damaged)).create_session(1)
        except InvalidModelError:
            refused_count += 1
    assert refused_count > 100


def test_external_data(tmp_path):
    path = save_external(LARGE, tmp_path / "model.onnx", all_tensors_to_one_file=False)
    proto = onnx.load(path, load_external_data=False)
    for weight in proto.graph.initializer:
        del weight.external_data[1:]  # the length is optional
    assert_exact(compile_model(load_model(proto, tmp_path), BUILT_IN_OPTIONS), LARGE)
    with pytest.raises(InvalidModelError, match="data_dir"):
        load_model(proto, None)
    proto.graph.initializer[0].external_data[0].value = "../w0"
    with pytest.raises(InvalidModelError, match="outside"):
        load_model(proto, tmp_path / "inner")


def test_initializers_become_inputs():
    loaded = load_model(LARGE, None)
    assert loaded.convert_initializers_to_inputs(["x"]) == (loaded, {})
    converted, values = loaded.convert_initializers_to_inputs(["w1", "x"])
    assert (loaded.initializer_names, converted.initializer_names) == (("w0", "w1"), ("w0",))
    actual = make_model_runner(converted)(FEED | values)["y"]
    np.testing.assert_allclose(actual, make_reference_runner(LARGE)(FEED)["y"], rtol=1e-5)


def test_conversion_time_is_linear():
    def measure_seconds(count):
        tensors = [numpy_helper.from_array(np.ones(8, "f"), f"v{i}") for i in range(count)]
        loaded = load_model(of_nodes([], [], [], tensors), None)
        start_time = time.thread_time()
        assert len(loaded.convert_initializers_to_inputs(loaded.initializer_names)[1]) == count
        return time.thread_time() - start_time

    assert measure_seconds(10_000) < 30 * measure_seconds(1000)


def test_subgraph_with_an_extra_input():
    loaded = load_model(LARGE, None)
    assert loaded.tensor_names == {"x", "w0", "w1", "h1", "y"}
    assert loaded.find_dependencies(["y"], ["h1"]) == {"y", "h1", "w1"}
    hidden = make_model_runner(loaded.extract_subgraph(["h1"]))(FEED)
    tail = loaded.extract_subgraph(["y"], extra_inputs=[TensorSpec("h1", np.dtype("f"), None)])
    np.testing.assert_array_equal(
        make_model_runner(tail)(hidden)["y"], make_reference_runner(LARGE)(FEED)["y"]
    )


def test_serialized_model_loads_elsewhere_and_shares_its_weights(tmp_path):
    loaded = load_model(LARGE, None)
    compile_model(loaded, BUILT_IN_OPTIONS)
    serialized = loaded.serialize()
    assert loaded.extract_subgraph(["h1"]).serialize().weights is serialized.weights
    (tmp_path / WEIGHTS_FILE).write_bytes(serialized.weights)
    reloaded = load_model(serialized.model_bytes, tmp_path)
    assert_exact(compile_model(reloaded, BUILT_IN_OPTIONS), LARGE)


def test_context_model_keeps_its_path(tmp_path):
    node = helper.make_node("EPContext", ["x"], ["y"], domain="com.microsoft", embed_mode=0)
    path = tmp_path / "model.onnx"
    onnx.save(of_nodes([node], [tensor("x", "f", [1])], [tensor("y", "f", [1])]), path)
    assert load_model(path, None).serialize().context_path == path


@pytest.mark.parametrize(
    "get_source",
    [
        zoo.minilm,
        zoo.forest,
        zoo.magika,
        lambda: parse_model("""
            g (float s, seq(float[N]) q, float[2] w) => (float[2] y, int64 n) <float[2] w = {1, 2}>
            { y = Mul(s, w)  n = SequenceLength(q) }"""),
        lambda: of_nodes(
            [helper.make_node("Abs", ["x"], ["y"])],
            [tensor("x", "f", ["N"])],
            [onnx.ValueInfoProto(name="y")],
        ),
    ],
)
def test_summary_agrees_with_a_session(get_source):
    summary, loaded = read_model_summary(get_source(), None), load_model(get_source(), None)
    session = OrtSession(loaded.serialize(), BUILT_IN_OPTIONS, 1)
    assert summary.inputs == loaded.mark_scalars(session.inputs)
    assert summary.overridable == loaded.mark_scalars(session.overridable)
    assert summary.metadata == session.metadata
    for actual, expected in zip(summary.outputs, session.outputs, strict=True):
        assert (actual.name, actual.dtype) == (expected.name, expected.dtype)
        assert actual.containers == expected.containers
        assert actual.allows(expected.shape)


def test_summary_detects_changed_external_data(tmp_path):
    summary = read_model_summary(save_external(LARGE, tmp_path / "model.onnx"), None)
    assert not summary.has_changed_files()
    (tmp_path / "weights.bin").write_bytes(b"changed")
    assert summary.has_changed_files()
