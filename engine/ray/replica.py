"""The actor: an ordinary session, and a tensor store for the state that its jobs wrote.

Ray calls it from several threads. It returns errors instead of raising them, so that the client
gets the engine's own types, and so that an exception there means that the replica died.
"""

import contextlib
import itertools
import logging
import os
import secrets
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import ray

from engine.api.session import Session
from engine.errors import EngineError, NotFoundError
from engine.execution.backend import CompileRequest
from engine.execution.executor import BatchExecutor
from engine.execution.local import LocalBackend
from engine.graphs.graph import Graph
from engine.options import Options
from engine.ray.protocol import (
    JobGroup,
    ModelDescription,
    ModelPayload,
    RunReply,
    RunRequest,
    StoredTensor,
    intern_dtype,
    pack_output_column,
)
from engine.runtime.ort_session import WEIGHTS_FILE, check_options
from engine.scheduling.job import Job
from engine.scheduling.scheduler import Scheduler
from engine.tensors.spec import Array, get_byte_size
from engine.threads import SerialExecutor

_UNLIMITED = 2**62
"""The client has applied the queue limits."""


@dataclass(frozen=True)
class _ReplicaBackend(LocalBackend):
    """Compiles a client's subgraph as a local session would, although it is added as a graph."""

    subgraph_keys: set[str]

    def create_executor(self, request: CompileRequest) -> BatchExecutor:
        if request.graph in self.subgraph_keys:
            request = replace(request, is_full_graph=False)
        return super().create_executor(request)


class _ReplicaSession(Session):
    """Uses the cores that Ray reserved for it, and not all of the node's."""

    def __init__(self, core_count: int, worker_count: int, **arguments: Any) -> None:
        self._core_count = core_count
        self.subgraph_keys: set[str] = set()
        super().__init__(
            worker_count, max_queued_jobs=_UNLIMITED, max_queued_bytes=_UNLIMITED, **arguments
        )

    def find_graph(self, key: str) -> Graph | None:
        graph = self._graphs.get(key)
        return graph if isinstance(graph, Graph) else None

    def pop_batch_sizes(self, graph: Graph) -> list[int]:
        with self._scheduler.transaction:
            sizes = list(graph.metrics.batch_size_counts.elements())
            graph.metrics.batch_size_counts.clear()
        return sizes

    def cancel_jobs(self, jobs: Sequence[Job[Any]]) -> None:
        self._scheduler.cancel_jobs(jobs)

    def _create_backend(
        self, cores: int, workers: int, scheduler: Scheduler, builder: SerialExecutor
    ) -> LocalBackend:
        return _ReplicaBackend(self._core_count, workers, scheduler, builder, self.subgraph_keys)


