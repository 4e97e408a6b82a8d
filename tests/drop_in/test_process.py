"""The patch, forked children and interpreter exit."""

import importlib
import sys

import onnxruntime as ort
import pytest

import engine
from tests import zoo
from tests.support import DOUBLE, f32, run_python


def test_patch_is_undone_and_its_sessions_outlive_it(session):
    original = ort.InferenceSession
    with engine.patch_onnxruntime():
        with engine.patch_onnxruntime():
            model = ort.InferenceSession(DOUBLE.SerializeToString())
        assert ort.InferenceSession is engine.InferenceSession
        session.add_graph("double", DOUBLE)
    assert ort.InferenceSession is original
    assert type(model) is engine.InferenceSession
    assert model.run(None, {"x": f32(1)})[0] == session.run_graph("double", {"x": f32(1)})["y"] == 2


def test_patch_rebinds_imported_names(tmp_path, monkeypatch):
    original = ort.InferenceSession
    monkeypatch.syspath_prepend(tmp_path)

    def import_class(name, package):
        (tmp_path / f"{name}.py").write_text(f"from {package} import InferenceSession")
        importlib.invalidate_caches()
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
        return sys.modules[name]

    early, explicit = import_class("early", "onnxruntime"), import_class("explicit", "engine")
    with engine.patch_onnxruntime():
        late = import_class("late", "onnxruntime")
        assert early.InferenceSession is late.InferenceSession is engine.InferenceSession
    assert early.InferenceSession is late.InferenceSession is original
    assert explicit.InferenceSession is engine.InferenceSession is not original


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_forked_children_schedule_their_runs():
    source = """
        import asyncio, os, sys
        from concurrent.futures import ThreadPoolExecutor
        import engine, numpy as np, onnxruntime

        engine.patch_onnxruntime()
        model, unused = (onnxruntime.InferenceSession(sys.argv[1]) for _ in range(2))
        feed = {"x": np.ones((1, 32), np.float32)}
        (expected,) = model.run(None, feed)

        def run_in_threads():
            with ThreadPoolExecutor(4) as executor:
                return list(executor.map(lambda _: model.run(None, feed), range(4)))

        async def run_in_tasks():
            return await asyncio.gather(*(model.arun(None, feed) for _ in range(4)))

        for run_all in run_in_threads, lambda: asyncio.run(run_in_tasks()):
            if (pid := os.fork()) == 0:
                assert all((result == expected).all() for result, in run_all())
                session, name = model.engine_graph
                print(session.stats()["graphs"][name]["succeeded"], flush=True)
                sys.exit()
            assert os.waitpid(pid, 0)[1] == 0
        assert (model.run(None, feed)[0] == expected).all()
        onnxruntime.InferenceSession(sys.argv[1]).run(None, feed)
    """
    process = run_python(source, zoo.wide_mlp())
    assert (process.returncode, process.stdout) == (0, "4\n4\n"), process.stderr


def test_sessions_work_at_interpreter_exit():
    source = """
        import atexit, sys
        feed = {"x": [[1.0] * 32]}

        @atexit.register  # runs after the engine's own handler
        def run_at_exit():
            for each in model, engine.InferenceSession(sys.argv[1]):
                print((each.run(None, feed)[0] == expected).all())

        import engine
        model = engine.InferenceSession(sys.argv[1])
        (expected,) = model.run(None, feed)
    """
    process = run_python(source, zoo.tiny_mlp())
    assert (process.returncode, process.stdout, process.stderr) == (0, "True\nTrue\n", "")
