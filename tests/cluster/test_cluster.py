"""Starts the tests that need Ray, in subprocesses with their own network namespace."""

import os
import subprocess

import psutil
import pytest

from tests import zoo
from tests.cluster.namespace import command
from tests.support import ROOT, run_python, wait_until

SHARED_SESSION_PATHS = [  # one process, since a cluster takes seconds to start
    "tests/contract/cluster_faults.py",
    *sorted(map(str, ROOT.glob("tests/contract/test_*.py"))),
    "tests/contract/cluster_shutdown.py",
]


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "paths", [SHARED_SESSION_PATHS, ["tests/cluster/two_nodes.py"]], ids=["contract", "two_nodes"]
)
def test_on_ray(paths):
    # Fill the cache, since the network namespace allows no download.
    zoo.silero(), zoo.silero_frames(), zoo.forest(), zoo.wide_mlp(), zoo.tiny_mlp()
    process = subprocess.run(
        command("-m", "pytest", "-q", "-p", "no:cacheprovider", *paths),
        cwd=ROOT,
        env={**os.environ, "ENGINE_TEST_CLUSTER": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-8000:] + process.stderr[-2000:]


@pytest.mark.timeout(200)
def test_unclosed_session_preserves_host_state_and_ends_its_processes(tmp_path):
    pids = tmp_path / "pids"
    process = subprocess.run(
        command("-m", "tests.cluster.host_process", pids), cwd=ROOT, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "JobCancelledError\n", "")
    child_pids = [*map(int, pids.read_text().split())]
    assert child_pids
    wait_until(lambda: not any(map(is_alive, child_pids)))


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_without_ray_the_engine_works_and_says_what_to_install():
    process = run_python("""
        import sys
        sys.modules["ray"] = None
        import engine
        engine.Session().close()
        try:
            engine.ray.ClusterSession
        except ImportError as error:
            print(error)
    """)
    assert "'ray' extra" in process.stdout, process.stderr
