"""A host that opens a session on a thread, loses a replica, and exits with a job running.

Run by test_cluster.py, which checks its output and the processes listed in the file ``argv[1]``.
It covers each setting in engine/ray/private_api.py.
"""

import faulthandler
import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil

import engine
from tests.support import COUNT, ENDLESS, wait_until


def get_process_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    hooks = sys.excepthook, logging.getLogRecordFactory(), faulthandler.is_enabled()
    return handlers, hooks, [*logging.root.handlers], logging.root.level, dict(os.environ)


logging.getLogger("engine").addHandler(logging.NullHandler())
before = get_process_state()
ClusterSession = engine.ray.ClusterSession
with (
    # As in a program that has not told Ray to stay on loopback.
    mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
    mock.patch("ray._private.services.node_ip_address_from_perspective", side_effect=SystemError),
    # As under `uv run` with Ray's defaults. Workers launched with this command line would fail.
    mock.patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", True),
    mock.patch(
        "ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline",
        return_value=["/nonexistent/uv", "run", "python"],
    ),
    ThreadPoolExecutor() as executor,
):
    session = executor.submit(ClusterSession, replicas=1).result()
session.add_graph("count", COUNT)
assert get_process_state()[:4] == before[:4]
assert {k: v for k, v in os.environ.items() if not k.startswith("RAY_CLIENT")} == before[4]

os.kill(session.stats()["replicas"][0]["pid"], signal.SIGKILL)
wait_until(lambda: [(r["up"], r["restarts"]) for r in session.stats()["replicas"]] == [(True, 1)])
assert session.run_graph("count", {"n": 3})["y"] == 3

session.run_graph_async("count", {"n": ENDLESS}, lambda job: print(type(job.exception()).__name__))
Path(sys.argv[1]).write_text(" ".join(str(p.pid) for p in psutil.Process().children(True)))
