"""The wrapper around one onnxruntime session."""

import inspect

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

from engine.options import BUILT_IN_OPTIONS
from engine.runtime.failures import format_error, is_out_of_memory
from engine.runtime.ort_session import (
    OrtSession,
    SerializedModel,
    create_run_options,
)
from tests.support import COUNT, DOUBLE, ENDLESS, f32, parse_model, run_python


def create_session(proto, thread_count=1, **options):
    serialized = SerializedModel(proto.SerializeToString())
    return OrtSession(serialized, {**BUILT_IN_OPTIONS, **options}, thread_count)


def capture_error(session, feed, run_options=None):
    with pytest.raises(Exception, match=r".") as caught:
        session.run(["y"], feed, run_options)
    return caught.value


def test_private_native_run_equals_the_public_run():
    session, feed = create_session(DOUBLE), {"x": f32(1, 2)}
    assert not inspect.isfunction(getattr(session.run, "__func__", session.run))
    assert session.run == session.native._sess.run
    np.testing.assert_array_equal(session.run(["y"], feed, None), session.native.run(["y"], feed))
    assert not session.native.get_session_options().enable_mem_pattern
    session.trim_memory()
    assert session.run(["y"], feed, create_run_options())[0].tolist() == [2, 4]


def test_patched_inference_session_is_not_used(monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", None)
    assert create_session(DOUBLE).outputs.names == ("y",)


def test_terminate_stops_a_run():
    run_options = create_run_options()
    run_options.terminate = True
    error = capture_error(create_session(COUNT), {"n": np.array(ENDLESS)}, run_options)
    assert "terminate" in format_error(error)
    assert "ONNXRuntimeError" not in format_error(error)


@pytest.mark.parametrize("memory_reuse", [True, False])
def test_failed_allocation_is_out_of_memory(memory_reuse):
    proto = parse_model("g (int64[1] n) => (float[N] y) { y = ConstantOfShape(n) }")
    session = create_session(proto, memory_reuse=memory_reuse)
    assert is_out_of_memory(capture_error(session, {"n": np.array([2**50])}))
    assert is_out_of_memory(MemoryError())


@pytest.mark.parametrize("name", ["asset_allocation", "std::bad_alloc"])
def test_node_name_does_not_make_an_error_out_of_memory(name):
    proto = parse_model("g (float[N] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    proto.graph.node[0].name = name
    error = capture_error(create_session(proto), {"x": f32(1), "i": np.array([5])})
    assert name in str(error)
    assert not is_out_of_memory(error)


def test_bfloat16_round_trip():
    session = create_session(
        parse_model("g (bfloat16[N] x) => (bfloat16[N] y) { y = Identity(x) }")
    )
    value = np.array([1.5, -2], ml_dtypes.bfloat16)
    np.testing.assert_array_equal(session.run(["y"], {"x": value}, None)[0], value, strict=True)


def test_forked_child_exits_without_freeing_a_thread_pool():
    result = run_python("""
        import os, sys
        from tests.model.support import LARGE, compile_source
        compiled = compile_source(LARGE)
        session = compiled.create_session(2)
        if os.fork() == 0:
            del session, compiled
            sys.exit(0)
        assert os.wait()[1] == 0
        assert compiled.file.weights.find_path()
    """)
    assert result.returncode == 0, result.stderr
