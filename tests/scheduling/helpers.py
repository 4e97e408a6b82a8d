"""Jobs for the graphs of the ``make_loaded_session`` fixture."""

import threading

import anyio
import numpy as np

from tests.support import ENDLESS, TIMEOUT_SECONDS, f32


def submit_double(session, value=1, callback=None, **options):
    return session.run_graph_async("double", {"x": f32(value)}, callback, **options)


def submit_endless(session, callback=None, **options):
    return session.run_graph_async("count", {"n": ENDLESS}, callback, **options)


def submit_failing(session, callback=None):
    return session.run_graph_async("lookup", {"index": np.array([987654])}, callback)


def get_scalar(job):
    return job.result(TIMEOUT_SECONDS)["y"].item()


def get_graph_stats(session, name):
    return session.stats()["graphs"][name]


def get_engine_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("engine-")}


async def wait_until_async(condition):
    while not condition():
        await anyio.sleep(0.001)
