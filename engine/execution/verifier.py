"""The second line of defence: compares batched results with solo runs. Any thread may call it."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.analysis.rows import OutputAxes
from engine.errors import ExecutionError
from engine.execution.batchability import Batchability
from engine.execution.collation import MismatchError, split_output
from engine.execution.padding import PaddedBatch
from engine.execution.probes import (
    PROBE_CONSTANTS,
    PROBE_FRACTION,
    has_distinct_rows,
    make_constant_input,
)
from engine.execution.run_context import Result, RunContext
from engine.tensors.compare import is_bit_equal, is_close
from engine.tensors.inputs import CapturedInputs, InputSignature, get_value_key
from engine.tensors.spec import copy_value, fetch_handles

_MAX_PROVEN_CHECKS_PER_BATCH = 8
_SPOT_CHECK_INTERVAL = 64
"""A user's claim, unlike a proof, is checked again on one job of every so many batches."""


@dataclass(slots=True)
class BatchedRun:
    """A batched run that has given outputs."""

    signatures: Sequence[InputSignature]
    inputs: Sequence[CapturedInputs]
    feed: dict[str, Any]
    padded: PaddedBatch | None
    batchability: Batchability
    output_axes: OutputAxes
    columns: dict[str, Sequence[Any]]
    """For each output, each job's part of it."""


class Verifier:
    def __init__(
        self, input_axes: Mapping[str, int | None], tolerance: float | None, *, may_probe: bool
    ) -> None:
        """With ``may_probe``, the graph can safely be run on synthetic values."""
        self._may_probe = may_probe
        self._tolerance = tolerance
        self._input_axes = input_axes
        self._batch_numbers = itertools.count(1)

    def verify_run(self, run: BatchedRun, context: RunContext) -> dict[int, Result]:
        """Crop the padding from ``run``, and return the solo results of the jobs that were due.

        Raises ``MismatchError`` if the batched run does not give those results.
        """
        padded, batchability = run.padded, run.batchability
        solo_results = _run_jobs_alone(run, self._select_jobs(run), context)
        if padded is not None:
            for index, result in solo_results.items():
                solo_results[index] = result = fetch_handles(result)
                padded.record_shapes(result, run.output_axes, padded.lengths[index])
            run.columns = {name: padded.crop_column(name, c) for name, c in run.columns.items()}
        comparisons = [
            (name, column[index], result[name])
            for index, result in solo_results.items()
            for name, column in run.columns.items()
        ]
        self.compare_outputs(comparisons, run.feed, batchability, context)
        if padded is not None:
            for index, result in solo_results.items():
                feed = fetch_handles(run.signatures[index].create_feed(run.inputs[index]))
                padded.record_match(index, feed, result)
        if batchability.unchecked_count > 0 and (
            not batchability.is_assumed
            or has_distinct_rows(fetch_handles(run.feed), self._input_axes)
        ):
            batchability.unchecked_count -= len(solo_results)
        return solo_results

    def compare_outputs(
        self,
        comparisons: list[tuple[str, Any, Any]],
        feed: dict[str, Any],
        batchability: Batchability,
        context: RunContext,
    ) -> None:
        """Each comparison is an output's name, its value for rows of ``feed``, and its solo one."""
        for name, actual, expected in comparisons:
            if not is_close(actual, expected, self._tolerance):
                raise MismatchError(f"output {name!r} differed from a solo run")
        # Most graphs round alike at every batch size, which leaves nothing to amplify.
        if (
            self._may_probe
            and not batchability.is_probed
            and not all(is_bit_equal(actual, expected) for _, actual, expected in comparisons)
        ):
            assert batchability.output_axes is not None
            feed = fetch_handles(feed)
            for constant in PROBE_CONSTANTS:
                self._probe_constant(feed, constant, batchability.output_axes, context)
            batchability.is_probed = True

    def _probe_constant(
        self, feed: dict[str, Any], constant: float, axes: OutputAxes, context: RunContext
    ) -> None:
        """Compare a constant row alone and in a batch, before a job such as silence arrives."""
        solo_feed, batch_feed = dict(feed), dict(feed)
        for name, axis in self._input_axes.items():
            if axis is not None:
                solo_feed[name] = make_constant_input(feed[name].take([0], axis), constant)
                batch_feed[name] = solo_feed[name].repeat(2, axis)
        try:
            solo_values = context.run_feed(solo_feed)
        except ExecutionError:  # so such a job has no result to compare with
            if context.is_failure_external():
                raise
            return
        outputs = zip(context.names, context.run_feed(batch_feed), solo_values, strict=True)
        for name, batched, expected in outputs:
            actual = split_output(batched, axes[name], [1, 1])[0]
            if not is_close(actual, expected, self._tolerance, PROBE_FRACTION):
                reason = f"output {name!r} magnifies rounding on a nearly constant input"
                raise MismatchError(reason)

    def _select_jobs(self, run: BatchedRun) -> set[int]:
        padded, is_assumed = run.padded, run.batchability.is_assumed
        indices = range(len(run.signatures))
        selected = set(padded.list_uncovered_jobs(run.columns, run.output_axes) if padded else ())
        if run.batchability.unchecked_count > 0:
            selected.update(indices if is_assumed else indices[-_MAX_PROVEN_CHECKS_PER_BATCH:])
        elif (is_assumed or padded) and next(self._batch_numbers) % _SPOT_CHECK_INTERVAL == 0:
            selected.add(max(indices, key=padded.get_padding_ratios) if padded else indices[-1])
        return selected


def _run_jobs_alone(run: BatchedRun, indices: set[int], context: RunContext) -> dict[int, Result]:
    results: dict[int, Result] = {}
    cache: dict[Hashable, Result] = {}  # a load test sends one input repeatedly
    for index in indices:
        signature, inputs = run.signatures[index], run.inputs[index]
        key = (signature, *map(get_value_key, inputs))
        if key in cache:
            results[index] = {name: copy_value(value) for name, value in cache[key].items()}
        elif isinstance(outcome := context.run_job(signature, inputs), Exception):
            raise MismatchError("a job that fails alone succeeded in a batch")
        else:
            results[index] = cache[key] = outcome
    return results
