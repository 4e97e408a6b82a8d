"""Rules for operators that read or write elements by index."""

import numpy as np

from engine.analysis.rows.rules.layout import replace_axis
from engine.analysis.rows.sizes import (
    MAX_AXIS_LENGTH,
    Size,
    compute_minimum,
    contains_row_count,
    create_unique_symbol,
    derive_symbol,
    is_at_least,
)
from engine.analysis.rows.step import (
    USES_ROW_COUNT,
    Step,
    register_contrib_rule,
    register_ml_rule,
    register_rule,
)
from engine.analysis.rows.values import (
    AffineIndex,
    Dim,
    Elements,
    Rows,
    Shape,
    Value,
    find_row_axis,
    flatten_dims,
    get_length,
)

_SELECTS_ROWS = "selects rows by index"


def _check_index(step: Step, dim: Dim, affine_index: AffineIndex | None) -> None:
    """An index into the row axis must stay within its own row; any other must ignore rows."""
    if not isinstance(dim, Rows):
        if affine_index is not None and affine_index.step != 0:
            step.refuse(f"looks up the position of each row, from {affine_index.origin}")
        return
    if (
        affine_index is None
        or affine_index.step is None
        or affine_index.step == 0
        or dim.outer != 1
    ):
        step.refuse(_SELECTS_ROWS)
    step.unify_dims(Rows(1, affine_index.step), dim)
    for margin in (affine_index.low, dim.inner - 1 - affine_index.high):
        if isinstance(margin, int) and margin < 0:
            step.refuse(_SELECTS_ROWS)
        if not is_at_least(margin, 0):
            step.record_assumption("may index an adjacent row")


@register_rule("Gather", rows=(0, 1), affine_indices=(1,))
def infer_gather(step: Step) -> Value:
    data, index = step.get_shape(0), step.get_value(1)
    axis = step.normalize_axis(step.get_attribute("axis", 0), len(data))
    for affine_index in index.affine_indices or (None,):
        _check_index(step, data[axis], affine_index)
    shape = replace_axis(data, axis, *index.shape)
    if index.elements is None or not all(isinstance(i, int) for i in index.elements.flat):
        return Value(shape)
    return step.fold_constants(shape, lambda e, i: np.take(e, i.astype(np.int64), axis), (0, 1))


@register_contrib_rule("GatherBlockQuantized", rows=(1,))
def infer_gather_block_quantized(step: Step) -> Shape:
    """A uint8 table packs several values in a byte; the number of scales shows whether it does."""
    table, scales = step.require_integers(step.get_shape(0)), step.get_shape(2)
    axis = step.normalize_axis(step.get_attribute("quantize_axis", 1), len(table))
    block_size = step.get_attribute("block_size", 128)
    sizes = {table[axis], table[axis] * 8 // step.get_attribute("bits", 4)}
    sizes = {size for size in sizes if -(-size // block_size) == scales[axis]}
    size = sizes.pop() if len(sizes) == 1 else create_unique_symbol()
    gather_axis = step.normalize_axis(step.get_attribute("gather_axis", 0), len(table))
    return replace_axis(replace_axis(tuple(table), axis, size), gather_axis, *step.get_shape(1))


def _check_index_tuples(step: Step, dims: Shape) -> Shape:
    """Check the index tuples in operand 1 against the axes `dims`; return the remaining axes."""
    index = step.get_value(1)
    (depth,) = step.require_integers(index.shape[-1:])
    affine_indices = (
        index.affine_indices
        if len(index.affine_indices) > 1
        else (index.affine_indices or (None,)) * depth
    )
    for dim, affine_index in zip(dims[:depth], affine_indices, strict=True):
        _check_index(step, dim, affine_index)
    return dims[depth:]


@register_rule("GatherND", rows=(0, 1), affine_indices=(1,))
def infer_gather_nd(step: Step) -> Shape:
    data, index, batch = step.get_shape(0), step.get_shape(1), step.get_attribute("batch_dims", 0)
    leading = map(step.unify_dims, data[:batch], index[:batch], strict=True)
    return (*leading, *index[batch:-1], *_check_index_tuples(step, data[batch:]))


@register_rule("ScatterND", rows=(0, 1, 2), affine_indices=(1,))
def infer_scatter_nd(step: Step) -> Shape:
    written = (*step.get_shape(1)[:-1], *_check_index_tuples(step, step.get_shape(0)))
    for dims in zip(written, step.get_shape(2), strict=True):
        step.unify_dims(*dims)
    return step.get_shape(0)


def _check_aligned(step: Step) -> None:
    """Off its axis, an entry of the index addresses the entry of the data at the same position."""
    data, index = step.get_shape(0), step.get_shape(1)
    axis = step.normalize_axis(step.get_attribute("axis", 0), len(data))
    step.require_non_row_dims(data[axis], reason=_SELECTS_ROWS)
    for position, dims in enumerate(zip(data, index, strict=True)):
        if position != axis and find_row_axis(dims) is not None:
            step.unify_dims(*dims)


@register_rule("GatherElements", rows=(0, 1))
def infer_gather_elements(step: Step) -> Shape:
    _check_aligned(step)
    return step.get_shape(1)


@register_rule("Scatter ScatterElements", rows=(0, 1, 2))
def infer_scatter_elements(step: Step) -> Shape:
    _check_aligned(step)
    index = step.get_shape(1)
    step.require_non_row_dims(index[step.get_attribute("axis", 0)])
    for dims in zip(index, step.get_shape(2), strict=True):
        step.unify_dims(*dims)
    return step.get_shape(0)


@register_rule("OneHot")
def infer_one_hot(step: Step) -> Shape:
    shape = step.get_shape()
    axis = step.normalize_axis(step.get_attribute("axis", -1), len(shape) + 1)
    return (*shape[:axis], step.get_sizes(1)[0], *shape[axis:])


@register_ml_rule("ArrayFeatureExtractor", rows=(0, 1))
def infer_array_feature_extractor(step: Step) -> Shape:
    data = step.get_shape(0)
    step.require_non_row_dims(data[-1], reason=_SELECTS_ROWS)
    return (*(data[:-1] or (1,)), flatten_dims(step.get_shape(1)))


def _get_slice_range(size: int, start: int, end: int, stride: int) -> range:
    if stride < 0 and end >= MAX_AXIS_LENGTH:
        raise ValueError("runtimes disagree on where this slice ends")
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if stride > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), stride)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), stride)


