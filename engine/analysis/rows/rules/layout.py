"""Rules for operators that create, rearrange or return the shape of tensors."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine.analysis.rows.graph import read_tensor_value
from engine.analysis.rows.sizes import (
    ROWS,
    Polynomial,
    Size,
    contains_row_count,
    create_unique_symbol,
    divide_exactly,
    floor_divide,
    is_at_least,
    multiply_sizes,
)
from engine.analysis.rows.step import (
    ALL_OPERANDS,
    MIXES_ROWS,
    USES_ROW_COUNT,
    Result,
    Step,
    register_contrib_rule,
    register_rule,
)
from engine.analysis.rows.values import (
    AffineIndex,
    Dim,
    Rows,
    Shape,
    Unknown,
    Value,
    find_row_axis,
    flatten_dims,
    get_length,
    get_tracked_shape,
    pack_elements,
)

_SHAPE_MISMATCH = "takes a shape that is not valid for every row count"
_SPLITS_ROWS = "splits the data at offsets that depend on the row count"


def _propagate_affine_index(step: Step, result: Value) -> Value:
    """For a result whose elements are those of operand 0, each still in its own row."""
    source = step.get_value()
    if len(source.affine_indices) <= 1:
        return (
            replace(result, affine_indices=source.affine_indices)
            if source.affine_indices
            else result
        )
    return replace(result, affine_indices=(AffineIndex(None, origin=source.position_source),))


def _make_reshaped_value(step: Step, shape: Sequence[Dim]) -> Value:
    return _propagate_affine_index(step, step.fold_constants(shape, lambda elements: elements))


def replace_axis(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """Return `shape` with `axis` replaced by `dims`."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])


@register_rule("Shape", sizes=(0,), affine_indices=(0,), keeps_rows=False)
def infer_shape(step: Step) -> Value:
    dims = step.get_shape()[step.get_attribute("start", 0) : step.get_attribute("end")]
    return Value((len(dims),), pack_elements(map(get_length, dims)))


@register_rule("Size", sizes=(0,), affine_indices=(0,), keeps_rows=False)
def infer_size(step: Step) -> Value:
    return Value((), pack_elements([get_length(flatten_dims(step.get_shape()))], ()))


@register_rule("ConstantOfShape", rows=(), sizes=(0,))
def infer_constant_of_shape(step: Step) -> Value:
    shape = tuple(map(step.make_dim, step.get_sizes(0)))
    tensor = step.get_attribute("value")
    fill = pack_elements([0.0]) if tensor is None else read_tensor_value(tensor).elements
    dims = get_tracked_shape(shape)
    if dims is None or fill is None:
        return Value(shape)
    return Value(shape, np.full(dims, fill.item(), dtype=object))


@register_rule("Range", rows=(), sizes=(1,))
def infer_range(step: Step) -> Value:
    elements = [step.get_value(index).elements for index in range(3)]
    start, stop, delta = (Unknown.SHARED if e is None else e.item() for e in elements)
    if step.get_value(1).depends_on_row_count:
        if (start, stop, delta) != (0, ROWS, 1):
            step.refuse(USES_ROW_COUNT)
        return Value((Rows(),), affine_indices=(AffineIndex(1, origin=step.node.label),))
    if isinstance(start, int) and isinstance(stop, int) and isinstance(delta, int):
        numbers = range(start, stop, delta)
        affine_indices = (AffineIndex(0, start, stop - 1),) if delta > 0 else ()
        known = None if get_tracked_shape((len(numbers),)) is None else pack_elements(numbers)
        return Value((len(numbers),), known, affine_indices)
    integers = isinstance(start, int | Polynomial) and isinstance(stop, int | Polynomial)
    if integers and delta == 1:
        first, end = step.get_sizes(0)[0], step.get_sizes(1)[0]
        count = end - first if is_at_least(end, first) else create_unique_symbol()
        return Value((count,), affine_indices=(AffineIndex(0, first, end - 1),))
    return Value((create_unique_symbol(),))


