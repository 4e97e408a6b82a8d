"""The engine in its host process: exit, Ctrl-C, fork, idling, and sharing the GIL."""

import asyncio
import textwrap
import threading
import time

import psutil
import pytest

import engine
from tests.scheduling.helpers import get_scalar, submit_double
from tests.support import DOUBLE, run_python

PRELUDE = """
import asyncio, os, signal, sys, threading, time
import engine
from tests.scheduling.helpers import *
from tests.support import *

session = engine.Session()
session.add_graph("count", COUNT)
session.add_graph("double", DOUBLE)

def report_outcome(job):
    os.write(1, b"cancelled " if job.cancelled() else b"done ")

def submit_jobs():
    jobs = [submit_endless(session, report_outcome) for _ in range(100)]
    wait_until(lambda: get_graph_stats(session, "count")["running"])
    os.write(1, f"{time.time()} ".encode())
    return jobs

def schedule_sigint():
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()

signal.signal(signal.SIGINT, signal.default_int_handler)
"""

EXIT_SCRIPTS = {
    "exit": "submit_jobs()",
    "exit from a loop": """
        async def main():
            submit_jobs()
        asyncio.run(main())
    """,
    "exit with a stuck callback": """
        jobs = submit_jobs()
        jobs[0].add_done_callback(lambda job: time.sleep(60))
    """,
    "Ctrl-C in result": "jobs = submit_jobs(); schedule_sigint(); jobs[0].result()",
    "Ctrl-C in close": "submit_jobs(); schedule_sigint(); session.close()",
    "Ctrl-C in asyncio": """
        async def main():
            async with session:
                jobs = submit_jobs()
                schedule_sigint()
                await asyncio.gather(*jobs)
        asyncio.run(main())
    """,
    "Ctrl-C in trio": """
        import trio
        async def main():
            async with session:
                jobs = submit_jobs()
                schedule_sigint()
                await jobs[0]
        trio.run(main)
    """,
    "close in a signal handler": """
        signal.signal(signal.SIGINT, lambda *_: session.close(drain=False))
        jobs = submit_jobs(); schedule_sigint(); jobs[0].exception()
    """,
}


def run_script(body):
    return run_python(PRELUDE + textwrap.dedent(body))


@pytest.mark.parametrize("scenario", EXIT_SCRIPTS)
def test_the_process_ends_soon_and_each_job_settles_once(scenario):
    process = run_script(EXIT_SCRIPTS[scenario])
    loaded, *outcomes = process.stdout.split()
    assert time.time() - float(loaded) < 5
    assert outcomes == ["cancelled"] * 100
    if scenario.startswith("Ctrl-C"):
        assert process.stderr.endswith("KeyboardInterrupt\n")
        assert process.returncode in (1, -2)
    else:
        assert (process.returncode, process.stderr) == (0, "")


def test_a_forked_child_gets_a_clear_error_and_can_open_its_own_session():
    process = run_script("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        session.add_graph("threaded", DOUBLE, threads=2)
        jobs = submit_jobs()
        if (child := os.fork()) == 0:
            submit = lambda: submit_double(session)
            for call in submit, jobs[0].result, session.flush, session.stats:
                try:
                    call()
                except engine.SessionClosedError as error:
                    assert "forked" in str(error)
                else:
                    sys.exit("no error")
            session.close()
            async def main():
                await session.aclose()
                async with engine.Session() as own:
                    await own.add_graph_async("double", DOUBLE)
                    await submit_double(own, 1, report_outcome)
            asyncio.run(main())
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        session.close(drain=False)
    """)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.split()[1:] == ["done"] + ["cancelled"] * 100


def test_signal_handlers_logging_and_stdout_are_unchanged():
    process = run_python("""
        import logging, signal, structlog
        def get_host_state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return handlers, logging.root.level, logging.root.handlers[:], structlog.is_configured()
        before = get_host_state()
        import engine
        from tests.scheduling.helpers import submit_failing
        from tests.support import LOOKUP
        with engine.Session() as session:
            session.add_graph("lookup", LOOKUP)
            submit_failing(session, lambda job: 1 / 0)
            session.flush()
            assert get_host_state() == before
    """)
    assert (process.returncode, process.stdout) == (0, "")


def test_many_graphs_need_no_more_threads_and_idle_without_waking(session):
    process = psutil.Process()
    get_scalar(submit_double(session, 1, id, timeout=60))
    before = process.num_threads()
    for i in range(200):
        session.add_graph(f"graph {i}", DOUBLE)
        session.run_graph(f"graph {i}", {"x": [1.0]})
    assert process.num_threads() <= before + 1

    def measure_idle_cpu_seconds():
        start_time = time.process_time()
        time.sleep(0.2)
        return time.process_time() - start_time

    assert any(measure_idle_cpu_seconds() < 0.002 for _ in range(10))


@pytest.mark.parametrize("limit", [100_000, 1])
def test_a_flood_from_a_thread_leaves_the_loop_responsive(make_loaded_session, limit):
    session, stop = make_loaded_session(workers=2, max_queued_jobs=limit), threading.Event()

    def flood():
        while not stop.is_set():
            try:
                submit_double(session)
            except engine.QueueFullError:
                continue

    async def measure_lag_p99():
        lags = []
        for _ in range(200):
            start_time = time.perf_counter()
            await asyncio.sleep(0.001)
            lags.append(time.perf_counter() - start_time - 0.001)
        return sorted(lags)[-3]

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        assert any(asyncio.run(measure_lag_p99()) < 0.01 for _ in range(10))
    finally:
        stop.set()
        thread.join()
