"""``engine.InferenceSession`` has the results, metadata and exceptions of onnxruntime's class."""

import asyncio
import gc
import queue
import shutil
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import engine
from tests import zoo
from tests.drop_in.comparison import assert_identical, get_graph_stats, make_settings
from tests.support import (
    COUNT,
    DOUBLE,
    ENDLESS,
    LOOKUP,
    RUNNING_SUM,
    TIMEOUT_SECONDS,
    f32,
    occupy_workers,
    parse_model,
    wait_until,
)

ROWS = np.random.default_rng(0).normal(size=(16, 1, 32)).astype(np.float32)
CONTAINERS = parse_model("""
    containers (seq(float[N]) items, optional(float[2]) extra, float scale, string[N] text)
        => (seq(float[N]) same, bool has_extra, float scaled, string[N] echo)
        <float scale = {3}> {
        same = Identity(items)
        has_extra = OptionalHasElement(extra)
        scaled = Neg(scale)
        echo = Identity(text)
    }""").SerializeToString()


def create_sessions(source):
    """The drop-in, and the plain session that it must equal."""
    source = source.SerializeToString() if hasattr(source, "graph") else source
    model = engine.InferenceSession(source)
    assert model.fallback_reason is None
    return model, ort.InferenceSession(source, make_settings())


def describe_session(model):
    arguments = [*model.get_inputs(), *model.get_outputs(), *model.get_overridable_initializers()]
    metadata = model.get_modelmeta()
    return (
        [(type(each), each.name, each.type, each.shape, str(each)) for each in arguments],
        type(metadata),
        {name: getattr(metadata, name) for name in dir(metadata) if name[0] != "_"},
        model.get_providers(),
        model.get_provider_options(),
    )


@pytest.mark.parametrize("get_source", [zoo.forest, zoo.silero, zoo.magika, lambda: CONTAINERS])
def test_metadata_is_identical(get_source):
    model, reference = create_sessions(get_source())
    assert isinstance(model, ort.InferenceSession)
    assert describe_session(model) == describe_session(reference)


@pytest.mark.parametrize("names", [None, [], ["next"], ("next", "y"), ["y", "y"]])
def test_output_names_select_and_order_results(names):
    model, reference = create_sessions(RUNNING_SUM)
    feed = {"x": f32(1, 2), "total": f32(3, 4)}
    assert_identical(model.run(names, feed), reference.run(names, feed))
    assert get_graph_stats(model)["succeeded"] == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "extra_inputs",
    [
        {},
        {"extra": f32(1, 2), "scale": np.array(5, np.float32)},
        {"text": np.array(["a", None, np.nan, b"b", 3], object)},
        {"text": ["a", None]},
    ],
)
def test_containers_and_strings_are_identical(extra_inputs):
    model, reference = create_sessions(CONTAINERS)
    feed = {"items": [f32(1), f32(2, 3)], "text": np.array(["é"]), **extra_inputs}
    assert_identical(model.run(None, feed), reference.run(None, feed))
    assert get_graph_stats(model)["succeeded"] == 1


def test_zipmap_output_is_identical():
    model, reference = create_sessions(zoo.forest())
    assert_identical(model.run(None, {"x": ROWS[0]}), reference.run(None, {"x": ROWS[0]}))


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {}),
        (None, {"index": np.array([0]), "other": f32(1)}),
        (None, {"index": np.array([[0]])}),
        (None, {"index": f32(0.5)}),
        (None, {"index": np.array([9])}),
        (["table"], {"index": np.array([0])}),
    ],
)
def test_run_raises_the_same_exception(names, feed):
    model, reference = create_sessions(LOOKUP)
    with pytest.raises(Exception, match=r"\w") as expected:
        reference.run(names, feed)
    for run in model.run, lambda *arguments: asyncio.run(model.arun(*arguments)):
        with pytest.raises(expected.type) as actual:
            run(names, feed)
        assert str(actual.value) == str(expected.value)
    assert model.run(None, {"index": np.array([1])})[0] == 11


@pytest.mark.parametrize(
    "arguments", [("missing.onnx",), (b"not a model",), (3,), (CONTAINERS, None, [3])]
)
def test_constructor_raises_the_same_exception(arguments):
    with pytest.raises(Exception, match=r"\w") as expected:
        ort.InferenceSession(*arguments, enable_fallback=0)
    with pytest.raises(expected.type) as actual:
        engine.InferenceSession(*arguments, enable_fallback=0)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("thread_count", [0, 1])