@register_rule("Reshape", sizes=(1,), affine_indices=(0,))
def infer_reshape(step: Step) -> Value:
    source, target = step.get_shape(), step.get_sizes(1)
    literal_zero = step.get_attribute("allowzero", 0)
    for axis, size in enumerate(target):
        copied = get_length(source[axis]) if axis < len(source) else None
        if size == 0 and not literal_zero:
            target[axis] = get_length(source[axis])
        elif isinstance(size, Polynomial) and size != copied:
            # At 0 or -1 the entry would mean something else.
            if not is_at_least(size, 0) and not any(map(contains_row_count, target)):
                step.raise_undecided("takes a shape that is not known")
            if not is_at_least(size, 0 if literal_zero else 1):
                step.record_assumption("takes a shape that may hold 0 or -1")
    total = get_length(flatten_dims(source))
    if -1 in target:
        axis = target.index(-1)
        target[axis] = _infer_wildcard_size(
            step, total, multiply_sizes(target[:axis] + target[axis + 1 :])
        )
    elif (difference := total - multiply_sizes(target)) != 0:
        if isinstance(difference, int) or isinstance(divide_exactly(difference, ROWS), int):
            step.refuse(_SHAPE_MISMATCH)
        # A mismatch does not always fail: the optimizer rewrites a computed row count as -1.
        if contains_row_count(total):
            step.record_assumption(_SHAPE_MISMATCH)
    shape = tuple(map(step.make_dim, target))
    before, after = flatten_dims(source), find_row_axis(shape)
    if isinstance(before, Rows) != (after is not None):
        step.refuse(_SHAPE_MISMATCH)
    if isinstance(before, Rows) and after is not None:
        shape = replace_axis(shape, after, _infer_reshaped_row_axis(step, before, shape, after))
    return _make_reshaped_value(step, shape)


def _infer_wildcard_size(step: Step, total: Size, rest: Size) -> Size:
    """The length that a -1 stands for."""
    if not is_at_least(rest, 1):
        step.record_assumption("infers a length from an empty tensor")
    exact = divide_exactly(total, rest)
    if exact is not None:
        return exact
    per_row, rest_per_row = divide_exactly(total, ROWS), divide_exactly(rest, ROWS)
    if per_row is not None and not contains_row_count(rest):
        if isinstance(per_row, int) and isinstance(rest, int):
            step.refuse(_SPLITS_ROWS)
        step.record_assumption(_SPLITS_ROWS)
        return ROWS * floor_divide(per_row, rest)
    if per_row is not None and rest_per_row is not None:
        total, rest = per_row, rest_per_row
    if contains_row_count(total) or contains_row_count(rest):
        step.refuse(_SPLITS_ROWS)
    if isinstance(total, int) and isinstance(rest, int):
        step.refuse(_SHAPE_MISMATCH)
    return floor_divide(total, rest)


def _infer_reshaped_row_axis(step: Step, before: Rows, shape: Shape, axis: int) -> Rows:
    """The new row axis: as many blocks must come before the rows in memory as did before."""
    per_row = divide_exactly(get_length(shape[axis]), ROWS)
    outer = divide_exactly(before.outer, get_length(flatten_dims(shape[:axis])))
    inner = None if outer is None or per_row is None else divide_exactly(per_row, outer)
    if outer is not None and inner is not None:
        return replace(before, outer=outer, inner=inner)
    if isinstance(before.outer, int) or per_row is None:
        step.refuse("moves data from one row to another")
    step.record_assumption("may move data from one row to another")
    return Rows(1, per_row)


@register_rule("Flatten", affine_indices=(0,))
def infer_flatten(step: Step) -> Value:
    shape, axis = step.get_shape(), step.get_attribute("axis", 1)
    return _make_reshaped_value(step, (flatten_dims(shape[:axis]), flatten_dims(shape[axis:])))


@register_rule("Squeeze", affine_indices=(0,))
def infer_squeeze(step: Step) -> Value:
    shape, listed = step.get_shape(), step.get_size_list("axes", 1)
    if listed:
        axes = step.normalize_axes(listed, len(shape))
        step.require_non_row_dims(*(shape[axis] for axis in axes), reason="removes the row axis")
    else:
        dims = step.require_non_row_dims(
            *shape, reason="removes the row axis when there is one row"
        )
        axes = [axis for axis, dim in enumerate(step.require_integers(dims)) if dim == 1]
        if axes and listed is not None:
            step.refuse("has an empty list of axes, which runtimes read in different ways")
    return _make_reshaped_value(step, [dim for axis, dim in enumerate(shape) if axis not in axes])


@register_rule("Unsqueeze", affine_indices=(0,))
def infer_unsqueeze(step: Step) -> Value:
    shape, listed = list(step.get_shape()), step.get_size_list("axes", 1) or []
    for axis in sorted(step.normalize_axes(listed, len(shape) + len(listed))):
        shape.insert(axis, 1)
    return _make_reshaped_value(step, shape)


@register_rule("Transpose", affine_indices=(0,))
def infer_transpose(step: Step) -> Value:
    shape = step.get_shape()
    order = step.normalize_axes(step.get_attribute("perm") or range(len(shape))[::-1], len(shape))
    dims = [
        replace(dim, is_transposed=True)
        if isinstance(dim := shape[axis], Rows) and axis != position
        else dim
        for position, axis in enumerate(order)
    ]
    return _propagate_affine_index(
        step, step.fold_constants(dims, lambda elements: elements.transpose(order))
    )


