"""Which nodes of onnxruntime's optimized graph can run once for jobs of different shapes.

A batched node runs on *stacked* operands: each job's tensor flattened to ``[rows, width]``, and
those matrices concatenated. A tensor's *layout* is its shape without the last axis. Inferred shapes
only select the nodes; the variant checks each layout and width at run time. Any thread may call.
docs/selective-batching.md explains the method.
"""

import contextlib
import json
import math
from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Self

import onnx
from onnx import TensorProto

from engine.analysis.cost import estimate_node_costs
from engine.analysis.kernels import check_batch_invariance
from engine.analysis.kernels.call import KernelCall, list_kernel_calls
from engine.analysis.kernels.probe import Config
from engine.analysis.rows import Refusal
from engine.analysis.rows.graph import Node, read_model
from engine.analysis.rows.inputs import Input, read_input
from engine.analysis.rows.interpreter import infer_outputs
from engine.analysis.rows.rules import elementwise, reductions
from engine.analysis.rows.step import RULES, Step
from engine.analysis.rows.values import Rows, UnprovenError, Value
from engine.analysis.shapes import infer_symbolic_values

_MIN_OPSET = 11
"""The first with ``Range`` and negative axes, which variants use."""

_WEIGHT_OPERANDS = {
    "Gemm": 1,
    "MatMul": 1,
    "MatMulInteger": 1,
    "QLinearMatMul": 3,
    "com.microsoft.FusedGemm": 1,
    "com.microsoft.FusedMatMul": 1,
    "com.microsoft.MatMulNBits": 1,
    "com.microsoft.QGemm": 3,
}
_ELEMENTWISE_RULES = (
    elementwise.infer_biased_activation,
    elementwise.infer_cast,
    elementwise.infer_elementwise,
    elementwise.infer_index_arithmetic,
    elementwise.infer_quantized_binary,
    elementwise.infer_unary,
)
_AXIS_RULES = (
    reductions.infer_layer_normalization,
    reductions.infer_lp_normalization,
    reductions.infer_softmax,
    RULES["Split"].apply,
)
_STACKABLE_TYPES = frozenset(
    map(TensorProto.DataType.Value, ["FLOAT", "DOUBLE", "BOOL", "INT8", "UINT8", "INT32", "INT64"])
)


@dataclass(frozen=True, slots=True)
class BatchedNode:
    layout_index: int
    """Identifies the layout of its stacked operands and of its outputs."""
    input_widths: list[int | None]
    """For each input, the length of its last axis, or None for a constant or omitted input."""
    output_widths: list[int]
    is_matrix: bool
    """Whether its stacked operands have rank 2 in each job."""


