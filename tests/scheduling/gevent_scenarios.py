"""Scenarios that ``test_gevent`` runs in a process of their own, since patching is permanent."""

import asyncio
import faulthandler
import io
import logging
import tempfile

import gevent
import gevent.event
import numpy as np
import onnxruntime
import pytest
from gevent import monkey

import engine
from tests.support import (
    COUNT,
    DOUBLE,
    ENDLESS,
    RUNNING_SUM,
    TIMEOUT_SECONDS,
    f32,
    intercept_runs,
    occupy_workers,
    wait_until,
)

allocate_lock, get_ident = monkey.get_original("_thread", ["allocate_lock", "get_ident"])
sleep_thread = monkey.get_original("time", "sleep")
INPUTS = {"x": f32(1)}
ENDLESS_INPUTS = {"n": ENDLESS}


def open_session(**options):
    session = engine.Session(workers=1, **options)
    session.add_graph("double", DOUBLE)
    session.add_graph("count", COUNT)
    return session


def get_graph_stats(session, name):
    return session.stats()["graphs"][name]


def check_timeouts(session):
    with pytest.raises(engine.DeadlineExceededError):
        session.run_graph("count", ENDLESS_INPUTS, timeout=0.01)
    job = session.run_graph_async("count", ENDLESS_INPUTS)
    with pytest.raises(TimeoutError):
        job.result(0.01)
    assert not job.done()
    assert job.cancel()


def check_timeout_and_kill_cancel_the_job(session):
    calls = (
        lambda: session.run_graph("count", ENDLESS_INPUTS),
        lambda: session.run_graph_async("count", ENDLESS_INPUTS).result(),
        lambda: session.get_outputs("count", ["y"], ENDLESS_INPUTS),
        lambda: list(session.map("count", [ENDLESS_INPUTS])),
    )
    for call in calls:
        with pytest.raises(gevent.Timeout), gevent.Timeout(0.01):
            call()
        greenlet = gevent.spawn(call)
        wait_until(lambda: get_graph_stats(session, "count")["running"])
        greenlet.kill()
        assert session.run_graph("double", INPUTS)["y"] == 2  # the only worker is free


def check_greenlets_batch_and_never_run_a_model(session):
    thread_ids = set()

    def record_thread(run, *arguments):
        thread_ids.add(get_ident())
        return run(*arguments)

    with intercept_runs(session, "double", record_thread):
        for _ in range(20):
            session.run_graph("double", INPUTS)
        assert len(list(session.map("double", [INPUTS] * 20))) == 20
    assert thread_ids
    assert get_ident() not in thread_ids
    with occupy_workers(session):
        greenlets = [gevent.spawn(session.run_graph, "double", {"x": f32(i)}) for i in range(32)]
        wait_until(lambda: get_graph_stats(session, "double")["queued"] == 32)
    assert [greenlet.get()["y"] for greenlet in greenlets] == list(range(0, 64, 2))
    assert max(get_graph_stats(session, "double")["batch_sizes"]) > 1


def check_callbacks(session):
    """The hub has nothing else to wait for, so it would raise ``LoopExit``."""
    event = gevent.event.Event()

    def set_event(job):
        sleep_thread(0.01)
        event.set()

    async def set_event_async(job):
        await asyncio.sleep(0.01)
        event.set()

    for callback in set_event, set_event_async:
        event.clear()
        session.run_graph_async("double", INPUTS, callback)
        assert event.wait()


def check_waits_yield():
    """Each call can return only after another greenlet has cancelled the endless job."""
    calls = (
        lambda: session.submit("double", INPUTS).result(),
        lambda: session.flush(),
        lambda: session.close(),
    )
    session = open_session(max_queued_jobs=1)
    for call in calls:
        job = session.submit("count", ENDLESS_INPUTS)
        gevent.spawn(job.cancel)
        call()
        assert job.cancelled()
    with engine.Session() as session:
        greenlet = gevent.spawn(int)
        session.add_graph("double", DOUBLE)
        assert greenlet.dead


def check_log_handler_contention():
    """A greenlet waits for the handler's lock while the log thread holds it."""
    messages, is_emitting = [], allocate_lock()
    is_emitting.acquire()

    class SlowHandler(logging.Handler):
        def emit(self, record):
            messages.append(record.getMessage())
            if len(messages) == 1:
                is_emitting.release()
                sleep_thread(0.2)

    logger, handler = logging.getLogger("engine"), SlowHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    with open_session():
        assert is_emitting.acquire(timeout=TIMEOUT_SECONDS)
        logger.info("from a greenlet")
    logger.removeHandler(handler)
    assert messages[0].startswith("graph ready")
    assert "from a greenlet" in messages


def check_prints_and_checkpoints():
    sink = io.StringIO()
    with tempfile.TemporaryDirectory() as directory:
        for step in 1, 2:
            with engine.Session(print_to=sink) as session:
                variables = {"total": engine.Variable("next", f32(0))}
                session.add_graph("sum", RUNNING_SUM, variables=variables, prints=["y"])
                session.keep_checkpoints(directory, every_seconds=3600)
                assert session.run_graph("sum", INPUTS)["y"] == step
                session.flush()
                assert len(sink.getvalue().splitlines()) == step


def check_inference_session():
    model = engine.InferenceSession(COUNT.SerializeToString())
    with pytest.raises(gevent.Timeout), gevent.Timeout(0.01):
        model.run(None, ENDLESS_INPUTS)
    result = gevent.event.AsyncResult()
    model.run_async(None, {"n": 3}, lambda outputs, *_: result.set(outputs), None)
    assert result.get() == [3]

    # A fallback to plain onnxruntime ends only when another greenlet terminates it.
    model = engine.InferenceSession(
        COUNT.SerializeToString(), disabled_optimizers=["CastElimination"]
    )
    assert model.fallback_reason
    run_options = onnxruntime.RunOptions()
    run_options.log_severity_level = 4
    gevent.spawn(setattr, run_options, "terminate", True)
    with pytest.raises(Exception, match="terminate"):
        model.run(None, {"n": np.array(ENDLESS)}, run_options)


def check_preloaded_model(model):
    """Concurrent first calls in a forked child load the model once, even if one is killed."""
    greenlets = [gevent.spawn(model.run, None, {"x": f32(i)}) for i in range(8)]
    gevent.sleep(0)
    greenlets[0].kill()
    assert [greenlet.get() for greenlet in greenlets[1:]] == [[2 * i] for i in range(1, 8)]
    session, name = model.engine_graph
    assert get_graph_stats(session, name)["succeeded"] == 7


def check_session(session):
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS / 2, exit=True)
    check_timeouts(session)
    check_timeout_and_kill_cancel_the_job(session)
    check_greenlets_batch_and_never_run_a_model(session)
    check_callbacks(session)
    session.close()


def check_all_scenarios():
    check_session(open_session())
    check_waits_yield()
    check_log_handler_contention()
    check_prints_and_checkpoints()
    check_inference_session()
    session = open_session()
    assert gevent.wait(timeout=TIMEOUT_SECONDS)  # an idle session does not keep the hub running
    session.run_graph_async("count", ENDLESS_INPUTS, lambda job: print(job.cancelled()))
    return session
