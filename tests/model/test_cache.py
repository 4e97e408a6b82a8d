"""The cache is reused, shared, bounded, and never serves a stale or damaged entry."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import onnx
import psutil
import pytest

from engine.errors import InvalidArgumentError
from engine.model import ModelCache, compile_model, load_model
from engine.options import BUILT_IN_OPTIONS
from tests.graphs.models import layers, save_external
from tests.model.support import LARGE, assert_exact, compile_source, wait_for_timestamp_tick
from tests.support import DOUBLE, run_python


@pytest.fixture
def cache(tmp_path):
    return ModelCache(tmp_path / "cache")


@pytest.fixture
def path(tmp_path):
    onnx.save(LARGE, path := tmp_path / "model.onnx")
    wait_for_timestamp_tick(path)
    return path


def list_compiled_entries(cache):
    return [file.parent for file in cache.directory.glob("*/nbytes")]


def test_warm_start_does_not_read_the_source(cache, path, temporary_directory):
    compile_source(path, cache).write_metadata("proof", {"axes": [0]})
    before = psutil.Process().io_counters().read_chars
    loaded = load_model(path, None, cache)
    compiled = compile_model(loaded, BUILT_IN_OPTIONS, cache)
    assert psutil.Process().io_counters().read_chars - before < 100_000
    assert compiled.read_metadata("proof") == {"axes": [0]}
    assert compiled.read_metadata("other") is None
    assert not list(temporary_directory.iterdir())
    assert_exact(compiled, LARGE)
    path.unlink()
    assert loaded.has_changed_files()
    assert_exact(compile_model(loaded.extract_subgraph(["y"]), BUILT_IN_OPTIONS), LARGE)


def test_key_is_the_content_and_the_options(cache, path):
    for source in path, path.read_bytes(), LARGE:
        assert_exact(compile_source(source, cache, threads=2), LARGE)
    assert len(list_compiled_entries(cache)) == 1
    compile_source(path, cache, optimization="none")
    compile_source(path, cache, config={"session.disable_prepacking": "1"})
    assert len(list_compiled_entries(cache)) == 3


@pytest.mark.parametrize("is_external", [False, True])
def test_overwrite_with_equal_size_and_mtime_is_detected(cache, tmp_path, is_external):
    path, other = tmp_path / "model.onnx", layers(800, 2, seed=1)
    (save_external if is_external else onnx.save)(LARGE, path)
    wait_for_timestamp_tick(path)
    assert_exact(compile_source(path, cache), LARGE)
    target = tmp_path / "weights.bin" if is_external else path
    status, weights = target.stat(), b"".join(t.raw_data for t in other.graph.initializer)
    target.write_bytes(weights if is_external else other.SerializeToString())
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert target.stat().st_size == status.st_size
    assert_exact(compile_source(path, cache), other)


def overwrite_middle(file):
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size * 3 // 4)
        stream.write(b"\x7f" * 4)


@pytest.mark.parametrize("damage", [os.unlink, overwrite_middle, lambda file: os.truncate(file, 3)])
@pytest.mark.parametrize("name", ["weights", "model.onnx", "manifest", "index", "nbytes"])
def test_damaged_entry_is_rebuilt(cache, path, name, damage):
    compile_source(path, cache)
    files = list(cache.directory.glob(f"*/{name}"))
    assert files
    for file in files:
        damage(file)
    compiled = compile_source(path, cache)
    assert_exact(compiled, LARGE)
    assert not any(file.parent.exists() for file in files)
    assert len(list_compiled_entries(cache)) == 1


def test_eviction_removes_the_least_recently_used_entry_that_is_not_live(tmp_path):
    cache, protos = ModelCache(tmp_path, max_bytes=2_000_000), [layers(200, 2, s) for s in range(4)]
    (tmp_path / "unrelated").mkdir()
    live = compile_source(protos[0], cache)
    live.write_metadata("seen", True)
    for proto in protos[1], protos[2], protos[1], protos[3]:
        compile_source(proto, cache).write_metadata("seen", True)
        wait_for_timestamp_tick(tmp_path)
    assert len(list_compiled_entries(cache)) == 3
    seen = [compile_source(protos[index], cache).read_metadata("seen") for index in (0, 1, 3, 2)]
    assert seen == [True, True, True, None]
    assert (tmp_path / "unrelated").exists()


def test_live_model_survives_deletion_of_the_cache(cache, path):
    compile_source(path, cache)
    compiled = compile_source(path, cache)
    shutil.rmtree(cache.directory)
    compiled.write_metadata("name", 1)
    assert compiled.read_metadata("name") == 1
    assert_exact(compiled, LARGE)
    assert_exact(compile_source(path, cache), LARGE)


def test_concurrent_threads_and_processes_compile_once(cache, path):
    script = """
        import sys
        from engine.model import ModelCache, capture_source
        from tests.model.support import *
        assert_exact(compile_source(capture_source(sys.argv[1]), ModelCache(sys.argv[2])), LARGE)
    """
    with ThreadPoolExecutor(6) as pool:
        runs = [pool.submit(run_python, script, path, cache.directory) for _ in range(2)]
        protos = [layers(800, 2, seed=1)] * 4
        for compiled in pool.map(lambda proto: compile_source(proto, cache), protos):
            assert_exact(compiled, protos[0])
    assert [(run.result().returncode, run.result().stderr) for run in runs] == [(0, "")] * 2
    assert len(list_compiled_entries(cache)) == 2


def test_metadata_without_a_cache_is_in_memory():
    compiled = compile_source(DOUBLE)
    compiled.write_metadata("name", (1, 2))
    assert compiled.read_metadata("name") == [1, 2]
    assert compile_source(DOUBLE).read_metadata("name") is None


def test_directory_that_is_a_file_is_refused(path):
    with pytest.raises(InvalidArgumentError, match="cache_directory"):
        ModelCache(path)
