"""Every location_kind to give a model, whole or broken, and removing it again."""

import asyncio
import os
import random
import tempfile
import time

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import engine
from engine.model import loading
from tests import zoo
from tests.graphs.models import layers, plus, save_external
from tests.support import (
    DOUBLE,
    TIMEOUT_SECONDS,
    f32,
    make_reference_runner,
    occupy_workers,
    parse_model,
    wait_until,
)

SMALL, LARGE = layers(80, 2), layers(800, 2)


def assert_serves(session, name, proto):
    inputs = session.describe(name).random(seed=0)
    np.testing.assert_allclose(
        session.run_graph(name, inputs)["y"], make_reference_runner(proto)(inputs)["y"], rtol=1e-5
    )


@pytest.mark.parametrize("proto", [SMALL, LARGE], ids=["small", "large"])
def test_every_kind_of_source(session, tmp_path, proto):
    data = proto.SerializeToString()
    path = tmp_path / "mödel file.ONNX"
    path.write_bytes(data)
    for source in path, str(path), data, bytearray(data), memoryview(data), proto:
        session.add_graph("m", source, replace=True)
        assert_serves(session, "m", proto)
    assert proto.SerializeToString() == data


def test_a_source_is_captured_by_the_call(session, tmp_path, monkeypatch):
    proto = plus(1)
    onnx.save(proto, tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)
    jobs = [session.add_graph_async(n, m) for n, m in [("l", LARGE), ("a", proto), ("b", "m.onnx")]]
    proto.Clear()
    monkeypatch.chdir("/")
    for job in jobs:
        job.result(TIMEOUT_SECONDS)
    assert [session.run_graph(name, {"x": [1]})["y"] for name in "ab"] == [2, 2]


def test_weights_in_typed_fields(session):
    proto = layers(800, 2)
    for weight in proto.graph.initializer:
        weight.float_data.extend(numpy_helper.to_array(weight).ravel().tolist())
        weight.ClearField("raw_data")
    session.add_graph("m", proto)
    assert_serves(session, "m", proto)


@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize("proto", [layers(8, 2), LARGE], ids=["small", "large"])
def test_external_data_is_copied(session, tmp_path, proto, one_file):
    path = save_external(proto, tmp_path / "m.onnx", all_tensors_to_one_file=one_file)
    session.add_graph("m", path)
    for file in tmp_path.iterdir():
        file.write_bytes(b"gone")
    assert_serves(session, "m", proto)
    initializer = numpy_helper.to_array(proto.graph.initializer[1])
    np.testing.assert_array_equal(session.get_outputs("m", ["w1"])["w1"], initializer)


def test_external_data_of_constants_and_branches(session, tmp_path):
    proto = parse_model("""
        g (bool c) => (float[2] y) { y = If(c) <
            then_branch = a () => (float[2] p) { p = Constant<value = float[2] {1, 2}>() },
            else_branch = b () => (float[2] q) <float[2] k = {3, 4}> { q = Identity(k) }> }""")
    then, otherwise = (attribute.g for attribute in proto.graph.node[0].attribute)
    for initializer in then.node[0].attribute[0].t, otherwise.initializer[0]:
        initializer.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(initializer), initializer.name)
        )
    session.add_graph("m", save_external(proto, tmp_path / "m.onnx", convert_attribute=True))
    assert [session.run_graph("m", {"c": c})["y"].tolist() for c in (True, False)] == [
        [1, 2],
        [3, 4],
    ]


def test_external_data_without_a_length(session, tmp_path):
    path = save_external(SMALL, tmp_path / "m.onnx", all_tensors_to_one_file=False)
    proto = onnx.load(path, load_external_data=False)
    for weight in proto.graph.initializer:
        del weight.external_data[1:]
    path.write_bytes(proto.SerializeToString())
    session.add_graph("m", path)
    assert_serves(session, "m", SMALL)