@register_rule("Expand", sizes=(1,), affine_indices=(0,))
def infer_expand(step: Step) -> Value:
    source = step.get_shape()
    rows = {get_length(dim): dim for dim in source if isinstance(dim, Rows)}
    shape = step.broadcast_shapes(
        source, tuple(rows.get(s) or step.make_dim(s) for s in step.get_sizes(1))
    )
    return _propagate_affine_index(
        step, step.fold_constants(shape, lambda e: np.broadcast_to(e, step.require_integers(shape)))
    )


@register_rule("Tile", sizes=(1,))
def infer_tile(step: Step) -> Value:
    repeats = step.get_sizes(1)
    shape = []
    for dim, count in zip(step.get_shape(), repeats, strict=True):
        if isinstance(dim, Rows) and contains_row_count(count):
            step.refuse(USES_ROW_COUNT)
        shape.append(flatten_dims([step.make_dim(count), dim]))
    if any(isinstance(count, Polynomial) for count in repeats):
        return Value(tuple(shape))
    return step.fold_constants(
        shape, lambda elements: np.tile(elements, step.require_integers(repeats))
    )


def _infer_concat_shape(step: Step, shapes: Sequence[Shape]) -> tuple[Shape, int]:
    axis = step.normalize_axis(step.get_attribute("axis"), len(shapes[0]))
    shape = tuple(
        sum(step.require_non_row_dims(*dims, reason="appends to the row axis"))
        if i == axis
        else step.unify_dims(*dims)
        for i, dims in enumerate(zip(*shapes, strict=True))
    )
    return shape, axis


@register_rule("Concat", rows=ALL_OPERANDS, affine_indices=ALL_OPERANDS)
def infer_concat(step: Step) -> Value:
    parts = [step.get_value(index) for index in step.list_operands()]
    shape, axis = _infer_concat_shape(step, [part.shape for part in parts])
    if origin := max(part.position_source for part in parts):
        # The columns of a GatherND index. A column without an affine index is unbounded.
        unknown_index = AffineIndex(None, origin=origin)
        columns = axis == len(shape) - 1 and all(part.shape[-1] == 1 for part in parts)
        affine_indices = tuple(
            part.affine_indices[0]
            if part.affine_indices
            else AffineIndex(0, create_unique_symbol(None), create_unique_symbol(None))
            for part in parts
        )
        return Value(shape, affine_indices=affine_indices if columns else (unknown_index,))
    return step.fold_constants(
        shape, lambda *arrays: np.concatenate(arrays, axis), step.list_operands()
    )


@register_contrib_rule("QLinearConcat", rows=ALL_OPERANDS[2::3])
def infer_quantized_concat(step: Step) -> Shape:
    return _infer_concat_shape(
        step, [step.get_shape(index) for index in step.list_operands(ALL_OPERANDS[2::3])]
    )[0]


def split_into(step: Step, axis: int, lengths: Sequence[Size]) -> list[Value]:
    """Operand 0, split along an axis that is not the row axis."""
    shapes = [replace_axis(step.get_shape(), axis, size) for size in lengths]
    if not all(isinstance(size, int) for size in lengths):
        return [Value(shape) for shape in shapes]
    ends = np.cumsum(step.require_integers(lengths)).tolist()
    return [
        step.fold_constants(shape, functools.partial(np.take, indices=range(start, end), axis=axis))
        for shape, start, end in zip(shapes, [0, *ends], ends, strict=False)
    ]


@register_rule("Split")
def infer_split(step: Step) -> Result:
    shape, count = step.get_shape(), len(step.node.outputs)
    axis = step.normalize_axis(step.get_attribute("axis", 0), len(shape))
    (total,) = step.require_non_row_dims(shape[axis], reason="splits the row axis")
    lengths = step.get_size_list("split", 1)
    if not lengths:
        chunk = divide_exactly(total, count) or floor_divide(total + (count - 1), count)
        lengths = [chunk] * (count - 1) + [total - chunk * (count - 1)]
    return split_into(step, axis, lengths)


@register_rule("Pad")
def infer_pad(step: Step) -> Shape:
    shape, pads = list(step.get_shape()), step.get_size_list("pads", 1) or []
    axes = (
        step.normalize_axes(step.get_sizes(3), len(shape))
        if step.has_operand(3)
        else range(len(shape))
    )
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if isinstance(shape[axis], Rows):
            step.require_integers([before, after])
        if (before, after) != (0, 0):
            shape[axis] = (
                step.require_non_row_dims(shape[axis], reason="pads the row axis")[0]
                + before
                + after
            )
    return tuple(shape)


@register_rule("Trilu")
@register_contrib_rule("Trilu")
def infer_trilu(step: Step) -> Shape:
    step.require_non_row_dims(*step.get_shape()[-2:], reason="treats rows by their position")
    return step.get_shape()


@register_rule("EyeLike")
def infer_eye_like(step: Step) -> Shape:
    return tuple(step.require_non_row_dims(*step.get_shape(), reason=MIXES_ROWS))
