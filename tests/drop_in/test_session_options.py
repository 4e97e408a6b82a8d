"""Each setting is honoured by the engine, or the session runs on plain onnxruntime."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import engine
from tests import zoo
from tests.drop_in.comparison import assert_identical, get_graph_stats, make_settings
from tests.support import DOUBLE, f32, parse_model

LEVELS = ort.GraphOptimizationLevel
GELU = parse_model("""
    gelu (float[N, 8] x) => (float[N, 8] y)
        <float root = {1.4142135}, float one = {1}, float half = {0.5},
         float[8] bias = {0, 1, 0, 1, 0, 1, 0, 1}> {
        biased = Add(x, bias)
        scaled = Div(biased, root)
        error = Erf(scaled)
        shifted = Add(error, one)
        product = Mul(biased, shifted)
        y = Mul(product, half)
    }""", '"": 17').SerializeToString()  # fmt: skip
FEED = {"x": np.linspace(-3, 3, 64, dtype=np.float32).reshape(8, 8)}


def compare_sessions(source, settings, feed=FEED, **options):
    """Return the drop-in and its result, which equals that of plain onnxruntime."""
    model = engine.InferenceSession(source, settings, **options)
    expected = ort.InferenceSession(source, settings, **options).run(None, feed)
    assert_identical(model.run(None, feed), expected)
    return model, expected[0]


@pytest.mark.parametrize("level", LEVELS.__members__.values())
def test_optimization_level_is_honoured(level):
    model, _ = compare_sessions(GELU, make_settings(graph_optimization_level=level))
    assert (model.fallback_reason is None) == (level != LEVELS.ORT_ENABLE_LAYOUT)


def test_config_entry_that_changes_results_is_scheduled():
    settings = make_settings()
    _, default_result = compare_sessions(GELU, settings)
    settings.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    model, result = compare_sessions(GELU, settings)
    assert (result != default_result).any()
    assert get_graph_stats(model)["succeeded"] == 1


def test_later_changes_to_the_settings_have_no_effect():
    settings = make_settings()
    model, expected = compare_sessions(GELU, settings)
    settings.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(FEED["x"])}
    assert_identical(model.run_with_ort_values(None, feed)[0].numpy(), expected)


def test_free_dimension_override_falls_back():
    settings = make_settings()
    settings.add_free_dimension_override_by_name("N", 8)
    model, _ = compare_sessions(GELU, settings)
    assert model.get_inputs()[0].shape == [8, 8]
    assert "free dimension of input 'x'" in model.fallback_reason


@pytest.mark.parametrize("method", ["shared", "external", "file"])
def test_replaced_initializer_falls_back(method, tmp_path):
    proto = parse_model("scale (float[N, 8] x) => (float[N, 8] y) { y = Mul(x, weight) }")
    proto.graph.initializer.append(numpy_helper.from_array(np.ones((8, 8), "f"), "weight"))
    path = tmp_path / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="data", size_threshold=0)
    weight = np.full((8, 8), 2, np.float32)
    value, settings = ort.OrtValue.ortvalue_from_numpy(weight), make_settings()
    if method == "shared":
        settings.add_initializer("weight", value)
    elif method == "external":
        settings.add_external_initializers(["weight"], [value])
    else:
        settings.add_external_initializers_from_files_in_memory(["data"], [weight], [weight.nbytes])
    model, result = compare_sessions(path, settings)
    assert_identical(result, FEED["x"] * 2)
    assert "replaces the data" in model.fallback_reason

    model, result = compare_sessions(path, make_settings())
    assert_identical(result, FEED["x"])
    assert model.fallback_reason is None


def test_custom_operator_library_falls_back():
    text = "upper (string[N] x) => (string[N] y) { y = ai.onnx.contrib.StringUpper(x) }"
    source = parse_model(text, '"": 21, "ai.onnx.contrib": 1').SerializeToString()
    settings = make_settings()
    settings.register_custom_ops_library(str(zoo.custom_operator_library()))
    model, result = compare_sessions(source, settings, {"x": np.array(["a"])})
    assert result.tolist() == ["A"]
    assert "StringUpper" in model.fallback_reason


def test_profile_records_the_runs(tmp_path):
    settings = make_settings(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    model = engine.InferenceSession(DOUBLE.SerializeToString(), settings)
    model.run(None, {"x": f32(1)})
    events = json.loads(Path(model.end_profiling()).read_text())
    assert [event["name"] for event in events].count("model_run") == 1


def test_optimized_model_is_saved_once(tmp_path):
    path = tmp_path / "optimized.onnx"
    model = engine.InferenceSession(GELU, make_settings(optimized_model_filepath=str(path)))
    assert model.fallback_reason is None
    assert [node.op_type for node in onnx.load(path).graph.node] == ["BiasGelu"]
    path.unlink()
    model.io_binding()
    assert not path.exists()


def test_disabled_optimizers_fall_back():
    model, _ = compare_sessions(GELU, make_settings(), disabled_optimizers=["GeluFusionL2"])
    assert "disabled_optimizers" in model.fallback_reason


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(
    "options",
    [
        {"providers": ort.get_available_providers()},
        {"providers": ["CoreMLExecutionProvider", "CPUExecutionProvider"]},
        {"providers": [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]},
        {"providers": ["CPUExecutionProvider"], "provider_options": [{}]},
    ],
)
def test_providers_that_resolve_to_the_cpu_are_scheduled(options):
    model, _ = compare_sessions(GELU, make_settings(), **options)
    assert get_graph_stats(model)["succeeded"] == 1