def test_bytes_with_external_data_need_their_directory(session, tmp_path, monkeypatch):
    data = save_external(SMALL, tmp_path / "m.onnx").read_bytes()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(engine.InvalidModelError, match=r"weights\.bin.*data_dir"):
        session.add_graph("m", data)
    session.add_graph("m", data, data_dir=tmp_path)
    (tmp_path / "weights.bin").unlink()
    assert not session.needs_rebuild("m")
    assert_serves(session, "m", SMALL)


def test_symlinks_into_a_cache_directory(make_session, tmp_path, monkeypatch):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    save_external(LARGE, blobs / "model.onnx")
    for name, blob in ("model.onnx", "a1"), ("weights.bin", "b2"):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../blobs/{blob}")
    monkeypatch.chdir("/")
    session, seen = make_session(), []
    session.register_callback("summary", lambda _, tensors: seen.append(tensors["h1"].shape))
    session.add_graph("m", snapshot / "model.onnx", summaries=["h1"], prints=["h1"])
    assert_serves(session, "m", LARGE)
    session.flush()
    assert seen == [(1, 800)]


@pytest.mark.parametrize("location_kind", ["parent", "absolute", "link"])
def test_external_data_outside_the_directory_is_refused(session, tmp_path, location_kind):
    proto = onnx.load(save_external(SMALL, tmp_path / "m.onnx"), load_external_data=False)
    inner = tmp_path / "inner"
    inner.mkdir()
    (inner / "link").symlink_to(tmp_path / "weights.bin")
    locations = {
        "parent": "../weights.bin",
        "absolute": str(tmp_path / "weights.bin"),
        "link": "link",
    }
    proto.graph.initializer[0].external_data[0].value = locations[location_kind]
    (inner / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(engine.InvalidModelError, match="outside the model's directory"):
        session.add_graph("m", inner / "m.onnx")


def test_short_or_missing_external_data(session, tmp_path):
    path = save_external(SMALL, tmp_path / "m.onnx")
    os.truncate(tmp_path / "weights.bin", 30_000)
    with pytest.raises(engine.InvalidModelError, match=r"weights\.bin.*'w1' needs 51,200 bytes"):
        session.add_graph("m", path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(engine.InvalidModelError, match=r"weights\.bin"):
        session.add_graph("m", path)


def make_truncated_weight_model():
    proto = layers(800, 2)
    proto.graph.initializer[0].raw_data = bytes(2_000_000)
    return proto


@pytest.mark.parametrize(
    ("make_source", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "not a whole ONNX model"),
        (lambda: SMALL.SerializeToString()[:-500], "not a whole ONNX model"),
        (lambda: LARGE.SerializeToString()[:-500], "ends too early"),
        (lambda: bytes(5_000_000), "not a whole ONNX model"),
        (lambda: b"\0\0\0\0ORTM" + bytes(100), "refuses"),
        (lambda: parse_model("g (float x) => (float y) { y = Nope(x) }"), "Nope"),
        (lambda: parse_model("g (float x) => (float y) { y = Add(x, z) }"), "'z'"),
        (lambda: parse_model("g (float x) => (float y) { y = Abs(x) }", '"": 999'), "999"),
        (make_truncated_weight_model, "w0"),
    ],
)
def test_a_broken_model_names_its_cause(session, capfd, make_source, cause):
    with pytest.raises(engine.InvalidModelError, match=f"(?s)^graph 'm': .*{cause}"):
        session.add_graph("m", make_source())
    session.add_graph("m", DOUBLE)
    assert session.run_graph("m", {"x": [1]})["y"] == 2
    assert capfd.readouterr().out == ""


def test_damaged_models_load_or_are_refused(session):
    rng, data, refused = random.Random(0), layers(2, 3).SerializeToString(), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        error = session.add_graph_async("m", damaged, replace=True).exception(TIMEOUT_SECONDS)
        assert isinstance(error, engine.InvalidModelError | None), error
        refused += error is not None
    assert refused > 100


def test_paths_that_are_not_models(session, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nope\.onnx") as caught:
        session.add_graph("m", tmp_path / "nope.onnx")
    assert isinstance(caught.value, engine.InvalidModelError)
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path, tmp_path / "pipe", "a\0b":
        with pytest.raises(engine.InvalidModelError, match="cannot read"):
            session.add_graph("m", path)
    with pytest.raises(engine.InvalidArgumentError, match="got a NoneType"):
        session.add_graph_async("m", None)


def test_a_file_that_is_written_while_it_loads_is_refused(session, tmp_path, monkeypatch):
    path, read = tmp_path / "m.onnx", loading.read_exactly
    onnx.save(LARGE, path)

    def read_and_touch(source, length):
        os.utime(path, ns=(1, 1))
        return read(source, length)

    monkeypatch.setattr(loading, "read_exactly", read_and_touch)
    with pytest.raises(engine.InvalidModelError, match="changed while"):
        session.add_graph("m", path)


@pytest.mark.parametrize("directory", [".", "missing"])
def test_graph_needs_no_temporary_directory_and_leaves_no_file(
    session, tmp_path, monkeypatch, directory
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / directory))
    session.add_graph("m", LARGE)
    assert_serves(session, "m", LARGE)
    session.remove_graph("m")
    wait_until(lambda: not list(tmp_path.iterdir()))


def test_the_ort_format_runs_unbatched(session, tmp_path):
    options, path = ort.SessionOptions(), tmp_path / "m.ort"
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(SMALL.SerializeToString(), options)
    for source in path, path.read_bytes():
        session.add_graph("m", source, replace=True)
        session.build_graph("m", {"x": (4, 80)})
        assert_serves(session, "m", SMALL)
    batching = session.describe("m").batching
    assert not batching.enabled
    assert ".ort" in batching.reason
    with pytest.raises(engine.NotFoundError, match="h1"):
        session.add_graph("taps", path, prints=["h1"])


@pytest.mark.parametrize("read", [os.fspath, lambda path: path.read_bytes()], ids=["path", "bytes"])
def test_loading_90_mb_does_not_stall_the_loop(session, read):
    source = read(zoo.minilm())

    async def measure_max_stall():
        last, max_stall = time.perf_counter(), 0
        job = session.add_graph_async("m", source, replace=True)
        while not job.done():
            await asyncio.sleep(0.005)
            max_stall, last = (
                max(max_stall, time.perf_counter() - last - 0.005),
                time.perf_counter(),
            )
        await job
        return max_stall

    assert any(asyncio.run(measure_max_stall()) < 0.05 for _ in range(4))


def test_names(session):
    session.add_graph("m", DOUBLE)
    with pytest.raises(engine.InvalidArgumentError, match="'m' already exists"):
        session.add_graph("m", DOUBLE)
    for bad in "", None, ["m"]:
        with pytest.raises(engine.InvalidArgumentError, match="name"):
            session.add_graph(bad, DOUBLE)
    for call in session.describe, session.remove_graph, session.needs_rebuild, session.build_graph:
        with pytest.raises(engine.NotFoundError, match="no graph 'n'; known: 'm'"):
            call("n")


def test_accepted_jobs_finish_before_a_graph_is_removed(session):
    session.add_graph("m", DOUBLE)
    with occupy_workers(session):
        jobs = [session.run_graph_async("m", {"x": f32(i)}) for i in range(20)]
        removal = session.remove_graph_async("m")
        with pytest.raises(engine.NotFoundError):
            session.run_graph_async("m", {"x": f32(1)})
        session.add_graph("m", plus(5))
        assert not removal.done()
    removal.result(TIMEOUT_SECONDS)
    assert [job.result(0)["y"] for job in jobs] == list(range(0, 40, 2))
    assert session.run_graph("m", {"x": f32(1)})["y"] == 6


@pytest.mark.parametrize("proto", [SMALL, LARGE], ids=["small", "large"])
def test_a_proto_may_be_changed_once_it_is_submitted(session, proto):
    given = onnx.ModelProto.FromString(proto.SerializeToString())
    job = session.add_graph_async("m", given)
    given.Clear()
    job.result(TIMEOUT_SECONDS)
    assert_serves(session, "m", proto)