def _infer_sliced_dim(step: Step, dim: Dim, start: Size, end: Size, stride: Size) -> Dim:
    is_unbounded = isinstance(end, int) and end >= MAX_AXIS_LENGTH
    if isinstance(dim, int) and all(isinstance(bound, int) for bound in (start, end, stride)):
        return len(_get_slice_range(dim, *step.require_integers([start, end, stride])))
    if (start, stride) == (0, 1) and (is_unbounded or is_at_least(end, get_length(dim))):
        return dim
    if isinstance(dim, Rows):
        if not contains_row_count(end):
            step.require_integers([start, end, stride])
        step.refuse(_SELECTS_ROWS)
    if contains_row_count(end):
        step.refuse(USES_ROW_COUNT)
    if (start, stride) == (0, 1) and is_at_least(end, 0):
        return compute_minimum(dim, end)
    first, last = (
        dim + b if is_at_least(-1, b) else b for b in (start, dim if is_unbounded else end)
    )
    if (
        stride == 1
        and is_at_least(first, 0)
        and is_at_least(last, first)
        and is_at_least(dim, last)
    ):
        return last - first
    return derive_symbol("slice", dim, start, end, stride)


@register_rule("Slice", sizes=(2,))
def infer_slice(step: Step) -> Value:
    source = step.get_shape()
    starts, ends = step.get_size_list("starts", 1) or [], step.get_size_list("ends", 2) or []
    axes = step.normalize_axes(step.get_size_list("axes", 3) or range(len(starts)), len(source))
    strides = step.get_size_list("steps", 4) or [1] * len(starts)
    bounds = dict(zip(axes, zip(starts, ends, strides, strict=True), strict=True))
    shape = tuple(
        _infer_sliced_dim(step, d, *bounds[i]) if i in bounds else d for i, d in enumerate(source)
    )
    if not all(isinstance(bound, int) for bound in (*starts, *ends, *strides)):
        return Value(shape)

    def take_elements(elements: Elements) -> Elements:
        for axis, triple in bounds.items():
            selected = _get_slice_range(elements.shape[axis], *step.require_integers(triple))
            elements = np.take(elements, np.array(selected, np.int64), axis)
        return elements

    return step.fold_constants(shape, take_elements)


@register_rule("ReverseSequence", rows=(0, 1))
def infer_reverse_sequence(step: Step) -> Shape:
    shape = step.get_shape()
    step.require_non_row_dims(shape[step.get_attribute("time_axis", 0)])
    step.unify_dims(shape[step.get_attribute("batch_axis", 1)], *step.get_shape(1, rank=1))
    return shape
