"""Sessions of a compiled model equal plain onnxruntime, and share one file."""

import gc
import os
import shutil
import tempfile

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from engine.errors import InvalidArgumentError, InvalidModelError
from engine.model import compile_model, load_model
from engine.options import BUILT_IN_OPTIONS
from tests import zoo
from tests.benchmarks.workloads import MODELS
from tests.graphs.models import layers, of_nodes, tensor
from tests.model.support import (
    FEED,
    LARGE,
    assert_exact,
    compile_source,
    make_forest,
    make_model_runner,
    make_nested_model,
    run_session,
)
from tests.support import (
    DOUBLE,
    f32,
    make_reference_runner,
    measure_data_pss,
    parse_model,
    run_python,
)


@pytest.mark.parametrize(
    "name", ["tiny_mlp", "forest", "silero", "magika", "minilm", "resnet18", "basic_pitch", "piper"]
)
def test_published_models_are_bit_equal(name):
    workload = MODELS[name].load()
    compiled = compile_source(workload.model)
    assert compiled.is_mapped
    assert_exact(compiled, workload.model, workload.jobs[0])


def test_int8_model_is_bit_equal():
    compiled = compile_source(zoo.minilm_int8())
    assert compiled.is_mapped
    assert_exact(compiled, zoo.minilm_int8(), MODELS["minilm"].load().jobs[0])


@pytest.mark.parametrize("width", [65, 70, 101])
def test_weights_of_odd_sizes(width):
    proto = layers(width, 4)
    assert_exact(compile_source(proto), proto, {"x": FEED["x"][:, :width].copy()})


def test_weights_in_constants_and_subgraphs():
    proto = make_nested_model()
    loaded = load_model(proto, None)
    assert loaded.proto.ByteSize() < 2000
    compiled = compile_model(loaded, BUILT_IN_OPTIONS)
    assert compiled.is_mapped
    assert compiled.optimized_proto.ByteSize() < 5000
    for flag in True, False:
        feed = {**FEED, "flag": np.array(flag)}
        assert_exact(compiled, proto, feed)
        assert_exact(compile_model(loaded.extract_subgraph(["y"]), BUILT_IN_OPTIONS), proto, feed)


def test_large_tree_attributes():
    proto = make_forest(50_000)
    assert load_model(proto.SerializeToString(), None).proto == proto
    assert_exact(compile_source(proto), proto)


def test_large_constant_that_shape_inference_reads():
    nodes = [
        helper.make_node("SplitToSequence", ["x", "lengths"], ["parts"]),
        helper.make_node("SequenceAt", ["parts", "index"], ["part"]),
        helper.make_node("MatMul", ["part", "w"], ["y"]),
    ]
    values = {"lengths": np.ones(2048, "i8"), "index": np.array(3), "w": np.ones((1, 2**20), "f")}
    initializers = [numpy_helper.from_array(value, name) for name, value in values.items()]
    proto = of_nodes(nodes, [tensor("x", "f", [2048])], [tensor("y", "f", None)], initializers)
    compiled = compile_source(proto)
    assert compiled.is_mapped
    assert_exact(compiled, proto, {"x": np.arange(2048, dtype="f")})


def test_further_sessions_share_the_weights():
    compiled, feed = compile_source(layers(2048, 2)), {"x": np.ones((1, 2048), "f")}
    assert 32 * 2**20 <= compiled.nbytes < 33 * 2**20
    sessions = [compiled.create_session(1)]
    expected = run_session(sessions[0], feed)["y"]
    before = measure_data_pss()
    variant = onnx.ModelProto()
    variant.CopyFrom(compiled.optimized_proto)
    variant.graph.output.append(onnx.ValueInfoProto(name="h1"))
    sessions += compiled.create_session(1), compiled.create_session(1, proto=variant)
    for session in sessions:
        np.testing.assert_array_equal(run_session(session, feed)["y"], expected)
    assert sessions[-1].outputs.names == ("y", "h1")
    assert measure_data_pss() - before < 16 * 2**20


def test_model_survives_deletion_of_every_file(tmp_path, temporary_directory):
    proto, path = make_nested_model(), tmp_path / "model.onnx"
    onnx.save(proto, path)
    loaded = load_model(path, None)
    compiled = compile_model(loaded, BUILT_IN_OPTIONS)
    compiled.create_session(1)
    assert len(list(temporary_directory.iterdir())) == 1
    assert not loaded.has_changed_files()
    path.write_bytes(b"overwritten")
    shutil.rmtree(temporary_directory)
    assert loaded.has_changed_files()
    feed = {**FEED, "flag": np.array(False)}
    assert_exact(compiled, proto, feed)
    assert_exact(compile_model(loaded.extract_subgraph(["y"]), BUILT_IN_OPTIONS), proto, feed)


