"""Routes each output of a batch to the result, a variable or an event. Runs on a worker."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from engine.batching.policy import BatchPlan, QueueState
from engine.delivery.callbacks import PendingCallback
from engine.errors import ExecutionError
from engine.events.dumps import ReplaySpec
from engine.events.registry import EventBatch
from engine.execution.backend import Executor, OutputSelection
from engine.execution.collation import transpose_columns
from engine.graphs.services import Services
from engine.runtime.device_memory import DeviceMemory, can_bind
from engine.scheduling.batch import Batch, CreateEvents, JobResult
from engine.tensors.inputs import CapturedInputs, InputSignature, cache_put
from engine.tensors.spec import copy_value, get_byte_size


@dataclass(frozen=True)
class Routing:
    """Where each tensor of a run goes."""

    returned: Sequence[str]
    updates: Mapping[str, str] = field(default_factory=dict)
    """Variable to tensor."""
    prints: Sequence[str] = ()
    summaries: Sequence[str] = ()
    random_tensors: Sequence[str] = ()
    """The outputs of random nodes, which a dump needs in order to replay the run."""
    result_memory: DeviceMemory | None = None
    """Where the returned tensors stay, if not on the host."""

    @property
    def retained(self) -> tuple[str, ...]:
        """The tensors that the engine keeps."""
        return (*self.updates.values(), *self.prints, *self.random_tensors)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.returned, *self.summaries, *self.retained]))


class OutputRouter:
    """A ``BatchRunner``. Signatures refer to it, and it to none, so it is freed with its jobs."""

    executor: Executor
    """Set before any job reaches the ready queue."""

    def __init__(
        self, services: Services, graph: str, routing: Routing, replay_spec: ReplaySpec
    ) -> None:
        self._services = services
        self._graph = graph
        self.routing = routing
        self.replay_spec = replay_spec
        self.names = routing.names
        self._has_only_results = not (
            routing.retained or routing.summaries or routing.result_memory
        )
        visible_names = {
            *routing.returned,
            *routing.prints,
            *routing.summaries,
            *routing.random_tensors,
        }
        state_outputs = {
            name: variable
            for variable, name in routing.updates.items()
            if name not in visible_names
        }
        if routing.result_memory is not None:
            state_outputs |= {name: name for name in routing.returned}
        self._selection = OutputSelection(graph, self.names, state_outputs, routing.updates)
        self._hidden_names = [name for name in self.names if name not in routing.returned]
        consumed_names = *routing.retained, *routing.summaries
        self._copied_names = [name for name in routing.returned if name in consumed_names]
        self._owns_summaries = set(routing.retained).isdisjoint(routing.summaries)
        self._queue_keys: dict[Hashable, object] = {}

    def classify_signature(self, signature: InputSignature) -> None:
        signature.runner = self
        key = self.executor.classify_signature(signature)
        # An object hashes faster than the tuple of shapes that it replaces.
        if (queue_key := self._queue_keys.get(key)) is None:
            cache_put(self._queue_keys, key, queue_key := object())
        signature.queue_key = queue_key

    def plan_batch(
        self, signature: InputSignature, inputs: CapturedInputs, state: QueueState
    ) -> BatchPlan:
        return self.executor.plan_batch(signature, inputs, state)

    def execute_batch(self, batch: Batch) -> list[Any]:
        if not self.names:  # onnxruntime would take that to mean every output
            return [{} for _ in batch.jobs]
        outcomes = self.executor.execute_batch(batch, self._selection)
        if self._has_only_results and self._services.dump is None:
            return outcomes
        return self._route_outputs(batch, outcomes)

    def _route_outputs(self, batch: Batch, outcomes: list[Any]) -> list[Any]:
        """Take from the results what the engine keeps. By columns, which costs least per job."""
        routing = self.routing
        if routing.result_memory is not None:
            outcomes = [self._detach_result(routing.result_memory, each) for each in outcomes]
        indices = [index for index, outcome in enumerate(outcomes) if type(outcome) is dict]
        if not indices:
            return outcomes
        results = [outcomes[index] for index in indices]
        columns = {name: [result.pop(name) for result in results] for name in self._hidden_names}
        for name in self._copied_names:
            columns[name] = [copy_value(result[name]) for result in results]
        if routing.updates:
            update_columns = [columns[name] for name in routing.updates.values()]
            updates = transpose_columns([*routing.updates], update_columns)
            for index, result, update in zip(indices, results, updates, strict=True):
                outcomes[index] = JobResult(result, update)
        if routing.summaries or routing.prints or self._services.dump is not None:
            batch.create_events = self._prepare_events(batch, indices, columns)
        return outcomes

    def _detach_result(self, memory: DeviceMemory, outcome: Any) -> Any:
        """Copy the returned tensors: the caller may write to them, and may outlast the batch."""
        try:
            for name in self.routing.returned if type(outcome) is dict else ():
                if can_bind(self.executor.outputs[name]):
                    outcome[name] = memory.copy_tensor(outcome[name])
        except MemoryError as error:
            return ExecutionError(f"graph {self._graph!r}: {error}")
        return outcome

    def _prepare_events(
        self, batch: Batch, indices: list[int], columns: dict[str, list[Any]]
    ) -> CreateEvents:
        """Copy the event tensors now, to minimize the work under the lock."""
        routing, services, graph = self.routing, self._services, self._graph
        sources = [batch.get_event_source(index) for index in indices]
        summaries, summary_bytes = [], 0
        if routing.summaries and services.events.registrations["summary"]:
            streams = [
                (job, context, request and request.handle) for job, context, request in sources
            ]
            tensors = {name: columns[name] for name in routing.summaries}
            summaries = services.events.create_events(
                "summary", streams, tensors, is_owned=self._owns_summaries
            )
            summary_bytes = sum(get_byte_size(c[0]) for c in tensors.values()) * len(indices)
        print_columns = [columns[name] for name in routing.prints]
        prints = transpose_columns(routing.prints, print_columns) if print_columns else []
        dumps = []
        if (dump := services.dump) is not None:
            for row, (index, (job, context, _)) in enumerate(zip(indices, sources, strict=True)):
                if dump.includes_job(job) and context is not None:
                    random_values = {name: columns[name][row] for name in routing.random_tensors}
                    feed = batch.signatures[index].create_feed(batch.inputs[index])
                    feed = {name: copy_value(value) for name, value in feed.items()}
                    callback = dump.create_callback(
                        job, context, self.replay_spec, feed, random_values
                    )
                    dumps.append((index, callback, sum(map(get_byte_size, feed.values()))))

        def create_events(has_succeeded: list[bool]) -> list[tuple[PendingCallback, int]]:
            mask = [has_succeeded[index] for index in indices]
            callbacks: list[tuple[PendingCallback, int]] = []
            for registration, events in summaries:
                if events := list(compress(events, mask)):
                    callbacks.append((EventBatch(registration, events), summary_bytes))
            for (job, _, _), tensors in compress(zip(sources, prints, strict=False), mask):
                services.printer.offer(graph, job.step or 0, tensors)
            return callbacks + [
                (callback, nbytes) for index, callback, nbytes in dumps if has_succeeded[index]
            ]

        return create_events
