"""Selective batching: running jobs of any shapes on a variant that has a clone for each job.

Any thread may call. Variants are compiled in the background when a batch first needs them.
"""

import logging
import math
from collections.abc import Callable, Collection, Sequence

from engine.analysis.selective import SelectivePlan
from engine.errors import EngineError, ExecutionError
from engine.execution.run_context import Outcome, Result, RunContext
from engine.model import CompiledModel
from engine.model.selective import build_variant, get_clone_name
from engine.runtime.limits import get_available_memory
from engine.runtime.ort_session import OrtSession
from engine.runtime.session_pool import CallLater, SessionPool, bind_weakly
from engine.tensors.compare import is_close
from engine.tensors.inputs import CapturedInputs, InputSignature
from engine.tensors.spec import Specs, fetch_to_host

_JOB_COUNTS = 2, 4, 8, 16
_MAX_VARIANT_NODES = 40_000
_BYTES_PER_NODE = 32 * 1024
"""An upper estimate of what a variant's session takes."""
_MAX_FILLER_TOKENS = 4
"""Repeating a small job to fill a variant costs less than reading the weights for another run."""
_FILLER_PASS_COUNT = 4
"""A filler's cache is copied, not appended to: two reads and two writes."""
_MIN_RUN_BYTES = 1024 * 1024
"""The fixed cost of a run, as the bytes that can be read in that time."""

type Job = tuple[InputSignature, CapturedInputs]


