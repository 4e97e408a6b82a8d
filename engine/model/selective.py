"""Builds the variant of an optimized graph that runs several jobs with selective batching.

It edits protobuf messages: onnx-ir drops the ``external_data`` entries that locate prepacked
weights. Any thread may call. docs/selective-batching.md explains the method.
"""

import itertools
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engine.analysis.selective import BatchedNode, SelectivePlan
from engine.model.declarations import clear_dimension_names, clear_inner_shapes
from engine.model.randomness import reseed_model
from engine.model.traversal import iterate_subgraphs, list_input_names

_SHARED, _STACKED, _AUXILIARY = "shared:", "stacked:", "auxiliary:"
"""With the prefixes of `get_clone_name`, these keep all names of a variant distinct."""


def get_clone_name(name: str, job_index: int) -> str:
    """Return the name, in a variant, of a job's input or output."""
    return f"{job_index}:{name}"


def build_variant(
    optimized_proto: onnx.ModelProto, plan: SelectivePlan, job_count: int
) -> onnx.ModelProto:
    """Return a model for ``job_count`` jobs, to be opened with optimization and buffer reuse off.

    It refers to the external data of ``optimized_proto``. Its random nodes have new seeds, so each
    session needs a variant of its own.
    """
    if job_count < 1:
        raise ValueError(f"job_count must be at least 1, got {job_count}")
    source = onnx.ModelProto()
    source.CopyFrom(optimized_proto)
    clear_inner_shapes(source.graph)
    clear_dimension_names([*source.graph.input, *source.graph.output])
    builder = _VariantBuilder(source, job_count)
    for node in source.graph.node:
        if node.output and (batched_node := plan.batched_nodes.get(node.output[0])):
            builder.add_batched_node(node, batched_node)
        else:
            builder.add_clones(node)
    builder.add_outputs(source.graph.output)
    return reseed_model(builder.model)


@dataclass(slots=True)
class _Layout:
    """The tensors that describe one layout at run time. Each list has an entry for each job."""

    leading_shapes: list[str]
    is_matrix: bool
    row_indices: list[str] = field(default_factory=list)
    """Of the job's leading shape; holds the indices of its rows in a stacked tensor."""