def test_concurrent_runs_are_batched(thread_count):
    model = engine.InferenceSession(
        zoo.wide_mlp(), make_settings(intra_op_num_threads=thread_count)
    )
    reference = ort.InferenceSession(zoo.wide_mlp(), make_settings())
    session, _ = model.engine_graph
    with ThreadPoolExecutor(len(ROWS)) as executor, occupy_workers(session):
        futures = [executor.submit(model.run, None, {"x": row}) for row in ROWS]
        wait_until(lambda: get_graph_stats(model)["queued"] == len(ROWS))
    expected = [reference.run(None, {"x": row}) for row in ROWS]
    assert_identical([future.result() for future in futures], expected)
    assert get_graph_stats(model)["runs"] < len(ROWS)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_arun_is_scheduled(backend):
    model, reference = create_sessions(DOUBLE)
    feed = {"x": f32(1, 2)}
    for run_options in None, ort.RunOptions():
        actual = anyio.run(model.arun, None, feed, run_options, backend=backend)
        assert_identical(actual, reference.run(None, feed))
    assert get_graph_stats(model)["succeeded"] == 2


def test_run_async_calls_back_while_its_event_loop_is_blocked():
    model, _ = create_sessions(LOOKUP)
    calls = queue.SimpleQueue()

    async def run_and_block(index):
        model.run_async(None, {"index": np.array([index])}, lambda *call: calls.put(call), "tag")
        return calls.get(timeout=TIMEOUT_SECONDS)

    assert_identical(asyncio.run(run_and_block(1)), ([f32(11)], "tag", ""))
    outputs, _, message = asyncio.run(run_and_block(9))
    assert outputs == []
    assert "out of data bounds" in message


def test_terminate_stops_a_scheduled_run():
    model, _ = create_sessions(COUNT)
    run_options = ort.RunOptions()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(model.run, None, {"n": np.array(ENDLESS)}, run_options)
        wait_until(lambda: get_graph_stats(model)["running"] == 1)
        run_options.terminate = True
        with pytest.raises(Fail, match="terminate flag"):
            future.result(TIMEOUT_SECONDS)
    wait_until(lambda: get_graph_stats(model)["running"] == 0)


def test_full_queue_makes_runs_wait():
    text = "size (float[N] x) => (int64 y) { y = Size(x) }"
    model, _ = create_sessions(parse_model(text))
    session, _ = model.engine_graph
    # Two of these exceed max_queued_bytes. The pages are never touched.
    feed = {"x": np.zeros(2**27 + 1, np.float32)}
    with ThreadPoolExecutor(2) as executor, occupy_workers(session):
        futures = [executor.submit(model.run, None, feed) for _ in range(2)]
        wait_until(lambda: get_graph_stats(model)["rejected"] > 0)
    assert [future.result()[0] for future in futures] == [2**27 + 1] * 2
    assert get_graph_stats(model)["succeeded"] == 2


def test_io_binding_and_ort_values_pass_through():
    model, _ = create_sessions(DOUBLE)
    value = ort.OrtValue.ortvalue_from_numpy(f32(1, 2))
    binding = model.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y")
    model.run_with_iobinding(binding)
    assert_identical(binding.copy_outputs_to_cpu(), [f32(2, 4)])
    assert_identical(model.run_with_ort_values(None, {"x": value})[0].numpy(), f32(2, 4))
    assert_identical(model.run(None, {"x": value}), [f32(2, 4)])
    assert [info.name for info in model.get_input_memory_infos()] == ["Cpu"]


def test_set_providers_keeps_scheduling():
    model, _ = create_sessions(DOUBLE)
    model.set_providers(ort.get_available_providers())
    assert model.get_providers() == ort.get_available_providers()
    assert_identical(model.run(None, {"x": f32(1)}), [f32(2)])
    assert get_graph_stats(model)["succeeded"] == 1


def test_changed_file_is_never_reloaded(tmp_path):
    path = shutil.copy(zoo.tiny_mlp(), tmp_path / "model.onnx")
    model, reference = create_sessions(path)
    shutil.copy(zoo.wide_mlp(), path)
    assert_identical(model.run(None, {"x": ROWS[0]}), reference.run(None, {"x": ROWS[0]}))
    with pytest.raises(Fail, match="changed or deleted"):
        model.io_binding()


def test_collection_removes_the_graph():
    model, _ = create_sessions(DOUBLE)
    session, name = model.engine_graph
    outputs = model.get_outputs()
    gc.disable()
    try:
        del model
        wait_until(lambda: name not in session.stats()["graphs"])
    finally:
        gc.enable()
    assert outputs[0].name == "y"
