"""What an allowlist entry knows about one node of onnxruntime's optimized graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from onnx import TensorProto

from engine.analysis.rows.graph import Graph, Node
from engine.analysis.rows.sizes import Polynomial, Size, divide_exactly, get_lower_bound
from engine.analysis.rows.step import Step
from engine.analysis.rows.values import Dim, Rows, Value, find_row_axis, flatten_dims

_PACKET_BYTES = 16
"""The SIMD width that onnxruntime's Eigen code is compiled for. The probes confirm it."""

_FIXED_OUTPUT_TYPES = {
    op: element_type
    for element_type, ops in {
        TensorProto.BOOL: """And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or
            RegexFullMatch Xor""",
        TensorProto.INT64: "ArgMax ArgMin NonMaxSuppression NonZero Shape Size",
        TensorProto.INT32: "ConvInteger MatMulInteger",
        TensorProto.FLOAT: """TfIdfVectorizer ai.onnx.ml.FeatureVectorizer ai.onnx.ml.Normalizer
            ai.onnx.ml.OneHotEncoder ai.onnx.ml.Scaler ai.onnx.ml.TreeEnsembleRegressor""",
    }.items()
    for op in ops.split()
}
_TYPE_OPERANDS = {
    "CastLike": 1,
    "DequantizeLinear": 1,
    "Gemm": 1,
    "MatMul": 1,
    "OneHot": 2,
    "QuantizeLinear": 2,
    "Where": 1,
    "com.microsoft.DequantizeLinear": 1,
    "com.microsoft.EmbedLayerNormalization": 2,
    "com.microsoft.FusedGemm": 1,
    "com.microsoft.FusedMatMul": 1,
    "com.microsoft.GatherBlockQuantized": 2,
    "com.microsoft.MatMulIntegerToFloat": 2,
    "com.microsoft.MatMulNBits": 2,
    "com.microsoft.QuantizeLinear": 2,
}
"""The operand whose type the first output has, where that is not operand 0."""
_SECOND_OUTPUT_TYPES = {
    "Dropout": TensorProto.BOOL,
    "MaxPool": TensorProto.INT64,
    "TopK": TensorProto.INT64,
    "ai.onnx.ml.SVMClassifier": TensorProto.FLOAT,
    "ai.onnx.ml.TreeEnsembleClassifier": TensorProto.FLOAT,
    "com.microsoft.EmbedLayerNormalization": TensorProto.INT32,
}


@dataclass(frozen=True, slots=True)
class KernelCall:
    step: Step
    """The node, its attributes and its operands' shapes. An operand of unknown shape is absent."""
    element_types: tuple[int, ...]
    """Of each operand; ``UNDEFINED`` if it is unknown."""
    constant_operands: frozenset[int]
    """The operands that are initializers which no job can override, and so can be prepacked."""

    def has_operand(self, index: int) -> bool:
        return any(self.step.node.inputs[index : index + 1])

    def get_lane_count(self) -> int:
        """The number of elements of operand 0 in one SIMD packet."""
        return _PACKET_BYTES // (8 if self.element_types[0] == TensorProto.DOUBLE else 4)

    def require_packet_alignment(self, shape: tuple[Dim, ...]) -> None:
        """Raise unless every job's part of a tensor of ``shape`` starts on a packet boundary.

        Eigen computes the elements outside whole, aligned packets with scalar code.
        """
        rows = flatten_dims(shape)
        assert isinstance(rows, Rows)
        if divide_exactly(rows.inner, lane_count := self.get_lane_count()) is None:
            self.reject(
                f"has a kernel that is batch-invariant only for rows of a multiple of {lane_count} "
                "elements",
                rows.inner,
            )

    def reject(self, reason: str, *sizes: Dim) -> None:
        """Raise ``UndecidedError`` if one of ``sizes`` is symbolic, or else ``UnprovenError``."""
        if any(isinstance(_get_row_size(size), Polynomial) for size in sizes):
            self.step.raise_undecided(reason)
        self.step.refuse(reason)

    def has_rows(self) -> bool:
        return any(
            find_row_axis(self.step.get_shape(index)) is not None
            for index in self.step.list_operands()
        )

    def with_step(self, step: Step) -> KernelCall:
        return replace(self, step=step)


def get_min_size(*dims: Dim) -> int:
    """A lower bound on the product of ``dims`` in a job that has one row and is not empty."""
    size = 1
    for dim in dims:
        size *= max(1, get_lower_bound(_get_row_size(dim)) or 1)
    return size


def list_kernel_calls(graph: Graph) -> dict[Node, KernelCall]:
    """A call for every node, those of subgraphs included, with only its constants' shapes."""
    return {call.step.node: call for call in _iterate_calls(graph, {}, {})}


def _get_row_size(dim: Dim) -> Size:
    return dim.outer * dim.inner if isinstance(dim, Rows) else dim


def _iterate_calls(
    graph: Graph, element_types: dict[str, int], outer_constants: Mapping[str, Value]
) -> Iterator[KernelCall]:
    """Adds the type of each of the graph's tensors to ``element_types``."""
    element_types.update(graph.element_types)
    constants = {name: value for name, value in outer_constants.items() if name in graph.captures}
    constants |= {n: value for n, value in graph.constants.items() if n not in graph.overridable}
    for node in graph.nodes:
        operands = [constants.get(name) for name in node.inputs]
        call = KernelCall(
            Step(node, operands, [], lambda graph, values: []),
            tuple(element_types.get(name, TensorProto.UNDEFINED) for name in node.inputs),
            frozenset(index for index, value in enumerate(operands) if value is not None),
        )
        yield call
        output_types = _infer_output_types(call)
        for subgraph in node.graphs.values():
            inner_types = dict(element_types)
            yield from _iterate_calls(subgraph, inner_types, constants)
            # A Loop's body also returns its condition, which comes first.
            names = subgraph.outputs[-len(node.outputs) :]
            output_types = [inner_types.get(name, TensorProto.UNDEFINED) for name in names]
        element_types.update(zip(node.outputs, output_types, strict=False))


def _infer_output_types(call: KernelCall) -> list[int]:
    step, op = call.step, call.step.node.op
    operand_types = dict(enumerate(call.element_types))
    first_type: int = operand_types.get(_TYPE_OPERANDS.get(op, 0), TensorProto.UNDEFINED)
    if (
        declared_type := step.get_attribute("to")
        or step.get_attribute("dtype")
        or step.get_attribute("output_dtype")
    ):
        first_type = declared_type
    elif op == "ConstantOfShape":
        first_type = step.get_attribute("value", TensorProto(data_type=TensorProto.FLOAT)).data_type
    elif op in ("RandomNormal", "RandomUniform"):
        first_type = TensorProto.FLOAT
    elif op == "com.microsoft.QGemm":  # it dequantizes unless it is given an output zero point
        first_type = operand_types.get(8) or TensorProto.FLOAT
    elif op.endswith(("Classifier", "CategoryMapper", "LabelEncoder")):
        has_floats = any(name == "values_floats" for name in step.node.attributes)
        values = step.get_attribute("values_tensor", TensorProto(data_type=TensorProto.INT64))
        first_type = TensorProto.FLOAT if has_floats else values.data_type
    first_type = _FIXED_OUTPUT_TYPES.get(op, first_type)
    output_types = [first_type] * len(step.node.outputs)
    if op in _SECOND_OUTPUT_TYPES:
        output_types[1:2] = [_SECOND_OUTPUT_TYPES[op]]
    return output_types