def test_files_are_removed_with_the_model(temporary_directory):
    session = compile_source(LARGE).create_session(1)
    assert list(temporary_directory.iterdir())
    del session
    assert not list(temporary_directory.iterdir())


def test_next_process_removes_the_files_of_a_killed_one(temporary_directory):
    live = compile_source(LARGE)
    live_paths = set(temporary_directory.iterdir())
    script = "import os; from tests.model.support import *; compiled = compile_source(LARGE)"
    environment = {**os.environ, "TMPDIR": str(temporary_directory)}
    assert run_python(script + "; os.kill(os.getpid(), 9)", env=environment).returncode == -9
    assert set(temporary_directory.glob("onnx-engine-*")) > live_paths
    assert run_python(script, env=environment).returncode == 0
    assert set(temporary_directory.glob("onnx-engine-*")) == live_paths
    assert_exact(live, LARGE)


def test_missing_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    compiled = compile_source(LARGE)
    assert not compiled.is_mapped
    assert [node.op_type for node in compiled.optimized_proto.graph.node] == ["MatMul"] * 2
    assert_exact(compiled, LARGE)
    assert_exact(compiled, LARGE)
    with pytest.raises(InvalidArgumentError, match="is_mapped"):
        compiled.create_session(1, proto=compiled.optimized_proto)


def test_write_failure_falls_back_to_a_plain_session():
    result = run_python("""
        import resource
        from tests.model.support import *
        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))
        for proto, feed in (LARGE, FEED), (make_nested_model(), {**FEED, "flag": np.array(False)}):
            compiled = compile_source(proto)
            assert not compiled.is_mapped
            assert_exact(compiled, proto, feed)
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_each_session_has_new_seeds_unless_they_are_kept():
    proto = parse_model("g () => (float[8] y) { y = RandomNormal<shape = [8], seed = 1.0>() }")
    compiled = compile_source(proto)
    draws = [run_session(compiled.create_session(1), {})["y"].tobytes() for _ in range(3)]
    assert len(set(draws)) == 3
    kept = run_session(compiled.create_session(1, keep_seeds=True), {})["y"]
    np.testing.assert_array_equal(kept, make_reference_runner(proto)({})["y"])


def test_ort_format(tmp_path):
    settings, path = ort.SessionOptions(), tmp_path / "model.ort"
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(path)
    ort.InferenceSession(LARGE.SerializeToString(), settings)
    loaded = load_model(path, None)
    assert (loaded.is_ort_format, loaded.proto, loaded.has_bounded_outputs) == (True, None, False)
    compiled = compile_model(loaded, BUILT_IN_OPTIONS)
    assert (compiled.is_mapped, compiled.optimized_proto) == (False, None)
    assert_exact(compiled, LARGE)


def test_profile_has_one_file_per_session(tmp_path):
    session = compile_source(DOUBLE, profile=tmp_path).create_session(1)
    run_session(session, {"x": f32(1)})
    del session
    gc.collect()
    (path,) = tmp_path.iterdir()
    assert "Add" in path.read_text()


def test_custom_operators():
    text = "g (string[N] x) => (string[N] y) { y = ai.onnx.contrib.StringUpper(x) }"
    proto = parse_model(text, '"": 21, "ai.onnx.contrib": 1')
    compiled = compile_source(proto, custom_ops=[str(zoo.custom_operator_library())])
    assert compiled.is_mapped
    assert run_session(compiled.create_session(2), {"x": np.array(["a"], object)})["y"] == ["A"]
    with pytest.raises(InvalidModelError, match="StringUpper"):
        compile_source(proto)


@pytest.mark.parametrize(
    "config",
    [
        {"session.model_external_initializers_file_folder_path": "."},
        {"session.disable_prepacking": "1"},
        {"any.key": "1"},
    ],
)
def test_config_keys_pass_through(config):
    compiled = compile_source(LARGE, config=config)
    assert compiled.is_mapped
    actual = run_session(compiled.create_session(2), FEED)["y"]
    np.testing.assert_allclose(actual, make_reference_runner(LARGE)(FEED)["y"], rtol=1e-5)


def test_subgraph_reads_relocated_and_remaining_weights():
    proto = layers(800, 2)
    proto.graph.node[1].input[1] = "negated"  # constant folding replaces w1
    proto.graph.node.insert(0, helper.make_node("Neg", ["w1"], ["negated"]))
    loaded = load_model(proto, None)
    compile_model(loaded, BUILT_IN_OPTIONS)
    actual = make_model_runner(loaded.extract_subgraph(["w0", "w1"]))({})
    for weight in proto.graph.initializer:
        np.testing.assert_array_equal(actual[weight.name], numpy_helper.to_array(weight))