class Replica:
    def __init__(self, core_count: int, worker_count: int, **arguments: Any) -> None:
        logging.getLogger("engine").disabled = True  # the client logs, in its callers' contexts
        self._session = _ReplicaSession(core_count, worker_count, **arguments)
        self._tensor_store: dict[int, Array] = {}
        # A random start, so that a key from before a restart matches nothing.
        self._tensor_keys = itertools.count(secrets.randbits(96) << 64)
        self._jobs_by_request: dict[int, list[Job[Any]]] = {}
        self._add_lock = threading.Lock()

    def get_location(self) -> tuple[int, str]:
        return os.getpid(), ray.get_runtime_context().get_node_id()

    def block_until_exit(self, pid: int) -> None:
        """Never returns in the process ``pid``."""
        if pid == os.getpid():
            threading.Event().wait()

    def close(self) -> None:
        self._session.close(drain=False, timeout=0)

    def check_options(self, options: Options) -> EngineError | None:
        try:
            check_options(options)
        except EngineError as error:
            return error
        return None

    def add_graph(self, key: str, payload: ModelPayload) -> ModelDescription | EngineError:
        with self._add_lock:
            try:
                if self._session.find_graph(key) is None:
                    self._load_payload(key, payload)
            except EngineError as error:
                return type(error)(str(error).removeprefix(f"graph {key!r}: "))
        info = self._session.describe(key)
        return ModelDescription(
            info.inputs, info.optional_inputs, info.outputs, info.metadata, info.batching
        )

    def warm_up_graph(self, key: str, feed: dict[str, Any]) -> EngineError | None:
        try:
            if (graph := self._session.find_graph(key)) is not None:
                with graph.residency.pin():
                    graph.executor.warm_up(feed)
        except Exception as error:
            return EngineError(type(error).__name__)
        return None

    def run_jobs(self, request: RunRequest) -> RunReply | None:
        """``None`` if the replica lacks the graph, as after a restart."""
        session, key, start_time = self._session, request.graph_key, perf_counter()
        self.release_keys(request.released_keys)
        if (graph := session.find_graph(key)) is None:
            return None
        names = request.output_names
        outputs = None if {*names} == {*graph.main_plan.router.routing.returned} else names
        errors: dict[int, Exception | int] = {}
        jobs: dict[int, Job[Any]] = {}
        feeds = itertools.chain.from_iterable(map(self._create_feeds, request.groups))
        for index, feed in enumerate(feeds):
            if isinstance(feed, int):
                errors[index] = feed
                continue
            try:
                jobs[index] = session.run_graph_async(
                    key, feed, outputs=outputs, priority=request.priority, copy=False
                )
            except EngineError as error:
                errors[index] = error
        self._jobs_by_request[request.id] = list(jobs.values())
        for index, job in reversed(jobs.items()):  # the last settles last, so this waits once
            if isinstance(failure := job.exception(), Exception):
                errors[index] = failure
        del self._jobs_by_request[request.id]

        results = [job.result() for index, job in jobs.items() if index not in errors]
        columns = [
            [self._store_tensor(result[name]) for result in results]
            if name in request.stored_names
            else pack_output_column([result[name] for result in results])
            for name in names
        ]
        seconds, batching = perf_counter() - start_time, graph.executor.get_batching_info()
        return RunReply(columns, errors, seconds, batching, session.pop_batch_sizes(graph))

    def cancel_request(self, request_id: int) -> None:
        self._session.cancel_jobs(self._jobs_by_request.get(request_id, ()))

    def fetch_tensors(self, keys: Sequence[int]) -> dict[int, Array]:
        return {key: value for key in keys if (value := self._tensor_store.get(key)) is not None}

    def release_keys(self, keys: Sequence[int | str]) -> None:
        """Free stored tensors (``int`` keys) and graphs (``str`` keys)."""
        for key in keys:
            if isinstance(key, int):
                self._tensor_store.pop(key, None)
            else:
                with contextlib.suppress(NotFoundError):
                    self._session.remove_graph_async(key)

    def count_resources(self) -> tuple[int, int]:
        """The number of graphs and of stored tensors."""
        return len(self._session.stats()["graphs"]), len(self._tensor_store)

    def _load_payload(self, key: str, payload: ModelPayload) -> None:
        session, batching = self._session, payload.batching or False
        with tempfile.TemporaryDirectory(prefix="onnx-engine-") as directory:
            if payload.weights is not None:
                Path(directory, WEIGHTS_FILE).write_bytes(ray.get(payload.weights))
            if not payload.is_full_graph:
                session.subgraph_keys.add(key)
            try:
                session.add_graph(
                    key,
                    payload.model_bytes,
                    batching=batching,
                    data_dir=directory,
                    idle_timeout=payload.idle_timeout,
                    **payload.options,
                )
            finally:
                session.subgraph_keys.discard(key)

    def _create_feeds(self, group: JobGroup) -> list[Any]:
        """Each job's inputs, or the key of an input that the tensor store lacks."""
        feeds: list[Any] = [{} for _ in range(group.job_count)]
        shared_arrays: dict[Any, Array] = {}  # one object each, so that their jobs are batched
        for (name, shape, pickled_dtype), column in zip(group.layout, group.columns, strict=True):
            dtype = intern_dtype(pickled_dtype)
            if type(column) is bytes:
                block = np.ndarray((group.job_count, *shape), dtype, column)
                column = [block[index, ...] for index in range(group.job_count)]
            for index, value in enumerate(column):
                if type(value) is int:
                    key, value = value, self._tensor_store.get(value)
                    if value is None:
                        feeds[index] = key
                elif type(value) is bytes:
                    value = np.ndarray(shape, dtype, value)
                elif type(value) is ray.ObjectRef:
                    if value not in shared_arrays:
                        shared_arrays[value] = ray.get(value)
                    value = shared_arrays[value]
                if type(feeds[index]) is dict:
                    feeds[index][name] = value
        return feeds

    def _store_tensor(self, value: Any) -> Any:
        if type(value) is not np.ndarray:
            return value
        self._tensor_store[key := next(self._tensor_keys)] = value
        return StoredTensor(key, value.shape, value.dtype, get_byte_size(value))
