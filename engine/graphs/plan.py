"""Creates the jobs for one way to run a graph: in full, as an op, or for selected tensors.

Any thread may create jobs. One that needs variables, a stream or a subgraph that is still being
compiled gets a lock request, and joins the ready queue when that is granted.
"""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, Protocol

from engine.errors import ExecutionError
from engine.graphs.router import OutputRouter
from engine.graphs.services import Services
from engine.options import check_priority
from engine.scheduling.dependencies import LockRequest, OrderedResource, RunArguments
from engine.scheduling.job import Job, JobSource, wait_for_job
from engine.scheduling.tasks import BackgroundTask
from engine.state.access import create_missing_value_error
from engine.state.variables import Binding, CommitCounter, StreamState, Values
from engine.tensors.inputs import (
    CapturedInputs,
    InputSignature,
    InputValidator,
    cache_put,
    get_inputs_size,
)
from engine.tensors.spec import format_type

type Result = dict[str, Any]


class StreamHandle(Protocol):
    _state: StreamState


class ExecutionPlan:
    def __init__(
        self,
        services: Services,
        source: JobSource,
        router: OutputRouter,
        create_validator: Callable[[Callable[[InputSignature], None]], InputValidator],
        bindings: Sequence[Binding],
        build_dependency: OrderedResource | None,
        *,
        has_predictable_results: bool,
    ) -> None:
        """``build_dependency`` is held while the executor is created, and gets the error if any."""
        self._scheduler = services.scheduler
        self.variables = services.store.variables
        self._source = source
        self.router = router
        self.build_dependency = build_dependency
        self.has_predictable_results = has_predictable_results and not router.routing.updates
        """Whether the shapes of a job's inputs determine the size of its result."""
        self.is_stream_step = source.kind != "get_outputs"
        updated_names = router.routing.updates
        with self._scheduler.transaction:
            self.writes = tuple(map(self.variables.get_resource, updated_names))
            # In a stream, what the graph updates is the stream's own and never the session's.
            self.variable_inputs = [
                (
                    binding,
                    self.variables.get_resource(binding.name),
                    binding.update is not None or binding.name in updated_names,
                )
                for binding in bindings
            ]
        build_reads = () if build_dependency is None else (build_dependency,)
        self.reads = (
            *(r for _, r, _ in self.variable_inputs if r not in self.writes),
            *build_reads,
        )
        self.stream_reads = (
            *(r for _, r, is_own in self.variable_inputs if not is_own),
            *build_reads,
        )
        self._has_dependencies = bool(self.reads or self.writes)
        self.full_signatures: dict[tuple[Any, ...], InputSignature] = {}
        # A job with dependencies is classified once it is unblocked, together with its variables.
        self.validator = create_validator(
            (lambda signature: None) if self._has_dependencies else router.classify_signature
        )

    def create_job(
        self,
        inputs: Mapping[str, Any],
        stream: StreamHandle | None = None,
        priority: int = 0,
        copy: bool = True,
    ) -> Job[Result]:
        """Validate and capture ``inputs``. The caller submits the job."""
        signature, captured = self.validator.capture_inputs(inputs, copy)
        nbytes = get_inputs_size(captured) if signature.has_unsized_values else signature.nbytes
        if type(priority) is not int:
            priority = check_priority(priority)
        if stream is not None or self._has_dependencies:
            request = RunRequest(self, signature, captured, stream)
            return Job(self._scheduler, self._source, nbytes, priority, request)
        key = signature.get_batch_key(captured) if signature.shared_indices else signature.queue_key
        return Job(self._scheduler, self._source, nbytes, priority, None, signature, captured, key)

    def prepare_nested_run(
        self, inputs: Mapping[str, Any], stream: StreamHandle | None
    ) -> Callable[[BackgroundTask], None]:
        """Capture ``inputs`` for a run inside a task that already holds this plan's resources."""
        signature, captured = self.validator.capture_inputs(inputs, True)
        scheduler = self._scheduler

        def run_nested(task: BackgroundTask) -> None:
            with scheduler.transaction:
                if scheduler.is_halted:
                    scheduler.check_open()
                request = RunRequest(self, signature, captured, stream, task)
                job: Job[Result] = Job(scheduler, self._source, 0, task.get_priority(), request)
                scheduler.submit_internal_job(job, is_cancellable=True)
            wait_for_job(job, None)
            job.result()

        return run_nested

    def create_full_signature(self, key: tuple[Any, ...]) -> InputSignature:
        """``key`` is the signature of a job's own inputs, and then the shapes of its variables."""
        specs = tuple(binding.spec for binding, _, _ in self.variable_inputs)
        signature = InputSignature(key[0].specs + specs, key[0].shapes + key[1:])
        self.router.classify_signature(signature)
        cache_put(self.full_signatures, key, signature)
        return signature


