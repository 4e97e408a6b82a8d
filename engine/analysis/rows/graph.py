"""A model in the form that the interpreter walks: live nodes only, with constants decoded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper

from engine.analysis.rows.values import UnprovenError, Value, get_tracked_shape, make_constant

TRACKED_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL, TensorProto.FLOAT)

_MAX_NODES = 200_000
# The runtime prefers its own kernel to a model's function of the same name.
_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    label: str  # identifies the node in a refusal
    op: str  # "Relu", or with its domain: "ai.onnx.ml.Scaler"
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, AttributeProto]
    graphs: Mapping[str, Graph]
    function: Graph | None


@dataclass(frozen=True, slots=True)
class Graph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Value]
    nodes: tuple[Node, ...]
    captures: frozenset[str]  # the names that it reads from enclosing graphs
    static_axes: Mapping[
        str, frozenset[int]
    ]  # the axes whose length the file declares as a constant
    element_types: Mapping[str, int]  # of its inputs and constants
    overridable: frozenset[str] = frozenset()  # the initializers that a job may feed


def read_tensor_value(tensor: TensorProto) -> Value:
    shape = tuple(tensor.dims)
    readable = tensor.data_location != TensorProto.EXTERNAL and tensor.data_type in TRACKED_TYPES
    if readable and get_tracked_shape(shape) is not None:
        return make_constant(numpy_helper.to_array(tensor))
    return Value(shape)


def read_model(model: onnx.ModelProto) -> Graph:
    graph = _Reader(model).read_graph(model.graph, _read_opsets(model), {}, is_main_graph=True)
    if model.ir_version < 4:  # every initializer is listed as an input, and none can be fed
        return graph
    input_names = frozenset(info.name for info in model.graph.input)
    return replace(graph, overridable=input_names.difference(graph.inputs))


def _normalize_domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _read_opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_normalize_domain(entry.domain): entry.version for entry in owner.opset_import}


def _read_constant_value(attribute: AttributeProto) -> Value:
    content: Any = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        return read_tensor_value(content)
    if attribute.type == AttributeProto.SPARSE_TENSOR:
        return Value(tuple(content.dims))
    floats = attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS)
    return make_constant(np.array(content, np.float32 if floats else None))


def _find_static_axes(declarations: Iterable[onnx.ValueInfoProto]) -> dict[str, frozenset[int]]:
    static_axes: dict[str, frozenset[int]] = {}
    for info in declarations:
        dims = info.type.tensor_type.shape.dim
        axes = frozenset(axis for axis, dim in enumerate(dims) if dim.dim_value > 0)
        static_axes[info.name] = axes | static_axes.get(info.name, frozenset())
    return static_axes


class _Reader:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._remaining_node_count = _MAX_NODES

    def read_graph(
        self,
        graph: onnx.GraphProto,
        opsets: Mapping[str, int],
        arguments: Mapping[str, AttributeProto],
        is_main_graph: bool = False,
    ) -> Graph:
        constants = {tensor.name: read_tensor_value(tensor) for tensor in graph.initializer}
        constants |= {t.values.name: Value(tuple(t.dims)) for t in graph.sparse_initializer}
        element_types = {info.name: info.type.tensor_type.elem_type for info in graph.input}
        element_types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        body = self._read_body(
            graph.node,
            [info.name for info in graph.input if info.name not in constants],
            [info.name for info in graph.output],
            constants,
            _find_static_axes([*graph.value_info, *graph.input, *graph.output]),
            opsets,
            arguments,
            is_main_graph,
        )
        return replace(body, element_types=element_types)

    def _read_body(
        self,
        protos: Sequence[onnx.NodeProto],
        inputs: Sequence[str],
        outputs: Sequence[str],
        constants: dict[str, Value],
        static_axes: dict[str, frozenset[int]],
        opsets: Mapping[str, int],
        arguments: Mapping[str, AttributeProto],
        is_main_graph: bool = False,
    ) -> Graph:
        needed, read = set(outputs), set[str]()
        nodes = []
        for proto in reversed(protos):
            if needed.isdisjoint(proto.output):
                continue
            node = self._read_node(proto, opsets, arguments)
            needed.difference_update(node.outputs)
            if node.op == "Constant":
                constants[node.outputs[0]] = _read_constant_value(*node.attributes.values())
                continue
            reads = set(node.inputs).union(*(g.captures for g in node.graphs.values())) - {""}
            needed |= reads
            read |= reads
            nodes.append(node)
        if is_main_graph:
            # The optimizer ignores the declared shape of an output that no node reads.
            static_axes = {name: axes for name, axes in static_axes.items() if name in read}
        captures = frozenset(needed.difference(inputs, constants))
        nodes.reverse()
        return Graph(
            tuple(inputs), tuple(outputs), constants, tuple(nodes), captures, static_axes, {}
        )

    def _read_node(
        self,
        proto: onnx.NodeProto,
        opsets: Mapping[str, int],
        arguments: Mapping[str, AttributeProto],
    ) -> Node:
        self._remaining_node_count -= 1
        if self._remaining_node_count < 0:
            raise UnprovenError(f"the graph has more than {_MAX_NODES:,} nodes")
        attributes = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                attributes[attribute.name] = attribute
            elif attribute.ref_attr_name in arguments:
                attributes[attribute.name] = arguments[attribute.ref_attr_name]
        domain = _normalize_domain(proto.domain)
        function = self._functions.get((domain, proto.op_type, proto.overload))
        if domain in _RUNTIME_DOMAINS:
            function = None
        name = (
            repr(proto.name) if proto.name else f"that makes {next(filter(None, proto.output))!r}"
        )
        return Node(
            label=f"{'node' if proto.name else 'the node'} {name} ({proto.op_type})",
            op=f"{domain}.{proto.op_type}" if domain else proto.op_type,
            opset=opsets.get(domain, 0),
            inputs=tuple(proto.input),
            outputs=tuple(proto.output),
            attributes=attributes,
            graphs={
                key: self.read_graph(attribute.g, opsets, arguments)
                for key, attribute in attributes.items()
                if attribute.type == AttributeProto.GRAPH
            },
            function=None
            if function is None
            else self._read_function(function, opsets, attributes),
        )

    def _read_function(
        self,
        function: onnx.FunctionProto,
        opsets: Mapping[str, int],
        arguments: Mapping[str, AttributeProto],
    ) -> Graph:
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        return self._read_body(
            function.node,
            function.input,
            function.output,
            {},
            _find_static_axes(function.value_info),
            # In a valid model, the two versions of a domain select the same operators.
            {**_read_opsets(function), **opsets},
            {**defaults, **arguments},
        )
