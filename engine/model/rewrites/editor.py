"""Applies a rule to every node of a model, and gives it access to the graph."""

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from engine.model.model import Model
from engine.model.protobuf import serialize_model
from engine.model.rewrites.inference import clear_declared_sizes, infer_types
from engine.model.traversal import iterate_model_nodes, iterate_subgraphs, list_input_names
from engine.tensors.spec import Array, Shape

type Dims = tuple[int | None, ...]
type Read = Callable[[onnx.TensorProto], Array]

BLOCK = 16
"""The channels that onnxruntime's fastest convolution takes at once, with AVX-512."""

_MAX_NODE_COUNT = 10_000
_MAX_GRAPH_BYTES = 8 * 1024 * 1024
"""Shape inference holds the GIL for a time proportional to these."""
_FIRST_OPSET = 11
_AXES_AS_INPUT = 13


@dataclass(frozen=True)
class Rule:
    name: str
    replace: Callable[[Editor, onnx.NodeProto], bool]
    """Either adds nodes, the last of which computes the node's one output, or none and is false."""
    suits_threads: bool
    """Whether the result divides among threads as well as the original does."""


@dataclass
class _Pass:
    rule: Rule
    read: Read
    sample_shapes: Mapping[str, Shape]
    opset: int
    start_index: int
    """The index, among all nodes in order, before which nothing is changed."""
    numbers: Iterator[int] = field(default_factory=itertools.count)
    indices: Iterator[int] = field(default_factory=itertools.count)
    changed_indices: list[int] = field(default_factory=list)


def iterate_rewrites(
    model: Model, rule: Rule, sample_shapes: Mapping[str, Shape]
) -> Iterator[Model]:
    """Copies with ``rule`` applied: at every match, then at the later half of the matches, and so
    on. A later rounding difference passes through fewer layers that could amplify it.

    ``sample_shapes`` has the tensors whose shape was the same in all sample runs.
    """
    if (proto := model.proto) is None or (opset := _get_opset(proto)) < _FIRST_OPSET:
        return
    inferred, start_index = infer_types(proto), 0
    while inferred is not None:
        result = clear_declared_sizes(proto)
        state = _Pass(rule, model.read_tensor, sample_shapes, opset, start_index)
        Editor(state, ChainMap(), ChainMap()).edit_graph(result.graph, inferred)
        if state.changed_indices:
            yield model.with_proto(result)
        if len(state.changed_indices) < 2:
            return
        start_index = state.changed_indices[len(state.changed_indices) // 2]


def has_rewrite_candidates(model: Model) -> bool:
    """Whether a rule may match, in a graph that is small enough to edit without a stall."""
    if (proto := model.proto) is None or _get_opset(proto) < _FIRST_OPSET:
        return False
    op_types = [node.op_type for node in iterate_model_nodes(proto)]
    return (
        "Conv" in op_types
        and len(op_types) <= _MAX_NODE_COUNT
        and len(serialize_model(proto)) <= _MAX_GRAPH_BYTES
    )


def _get_opset(proto: onnx.ModelProto) -> int:
    return min((entry.version for entry in proto.opset_import if not entry.domain), default=0)


class Editor:
    """For one graph or subgraph."""

    def __init__(
        self,
        state: _Pass,
        stored: ChainMap[str, onnx.TensorProto | None],
        types: ChainMap[str, onnx.TypeProto.Tensor | None],
    ) -> None:
        self.opset = state.opset
        self.sample_shapes = state.sample_shapes
        self.consumers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.replacements: dict[str, Any] = {}
        """For a tensor, the tensor that the rule computes it from."""
        self._state = state
        self._stored = stored.new_child()
        self._types = types.new_child()
        self._nodes: list[onnx.NodeProto] = []
        self._checks: set[str] = set()
        """Outputs that nothing reads. onnxruntime still runs their nodes, which may fail."""

    def get_constant(self, name: str) -> onnx.TensorProto | None:
        """The tensor, if it is the same in every run."""
        return self._stored.get(name)

    def read_constant(self, name: str) -> Array | None:
        return None if (tensor := self.get_constant(name)) is None else self._state.read(tensor)

    def read_finite_constant(self, name: str) -> Array | None:
        """The value, if it is all finite. Rules skip products with zeros, which would be NaN."""
        value = self.read_constant(name)
        return value if value is not None and np.isfinite(value).all() else None

    def get_dims(self, name: str) -> Dims | None:
        """The sizes that follow from those of the model's inputs."""
        dims = kind.shape.dim if (kind := self._types.get(name)) else ()
        return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in dims) or None

    def add_node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and name its output. An input is a tensor's name, or a constant's value."""
        if op in ("Squeeze", "Unsqueeze") and self.opset >= _AXES_AS_INPUT:
            inputs += (attributes.pop("axes"),)
        names = [name if isinstance(name, str) else self._add_constant(name) for name in inputs]
        output = self._create_name()
        self._nodes.append(onnx.helper.make_node(op, names, [output], **attributes))
        return output

    def add_node_like(self, node: onnx.NodeProto, *inputs: Any, **attributes: Any) -> str:
        """Add ``node`` with other inputs. It keeps its name, for errors."""
        return self.add_node(
            node.op_type, *inputs, name=node.name, **get_attributes(node) | attributes
        )

    def add_check(self, op: str, *inputs: Any, **attributes: Any) -> None:
        """Add a node that is there only to fail."""
        self._checks.add(self.add_node(op, *inputs, **attributes))

    def edit_graph(self, graph: onnx.GraphProto, inferred: onnx.GraphProto) -> None:
        own = [value.name for value in graph.input] + [n for x in graph.node for n in x.output]
        self._types.update(dict.fromkeys(own))  # they hide any outer tensor of the same name
        typed = *inferred.input, *inferred.value_info
        self._types.update((value.name, value.type.tensor_type) for value in typed)
        self._stored.update((tensor.name, tensor) for tensor in graph.initializer)
        self._stored.update(dict.fromkeys(own))  # an initializer that is an input can be fed
        for node in graph.node:
            for name in list_input_names(node):
                self.consumers[name].append(node)
        self._checks.update(n for x in graph.node for n in x.output if n and not self.consumers[n])
        for node, inferred_node in zip(graph.node, inferred.node, strict=True):
            for body, inferred_body in zip(
                iterate_subgraphs(node), iterate_subgraphs(inferred_node), strict=True
            ):
                Editor(self._state, self._stored, self._types).edit_graph(body, inferred_body)
            if node.domain or len(node.output) != 1:
                self._nodes.append(node)
                continue
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._stored[node.output[0]] = node.attribute[0].t
            index = next(self._state.indices)
            if index >= self._state.start_index and self._state.rule.replace(self, node):
                self._nodes[-1].output[0] = node.output[0]
                self._state.changed_indices.append(index)
            else:
                self._nodes.append(node)
        live = onnx.GraphProto(node=self._list_live_nodes(graph))
        del graph.node[:]
        graph.node.extend(live.node)

    def _create_name(self) -> str:
        return f"{self._state.rule.name}:{next(self._state.numbers)}"

    def _add_constant(self, value: Any) -> str:
        return self.add_node("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def _list_live_nodes(self, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        needed, live = {*self._checks, *(value.name for value in graph.output)}, []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                needed.update(list_input_names(node))
                live.append(node)
        return live[::-1]


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
