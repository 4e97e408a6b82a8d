"""Full batching of one model: which jobs may share a run, running them, and when to stop.

Any thread may call it. A job gets a batched result only after the checks that are due have passed.
"""

import logging
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.batching.policy import JobProfile
from engine.errors import ExecutionError
from engine.execution.backend import BatchingInfo
from engine.execution.batchability import Batchability, BatchabilityTable, remove_axis
from engine.execution.collation import MismatchError, collate_inputs, copy_results, split_output
from engine.execution.padding import PaddedBatch, Padding
from engine.execution.run_context import Outcome, RunContext
from engine.execution.slices import SlicedJob
from engine.execution.verifier import BatchedRun, Verifier
from engine.interrupts import is_from_signal_handler
from engine.options import Batching
from engine.tensors.inputs import CapturedInputs, InputSignature, cache_put, get_value_key
from engine.tensors.spec import Specs, fetch_handle

MIN_SLICED_ROWS = 4

_CHECKED_SLICE_ROWS = 3
_RESIDENT_BYTE_WEIGHT = 1 / 64
"""In a batch's size, which is limited mainly for the copies on the host and to the device."""


@dataclass(slots=True)
class RowInfo:
    """A signature's ``execution_info``."""

    solo_profile: JobProfile
    batch_profile: JobProfile
    row_count: int
    """0 if such a job never shares a run."""
    batchabilities: dict[Hashable, Batchability]
    """By the values of the shared inputs that the proof reads."""
    shared_indices: tuple[int, ...] = ()
    """The inputs without rows."""
    is_selective: bool = False


