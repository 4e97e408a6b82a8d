"""Each way to run jobs, as ``run_jobs(scope, name, inputs, **options) -> outcomes``.

An outcome is the job's result, or the ``EngineError`` that it failed or was refused with. The calls
block the calling thread, and submit all of ``inputs`` at once if the interface can.
"""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import trio

import engine
from tests.support import TIMEOUT_SECONDS


def capture_outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except engine.EngineError as error:
        return error


def wait_for_outcome(job):
    if isinstance(job, engine.EngineError):
        return job
    return job.exception(TIMEOUT_SECONDS) or job.result()


async def await_jobs(scope, name, inputs, options):
    outcomes = [capture_outcome(scope.run_graph_async, name, item, **options) for item in inputs]

    async def await_job(index):
        try:
            outcomes[index] = await outcomes[index]
        except engine.EngineError as error:
            outcomes[index] = error

    async with anyio.create_task_group() as group:
        for index, job in enumerate(outcomes):
            if isinstance(job, engine.Job):
                group.start_soon(await_job, index)
    return outcomes


def run_in_asyncio(scope, name, inputs, **options):
    return asyncio.run(await_jobs(scope, name, inputs, options))


def run_in_trio(scope, name, inputs, **options):
    return trio.run(await_jobs, scope, name, inputs, options)


def run_with_callbacks(scope, name, inputs, **options):
    calls = queue.SimpleQueue()
    jobs = [capture_outcome(scope.run_graph_async, name, i, calls.put, **options) for i in inputs]
    accepted = {job for job in jobs if isinstance(job, engine.Job)}
    assert {calls.get(timeout=TIMEOUT_SECONDS) for _ in accepted} == accepted
    assert all(job.done() for job in accepted)
    return [*map(wait_for_outcome, jobs)]


def run_blocking(scope, name, inputs, **options):
    return [capture_outcome(scope.run_graph, name, item, **options) for item in inputs]


def run_on_main_thread(scope, name, inputs, **options):
    assert threading.current_thread() is threading.main_thread()
    return run_blocking(scope, name, inputs, **options)


def run_on_other_thread(scope, name, inputs, **options):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(run_blocking, scope, name, inputs, **options).result()


def run_with_map(scope, name, inputs, **options):
    return list(scope.map(name, inputs, return_exceptions=True, **options))


def run_on_streams(session, name, inputs, **options):
    """One stream per job, since a failed step fails the steps behind it."""
    streams = [session.open_stream() for _ in inputs]
    jobs = [
        capture_outcome(stream.run_graph_async, name, item, **options)
        for stream, item in zip(streams, inputs, strict=True)
    ]
    return [*map(wait_for_outcome, jobs)]


INTERFACES = {
    "asyncio": run_in_asyncio,
    "trio": run_in_trio,
    "callback": run_with_callbacks,
    "main_thread": run_on_main_thread,
    "other_thread": run_on_other_thread,
    "map": run_with_map,
    "stream": run_on_streams,
}
