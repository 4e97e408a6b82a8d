"""Rules for branches, loops and sequences. Control flow must not depend on rows."""

from collections.abc import Sequence

import numpy as np

from engine.analysis.rows.graph import Graph
from engine.analysis.rows.rules.layout import replace_axis, split_into
from engine.analysis.rows.sizes import Size, create_unique_symbol, is_at_least
from engine.analysis.rows.step import ALL_OPERANDS, USES_ROW_COUNT, Result, Step, register_rule
from engine.analysis.rows.values import (
    MAX_ELEMENTS,
    Dim,
    Shape,
    UndecidedError,
    UnprovenError,
    Value,
    find_row_axis,
    get_length,
)

# With no iteration at all, the shape of a collected result is implementation-defined.
_MAY_NOT_RUN = "may run no iteration"


def _get_untracked_shape(step: Step, value: Value) -> Shape:
    """The shape of a tensor whose elements the proof stops tracking."""
    if value.depends_on_row_count:
        step.refuse(USES_ROW_COUNT)
    if value.position_source or value.items is not None:
        step.refuse("passes on a sequence or the positions of rows")
    return value.shape


def _join_values(step: Step, a: Value, b: Value) -> Value:
    """Return the join of `a` and `b`, for a condition that is equal in every run."""
    if a.elements is not None and b.elements is not None and np.array_equal(a.elements, b.elements):
        return Value(a.shape, a.elements)
    if a.depends_on_row_count or b.depends_on_row_count or len(a.shape) != len(b.shape):
        step.raise_undecided("gives results of different shapes on different paths")
    shape: list[Dim] = []
    for pair in zip(_get_untracked_shape(step, a), _get_untracked_shape(step, b), strict=True):
        if pair[0] != pair[1] and find_row_axis(pair) is not None:
            step.raise_undecided("gives different row axes on different paths")
        shape.append(pair[0] if pair[0] == pair[1] else create_unique_symbol())
    return Value(tuple(shape))


@register_rule("If", sizes=(0,), keeps_rows=False)
def infer_if(step: Step) -> Result:
    step.require_non_row_dims(*step.get_shape(), reason="branches on the data of the rows")
    if step.get_value().depends_on_row_count:
        step.refuse("branches on the number of rows")
    (condition,) = step.get_sizes(0)
    graphs = step.node.graphs["then_branch"], step.node.graphs["else_branch"]
    if isinstance(condition, int):
        return step.run_subgraph(graphs[0 if condition else 1], [])
    results, failures = [], []
    for graph in graphs:
        try:
            results.append(step.run_subgraph(graph, []))
        except UnprovenError as failure:
            failures.append(failure.copy())
    if not results:
        raise max(failures, key=lambda failure: isinstance(failure, UndecidedError)).copy()
    if failures:
        step.assumptions.append(str(failures[0]))
        return results[0]
    return [_join_values(step, a, b) for a, b in zip(*results, strict=True)]


def _infer_loop_shapes(
    step: Step, before: Sequence[Value], carried: Sequence[Value], after: Sequence[Value]
) -> tuple[list[Shape], list[Shape]]:
    """The shapes of a loop's carried and per-iteration results, which no iteration may change."""
    body: Graph = step.node.graphs["body"]
    shapes = [_get_untracked_shape(step, value) for value in carried]
    arguments = [*before, *map(Value, shapes), *after]
    if len(arguments) != len(body.inputs):
        step.refuse("has a body whose inputs have default values")
    results = [_get_untracked_shape(step, result) for result in step.run_subgraph(body, arguments)]
    if results[: len(shapes)] != shapes:
        step.raise_undecided("changes the shape of its state")
    return shapes, results[len(shapes) :]


@register_rule("Loop", rows=ALL_OPERANDS[2:], keeps_rows=False)
def infer_loop(step: Step) -> Result:
    # The condition is carried too: that keeps it free of rows.
    condition = step.get_value(1) if step.has_operand(1) else Value(())
    carried = [condition, *map(step.get_value, range(2, len(step.operands)))]
    shapes, collected = _infer_loop_shapes(step, [Value(())], carried, [])
    if collected and not all(
        is_at_least(step.get_sizes(i)[0], 1) for i in step.list_operands((0, 1))
    ):
        step.record_assumption(_MAY_NOT_RUN)
    iterations = create_unique_symbol(1)
    return shapes[1:] + [(iterations, *shape) for shape in collected]


@register_rule("Scan", rows=ALL_OPERANDS, keeps_rows=False)
def infer_scan(step: Step) -> Result:
    if step.node.opset < 9:
        step.refuse("has no rule in opset 8")
    count = step.get_attribute("num_scan_inputs")
    operands = [step.get_value(index) for index in range(len(step.operands))]
    slices, lengths = [], []
    for value, axis in zip(
        operands[-count:], step.get_attribute("scan_input_axes") or [0] * count, strict=True
    ):
        axis = step.normalize_axis(axis, len(value.shape))
        lengths += step.require_non_row_dims(
            value.shape[axis], reason="carries its state from each row to the next"
        )
        slices.append(Value(replace_axis(value.shape, axis)))
    steps = step.unify_dims(*lengths)
    if not is_at_least(get_length(steps), 1):
        step.record_assumption(_MAY_NOT_RUN)
    shapes, collected = _infer_loop_shapes(step, [], operands[:-count], slices)
    axes = step.get_attribute("scan_output_axes") or [0] * len(collected)
    for shape, axis in zip(collected, axes, strict=True):
        axis = step.normalize_axis(axis, len(shape) + 1)
        shapes.append((*shape[:axis], steps, *shape[axis:]))
    return shapes


def _get_items(step: Step) -> tuple[Value, ...]:
    items = step.get_value().items
    if items is None:
        step.refuse("reads a sequence that the proof does not track")
    return items


@register_rule("SequenceConstruct", rows=ALL_OPERANDS, keeps_rows=False)
def infer_sequence_construct(step: Step) -> Value:
    return Value((), items=tuple(map(step.get_value, step.list_operands())))


@register_rule("SplitToSequence", keeps_rows=False)
def infer_split_to_sequence(step: Step) -> Value:
    shape = step.get_shape()
    axis = step.normalize_axis(step.get_attribute("axis", 0), len(shape))
    step.require_non_row_dims(shape[axis], reason="splits the row axis")
    lengths: Sequence[Size]
    if step.has_operand(1) and step.get_shape(1):
        lengths = step.get_sizes(1)
    else:
        total, chunk = step.require_integers(
            [shape[axis], *(step.get_sizes(1) if step.has_operand(1) else [1])]
        )
        if total > chunk * MAX_ELEMENTS:
            step.refuse("makes a sequence that is too long to track")
        lengths = [min(chunk, total - start) for start in range(0, total, chunk)]
    if not step.get_attribute("keepdims", 1):
        if step.has_operand(1):
            step.refuse("has no rule for keepdims=0 with given lengths")
        return Value((), items=(Value(replace_axis(shape, axis)),) * len(lengths))
    return Value((), items=tuple(split_into(step, axis, lengths)))


@register_rule("SequenceAt", rows=())
def infer_sequence_at(step: Step) -> Value:
    (index,) = step.require_integers(step.get_sizes(1))
    return _get_items(step)[index]