class SelectiveBatcher:
    def __init__(
        self,
        plan: SelectivePlan,
        compiled: CompiledModel,
        pool: SessionPool,
        inputs: Specs,
        variables: Collection[str],
        call_later: CallLater,
        log: Callable[..., None],
        tolerance: float | None,
    ) -> None:
        """With ``tolerance`` of ``None``, results are not compared, as random ones cannot be."""
        assert compiled.optimized_proto is not None
        self.plan = plan
        self._compiled = compiled
        self._pool = pool
        self._inputs = inputs
        self.variables = variables
        self._call_later = call_later
        self._log = log
        self._tolerance = tolerance
        self._node_count = len(compiled.optimized_proto.graph.node)
        self._job_counts = [n for n in _JOB_COUNTS if n * self._node_count <= _MAX_VARIANT_NODES]
        self._pending_variants: set[tuple[int, int]] = set()
        self._verified_variants: set[tuple[int, int]] = set()
        self.refusal = None if self._job_counts else "the graph has too many nodes to clone"

    def compile_variants(self) -> None:
        thread_count = self._pool.sessions.base.thread_count
        for job_count in self._job_counts:
            if (job_count, thread_count) not in self._pool.sessions.variants and not self.refusal:
                self._compile_variant(job_count, thread_count)

    def count_tokens(self, signature: InputSignature) -> int:
        """A job's rows in the shared products, or 0 if it cannot run on a variant.

        It is estimated as the fewest entries that one of the job's own inputs has on its dynamic
        axes: in a decoder, those of the new tokens and not of the mask or the cache.
        """
        if {spec.name for spec in signature.specs} != set(self._inputs.names):
            return 0
        sizes: dict[str, int] = {}
        counts = []
        for spec, shape in zip(signature.specs, signature.shapes, strict=True):
            dims = self._inputs[spec.name].shape or ()
            # Alone, onnxruntime may fail such a job, since it reuses buffers by axis name.
            named = ((d, n) for d, n in zip(dims, shape, strict=False) if isinstance(d, str))
            if spec.containers or any(sizes.setdefault(dim, n) != n for dim, n in named):
                return 0
            if spec.name not in self.variables and spec.free_axes:
                counts.append(math.prod(shape[axis] for axis in spec.free_axes))
        return min(filter(None, counts), default=1)

    def run_batch(self, context: RunContext, jobs: Sequence[Job]) -> list[Outcome]:
        """An outcome for each job. A run that fails is bisected to isolate the failing jobs."""
        outcomes: list[Outcome] = []
        while remaining := jobs[len(outcomes) :]:
            if (variant := self._select_variant(context, remaining)) is None:
                outcomes.append(context.run_job(*remaining[0]))
            else:
                outcomes += self._run_and_isolate(context, remaining[: variant[0]], *variant)
        return outcomes

    def _select_variant(
        self, context: RunContext, jobs: Sequence[Job]
    ) -> tuple[int, OrtSession] | None:
        """The job count and the session for the first of ``jobs``. ``None`` to run one alone."""
        if len(jobs) < 2 or self.refusal is not None:
            return None
        counts = [n for n in self._job_counts if n <= len(jobs)]
        larger = next((n for n in self._job_counts if n > counts[-1]), None)
        if larger and counts[-1] < len(jobs) >= larger - self._get_max_filler_count(jobs):
            counts.append(larger)
        sessions, key = self._pool.sessions, (counts[-1], context.thread_count)
        if (session := sessions.variants.get(key)) is not None:
            return counts[-1], session
        context.is_representative = False
        if key not in self._pending_variants:
            self._pending_variants.add(key)
            self._call_later(0, bind_weakly(self._compile_variant, *key))
        for count in reversed(counts):
            if (session := sessions.variants.get((count, sessions.base.thread_count))) is not None:
                return count, session
        return None

    def _get_max_filler_count(self, jobs: Sequence[Job]) -> int:
        signature, _ = min(jobs, key=_get_job_cost)
        run_bytes = max(self.plan.batched_weight_bytes, _MIN_RUN_BYTES)
        filler_bytes = _FILLER_PASS_COUNT * max(signature.nbytes, 1)
        return min(_MAX_FILLER_TOKENS // signature.size, run_bytes // filler_bytes)

    def _compile_variant(self, job_count: int, thread_count: int) -> None:
        proto = self._compiled.optimized_proto
        assert proto is not None
        try:
            if get_available_memory() < 2 * job_count * self._node_count * _BYTES_PER_NODE:
                raise MemoryError("too little memory is free")
            variant = build_variant(proto, self.plan, job_count)
            session = self._compiled.create_session(
                thread_count, proto=variant, keep_seeds=True, reuse_buffers=False
            )
        except (EngineError, MemoryError, OSError) as error:
            if job_count > _JOB_COUNTS[0]:
                self._job_counts = [n for n in self._job_counts if n < job_count] or [2]
            else:
                self._stop_batching(f"a variant could not be compiled: {error}")
        else:
            self._pool.add_variant(job_count, session)
        self._pending_variants.discard((job_count, thread_count))

    def _run_and_isolate(
        self, context: RunContext, jobs: Sequence[Job], clone_count: int, session: OrtSession
    ) -> list[Outcome]:
        try:
            results = self._run_variant(context, jobs, clone_count, session)
        except ExecutionError as error:
            context.is_representative = False
            if context.is_terminated():
                return [error] * len(jobs)
            middle = len(jobs) // 2
            outcomes = [*self.run_batch(context, jobs[:middle])]
            outcomes += self.run_batch(context, jobs[middle:])
            has_failure = any(isinstance(outcome, Exception) for outcome in outcomes)
            if len(jobs) == 2 and not has_failure and not context.is_failure_external():
                self._stop_batching("a batch failed where its jobs succeeded alone")
            return outcomes
        key = clone_count, session.thread_count
        if self._tolerance is not None and key not in self._verified_variants:
            if not self._matches_solo_run(context, jobs[-1], results[-1]):
                if not context.is_failure_external():
                    self._stop_batching("an output differed from a solo run")
                return [context.run_job(*job) for job in jobs]
            self._verified_variants.add(key)
        context.batch_sizes += (len(jobs),)
        return [*results]

    def _run_variant(
        self, context: RunContext, jobs: Sequence[Job], clone_count: int, session: OrtSession
    ) -> list[Result]:
        feeds = [signature.create_feed(inputs) for signature, inputs in jobs]
        filler = min(range(len(jobs)), key=lambda index: _get_job_cost(jobs[index]))
        feeds += [feeds[filler]] * (clone_count - len(jobs))
        feed = {
            get_clone_name(name, index): value
            for index, job_feed in enumerate(feeds)
            for name, value in job_feed.items()
        }
        names = [get_clone_name(name, i) for i in range(len(jobs)) for name in context.names]
        prefixes = [get_clone_name("", index) for index in range(clone_count)]
        values = context.run_variant(session, prefixes, names, feed)
        count = len(context.names)
        try:
            return [
                context.copy_outputs(values[i : i + count]) for i in range(0, len(names), count)
            ]
        except MemoryError as error:
            raise context.convert_error(error) from None

    def _matches_solo_run(self, context: RunContext, job: Job, result: Result) -> bool:
        context.is_representative = False
        if isinstance(expected := context.run_job(*job), Exception):
            return False
        actual_values, expected_values = ([*r.values()] for r in fetch_to_host(result, expected))
        return is_close(actual_values, expected_values, self._tolerance)

    def _stop_batching(self, reason: str) -> None:
        self.refusal = f"selective batching stopped, as {reason}"
        self._log(logging.WARNING, "merging stopped", reason=reason)


def _get_job_cost(job: Job) -> tuple[int, int]:
    """Its tokens, then its bytes: decode steps differ only in the size of their caches."""
    return job[0].size, job[0].nbytes
