"""Edits an optimized graph whose declarations prevent batching, so that its rows can be stacked.

The edit follows onnxruntime's optimizer, because static shapes decide which fusions that applies.
For inputs of the declared shapes, the result runs the same kernels on the same operands.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from engine.analysis.rows import RowProof
from engine.analysis.rows.graph import read_model
from engine.analysis.rows.inputs import Input, read_input
from engine.analysis.rows.interpreter import Context, interpret_graph
from engine.analysis.rows.step import Step
from engine.analysis.rows.values import Rows, UnprovenError, flatten_dims, make_constant
from engine.model.declarations import clear_inner_shapes

_BATCH_NAME = "engine_batch"


def make_batch_axis_dynamic(optimized_proto: onnx.ModelProto) -> onnx.ModelProto | None:
    """Return a copy whose rows are independent, or None if no edit is needed or none suffices.

    It makes a fixed batch size of 1 dynamic, and removes inner shape declarations and dimension
    names such as "?". Open the copy with optimization off, and validate each job against the
    original's inputs.
    """
    model = _copy_model(optimized_proto)
    clear_inner_shapes(model.graph)
    has_placeholder_names = _clear_placeholder_names(model.graph)
    try:
        input_names = read_model(model).inputs
        inputs = [read_input(info) for info in model.graph.input if info.name in input_names]
    except UnprovenError:
        return None
    for batch_axes in _iterate_fixed_batch_axes(model.graph, inputs):
        candidate = _copy_model(model)
        for info in *candidate.graph.input, *candidate.graph.output:
            if info.name in batch_axes:
                info.type.tensor_type.shape.dim[batch_axes[info.name]].dim_param = _BATCH_NAME
        _rewrite_reshapes(candidate, inputs, batch_axes)
        if RowProof(candidate).refusal is None:
            return candidate
    is_needed = has_placeholder_names or RowProof(optimized_proto).refusal is not None
    return model if is_needed and RowProof(model).refusal is None else None


def _copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _clear_placeholder_names(graph: onnx.GraphProto) -> bool:
    """onnxruntime takes two axes named "?" to be equal. Return whether an input has such a name."""
    dims = [dim for info in graph.input for dim in info.type.tensor_type.shape.dim]
    placeholders = [
        dim for dim in dims if dim.dim_param and not any(map(str.isalnum, dim.dim_param))
    ]
    for dim in placeholders:
        dim.ClearField("dim_param")
    return bool(placeholders)


def _iterate_fixed_batch_axes(
    graph: onnx.GraphProto, inputs: list[Input]
) -> Iterator[dict[str, int]]:
    """Yield candidates for the axis of length 1, by input name, that holds the batch."""
    if any(entry.is_batch_axis(axis) for entry in inputs for axis in entry.dynamic_axes):
        return
    axes = {entry.name: entry.dims.index(1) for entry in inputs if 1 in entry.dims}
    # A recurrent layer takes [time, batch, features] and [directions, batch, hidden].
    recurrent_nodes = [node for node in graph.node if node.op_type in ("GRU", "LSTM", "RNN")]
    recurrent_inputs = {name for node in recurrent_nodes for name in node.input}
    axes |= {i.name: 1 for i in inputs if i.name in recurrent_inputs and i.dims[1:2] == (1,)}
    if any(0 in i.dynamic_axes and i.name not in recurrent_inputs for i in inputs) or not axes:
        return
    yield axes
    # A vector of one element can be a parameter, such as a sample rate.
    tensor_axes = {i.name: axes[i.name] for i in inputs if i.name in axes and len(i.dims) > 1}
    if tensor_axes and tensor_axes != axes:
        yield tensor_axes


def _rewrite_reshapes(
    model: onnx.ModelProto, inputs: list[Input], batch_axes: Mapping[str, int]
) -> None:
    """Give each `Reshape` of rows to a constant shape a target that is valid for any row count."""
    graph = read_model(model)
    protos = {node.output[0]: node for node in model.graph.node if node.op_type == "Reshape"}
    main_nodes = set(graph.nodes)

    def rewrite_step(step: Step) -> None:
        node = step.node
        if node.op != "Reshape" or node not in main_nodes or node.inputs[1] in graph.overridable:
            return
        if node.inputs[1] in graph.constants and (target := _find_dynamic_target(step)):
            array, name = np.array(target, np.int64), f"{_BATCH_NAME}:{node.outputs[0]}"
            model.graph.initializer.append(numpy_helper.from_array(array, name))
            protos[node.outputs[0]].input[1] = name
            step.operands = [step.operands[0], make_constant(array)]

    values = [entry.make_symbolic_value(batch_axes.get(entry.name), 1) for entry in inputs]
    with contextlib.suppress(UnprovenError):
        interpret_graph(graph, values, {}, Context(rewrite_step, best_effort=True))


def _find_dynamic_target(step: Step) -> list[int] | None:
    """Return a shape that, for one row, means the same as the constant target of the `Reshape`."""
    source, target = step.get_shape(), step.require_integers(step.get_sizes(1))
    rows = flatten_dims(source)
    if not isinstance(rows, Rows):
        return None
    copies_zeros = not step.get_attribute("allowzero", 0)
    if not isinstance(rows.outer, int) or not isinstance(rows.inner, int):
        is_batch_first = source[0] == Rows() and target[:1] == [1]
        return [0, *target[1:]] if is_batch_first and copies_zeros else None

    row_size = rows.outer * rows.inner
    solo_shape = [dim.outer * dim.inner if isinstance(dim, Rows) else dim for dim in source]
    copied = dict(enumerate(step.require_integers(solo_shape) if copies_zeros else ()))
    target = [size or copied.get(axis, 0) for axis, size in enumerate(target)]
    if not target or 0 in target:
        return None
    target = [row_size // -math.prod(target) if size == -1 else size for size in target]
    if math.prod(target) != row_size:
        return None
    # The rows follow `rows.outer` blocks in memory. The last axis is left to the features.
    axes = [axis for axis in range(len(target)) if math.prod(target[:axis]) <= rows.outer]
    axis = next((axis for axis in axes if math.prod(target[:axis]) == rows.outer), axes[-1])
    if axis == len(target) - 1 > 0 and target[axis] > 1:
        axis -= 1
    return [*target[:axis], -1, *target[axis + 1 :]]
