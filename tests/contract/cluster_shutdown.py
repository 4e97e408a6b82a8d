"""Closes the shared cluster session, so tests/cluster runs this last."""

import threading

import psutil
import ray

from tests.cluster.test_cluster import is_alive
from tests.support import DOUBLE, f32, wait_until


def test_close_ends_all_threads_and_processes(shared_session):
    session = shared_session
    session.add_graph("double", DOUBLE)
    job = session.run_graph_async("double", {"x": f32(1)})
    children = psutil.Process().children(recursive=True)
    assert children
    session.close()
    assert job.result()["y"] == 2
    assert not ray.is_initialized()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("engine-")]
    wait_until(lambda: not any(is_alive(process.pid) for process in children))
