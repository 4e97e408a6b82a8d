"""A model loaded in this process: plans its batches, executes them, and measures what they cost.

Slow to create. After that any thread may use it.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter, thread_time
from typing import Any

from engine.batching.cost_model import CostModel
from engine.batching.policy import BatchPlan, BatchPolicy, QueueState
from engine.errors import DeviceError, EngineError
from engine.execution.backend import BatchingInfo, CompileRequest, OutputSelection
from engine.execution.batcher import Batcher
from engine.execution.batching_mode import BatchingMode
from engine.execution.batching_setup import BatchingSetup, set_up_batching
from engine.execution.padding import convert_pad_values
from engine.execution.rewrite_tuner import RewriteTuner
from engine.execution.run_adapters import create_run_adapter, run_on_host
from engine.execution.run_context import Outcome, RunContext
from engine.execution.selective import SelectiveBatcher
from engine.execution.slices import SlicedJob
from engine.model import CompiledModel
from engine.options import Batching
from engine.runtime.devices import CPU_PROVIDER
from engine.runtime.ort_session import OrtSession, Run
from engine.runtime.session_pool import CallLater, SessionPool, bind_weakly
from engine.scheduling.batch import Batch
from engine.tensors.compare import is_close
from engine.tensors.inputs import MAX_INLINE_BYTES, CapturedInputs, InputSignature
from engine.tensors.spec import Shape, Specs, TensorHandle, fetch_handles

_MAX_SEQUENCE_SECONDS = 0.004
"""After this long, unbatched jobs are delivered, and the rest return to their queue."""
_MAX_REPLICA_GRAPH_BYTES = 8 * 1024 * 1024
"""For all replicas, without the weights. A session takes some thirty times its graph."""
_THREAD_RETRY_SECONDS = 10.0
_MAX_DEVICE_BATCHES = 2
"""One is collated and copied while the other runs. More would only divide the queue."""


@dataclass(frozen=True)
class ExecutorResources:
    core_count: int
    worker_count: int
    call_later: CallLater
    log: Callable[..., None]


class BatchExecutor:
    def __init__(
        self, request: CompileRequest, compiled: CompiledModel, resources: ExecutorResources
    ) -> None:
        model, options = request.model, request.options
        self._resources = resources
        is_seeded, keep_seeds = model.has_seeded_nodes, request.keeps_seeds
        session = compiled.create_session(options["threads"] or 1, keep_seeds=keep_seeds)
        if request.is_full_graph and not session.uses_device():
            raise DeviceError(f"device {options['device']!r} runs none of its nodes")
        self.inputs: Specs = model.mark_scalars(session.inputs)
        self.overridable: Specs = model.mark_scalars(session.overridable)
        self.outputs: Specs = model.mark_scalars(session.outputs)
        self.metadata: Mapping[str, Any] = session.metadata
        self.nbytes = compiled.nbytes
        self.memory = session.memory
        self.is_evictable = compiled.is_mapped and not (is_seeded or keep_seeds)

        self._is_cpu = session.provider == CPU_PROVIDER
        max_batch_count = math.inf if self._is_cpu else _MAX_DEVICE_BATCHES
        self.max_running_batches = 1 if is_seeded or session.is_exclusive else max_batch_count

        self._is_predictable = model.has_shape_determined_cost and not options["custom_ops"]
        parallelism = min(resources.core_count, resources.worker_count)
        setup = set_up_batching(request, compiled, session, parallelism, resources.call_later)
        is_edited, self._exactness = setup.compiled is not compiled, setup.exactness
        compiled, session = setup.compiled, setup.session
        may_add_sessions = self._is_cpu and not (
            is_seeded or options["threads"] or options["profile"]
        )
        self._is_threading_allowed = self._may_add_threads = may_add_sessions and parallelism > 1
        self._should_verify_threads = not (model.has_random_nodes or options["custom_ops"])
        self._is_threaded_verified = False
        self._threaded_input: tuple[str, Shape, Any] | None = None
        """If set, only a lone job with this entry in its layout may use more threads."""
        may_replicate = may_add_sessions and options["memory_reuse"] and not options["custom_ops"]
        replica_count = min(parallelism - 1, _get_max_replica_count(compiled)) * may_replicate
        self._pool = SessionPool(
            session, compiled.create_session, options, replica_count, resources.call_later
        )
        self._batching = self._create_batching_mode(request, setup)
        self._request, self._compiled = request, compiled
        self._run_adapter = create_run_adapter(request, compiled, session)
        self._reset_policy()
        self._tuner = RewriteTuner(
            request,
            self._pool,
            resources.call_later,
            resources.log,
            bind_weakly(self._on_rewrite),
            is_enabled=may_add_sessions and not is_edited,
            may_probe=self._is_predictable,
        )

    def unload(self) -> None:
        if self.is_evictable:
            self._run_adapter = self._run_adapter and run_on_host  # the other owns a session
            self._pool.unload_sessions()
            self._on_threaded_session_removed()
            self._compiled.release_pages()

    def load(self) -> None:
        if not self._pool.is_loaded:
            session = self._pool.sessions.base
            self._run_adapter = create_run_adapter(self._request, self._compiled, session)

    def get_batching_info(self) -> BatchingInfo:
        return self._batching.get_info(self._policy.is_batching_faster)

    def classify_signature(self, signature: InputSignature) -> Hashable:
        if signature.nbytes > MAX_INLINE_BYTES:  # new shapes grow the arenas, even in short runs
            self._pool.schedule_trim()
        return self._batching.classify_signature(signature)

    def plan_batch(
        self, signature: InputSignature, inputs: CapturedInputs, state: QueueState
    ) -> BatchPlan:
        profile = self._batching.get_profile(signature, inputs, state)
        plan = self._policy.plan_batch(profile, state)
        if self._threaded_input is not None and plan.thread_count > 1 and not plan.slice_rows:
            is_covered = plan.max_job_count == 1 and self._threaded_input in signature.layout
            if not is_covered:
                return self._policy.plan_batch(profile, replace(state, free_slot_count=1))
        return plan

    def execute_batch(self, batch: Batch, selection: OutputSelection) -> list[Any]:
        plan, pool = batch.plan, self._pool
        if self._policy.wants_more_threads and self._may_add_threads:
            self._may_add_threads = False
            self._resources.call_later(0, bind_weakly(self._add_threaded_session))
        if not plan.is_long and plan.thread_count == 1:
            return self._execute_on_session(batch, selection, pool.sessions.base)
        if plan.slice_rows and (outcome := self._execute_slices(batch, selection)) is not None:
            outcomes = [outcome]
        else:
            execute = functools.partial(self._execute_on_session, batch, selection)
            thread_count = self._base_thread_count if plan.slice_rows else plan.thread_count
            outcomes = pool.run_on_idle_session(thread_count, execute)
        nbytes = batch.signatures[0].nbytes * len(outcomes)
        pool.record_run(perf_counter() - batch.start_time, nbytes)
        return outcomes

    def warm_up(self, feed: dict[str, Any]) -> None:
        self._batching.compile_variants()
        if not self._is_predictable:
            return  # synthetic inputs could keep a loop going for ever
        pool, names, feed = self._pool, self.outputs.names, fetch_handles(feed)
        pool.trim_memory()  # what other shapes needed
        pool.sessions.base.run(names, feed, None)
        start_time = perf_counter()
        pool.sessions.base.run(names, feed, None)
        if self._may_add_threads and BatchPolicy.may_gain_from_threads(perf_counter() - start_time):
            self._may_add_threads = False
            self._add_threaded_session()
        if (threaded := pool.sessions.threaded) is not None:
            threaded.run(names, feed, None)

    def _execute_on_session(
        self, batch: Batch, selection: OutputSelection, session: OrtSession
    ) -> list[Any]:
        plan, run, thread_count = batch.plan, session.run, session.thread_count
        should_measure, adapter = plan.should_measure, self._run_adapter
        if adapter is not None:
            run = functools.partial(adapter, session, ("",), selection.state_outputs)
        if thread_count != plan.thread_count and not plan.slice_rows:
            self._on_threaded_session_removed()
        elif thread_count != self._base_thread_count and not self._is_threaded_verified:
            run, should_measure = functools.partial(self._run_and_verify, run), False
        if self._tuner.is_sampling:
            run = functools.partial(self._tuner.run_and_sample, run, thread_count)
        context = RunContext(self._pool, run, selection, batch.cancel_token)
        # A thread's own time excludes its waits for the GIL and for a core.
        context.clock = thread_time if thread_count == 1 and self._is_cpu else perf_counter
        if plan.mode == "batched" and len(batch.jobs) > 1:
            context.thread_count, context.run_adapter = thread_count, adapter
            return self._run_batched(batch, context, should_measure)
        outcomes: list[Any] = []
        for job, signature, inputs in zip(batch.jobs, batch.signatures, batch.inputs):  # noqa: B905
            if outcomes and perf_counter() > batch.start_time + _MAX_SEQUENCE_SECONDS:
                break
            if job.done():
                outcomes.append(None)
            elif not should_measure:
                outcomes.append(context.run_job(signature, inputs))
            else:
                start_time = context.clock()
                outcomes.append(outcome := context.run_job(signature, inputs))
                if type(outcome) is dict:  # a run that failed may have stopped early
                    seconds = context.clock() - start_time
                    self._record_cost("sequential", thread_count, signature.size, seconds)
        return outcomes

    def _run_batched(
        self, batch: Batch, context: RunContext, should_measure: bool
    ) -> list[Outcome]:
        signatures, inputs = batch.signatures, batch.inputs
        if (count := self._batching.count_fitting_jobs(signatures)) < len(signatures):
            signatures, inputs = signatures[:count], inputs[:count]
        start_time = context.clock() if should_measure else 0
        context.is_representative = True
        outcomes = self._batching.run_batch(context, signatures, inputs)
        batch.batch_sizes = context.batch_sizes
        if should_measure and context.is_representative:
            seconds = context.clock() - start_time - context.verification_seconds
            size = sum(signature.size for signature in signatures[: len(outcomes)])
            self._record_cost("batched", context.thread_count, size, seconds)
        return outcomes

    def _execute_slices(self, batch: Batch, selection: OutputSelection) -> Outcome | None:
        plan, pool, signature = batch.plan, self._pool, batch.signatures[0]
        row_count, base_count = signature.execution_info.row_count, self._base_thread_count
        worker_count = plan.thread_count // base_count

        def create_context(session: OrtSession) -> RunContext:
            run = functools.partial(run_on_host, session, ("",), {})
            return RunContext(pool, run, selection, batch.cancel_token)

        def run_slices(job: SlicedJob) -> None:
            def run_on_worker() -> None:
                pool.run_on_idle_session(base_count, lambda s: job.run_slices(create_context(s)))

            start_time = perf_counter()
            batch.run_in_parallel(run_on_worker, worker_count - 1)
            if not job.has_failed:
                size = int(plan.slice_rows * signature.size / row_count)
                seconds = (perf_counter() - start_time) * size / signature.size
                self._record_cost("slices", plan.thread_count, size, seconds)

        slice_count = max(1, row_count // plan.slice_rows // worker_count) * worker_count
        context = create_context(pool.sessions.base)
        return self._batching.full.run_in_slices(
            context, signature, batch.inputs[0], slice_count, run_slices
        )

    def _record_cost(self, mode: str, thread_count: int, size: int, seconds: float) -> None:
        self._costs.record_run((mode, thread_count), size, max(seconds, 1e-7), perf_counter())

    def _reset_policy(self) -> None:
        """Start without measurements, as a new or rewritten model must."""
        self._base_thread_count = self._pool.base_thread_count
        self._costs = CostModel()
        policy = BatchPolicy(
            self._costs,
            self._resources.worker_count,
            base_thread_count=self._base_thread_count,
            has_shape_determined_cost=self._is_predictable,
            may_overlap_runs=self._is_cpu,
        )
        policy.set_max_thread_count(self._get_max_thread_count())
        self._policy = policy

    def _on_rewrite(self) -> None:
        self._reset_policy()
        self._on_threaded_session_removed()  # the pool drops one that the rewrite outdates

    def _create_batching_mode(self, request: CompileRequest, setup: BatchingSetup) -> BatchingMode:
        settings, resources = request.batching or Batching(), self._resources
        max_rows = settings.max_batch_size or math.inf
        pad = {
            name: value
            for name, value in (settings.pad or {}).items()
            if request.is_full_graph or name in self.inputs.names
        }
        full = Batcher(
            setup.table,
            settings,
            convert_pad_values(pad, self.inputs),
            setup.inputs,
            resources.log,
            setup.exactness.batch_tolerance,
            may_probe=self._is_predictable,
            may_slice=self._is_cpu,
            resident_inputs=request.variables if self.memory else (),
        )
        if setup.selective_plan is None:
            return BatchingMode(full, None, max_rows)
        selective = SelectiveBatcher(
            setup.selective_plan,
            setup.compiled,
            self._pool,
            setup.inputs,
            request.variables,
            resources.call_later,
            resources.log,
            None if request.model.has_random_nodes else setup.exactness.tolerance,
        )
        return BatchingMode(full, selective, max_rows)

    # The multi-threaded session

    def _get_max_thread_count(self) -> int:
        threaded = self._pool.get_threaded_session()
        return threaded.thread_count if threaded else self._pool.base_thread_count

    def _add_threaded_session(self) -> None:
        with contextlib.suppress(EngineError, MemoryError):  # the base session goes on serving
            if (thread_count := self._find_max_thread_count()) == 1:
                return
            self._is_threaded_verified = not self._should_verify_threads
            if self._pool.add_threaded_session(thread_count):
                self._policy.set_max_thread_count(self._get_max_thread_count())
            else:
                retry = bind_weakly(self._on_threaded_session_removed)
                self._resources.call_later(_THREAD_RETRY_SECONDS, retry)

    def _find_max_thread_count(self) -> int:
        """Some kernels are thread-invariant only on one row, as in a decode step."""
        thread_count = self._exactness.thread_limit.thread_count
        specs = (s for s in self.inputs if s.free_axes and s.name not in self._request.variables)
        if thread_count > 1 or (spec := next(specs, None)) is None:
            return thread_count
        shape = tuple(dim if isinstance(dim, int) else 1 for dim in spec.shape or ())
        thread_count = self._exactness.get_thread_limit({spec.name: shape}).thread_count
        if thread_count > 1:
            self._threaded_input = spec.name, shape, spec.dtype
        return thread_count

    def _on_threaded_session_removed(self) -> None:
        self._policy.set_max_thread_count(self._get_max_thread_count())
        self._may_add_threads = self._is_threading_allowed and not self._pool.get_threaded_session()

    def _run_and_verify(
        self, run: Run, names: Sequence[str], feed: dict[str, Any], run_options: Any
    ) -> list[Any]:
        """The first multi-threaded run is repeated on one thread, and compared."""
        actual = run(names, feed, run_options)
        expected = self._pool.sessions.base.run(names, fetch_handles(feed), run_options)
        actual = [value.copy() if isinstance(value, TensorHandle) else value for value in actual]
        if is_close(actual, expected, self._exactness.tolerance):
            self._is_threaded_verified = True
        else:
            self._is_threading_allowed = False
            self._pool.remove_threaded_session()
            self._on_threaded_session_removed()
            reason = "an output differed"
            self._resources.log(logging.WARNING, "multi-threading stopped", reason=reason)
        return expected


def _get_max_replica_count(compiled: CompiledModel) -> int:
    """Only sessions of a mapped file share their weights."""
    return _MAX_REPLICA_GRAPH_BYTES // len(compiled.file.graph) if compiled.file else 0
