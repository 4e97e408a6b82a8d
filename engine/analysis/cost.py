"""A static estimate of each node's work, in arithmetic operations for one small job."""

import math
from collections.abc import Mapping, Sequence

from engine.analysis.rows.graph import Graph, Node
from engine.analysis.rows.inputs import Input
from engine.analysis.rows.values import Value
from engine.analysis.shapes import infer_symbolic_values

_NOMINAL_LENGTH = 16
"""The length of a dynamic axis that is not the batch axis, and the rows of an unknown tensor."""


def estimate_node_costs(graph: Graph, inputs: Sequence[Input]) -> dict[Node, int]:
    """Return a positive cost for each node. A control flow node counts each subgraph once."""
    values = infer_symbolic_values(graph, {i.name: _make_nominal_value(i) for i in inputs})
    return {node: _estimate_cost(node, values) for node in graph.nodes}


def _make_nominal_value(entry: Input) -> Value:
    return Value(
        tuple(
            dim if isinstance(dim, int) else 1 if axis == entry.dynamic_axes[0] else _NOMINAL_LENGTH
            for axis, dim in enumerate(entry.dims)
        )
    )


def _estimate_cost(node: Node, values: Mapping[str, Value]) -> int:
    def get_shape(name: str) -> list[int]:
        dims = values[name].shape if name in values else ()
        return [dim if isinstance(dim, int) else _NOMINAL_LENGTH for dim in dims]

    output_size = math.prod(get_shape(node.outputs[0]))
    shapes = [get_shape(name) for name in node.inputs] or [[]]
    data, weights = shapes[0], max(shapes[1:] or shapes, key=math.prod)
    if any(word in node.op for word in ("MatMul", "Gemm", "Conv", "LSTM", "GRU", "RNN")):
        if not data or node.outputs[0] not in values:
            return 1 + math.prod(weights) * (math.prod(data[:-1]) if data else _NOMINAL_LENGTH)
        return 1 + output_size * (math.prod(weights[1:]) if "Conv" in node.op else data[-1])
    subgraph_costs = [
        _estimate_cost(inner_node, scope)
        for subgraph in node.graphs.values()
        for scope in [{**values, **subgraph.constants}]
        for inner_node in subgraph.nodes
    ]
    return 1 + output_size + sum(subgraph_costs)
