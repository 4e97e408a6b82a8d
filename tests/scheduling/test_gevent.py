"""Under gevent the engine's threads are real, and its blocking calls yield to the hub."""

import pytest

from tests.support import run_python


def run_script(source):
    process = run_python(source)
    assert (process.returncode, process.stderr) == (0, ""), process.stderr
    return process.stdout


@pytest.mark.parametrize("arguments", ["", "thread=False"])
def test_patching_before_import(arguments):
    output = run_script(f"""
        from gevent import monkey
        monkey.patch_all({arguments})
        from tests.scheduling.gevent_scenarios import check_all_scenarios
        session = check_all_scenarios()
    """)
    assert output == "True\n"  # the exit cancelled the last job, and called its callback


def test_patching_after_a_session_was_opened():
    run_script("""
        import sys
        import engine
        from tests.support import COUNT, DOUBLE, f32
        session = engine.Session(workers=1)
        session.add_graph("double", DOUBLE)
        session.add_graph("count", COUNT)
        session.run_graph("double", {"x": f32(1)})
        assert "gevent" not in sys.modules
        from gevent import monkey
        monkey.patch_all(ssl=False)
        from tests.scheduling.gevent_scenarios import check_session
        check_session(session)
    """)


def test_patching_after_fork_as_gunicorn_preload_does():
    run_script("""
        import os, sys, warnings
        import engine
        from tests.support import DOUBLE
        model = engine.InferenceSession(DOUBLE.SerializeToString())
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        from gevent import monkey
        monkey.patch_all(ssl=False)
        from tests.scheduling.gevent_scenarios import check_preloaded_model
        check_preloaded_model(model)
    """)