@dataclass(frozen=True, slots=True)
class SelectivePlan:
    """Valid for one optimized graph, configuration, onnxruntime version and CPU."""

    batched_nodes: dict[str, BatchedNode]
    """By the name of the node's first output."""
    batched_fraction: float
    """The estimated share of a job's arithmetic that the batched nodes do."""
    batched_weight_bytes: int
    """The size of the weights that a run reads once instead of once for each job."""
    unbatched_nodes: tuple[str, ...]
    """The labels of the nodes that run per job, the most expensive first."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        nodes = {name: BatchedNode(**node) for name, node in fields["batched_nodes"].items()}
        labels = tuple(fields["unbatched_nodes"])
        return cls(**fields | {"batched_nodes": nodes, "unbatched_nodes": labels})


def plan_selective_batching(
    optimized_proto: onnx.ModelProto, config: Mapping[str, str]
) -> SelectivePlan | Refusal:
    """Select the products with constant weights, and the row-wise nodes that follow them."""
    try:
        graph = read_model(optimized_proto)
    except UnprovenError as error:
        return Refusal(str(error))
    opsets = {entry.domain or "ai.onnx": entry.version for entry in optimized_proto.opset_import}
    if (opset := opsets.get("ai.onnx", 0)) < _MIN_OPSET:
        return Refusal(f"selective batching needs opset {_MIN_OPSET}, and the model has {opset}")
    calls = list_kernel_calls(graph)
    for node in calls:
        if "seed" in node.attributes and any(w in node.op for w in ("Random", "Multi", "Dropout")):
            return Refusal(f"{node.label} has a seed, so jobs must run in order")

    inputs = _read_inputs(optimized_proto, {*graph.inputs, *graph.overridable})
    # onnxruntime does not check that axes of one name are equal, so each gets its own symbol.
    symbolic_inputs = {
        entry.name: replace(
            entry, dims=tuple(dim if isinstance(dim, int) else "" for dim in entry.dims)
        ).make_symbolic_value(None, 0)
        for entry in inputs
    }
    selector = _NodeSelector(infer_symbolic_values(graph, symbolic_inputs), tuple(config.items()))
    batched_nodes: dict[Node, BatchedNode] = {}
    errors: dict[Node, str] = {}
    for node in graph.nodes:
        try:
            batched_nodes[node] = selector.select_node(calls[node])
        except UnprovenError as error:
            errors[node] = str(error)

    costs = estimate_node_costs(graph, inputs)
    unbatched_nodes = sorted(errors, key=costs.__getitem__, reverse=True)
    if not batched_nodes:
        products = (n for n in unbatched_nodes if "MatMul" in n.op or "Gemm" in n.op)
        return Refusal(next(map(errors.get, products), None) or "the graph has no matrix product")
    constant_names = {name for node in batched_nodes for name in node.inputs}
    weights = [t for t in optimized_proto.graph.initializer if t.name in constant_names]
    return SelectivePlan(
        {node.outputs[0]: batched_node for node, batched_node in batched_nodes.items()},
        sum(costs[node] for node in batched_nodes) / sum(costs.values()),
        sum(_count_bytes(tensor) for tensor in weights if tensor.name not in graph.overridable),
        tuple(node.label for node in unbatched_nodes),
    )


def _read_inputs(model: onnx.ModelProto, names: set[str]) -> list[Input]:
    """Omits scalars, for which onnxruntime accepts any shape."""
    inputs = []
    for info in model.graph.input:
        with contextlib.suppress(UnprovenError):
            inputs.append(read_input(info))
    return [entry for entry in inputs if entry.name in names and entry.dims]


def _count_bytes(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


class _NodeSelector:
    """Visits the nodes in topological order, and records the outputs of those it selects."""

    def __init__(self, values: Mapping[str, Value], config: Config) -> None:
        self._values, self._config = values, config
        self._layout_indices: dict[Hashable, int] = {}
        self._stacked_outputs: dict[str, tuple[int, int]] = {}  # layout index and width

    def select_node(self, call: KernelCall) -> BatchedNode:
        """Raise ``UnprovenError`` if the node must run per job."""
        step, node = call.step, call.step.node
        names = {i: n for i, n in enumerate(node.inputs) if n and i not in call.constant_operands}
        ranks = {len(self._values[name].shape) for name in names.values() if name in self._values}
        rank = max(ranks, default=None)
        if node.op in _WEIGHT_OPERANDS:
            if list(names) != [0]:
                step.refuse("has weights or quantization parameters that are not constant")
            widths = {0: _get_product_width(step, rank)}
            if node.op.endswith(("Gemm", "MatMul")) and _WEIGHT_OPERANDS[node.op] == 1:
                # The type that is inferred after an unknown operator is a guess.
                call = replace(call, element_types=(call.element_types[1], *call.element_types[1:]))
        else:
            self._check_row_wise_node(call, names, rank)
            widths = {index: self._get_width(step, name) for index, name in names.items()}
        layout_indices = set(map(self._get_layout_index, names.values()))
        if len(layout_indices) > 1:
            step.refuse("has operands whose leading axes may differ")
        element_types = {call.element_types[i] for i in names}
        if not {*element_types, step.get_attribute("to", TensorProto.FLOAT)} <= _STACKABLE_TYPES:
            step.refuse("has an element type that is not stacked")

        output_widths = self._check_stacked_call(call, widths)
        (layout_index,) = layout_indices
        for name, width in zip(node.outputs, output_widths, strict=False):
            self._stacked_outputs[name] = layout_index, width
        input_widths = [widths.get(index) for index in range(len(node.inputs))]
        return BatchedNode(layout_index, input_widths, output_widths, rank == 2)

    def _check_row_wise_node(
        self, call: KernelCall, names: Mapping[int, str], rank: int | None
    ) -> None:
        """Require a node that reads a stacked output and distinguishes only the last axis."""
        step = call.step
        stacked_indices = {i for i, name in names.items() if name in self._stacked_outputs}
        if not stacked_indices or not _is_row_wise(step, rank):
            step.refuse("is neither a product that jobs can share nor a row-wise node after one")
        if any(len(step.get_shape(index)) > 1 for index in call.constant_operands):
            step.refuse("has a constant operand of rank 2 or more")
        known_types = {call.element_types[i] for i in stacked_indices | call.constant_operands}
        if call.element_types[0] not in known_types:
            step.refuse("has a first operand whose element type is not known")

    def _check_stacked_call(self, call: KernelCall, widths: Mapping[int, int]) -> list[int]:
        """Apply the row rule and the allowlist to the stacked form. Return the output widths."""
        node = call.step.node
        if "axis" in node.attributes:
            last_axis = {"axis": onnx.helper.make_attribute("axis", -1)}
            node = replace(node, attributes={**node.attributes, **last_axis})
        operands = [
            Value((Rows(), widths[index])) if index in widths else operand
            for index, operand in enumerate(call.step.operands)
        ]
        step = replace(call.step, node=node, operands=operands, assumptions=[])
        shapes = [value.shape for value in infer_outputs(step)]
        if step.assumptions or any(shape[:-1] != (Rows(),) or 0 in shape for shape in shapes):
            step.refuse("does not map each row to one row")
        check_batch_invariance(call.with_step(step), self._config)
        return step.require_integers([shape[-1] for shape in shapes])

    def _get_layout_index(self, name: str) -> int:
        if name in self._stacked_outputs:
            return self._stacked_outputs[name][0]
        layout = self._values[name].shape[:-1] if name in self._values else name
        return self._layout_indices.setdefault(layout, len(self._layout_indices))

    def _get_width(self, step: Step, name: str) -> int:
        if name in self._stacked_outputs:
            return self._stacked_outputs[name][1]
        shape = self._values[name].shape if name in self._values else ()
        if not shape or not isinstance(shape[-1], int) or not shape[-1]:
            step.refuse("has an operand whose last axis is empty or not known")
        return shape[-1]


def _get_product_width(step: Step, rank: int | None) -> int:
    """Return K, the length of the last axis of operand 0."""
    if "Gemm" in step.node.op and rank != 2:
        step.refuse("has a first operand that is not known to be a matrix")
    if step.node.op.endswith("MatMulNBits"):
        return int(step.get_attribute("K"))
    weights = step.require_integers(step.get_shape(_WEIGHT_OPERANDS[step.node.op], rank=2))
    if 0 in weights:
        step.refuse("has empty weights")
    return weights[1 if step.get_attribute("transB", 0) else 0]


def _is_row_wise(step: Step, rank: int | None) -> bool:
    """Whether the node computes the same on its operands flattened to ``[rows, width]``."""
    rule = RULES[step.node.op].apply if step.node.op in RULES else None
    if rule in _ELEMENTWISE_RULES:
        return True
    if rank is None or rank < 2:
        return False
    if rule is reductions.infer_skip_layer_normalization:
        return rank <= 3 and not any(step.node.outputs[1:3])
    if rule is reductions.infer_reduce:
        return step.get_size_list("axes", 1) == [-1]
    return rule in _AXIS_RULES and step.get_attribute("axis") in (-1, rank - 1)
