"""The backend that loads models on the replicas. Any thread may call it."""

import contextlib
import functools
import itertools
import os
import threading
import weakref
from typing import Any

import numpy as np
import ray

from engine.errors import ExecutionError, InvalidModelError
from engine.execution.backend import CompileRequest
from engine.model.model import ModelData
from engine.options import Options
from engine.ray.cluster import Cluster
from engine.ray.executor import RemoteExecutor
from engine.ray.pool import MAX_ISOLATED_ATTEMPTS, PoolConfig, ReplicaPool, broadcast_call
from engine.ray.protocol import ModelDescription, ModelPayload
from engine.ray.remote_batch import RemoteGraph
from engine.ray.replica_client import ClientContext, ReplicaClient
from engine.scheduling.scheduler import Scheduler
from engine.tensors.spec import Array


class ClusterBackend:
    def __init__(self, config: PoolConfig, cluster: Cluster, scheduler: Scheduler) -> None:
        self.pool = ReplicaPool(config, ClientContext(cluster, scheduler, self._reload_graphs))
        self._graph_numbers = itertools.count()
        # References into the object store.
        self._payloads: dict[str, Any] = {}
        self._weights: weakref.WeakKeyDictionary[ModelData, Any] = weakref.WeakKeyDictionary()
        self._shared_arrays: dict[int, Any] = {}
        self._has_profiled_graph = False
        self._close_lock = threading.Lock()
        self._owner_pid: int | None = os.getpid()
        """The process that must close it. ``None`` once closed."""

    def check_options(self, options: Options) -> None:
        """The first call starts the replicas. A graph's own options are checked when it loads."""
        if not self.pool.clients:
            self.pool.start_replicas()
            broadcast_call(self.pool.clients, "check_options", options)

    def create_executor(self, request: CompileRequest) -> RemoteExecutor:
        model, weights = request.model, None
        serialized = model.serialize()
        if serialized.weights is not None:
            if model.data not in self._weights:  # shared by the graph and all its subgraphs
                array = np.frombuffer(serialized.weights, np.uint8)
                self._weights[model.data] = self._put_object(array)
            weights = self._weights[model.data]
        model_bytes, options = bytes(serialized.model_bytes), request.options
        payload = self._put_object(
            ModelPayload(
                model_bytes,
                weights,
                options,
                request.batching,
                request.is_full_graph,
                request.idle_timeout,
            )
        )
        key = f"{request.graph}#{next(self._graph_numbers)}"
        self._has_profiled_graph |= options["profile"] is not None
        try:
            description = self._load_on_all_replicas(key, payload)
        except BaseException:
            self._release_graph(key)
            raise
        self._payloads[key] = payload
        graph = RemoteGraph(
            request.graph,
            key,
            request.variables,
            model.has_seeded_nodes,
            self.pool,
            self._share_array,
            functools.partial(self._load_on_replica, key),
        )
        executor = RemoteExecutor(graph, request, description, serialized.nbytes)
        weakref.finalize(executor, self._release_graph, key).atexit = False
        return executor

    def close(self) -> None:
        """Returns once it is closed, even if another thread began closing it."""
        if self._owner_pid != os.getpid():
            return
        with self._close_lock:
            if self._owner_pid is None:
                return
            try:  # a profile is written when its graph is freed
                self.pool.stop_replicas(is_graceful=self._has_profiled_graph)
            finally:
                for references in self._payloads, self._weights, self._shared_arrays:
                    references.clear()
                self.pool.context.cluster.release()
                self._owner_pid = None

    def _load_on_replica(self, key: str, client: ReplicaClient) -> None:
        if (payload := self._payloads.get(key)) is not None:
            if isinstance(error := client.call_method("add_graph", key, payload), Exception):
                raise ExecutionError(f"replica {client.index} cannot build the graph: {error}")
            if key not in self._payloads:  # released during the call
                client.release_key(key)

    def _load_on_all_replicas(self, key: str, payload: Any) -> ModelDescription:
        """One replica loads it first, so that a model that crashes on load kills only that one."""
        pool = self.pool
        first = min(pool.wait_for_available(), key=lambda client: client.tensor_count)
        replies: list[ModelDescription] = broadcast_call([first], "add_graph", key, payload)
        for _ in range(MAX_ISOLATED_ATTEMPTS):
            if not replies:
                with pool.isolate_replica(first) as first:
                    replies = broadcast_call([first], "add_graph", key, payload)
        if not replies:
            crash_count = MAX_ISOLATED_ATTEMPTS + 1
            raise InvalidModelError(f"building it killed a replica {crash_count} times")
        broadcast_call([c for c in pool.clients if c is not first], "add_graph", key, payload)
        return replies[0]

    def _reload_graphs(self, client: ReplicaClient) -> None:
        for key in list(self._payloads):
            with contextlib.suppress(ExecutionError):  # only that graph's jobs need fail
                self._load_on_replica(key, client)

    def _release_graph(self, key: str) -> None:
        self._payloads.pop(key, None)
        for client in self.pool.clients:
            client.release_key(key)

    def _share_array(self, array: Array) -> Any:
        if (reference := self._shared_arrays.get(id(array))) is None:
            reference = self._shared_arrays[id(array)] = self._put_object(array)
            weakref.finalize(array, self._shared_arrays.pop, id(array), None).atexit = False
        return reference

    def _put_object(self, value: object) -> Any:
        self.pool.context.check_open()
        return ray.put(value)
