"""A model loaded on the replicas: plans how many jobs share an actor call. Thread-safe."""

import logging
import math
from collections.abc import Hashable, Mapping
from time import perf_counter
from typing import Any

from engine.batching.cost_model import CostModel
from engine.batching.policy import BatchPlan, QueueState
from engine.execution.backend import BatchingInfo, CompileRequest, OutputSelection
from engine.execution.padding import Padding
from engine.ray.pool import broadcast_call
from engine.ray.protocol import ModelDescription, RunReply, intern_spec_dtypes
from engine.ray.remote_batch import RemoteBatch, RemoteGraph
from engine.ray.remote_tensor import RemoteTensor
from engine.runtime.device_memory import DeviceMemory
from engine.scheduling.batch import Batch
from engine.tensors.inputs import CapturedInputs, InputSignature, get_inputs_size

_COST_ROW = "remote", 1
_UNMEASURED_CALL_JOBS = 4
_MAX_CALL_JOBS = 1024
_MAX_CALL_BYTES = 16 * 1024 * 1024
_MAX_CALL_SECONDS = 0.1
_MAX_PADDED_CALL_SECONDS = 0.4
_MIN_CALL_SECONDS = 0.002
"""The least work that is worth a separate actor call."""
_LENGTH_BUCKETS_PER_CALL = 3
"""One bucket is too little work for a call, and a call with all of them is batched poorly."""


class RemoteExecutor:
    def __init__(
        self,
        graph: RemoteGraph,
        request: CompileRequest,
        description: ModelDescription,
        nbytes: int,
    ) -> None:
        self._graph = graph
        self.inputs = intern_spec_dtypes(description.inputs)
        self.overridable = intern_spec_dtypes(description.overridable)
        self.outputs = intern_spec_dtypes(description.outputs)
        self.metadata: Mapping[str, Any] = description.metadata
        self.nbytes = nbytes
        self.max_running_batches = 1 if graph.is_seeded else math.inf
        self.memory: DeviceMemory | None = None
        self.is_evictable = False
        self._batching = batching = description.batching
        model = request.model
        # A job that may never end is sent alone, or it would delay the other jobs' results.
        self._may_share_calls = model.has_bounded_outputs or (
            model.is_ort_format and batching.enabled
        )
        pad = request.batching and request.batching.pad
        self._padding = Padding(pad, self.inputs, batching.axes) if pad else None
        self._costs = CostModel()

    def unload(self) -> None:
        """Each replica unloads its own copy."""

    def load(self) -> None:
        """Each replica loads its own copy."""

    def get_batching_info(self) -> BatchingInfo:
        return self._batching

    def classify_signature(self, signature: InputSignature) -> Hashable:
        """Any jobs may share a call, but padded ones are grouped by length."""
        variables = self._graph.variables  # they are not sent with each job
        own_layout = [entry for entry in signature.layout if entry[0] not in variables]
        signature.size = max(1, sum(math.prod(s) * dtype.itemsize for _, s, dtype in own_layout))
        if (padding := self._padding) is None or self._graph.is_seeded:
            return None
        shapes = (padding.bucket_shape(name, shape)[1:] for name, shape, _ in signature.layout)
        return tuple(size // _LENGTH_BUCKETS_PER_CALL for shape in shapes for size in shape)

    def plan_batch(
        self, signature: InputSignature, inputs: CapturedInputs, state: QueueState
    ) -> BatchPlan:
        count = min(state.queued_count, _MAX_CALL_JOBS) if self._may_share_calls else 1
        job_seconds = self._costs.estimate_seconds(_COST_ROW, count * signature.size) / count
        if job_seconds == math.inf:
            count = min(count, _UNMEASURED_CALL_JOBS)
        elif count > 1:
            call_count = state.queued_count * job_seconds / _MIN_CALL_SECONDS
            call_count = min(call_count, state.free_slot_count, len(self._graph.pool.clients))
            share = math.ceil(state.queued_count / max(1, int(call_count)))
            max_seconds = _MAX_CALL_SECONDS if self._padding is None else _MAX_PADDED_CALL_SECONDS
            count = min(count, share, int(max_seconds / job_seconds))
        if signature.has_unsized_values:
            count = min(count, _MAX_CALL_BYTES // (get_inputs_size(inputs) + 1))
        count = max(1, count)
        return BatchPlan(
            "sequential",
            count,
            _MAX_CALL_BYTES,
            thread_count=1,
            expected_seconds=count * job_seconds,
            has_known_cost=False,  # a replica can stall, so the main thread must not execute it
            is_long=True,
            should_measure=True,
        )

    def execute_batch(self, batch: Batch, selection: OutputSelection) -> list[Any]:
        return RemoteBatch(self._graph, batch, selection, self._record_reply).execute_jobs()

    def warm_up(self, feed: dict[str, Any]) -> None:
        graph = self._graph
        feed = {k: v.fetch_cached() if type(v) is RemoteTensor else v for k, v in feed.items()}
        clients = graph.pool.wait_for_available(is_pinned=graph.is_seeded)
        broadcast_call(clients, "warm_up_graph", graph.key, feed)

    def _record_reply(self, reply: RunReply, size: int) -> None:
        if size and not reply.errors:  # a run that failed may have stopped early
            self._costs.record_run(_COST_ROW, size, reply.seconds, perf_counter())
        old, new = self._batching, reply.batching
        # The client reports the most restricted state that any replica has reached.
        if (new.enabled, new.padding) <= (old.enabled, old.padding):
            self._batching = new
        if (new.enabled, new.padding) < (old.enabled, old.padding):
            event = "padding stopped" if new.enabled else "merging stopped"
            log = self._graph.pool.context.scheduler.log
            log.post(logging.WARNING, event, graph=self._graph.name, reason=new.reason)
