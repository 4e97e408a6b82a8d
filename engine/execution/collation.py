"""Collates jobs' inputs into one feed, and splits the run's outputs again. Pure functions."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from engine.tensors.inputs import MAX_INLINE_BYTES, CapturedInputs, InputSignature
from engine.tensors.spec import Array, ConcatenatedTensor, TensorHandle, copy_value

_copy_array = ndarray.copy


class MismatchError(Exception):
    """The batched run succeeded, but its results are not those of the jobs alone."""


def collate_inputs(
    signatures: Sequence[InputSignature],
    inputs: Sequence[CapturedInputs],
    axes: Mapping[str, int | None],
    pad_values: Mapping[str, Any],
) -> dict[str, Any]:
    first, count = signatures[0], len(signatures)
    is_joinable = signatures.count(first) == count and first.nbytes <= 4 * MAX_INLINE_BYTES
    feed = {}
    for index, (name, shape, dtype) in enumerate(first.layout):
        axis = axes[name]
        if axis is None:
            feed[name] = _get_array(first, inputs[0], index)
        elif is_joinable and not dtype.hasobject and (joined := _join_buffers(inputs, index)):
            block = ndarray((count, *shape), dtype, joined)
            if axis:
                order = (*range(1, axis + 1), 0, *range(axis + 1, block.ndim))
                block = np.ascontiguousarray(block.transpose(order))
            feed[name] = block.reshape(*shape[:axis], count * shape[axis], *shape[axis + 1 :])
        else:
            arrays = [_get_array(*job, index) for job in zip(signatures, inputs, strict=True)]
            feed[name] = _concatenate_arrays(arrays, axis, pad_values.get(name))
    return feed


def split_output(value: Any, axis: int | None, row_counts: Sequence[int]) -> Sequence[Any]:
    """Each job's part of ``value``. Arrays are views. Raises ``MismatchError`` if it has none."""
    count = len(row_counts)
    if axis is None:
        return [copy_value(value) if isinstance(value, list) else value for _ in row_counts]
    is_tensor = isinstance(value, (ndarray, TensorHandle))
    if not (axis < len(value.shape) if is_tensor else isinstance(value, list)):
        raise MismatchError("an output has no row axis")
    length = len(value) if isinstance(value, list) else value.shape[axis]
    length_per_row, remainder = divmod(length, sum(row_counts))
    if remainder or not length_per_row:
        raise MismatchError(f"an output has {length} rows for {sum(row_counts)} input rows")
    if isinstance(value, ndarray) and row_counts.count(row_counts[0]) == count:
        shape = value.shape
        block = value.reshape(*shape[:axis], count, length // count, *shape[axis + 1 :])
        if axis:
            block = block.transpose(axis, *range(axis), *range(axis + 1, block.ndim))
        return block  # type: ignore[return-value]
    if isinstance(value, TensorHandle):
        return value.split(axis, [rows * length_per_row for rows in row_counts])
    offsets = itertools.accumulate((rows * length_per_row for rows in row_counts), initial=0)
    if isinstance(value, list):
        return [value[start:stop] for start, stop in itertools.pairwise(offsets)]
    return [value[create_index(axis, start, stop)] for start, stop in itertools.pairwise(offsets)]


def create_index(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return *[slice(None)] * axis, slice(start, stop)


def copy_results(names: Sequence[str], columns: Sequence[Sequence[Any]]) -> list[Any]:
    """Each job's result, as copies, so that none retains the batch or reaches another's rows."""
    copies = [list(map(_copy_array, c)) if type(c[0]) is ndarray else c for c in columns]
    return transpose_columns(names, copies)


def transpose_columns(names: Sequence[str], columns: Sequence[Sequence[Any]]) -> list[Any]:
    """A dict for each job, from a column for each name."""
    # Most graphs have one or two outputs, and a dict display is five times quicker than dict(zip).
    if len(names) == 1:
        name = names[0]
        return [{name: value} for value in columns[0]]
    if len(names) == 2:
        first_name, second_name = names
        return [{first_name: a, second_name: b} for a, b in zip(*columns, strict=True)]
    return [dict(zip(names, row)) for row in zip(*columns, strict=True)]  # noqa: B905 (hot path)


def _get_array(signature: InputSignature, inputs: CapturedInputs, index: int) -> Any:
    _, shape, dtype = signature.layout[index]
    value = inputs[index]
    return ndarray(shape, dtype, value) if type(value) is bytes else value


def _join_buffers(inputs: Sequence[CapturedInputs], index: int) -> bytes | None:
    """It costs a tenth of what concatenating as many arrays does. ``None`` if one is a handle."""
    try:
        return b"".join([each[index] for each in inputs])
    except TypeError:
        return None


def _concatenate_arrays(arrays: Sequence[Array], axis: int, pad_value: Any) -> Array | TensorHandle:
    if pad_value is None:
        if set(map(type, arrays)) != {ndarray}:
            return ConcatenatedTensor(arrays, axis)
        return np.concatenate(arrays, axis)
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    shape[axis] = sum(array.shape[axis] for array in arrays)
    result = np.full(shape, pad_value, arrays[0].dtype)
    start = 0
    for array in arrays:
        index = [slice(size) for size in array.shape]
        index[axis] = slice(start, start := start + array.shape[axis])
        result[tuple(index)] = array
    return result
