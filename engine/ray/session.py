"""``ClusterSession``: argument checks, resource defaults and replica statistics."""

import atexit
import math
import os
import threading
import time
import weakref
from dataclasses import replace
from typing import Any, TypedDict

import ray

from engine.api.session import Session, Stats
from engine.core import Core
from engine.errors import InvalidArgumentError
from engine.graphs.status import Health
from engine.options import StrPath, check_count, check_seconds, get_default_options, get_device_kind
from engine.ray.backend import ClusterBackend
from engine.ray.cluster import acquire_cluster
from engine.ray.pool import PoolConfig
from engine.scheduling.scheduler import Scheduler
from engine.threads import SerialExecutor

_GPU_DEVICES = ("cuda", "tensorrt", "migraphx")
_RESOURCE_REPORT_SECONDS = 0.3
"""Ray's figures for free resources are up to this old."""
_start_lock = threading.Lock()
"""So that two sessions do not count on the same free CPUs."""
_open_cores: weakref.WeakSet[Core] = weakref.WeakSet()


class ReplicaStats(TypedDict):
    up: bool
    pid: int
    node: str
    restarts: int
    jobs: int


class ClusterStats(Stats):
    replicas: list[ReplicaStats]


class ClusterSession(Session):
    """A :class:`engine.Session` whose models run in Ray actors, and may crash there."""

    def __init__(
        self,
        replicas: int = 2,
        *,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        start_timeout: float = 120,
        workers: int | None = None,
        cache_directory: StrPath | None = None,
        max_model_bytes: int | None = None,
        **arguments: Any,
    ) -> None:
        """Blocks until the replicas are up. It joins the program's cluster, or starts a local one.

        ``num_cpus``, ``num_gpus``, ``workers``, ``cache_directory`` and ``max_model_bytes`` are for
        each replica. ``start_timeout`` is how long to wait for Ray to start or restart one. The
        other arguments are ``Session``'s.
        """
        check_count("replicas", replicas)
        check_seconds("start_timeout", start_timeout)
        if workers is not None:
            check_count("workers", workers)
        if max_model_bytes is not None:
            check_count("max_model_bytes", max_model_bytes)
        if isinstance(cache_directory, str | os.PathLike):
            cache_directory = os.path.abspath(cache_directory)
        replica_arguments = {"cache_directory": cache_directory, "max_model_bytes": max_model_bytes}
        for name, amount in ("num_cpus", num_cpus), ("num_gpus", num_gpus):
            if amount is not None and not (isinstance(amount, int | float) and 0 <= amount < 1e6):
                raise InvalidArgumentError(f"{name} must be a number, 0 or more, got {amount!r}")
        if num_gpus is None:
            device = arguments.get("device") or get_default_options()["device"]
            num_gpus = int(get_device_kind(device).startswith(_GPU_DEVICES))

        self._cluster = acquire_cluster()
        self._backend: ClusterBackend | None = None
        try:
            with _start_lock:
                cpus = self._compute_cpu_share(replicas) if num_cpus is None else num_cpus
                self._pool_config = PoolConfig(
                    replicas, cpus, num_gpus, workers, start_timeout, replica_arguments
                )
                super().__init__(
                    self._pool_config.max_running_calls,
                    cache_directory=cache_directory,
                    **arguments,
                )
        except BaseException:
            if self._backend is None:  # else the backend has released it
                self._cluster.release()
            raise
        _open_cores.add(self._core)

    def stats(self) -> ClusterStats:
        """As ``Session``'s, with the runs of all replicas added up, and a row for each."""
        assert self._backend is not None
        replicas = [
            ReplicaStats(
                up=client.is_up,
                pid=client.pid,
                node=client.node_id,
                restarts=client.restart_count,
                jobs=client.job_count,
            )
            for client in self._backend.pool.clients
        ]
        return {**super().stats(), "replicas": replicas}

    def get_health(self) -> Health:
        """As ``Session``'s. It is not ready while every replica is down."""
        assert self._backend is not None
        health = super().get_health()
        if not health.live or any(client.is_up for client in self._backend.pool.clients):
            return health
        return replace(health, ready=False, reasons=(*health.reasons, "every replica is down"))

    def _compute_cpu_share(self, replicas: int) -> float:
        """An owned cluster is divided equally. On a shared one, a replica takes at most one CPU."""
        if ray.available_resources().get("CPU", 0) < min(
            replicas, ray.cluster_resources().get("CPU", 0)
        ):
            time.sleep(_RESOURCE_REPORT_SECONDS)  # a session may have just released them
        free_cpus: float = ray.available_resources().get("CPU", 0)
        if free_cpus >= replicas:
            return free_cpus // replicas if self._cluster.is_owned else 1
        # Ray fits a fraction within one CPU, so two CPUs hold three halves, but not three 0.66s.
        share = (
            1 / math.ceil(replicas / math.floor(free_cpus))
            if free_cpus >= 1
            else free_cpus / replicas
        )
        return math.floor(share * 100) / 100

    def _create_backend(
        self, cores: int, workers: int, scheduler: Scheduler, builder: SerialExecutor
    ) -> ClusterBackend:
        self._backend = ClusterBackend(self._pool_config, self._cluster, scheduler)
        return self._backend


@atexit.register  # later than Ray's own hook, so it runs first, while Ray still works
def _close_all_sessions() -> None:
    for core in list(_open_cores):
        core.close(drain=False, timeout=2)
        core.services.backend.close()  # a collected session's closer thread may be closing it