class RunRequest(LockRequest):
    """A run's request for its variables and its stream."""

    __slots__ = ("_counters", "_initials", "_inputs", "_plan", "_signature", "_stream", "handle")

    def __init__(
        self,
        plan: ExecutionPlan,
        signature: InputSignature,
        inputs: CapturedInputs,
        handle: StreamHandle | None,
        parent: BackgroundTask | None = None,
    ) -> None:
        self._plan = plan
        self._signature = signature
        self._inputs = inputs
        self.handle = handle
        self._stream = stream = None if handle is None else handle._state
        self._counters: Sequence[CommitCounter] = ()
        if parent is not None:
            super().__init__(() if plan.build_dependency is None else (plan.build_dependency,))
            self.snapshots.update(parent.snapshots)
        elif stream is None:
            super().__init__(plan.reads, plan.writes)
        elif plan.is_stream_step:
            super().__init__(plan.stream_reads, (stream,))
        else:
            super().__init__((*plan.stream_reads, stream))

    def check_admission(self) -> None:
        self._initials = self._plan.variables.initials
        # A nested run requests no stream, so it continues if that closed after its task started.
        if (stream := self._stream) is not None and (self.writes or stream in self.reads):
            if stream.close_reason:
                stream.check_open()
            stream.last_use_time = perf_counter()

    def on_queued(self, job: Job[Any]) -> None:
        plan = self._plan
        if plan.variables.step_hooks and plan.writes and job.step is not None:
            self._counters = [hook(self._stream) for hook in plan.variables.step_hooks]

    def start(self, job: Job[Any]) -> RunArguments:
        plan, stream, snapshots = self._plan, self._stream, self.snapshots
        if plan.build_dependency is not None and (failure := snapshots[plan.build_dependency]):
            raise type(failure)(*failure.args)
        own_values: Values = {} if stream is None else snapshots.get(stream, stream.value)
        inputs = self._inputs
        key: tuple[Any, ...] = (self._signature,)
        for binding, resource, is_own in plan.variable_inputs:
            value = own_values.get(binding.name)
            if value is None and not (is_own and stream is not None):
                value = snapshots.get(resource, resource.value)
            if value is None:
                # The store has dropped the initial value if a reload or removal raced the submit.
                value = self._initials.get(binding.name, binding.initial)
                if value is None:
                    raise create_missing_value_error(binding.name, plan.variables, stream)
            if value.dtype != binding.spec.dtype:  # set after its graph was removed
                actual = format_type(value.dtype, value.shape)
                message = f"variable {binding.name!r} must be {binding.spec}, got {actual}"
                raise ExecutionError(message)
            inputs += (value,)
            key += (value.shape,)
        signature = plan.full_signatures.get(key) or plan.create_full_signature(key)
        if signature.shared_indices:
            return signature, inputs, signature.get_batch_key(inputs)
        return signature, inputs, signature.queue_key

    def commit(self, updates: Values) -> None:
        stream = self._stream
        self._plan.variables.write_values(((stream, updates),), ExecutionError)
        if stream is not None:
            stream.last_use_time = perf_counter()
        for counter in self._counters:
            counter.count += 1
