"""The shapes of a model's tensors, as onnxruntime computes them."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from engine.analysis.rows.graph import Graph, read_model
from engine.analysis.rows.interpreter import Context, infer_outputs, interpret_graph
from engine.analysis.rows.sizes import create_unique_symbol
from engine.analysis.rows.step import Step
from engine.analysis.rows.values import UnprovenError, Value, make_constant
from engine.tensors.spec import Shape


def infer_shapes(model: onnx.ModelProto, feed: Mapping[str, Any]) -> dict[str, Shape]:
    """By name, for the tensors that a run of ``feed`` reads and whose shape follows from it."""
    shapes: dict[str, Shape] = {}

    def record_operands(step: Step) -> None:
        for index in step.list_operands():
            with contextlib.suppress(UnprovenError):
                shapes[step.node.inputs[index]] = tuple(
                    step.require_integers(step.get_shape(index))
                )

    with contextlib.suppress(UnprovenError):
        graph = read_model(model)
        inputs = [feed.get(name) for name in graph.inputs]
        values = [
            make_constant(value) if isinstance(value, np.ndarray) else None for value in inputs
        ]
        interpret_graph(graph, values, {}, Context(record_operands, best_effort=True))
    return shapes


def infer_symbolic_values(graph: Graph, inputs: Mapping[str, Value]) -> dict[str, Value]:
    """Return, by name, the tensors whose rank follows from ``inputs``, which have no row axis.

    The results of control flow, and of operators without a rule, are absent.
    """
    values = {n: value for n, value in graph.constants.items() if n not in graph.overridable}
    values |= inputs
    for node in graph.nodes:
        step = Step(node, [values.get(name) for name in node.inputs], [], lambda graph, _: [])
        results: list[Value] = []
        if not node.graphs and all(name in values for name in node.inputs if name):
            with contextlib.suppress(UnprovenError):
                results = infer_outputs(step)
        if step.assumptions:
            results = []
        if not results and node.op == "Reshape":
            with contextlib.suppress(UnprovenError):
                results = [_infer_reshape_target(step)]
        values.update(pair for pair in zip(node.outputs, results, strict=False) if pair[0])
    return values


def _infer_reshape_target(step: Step) -> Value:
    """The rank, and the positive constants of the target shape, hold for any operand 0."""
    sizes = step.get_sizes(1)
    return Value(
        tuple(n if isinstance(n, int) and n > 0 else create_unique_symbol() for n in sizes)
    )