class Batcher:
    def __init__(
        self,
        table: BatchabilityTable,
        settings: Batching,
        pad_values: Mapping[str, Any],
        inputs: Specs,
        log: Callable[..., None],
        tolerance: float | None,
        *,
        may_probe: bool,
        may_slice: bool,
        resident_inputs: Collection[str] = (),
    ) -> None:
        """``resident_inputs`` are the variables that stay on the device."""
        self.table = table
        self._axes = table.input_axes
        self._max_rows = settings.max_batch_size or math.inf
        self._declared_shapes = {spec.name: spec.shape for spec in inputs}
        self._log = log
        self._may_slice = may_slice
        self._resident_inputs = resident_inputs
        self._has_growing_state = any(
            len(spec.free_axes) > 1 for spec in inputs if spec.name in resident_inputs
        )
        self.refusal = table.refusal
        is_exact = tolerance == 0
        self._padding = Padding({} if is_exact else pad_values, inputs, self._axes)
        self._padding_refusal = (
            "it is not exact, and tolerance is 0" if pad_values and is_exact else None
        )
        self._verifier = Verifier(self._axes, tolerance, may_probe=may_probe)

    def get_info(self) -> BatchingInfo:
        if self.refusal is not None:
            return BatchingInfo("none", self.refusal, {})
        table = self.table
        has_lengths = not self._padding.values and any(
            not isinstance(dim, int) and axis != self._axes.get(name)
            for name, shape in self._declared_shapes.items()
            for axis, dim in enumerate(shape or ())
        )
        notes = [
            f"rows are {'assumed' if table.is_assumed else 'proven'} independent",
            "only jobs of equal lengths share a run" if has_lengths else None,
            table.shape_refusal and f"some shapes run alone, as {table.shape_refusal}",
            self._padding_refusal and f"padding stopped, as {self._padding_refusal}",
        ]
        is_padding = bool(self._padding.values) and self._padding_refusal is None
        return BatchingInfo("full", "; ".join(filter(None, notes)), dict(self._axes), is_padding, 1)

    def classify_signature(self, signature: InputSignature) -> Hashable:
        row_count, row_bytes = self._measure_rows(signature)
        if row_count:
            signature.size = row_count * row_bytes
        may_slice = self._may_slice and row_count >= MIN_SLICED_ROWS and not self.table.is_assumed
        batch_profile = JobProfile(
            signature.size, row_count, self._max_rows, may_slice, self._has_growing_state
        )
        signature.execution_info = RowInfo(JobProfile(signature.size), batch_profile, row_count, {})
        if not row_count:
            return None
        axes, specs = self._axes, signature.specs
        signature.shared_indices = tuple(i for i, s in enumerate(specs) if axes[s.name] is None)
        signature.execution_info.shared_indices = signature.shared_indices
        return tuple(
            remove_axis(self._padding.bucket_shape(name, shape), axes[name])
            for name, shape, _ in signature.layout
        )

    def find_batchability(
        self, signature: InputSignature, inputs: CapturedInputs
    ) -> Batchability | None:
        """For a job with rows. ``None`` unless such jobs are known to be batchable."""
        table = self.table
        if self.refusal is not None:
            return None
        if table.general is not None:
            return table.general
        key: tuple[Hashable, ...] = ()
        for index in signature.execution_info.shared_indices:
            if signature.specs[index].name in table.decisive_inputs:
                key += (get_value_key(fetch_handle(inputs[index])),)
        cache: dict[Hashable, Batchability] = signature.execution_info.batchabilities
        if (batchability := cache.get(key)) is None:
            if (batchability := table.find_batchability(signature.create_feed(inputs))) is None:
                return None
            cache_put(cache, key, batchability)
        return batchability if batchability.output_axes is not None else None

    def run_batch(
        self,
        context: RunContext,
        signatures: Sequence[InputSignature],
        inputs: Sequence[CapturedInputs],
    ) -> list[Outcome]:
        """An outcome for each job. A batch that fails is bisected to isolate the failing jobs."""
        count = len(signatures)
        if count == 1 or self.refusal is not None:
            return list(map(context.run_job, signatures, inputs, strict=True))
        padded = self._padding.create_batch(signatures) if self._padding.values else None
        if padded is not None and self._padding_refusal is not None:
            return self._run_groups(context, signatures, inputs, padded.lengths)
        try:
            return self._run_collated(context, signatures, inputs, padded)
        except MismatchError as mismatch:
            if not context.is_failure_external():
                self._stop_batching(str(mismatch), padded)
            return list(map(context.run_job, signatures, inputs, strict=True))
        except Exception as error:  # the failing jobs get their own errors, from their solo runs
            if is_from_signal_handler(error):
                raise
            if context.is_terminated():
                return [error] * count
            context.has_memory_failure |= isinstance(error, MemoryError)
        halves = [2 * index < count for index in range(count)]
        outcomes = self._run_groups(context, signatures, inputs, halves)
        has_failure = any(isinstance(outcome, Exception) for outcome in outcomes)
        if count == 2 and not has_failure and not context.is_failure_external():
            self._stop_batching("a batch failed where its jobs succeeded alone", padded)
        return outcomes

    def run_in_slices(
        self,
        context: RunContext,
        signature: InputSignature,
        inputs: CapturedInputs,
        slice_count: int,
        run_slices: Callable[[SlicedJob], None],
    ) -> Outcome | None:
        """``None`` if a slice failed or differed, so that the job must run whole."""
        batchability = self.find_batchability(signature, inputs)
        if batchability is None or batchability.is_assumed:
            return None
        axes = batchability.output_axes
        assert axes is not None
        row_count = signature.execution_info.row_count
        job = SlicedJob(signature.create_feed(inputs), self._axes, axes, row_count, slice_count)
        run_slices(job)
        if job.has_failed:
            return None
        if not batchability.has_checked_slices:
            row_counts = [row_count - _CHECKED_SLICE_ROWS, _CHECKED_SLICE_ROWS]
            feed = job.create_feed(row_counts[0], row_count)
            try:
                comparisons = [
                    (name, split_output(job.outputs[name], axes[name], row_counts)[1], expected)
                    for name, expected in zip(context.names, context.run_feed(feed), strict=True)
                ]
                self._verifier.compare_outputs(comparisons, feed, batchability, context)
            except (MismatchError, ExecutionError) as error:
                if not context.is_failure_external():
                    self._stop_batching(str(error), None)
                return None
            batchability.has_checked_slices = True
        return {name: job.outputs[name] for name in context.names}

    def _measure_rows(self, signature: InputSignature) -> tuple[int, int]:
        """The row count and the bytes in a row, or zeros if such a job cannot share a run."""
        axes = self._axes
        if self.refusal is not None or axes.keys() != {spec.name for spec in signature.specs}:
            return 0, 0
        sizes: dict[str | None, int] = {}  # by dimension name; None for the rows
        row_bytes = 0
        for spec, shape in zip(signature.specs, signature.shapes, strict=True):
            axis = axes[spec.name]
            if spec.containers or (axis is not None and axis >= len(shape)):
                return 0, 0
            dims = zip(self._declared_shapes[spec.name] or (), shape, strict=False)
            named: list[tuple[str | None, int]] = [(d, n) for d, n in dims if isinstance(d, str)]
            if axis is not None:
                named.append((None, shape[axis]))
                nbytes = math.prod(remove_axis(shape, axis)) * spec.dtype.itemsize
                is_resident = spec.name in self._resident_inputs
                row_bytes += math.ceil(nbytes * _RESIDENT_BYTE_WEIGHT) if is_resident else nbytes
            if any(sizes.setdefault(dim, size) != size for dim, size in named):
                return 0, 0
        return (sizes[None], row_bytes) if row_bytes and sizes[None] < self._max_rows else (0, 0)

    def _run_groups(
        self,
        context: RunContext,
        signatures: Sequence[InputSignature],
        inputs: Sequence[CapturedInputs],
        labels: Sequence[Hashable],
    ) -> list[Outcome]:
        groups: dict[Hashable, list[int]] = {}
        for index, label in enumerate(labels):
            groups.setdefault(label, []).append(index)
        outcomes: dict[int, Outcome] = {}
        for group in groups.values():
            jobs = [signatures[index] for index in group], [inputs[index] for index in group]
            outcomes.update(zip(group, self.run_batch(context, *jobs), strict=True))
        return [outcomes[index] for index in range(len(signatures))]

    def _run_collated(
        self,
        context: RunContext,
        signatures: Sequence[InputSignature],
        inputs: Sequence[CapturedInputs],
        padded: PaddedBatch | None,
    ) -> list[Outcome]:
        feed = collate_inputs(signatures, inputs, self._axes, padded.values if padded else {})
        if padded is None:
            batchability = self.find_batchability(signatures[0], inputs[0])
        else:
            batchability = self.table.find_batchability(feed)
        if batchability is None or (axes := batchability.output_axes) is None:
            return list(map(context.run_job, signatures, inputs, strict=True))
        row_counts = [signature.execution_info.row_count for signature in signatures]
        values = context.run_feed(feed)
        if padded is not None:  # outputs are cropped on the host
            values = list(map(fetch_handle, values))
        columns = {
            name: split_output(value, axes[name], row_counts)
            for name, value in zip(context.names, values, strict=True)
        }
        solo_results = {}
        if padded or batchability.is_assumed or batchability.unchecked_count > 0:
            start_time = context.clock()
            run = BatchedRun(signatures, inputs, feed, padded, batchability, axes, columns)
            solo_results, columns = self._verifier.verify_run(run, context), run.columns
            context.verification_seconds += context.clock() - start_time
        outcomes = copy_results(context.names, list(columns.values()))
        for index, result in solo_results.items():
            outcomes[index] = result
        context.batch_sizes += (len(signatures),)
        return outcomes

    def _stop_batching(self, reason: str, padded: PaddedBatch | None) -> None:
        if padded is not None:
            self._padding_refusal = reason
        else:
            self.refusal = f"batching stopped, as {reason}"
        self._log(
            logging.WARNING, "padding stopped" if padded else "merging stopped", reason=reason
        )
