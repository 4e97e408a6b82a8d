"""Lets jobs of different lengths share a run, on the user's claim that padding changes nothing.

The solo runs that check the claim also show where to crop each output. Any thread may call it.
"""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from numpy import ndarray

from engine.analysis.rows import OutputAxes
from engine.errors import InvalidArgumentError
from engine.execution.collation import MismatchError
from engine.execution.probes import differs_from, is_near_zero
from engine.interrupts import create_lock
from engine.options import format_suggestions
from engine.tensors.convert import ConversionError, to_tensor
from engine.tensors.inputs import InputSignature, cache_put
from engine.tensors.spec import Shape, Specs, TensorSpec

_BUCKET_RATIO = 1.25
"""The longest job in a length bucket over the shortest, which bounds the work spent on padding."""
_LENGTH_OFFSET = 8
"""Added to each length first. Short jobs cost mostly overhead, so more padding pays."""
_CHECK_COUNT = 32

type Lengths = tuple[int, ...]
"""A job's size on each padded axis."""
type LengthRule = tuple[int | None, int]
"""An output's length: that of a padded axis (``None``: of none), plus a constant."""


def convert_pad_values(pad: Mapping[str, Any], inputs: Specs) -> dict[str, Any]:
    """Each padding value, in its input's dtype."""
    values = {}
    for name, value in pad.items():
        if name not in inputs.names:
            raise InvalidArgumentError(
                f"pad: unknown input {name!r}; {format_suggestions(name, inputs.names)}"
            )
        scalar = TensorSpec(name, inputs[name].dtype, ())
        try:
            values[name] = to_tensor(value, scalar)
        except ConversionError as error:
            raise error.with_context(f"the padding of input {name!r}", scalar) from None
    return values


class Padding:
    def __init__(
        self, values: Mapping[str, Any], inputs: Specs, row_axes: Mapping[str, int | None]
    ) -> None:
        self._row_axes = row_axes
        self._padded_axes = {
            spec.name: axes
            for spec in inputs
            if spec.name in values
            and (row_axis := row_axes.get(spec.name)) is not None
            and (axes := [axis for axis in spec.free_axes if axis != row_axis])
        }
        self.values = {name: values[name] for name in self._padded_axes}
        self._records: dict[Hashable, PaddingRecord] = {}

    def bucket_shape(self, name: str, shape: Shape) -> Shape:
        """``shape`` with each padded length replaced by its bucket."""
        axes = self._padded_axes.get(name, ())
        return tuple(
            math.ceil(math.log(size + _LENGTH_OFFSET, _BUCKET_RATIO))
            if axis in axes and size
            else size
            for axis, size in enumerate(shape)
        )

    def create_batch(self, signatures: Sequence[InputSignature]) -> PaddedBatch | None:
        """``None`` if these jobs have equal lengths."""
        lengths = {signature: self._get_lengths(signature) for signature in set(signatures)}
        if len(set(lengths.values())) == 1:
            return None
        other_sizes = self._get_other_sizes(signatures[0])
        if (record := self._records.get(other_sizes)) is None:
            cache_put(self._records, other_sizes, record := PaddingRecord())
        return PaddedBatch(self.values, [lengths[signature] for signature in signatures], record)

    def _get_lengths(self, signature: InputSignature) -> Lengths:
        return tuple(
            shape[axis]
            for name, shape, _ in signature.layout
            for axis in self._padded_axes.get(name, ())
        )

    def _get_other_sizes(self, signature: InputSignature) -> Shape:
        return tuple(
            size
            for name, shape, _ in signature.layout
            for axis, size in enumerate(shape)
            if axis != self._row_axes[name] and axis not in self._padded_axes.get(name, ())
        )