class _VariantBuilder:
    """Converts between the stacked and the per-job form of a tensor when a node first needs it."""

    def __init__(self, source: onnx.ModelProto, job_count: int) -> None:
        self.model = onnx.ModelProto(
            ir_version=max(source.ir_version, 4),
            opset_import=source.opset_import,
            functions=source.functions,
        )
        self._graph, self._job_indices = self.model.graph, range(job_count)
        self._graph.name = f"{source.graph.name} for {job_count} jobs"
        self._opset = max(e.version for e in source.opset_import if e.domain in ("", "ai.onnx"))
        self._auxiliary_names = (f"{_AUXILIARY}{index}" for index in itertools.count())
        self._constants: dict[int | tuple[int, ...], str] = {}
        self._layouts: dict[int, _Layout] = {}
        self._stacked_names: dict[tuple[str, int], str] = {}  # by source name and width
        self._stacked_only: dict[str, _Layout] = {}  # the tensors with no per-job form yet
        self._shared_names = self._add_inputs(source)

    def _add_inputs(self, source: onnx.ModelProto) -> set[str]:
        """Add the inputs and initializers. Return the initializers that no job can override."""
        graph = source.graph
        shared_names = {tensor.name for tensor in graph.initializer}
        shared_names |= {tensor.values.name for tensor in graph.sparse_initializer}
        if source.ir_version >= 4:
            shared_names -= {info.name for info in graph.input}

        def list_names(name: str) -> list[str]:
            return [_SHARED + name] if name in shared_names else self._list_clone_names(name)

        for tensor in graph.initializer:
            for name in list_names(tensor.name):
                self._graph.initializer.append(tensor)
                self._graph.initializer[-1].name = name
        for sparse_tensor in graph.sparse_initializer:
            for name in list_names(sparse_tensor.values.name):
                self._graph.sparse_initializer.append(sparse_tensor)
                self._graph.sparse_initializer[-1].values.name = name
        for job_index, info in itertools.product(self._job_indices, graph.input):
            if info.name not in shared_names:
                self._graph.input.add(name=get_clone_name(info.name, job_index), type=info.type)
        return shared_names

    def add_clones(self, node: onnx.NodeProto) -> None:
        for name in list_input_names(node):
            self._unstack_tensor(name)
        for job_index in self._job_indices:
            self._graph.node.append(node)
            _rename_node(self._graph.node[-1], job_index, self._shared_names)

    def add_batched_node(self, node: onnx.NodeProto, batched_node: BatchedNode) -> None:
        inputs = [
            (name and _SHARED + name)
            if width is None
            else self._stack_tensor(name, width, batched_node)
            for name, width in zip(node.input, batched_node.input_widths, strict=True)
        ]
        self._graph.node.append(node)
        copy = self._graph.node[-1]
        copy.name = node.name and _STACKED + node.name
        copy.input[:] = inputs
        copy.output[:] = [name and _STACKED + name for name in node.output]
        for attribute in copy.attribute:
            if attribute.name == "axis":
                attribute.i = -1
        for name, width in zip(node.output, batched_node.output_widths, strict=False):
            if name:
                self._stacked_names[name, width] = _STACKED + name
                self._stacked_only[name] = self._layouts[batched_node.layout_index]

    def add_outputs(self, outputs: Sequence[onnx.ValueInfoProto]) -> None:
        for job_index, info in itertools.product(self._job_indices, outputs):
            self._unstack_tensor(info.name)
            name = get_clone_name(info.name, job_index)
            if info.name in self._shared_names:
                self._add_node("Identity", _SHARED + info.name, output=name)
            self._graph.output.add(name=name, type=info.type)

    def _stack_tensor(self, name: str, width: int, batched_node: BatchedNode) -> str:
        if (name, width) in self._stacked_names:
            return self._stacked_names[name, width]
        self._unstack_tensor(name)
        clones = self._list_clone_names(name)
        shapes = [self._add_node("Shape", clone) for clone in clones]
        if batched_node.layout_index not in self._layouts:
            bounds = self._add_constant((0,)), self._add_constant((-1,))
            leading_shapes = [self._add_node("Slice", shape, *bounds) for shape in shapes]
            layout = _Layout(leading_shapes, batched_node.is_matrix)
            self._layouts[batched_node.layout_index] = layout
        self._add_shape_check(name, shapes, self._layouts[batched_node.layout_index], width)
        if not batched_node.is_matrix:
            clones = [self._add_node("Flatten", clone, axis=-1) for clone in clones]
        self._stacked_names[name, width] = self._add_node("Concat", *clones, axis=0)
        return self._stacked_names[name, width]

    def _add_shape_check(
        self, name: str, shapes: Sequence[str], layout: _Layout, width: int
    ) -> None:
        """Fail the run, by an index out of range, unless ``shapes`` have this layout and width.

        ``Concat`` does not check empty operands. onnxruntime runs nodes that feed no output.
        """
        last_axis = self._add_constant((width,))
        parts = [part for shape in layout.leading_shapes for part in (shape, last_axis)]
        actual, expected = (self._add_node("Concat", *each, axis=0) for each in (shapes, parts))
        differences = self._add_node("Abs", self._add_node("Sub", actual, expected))
        self._add_node("Gather", last_axis, differences)
        self._graph.node[-1].name = f"check that the last axis of {name!r} has length {width}"

    def _unstack_tensor(self, name: str) -> None:
        if (layout := self._stacked_only.pop(name, None)) is None:
            return
        clones = self._list_clone_names(name)
        if layout.is_matrix and self._opset >= 13:  # one node for all jobs
            row_counts = self._add_node("Concat", *layout.leading_shapes, axis=0)
            self._graph.node.append(
                helper.make_node("Split", [_STACKED + name, row_counts], clones)
            )
            return
        # One Gather both selects a job's rows and restores its leading shape.
        layout.row_indices = layout.row_indices or self._add_row_indices(layout)
        for clone, indices in zip(clones, layout.row_indices, strict=True):
            self._add_node("Gather", _STACKED + name, indices, output=clone)

    def _add_row_indices(self, layout: _Layout) -> list[str]:
        start, row_indices = self._add_constant(0), []
        for shape in layout.leading_shapes:
            stop = self._add_node("Add", start, self._add_node("ReduceProd", shape, keepdims=0))
            indices = self._add_node("Range", start, stop, self._add_constant(1))
            if not layout.is_matrix:
                indices = self._add_reshape(indices, shape)
            row_indices.append(indices)
            start = stop
        return row_indices

    def _add_reshape(self, vector: str, shape: str) -> str:
        if self._opset >= 14:
            return self._add_node("Reshape", vector, shape, allowzero=1)
        # A 0 in `shape` copies that axis of the operand, so the operand must have a 0 there too.
        expanded = self._add_node("Expand", vector, self._add_node("Sign", shape))
        return self._add_node("Reshape", expanded, shape)

    def _add_node(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or next(self._auxiliary_names)
        self._graph.node.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def _add_constant(self, value: int | tuple[int, ...]) -> str:
        if value not in self._constants:
            self._constants[value] = name = next(self._auxiliary_names)
            self._graph.initializer.append(numpy_helper.from_array(np.array(value, np.int64), name))
        return self._constants[value]

    def _list_clone_names(self, name: str) -> list[str]:
        return [get_clone_name(name, job_index) for job_index in self._job_indices]


def _rename_tensor(name: str, job_index: int, shared_names: Set[str]) -> str:
    return _SHARED + name if name in shared_names else name and get_clone_name(name, job_index)


def _rename_node(node: onnx.NodeProto, job_index: int, shared_names: Set[str]) -> None:
    node.name = node.name and get_clone_name(node.name, job_index)
    for names in node.input, node.output:
        names[:] = [_rename_tensor(name, job_index, shared_names) for name in names]
    for graph in iterate_subgraphs(node):
        tensors = [*graph.initializer, *(tensor.values for tensor in graph.sparse_initializer)]
        local_names = {info.name for info in graph.input} | {tensor.name for tensor in tensors}
        local_names.update(name for inner_node in graph.node for name in inner_node.output)
        outer_names = shared_names - local_names
        for info in *graph.input, *graph.output:
            info.name = _rename_tensor(info.name, job_index, outer_names)
        for tensor in tensors:
            tensor.name = get_clone_name(tensor.name, job_index)
        for inner_node in graph.node:
            _rename_node(inner_node, job_index, outer_names)
