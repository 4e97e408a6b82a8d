"""Joins the program's Ray cluster, or starts a local one for as long as a session needs it.

Any thread may call.
"""

import logging
import threading
from concurrent.futures import Future

import ray

from engine.errors import DeviceError
from engine.ray.private_api import init_on_loopback, suppress_worker_logs
from engine.runtime.limits import get_available_cores
from engine.threads import EngineThread

_lock = threading.Lock()
_local_cluster: _LocalCluster | None = None


class Cluster:
    """The process's connection to Ray, from one ``ray.init`` to its ``ray.shutdown``."""

    is_owned = False

    def __init__(self) -> None:
        # Retained, because `get_runtime_context` starts a cluster if there is none.
        self._runtime_context = ray.get_runtime_context()
        self._connection_id = self._get_connection_id()

    def is_connected(self) -> bool:
        """Once false, any call into Ray would reach another cluster, or start one."""
        try:
            return ray.is_initialized() and self._get_connection_id() == self._connection_id
        except AssertionError, AttributeError, RuntimeError:  # a concurrent `ray.shutdown`
            return False

    def release(self) -> None:
        """The program shuts down a cluster that it started."""

    def _get_connection_id(self) -> tuple[str, str]:
        return self._runtime_context.get_session_name(), self._runtime_context.get_job_id()


class _LocalCluster(Cluster):
    """Ray's processes die with the thread that started them, so it has a dedicated thread."""

    is_owned = True

    def __init__(self) -> None:
        self.reference_count = 0
        self._started: Future[None] = Future()
        self._stop_event = threading.Event()
        self._thread = EngineThread("ray", self._run_cluster)
        try:
            self._thread.start()
            self._started.result()
        except BaseException:
            self._stop_cluster()
            raise

    def release(self) -> None:
        with _lock:
            self.reference_count -= 1
            if not self.reference_count:
                self._stop_cluster()

    def _stop_cluster(self) -> None:
        self._stop_event.set()
        self._thread.wait_for_exit(None)

    def _run_cluster(self) -> None:
        try:
            init_on_loopback(
                num_cpus=get_available_cores(),
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
            super().__init__()
        except Exception as error:
            self._started.set_exception(DeviceError(f"cannot start a local Ray cluster: {error}"))
            return
        with suppress_worker_logs():
            self._started.set_result(None)
            self._stop_event.wait()
            if self.is_connected():
                ray.shutdown(wait_for_processes=True)


def acquire_cluster() -> Cluster:
    """The cluster that the process is connected to, or a new one. The caller releases it."""
    global _local_cluster
    with _lock:
        if not ray.is_initialized():
            _local_cluster = _LocalCluster()
        elif _local_cluster is None or not _local_cluster.is_connected():
            return Cluster()
        _local_cluster.reference_count += 1
        return _local_cluster