class PaddingRecord:
    """What solo runs have shown about padding. It covers no job outside of their range."""

    def __init__(self) -> None:
        self._lock = create_lock()
        self._rules: dict[tuple[str, int], set[LengthRule]] = {}
        """For each axis of each output, the rules that fit all observations."""
        self._unchecked_count = _CHECK_COUNT
        self._min_lengths: Lengths = ()
        self._max_ratios: tuple[float, ...] = ()
        """On each axis, the most padding that a checked job had, relative to its length."""

    def record_shape(self, name: str, shape: Shape, row_axis: int | None, lengths: Lengths) -> None:
        """An output had ``shape`` for inputs of ``lengths``."""
        for axis, size in enumerate(shape):
            if axis != row_axis:
                rules: set[LengthRule] = {(i, size - length) for i, length in enumerate(lengths)}
                rules.add((None, size))
                with self._lock:
                    rules = self._rules[name, axis] = self._rules.get((name, axis), rules) & rules
                if not rules:
                    raise MismatchError(f"output {name!r} cannot be cropped to its job's length")

    def find_crop_index(self, name: str, rank: int, lengths: Lengths) -> tuple[slice, ...] | None:
        """A job's own part of a padded output. ``None`` while the remaining rules disagree."""
        index = []
        for axis in range(rank):
            rules = self._rules.get((name, axis), ())
            sizes = {offset + (0 if i is None else lengths[i]) for i, offset in rules}
            if len(sizes) > 1:
                return None
            index.append(slice(max(0, *sizes) if sizes else None))
        return tuple(index)

    def record_match(self, lengths: Lengths, ratios: tuple[float, ...]) -> None:
        with self._lock:
            self._min_lengths = tuple(map(min, lengths, self._min_lengths or lengths, strict=True))
            self._max_ratios = tuple(map(max, ratios, self._max_ratios or ratios, strict=True))
            self._unchecked_count -= 1

    def covers_job(self, lengths: Lengths, ratios: tuple[float, ...]) -> bool:
        # A shorter job may fail alone, and a little padding can hide within the tolerance.
        return (
            self._unchecked_count <= 0
            and all(own >= limit for own, limit in zip(lengths, self._min_lengths, strict=True))
            and all(own <= 2 * limit for own, limit in zip(ratios, self._max_ratios, strict=True))
        )


class PaddedBatch:
    """One batch of jobs of different lengths. Only its worker touches it."""

    def __init__(
        self, values: Mapping[str, Any], lengths: list[Lengths], record: PaddingRecord
    ) -> None:
        self.values = values
        self.lengths = lengths
        self._max_lengths: Lengths = tuple(map(max, *lengths, strict=True))
        self._record = record

    def get_padding_ratios(self, job_index: int) -> tuple[float, ...]:
        pairs = zip(self.lengths[job_index], self._max_lengths, strict=True)
        return tuple((max_length - length) / (length or 1) for length, max_length in pairs)

    def list_uncovered_jobs(
        self, columns: Mapping[str, Sequence[Any]], axes: OutputAxes
    ) -> list[int]:
        """The indices of the jobs that the record does not cover."""
        record, max_lengths = self._record, self._max_lengths
        ranks = self.record_shapes({name: c[0] for name, c in columns.items()}, axes, max_lengths)
        uncovered = {
            lengths
            for lengths, i in dict(zip(self.lengths, itertools.count())).items()
            if (
                lengths != max_lengths
                and not record.covers_job(lengths, self.get_padding_ratios(i))
            )
            or any(record.find_crop_index(name, n, lengths) is None for name, n in ranks.items())
        }
        return [i for i, lengths in enumerate(self.lengths) if lengths in uncovered]

    def crop_column(self, name: str, column: Sequence[Any]) -> Sequence[Any]:
        if not isinstance(column[0], ndarray) or not (rank := column[0].ndim):
            return column
        indices = {own: self._record.find_crop_index(name, rank, own) for own in set(self.lengths)}
        if None in indices.values():
            raise MismatchError(f"output {name!r} cannot be cropped to its job's length")
        return [value[indices[own]] for value, own in zip(column, self.lengths, strict=True)]

    def record_match(
        self, job_index: int, feed: Mapping[str, Any], result: Mapping[str, Any]
    ) -> None:
        """The job matched its solo run. That shows nothing if it is all padding, as silence is."""
        ratios = self.get_padding_ratios(job_index)
        has_signal = any(differs_from(feed[name], value) for name, value in self.values.items())
        if any(ratios) and has_signal and not is_near_zero(result.values()):
            self._record.record_match(self.lengths[job_index], ratios)

    def record_shapes(
        self, outputs: Mapping[str, Any], axes: OutputAxes, lengths: Lengths
    ) -> dict[str, int]:
        """Returns the rank of each output that is a tensor."""
        shapes = {name: v.shape for name, v in outputs.items() if isinstance(v, ndarray)}
        for name, shape in shapes.items():
            self._record.record_shape(name, shape, axes[name], lengths)
        return {name: len(shape) for name, shape in shapes.items()}
