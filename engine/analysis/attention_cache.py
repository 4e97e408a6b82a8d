"""Finds the key-value caches that an attention operator can append to in place. Pure functions."""

import contextlib
from collections import Counter
from dataclasses import dataclass

import onnx

from engine.analysis.rows.graph import Node, read_model
from engine.analysis.rows.inputs import read_input
from engine.analysis.rows.values import UnprovenError, Value
from engine.analysis.shapes import infer_symbolic_values

_ATTENTION = "com.microsoft.GroupQueryAttention"
_PAST_OPERANDS = 3, 4
_LENGTH_OPERANDS = 5, 6
_UNSUPPORTED_ATTRIBUTES = "sliding_window_cache", "kv_cache_bit_width", "qk_output"


@dataclass(frozen=True)
class AppendableCaches:
    present_names: dict[str, str]
    """By the name of the past input. Each has the shape ``[batch, heads, length, width]``."""
    length_names: tuple[str, str]
    """The tensors that give each row's last position, and the total length."""
    token_axis: tuple[str, int]
    """The input and the axis whose length is the number of new tokens."""


def find_appendable_caches(model: onnx.ModelProto) -> AppendableCaches | None:
    """``None`` unless every attention node has caches of its own, and the same lengths."""
    if (analysis := _analyze_attention(model)) is None:
        return None
    nodes, values, read_counts = analysis
    length_names = {tuple(node.inputs[index] for index in _LENGTH_OPERANDS) for node in nodes}
    present_names = {
        node.inputs[operand]: output
        for node in nodes
        for operand, output in zip(_PAST_OPERANDS, node.outputs[1:3], strict=False)
    }
    inputs, outputs = ({v.name for v in each} for each in (model.graph.input, model.graph.output))
    queries = [values.get(node.inputs[0]) for node in nodes]
    token_counts = {
        query.shape[1] if query and len(query.shape) == 3 else None for query in queries
    }
    if (
        len(length_names) != 1
        or len(token_counts) != 1
        or len(present_names) != 2 * len(nodes)
        or any(past not in inputs or read_counts[past] != 1 for past in present_names)
        or any(name not in outputs or read_counts[name] for name in present_names.values())
        or not outputs.isdisjoint(present_names)
        or any(_get_integer(node, name) for node in nodes for name in _UNSUPPORTED_ATTRIBUTES)
    ):
        return None
    (token_count,), ((last_positions, total_length),) = token_counts, length_names
    for name in inputs & values.keys():
        if not isinstance(token_count, int | None) and token_count in values[name].shape:
            axis = name, values[name].shape.index(token_count)
            return AppendableCaches(present_names, (last_positions, total_length), axis)
    return None


def find_head_widths(model: onnx.ModelProto) -> dict[str, int]:
    """The last axis of each past input of an attention node, which exporters may leave dynamic."""
    nodes, values, _ = _analyze_attention(model) or ([], {}, None)
    widths: dict[str, int] = {}
    for node in nodes:
        query = values.get(node.inputs[0])
        if query and query.shape and isinstance(width := query.shape[-1], int):
            packed_count = 0 if node.inputs[1] else 2 * _get_integer(node, "kv_num_heads")
            head_count = _get_integer(node, "num_heads") + packed_count
            widths |= {node.inputs[operand]: width // head_count for operand in _PAST_OPERANDS}
    return widths


def _analyze_attention(
    model: onnx.ModelProto,
) -> tuple[list[Node], dict[str, Value], Counter[str]] | None:
    """The attention nodes, the shapes that are known, and how many nodes read each tensor."""
    if all(f"{node.domain}.{node.op_type}" != _ATTENTION for node in model.graph.node):
        return None
    try:
        graph = read_model(model)
    except UnprovenError:
        return None
    if any(node.graphs for node in graph.nodes):
        return None
    inputs = {}
    for info in model.graph.input:
        with contextlib.suppress(UnprovenError):
            inputs[info.name] = read_input(info).make_symbolic_value(None, 0)
    nodes = [node for node in graph.nodes if node.op == _ATTENTION and len(node.inputs) > 6]
    read_counts = Counter(name for node in graph.nodes for name in node.inputs)
    return nodes, infer_symbolic_values(graph, inputs), read_counts


def _get_integer(node: Node, name: str) -> int:
    return node.attributes[name].i if name in node.attributes else 0
