"""Walks a graph, applies each node's rule, and checks what holds for every operator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from engine.analysis.rows import rules as rules  # importing it fills the table
from engine.analysis.rows.graph import Graph, Node
from engine.analysis.rows.sizes import contains_row_count, is_at_least
from engine.analysis.rows.step import MIXES_ROWS, RULES, USES_ROW_COUNT, Rule, Step
from engine.analysis.rows.values import Rows, UndecidedError, UnprovenError, Value, find_row_axis

_OLDEST_OPSET = 7
_NEWEST_OPSET = 29
_USES_ROW_INDEX = "generates row indices, so a result depends on the row position"


@dataclass(slots=True)
class Context:
    """The settings and findings of one interpretation."""

    visit_step: Callable[[Step], None]
    """Called for each node after its rule. It may raise `UnprovenError`."""
    best_effort: bool = False
    """Whether a node that cannot be analyzed leaves its outputs unknown instead of raising."""
    assumptions: list[str] = field(default_factory=list)


def find_output_axes(
    graph: Graph, inputs: Mapping[str, Value], check_step: Callable[[Step], None]
) -> dict[str, int | None]:
    """Return each output's row axis, or raise `UnprovenError` if batching can change it."""
    context = Context(check_step)
    results = interpret_graph(graph, [inputs[name] for name in graph.inputs], {}, context)
    axes = {}
    for name, value in zip(graph.outputs, results, strict=True):
        _check_output(graph, name, value, context.assumptions)
        axes[name] = find_row_axis(value.shape)
    if context.assumptions:
        raise UndecidedError(context.assumptions[0])
    return axes


def _check_output(graph: Graph, name: str, value: Value, assumptions: list[str]) -> None:
    producer = next((node.label for node in graph.nodes if name in node.outputs), "the graph")
    if value.items is not None:
        raise UnprovenError(
            f"{producer} produces output {name!r}, a sequence, which cannot be split"
        )
    if value.depends_on_row_count:
        raise UnprovenError(f"{producer} puts the number of rows into output {name!r}")
    if value.position_source:
        raise UnprovenError(f"{value.position_source} {_USES_ROW_INDEX}")
    for dim in value.shape:
        if isinstance(dim, Rows) and dim.outer != 1:
            raise UnprovenError(f"{dim.origin} interleaves the rows of output {name!r}")
        if isinstance(dim, Rows) and not is_at_least(dim.inner, 1):
            assumptions.append(f"{producer} may leave output {name!r} without rows")


def interpret_graph(
    graph: Graph, arguments: Sequence[Value | None], outer: Mapping[str, Value], context: Context
) -> list[Value]:
    """Return the abstract outputs, which are valid only if `context.assumptions` stays empty."""
    scope = dict(graph.constants)

    def bind_value(producer: str, name: str, value: Value) -> None:
        # The optimizer trusts declared shapes, and would fold the row count into a constant.
        if find_row_axis(value.shape) in graph.static_axes.get(name, ()):
            raise UnprovenError(
                f"{producer} gives rows to {name!r}, whose declared shape fixes that axis"
            )
        scope[name] = value

    def run_subgraph(subgraph: Graph, values: Sequence[Value]) -> list[Value]:
        return interpret_graph(subgraph, values, scope, context)

    def run_node(node: Node) -> list[Value]:
        # Only a function's optional inputs can be missing: all else is among the captures.
        operands = [scope.get(name) for name in node.inputs]
        if node.function is not None:
            return interpret_graph(node.function, operands, {}, context)
        step = Step(node, operands, context.assumptions, run_subgraph)
        if context.best_effort:
            context.visit_step(step)
            if any(name and name not in scope for name in node.inputs):
                step.refuse("has an operand of unknown shape")
            return infer_outputs(step)
        results = infer_outputs(step)
        context.visit_step(step)
        return results

    for name in graph.captures.intersection(outer):
        bind_value("the enclosing graph", name, outer[name])
    for name, argument in zip(graph.inputs, arguments, strict=False):
        if argument is not None:
            bind_value("the caller", name, argument)
    for node in graph.nodes:
        try:
            results = run_node(node)
            for index, name in enumerate(node.outputs):
                if name and index >= len(results):
                    raise UnprovenError(f"{node.label} has no rule for its output {index}")
                if name:
                    bind_value(node.label, name, results[index])
        except UnprovenError:
            if not context.best_effort:
                raise
    if unknown_names := [name for name in graph.outputs if name not in scope]:
        raise UnprovenError(f"the shape of output {unknown_names[0]!r} is unknown")
    return [scope[name] for name in graph.outputs]


def _find_rule(node: Node) -> Rule:
    rule = RULES.get(node.op)
    if rule is None:
        raise UnprovenError(f"{node.label} has no row independence rule")
    if "." not in node.op and node.op != "Identity":
        is_revised = (
            node.opset > _NEWEST_OPSET
            and onnx.defs.get_schema(node.op, node.opset).since_version > _NEWEST_OPSET
        )
        if is_revised or node.opset < _OLDEST_OPSET:
            raise UnprovenError(f"{node.label} has no rule in opset {node.opset}")
    return rule


def infer_outputs(step: Step) -> list[Value]:
    """Apply the rule of the step's operator."""
    rule = _find_rule(step.node)
    has_rows = depends_on_row_count = False
    for index, operand in enumerate(step.operands):
        if operand is None:
            continue
        if operand.position_source and index not in rule.affine_indices:
            raise UnprovenError(f"{operand.position_source} {_USES_ROW_INDEX}")
        if find_row_axis(operand.shape) is not None:
            if index not in rule.rows:
                step.refuse(f"applies {step.node.inputs[index]!r}, which has rows, to all rows")
            has_rows = True
        depends_on_row_count = depends_on_row_count or (
            index not in rule.sizes and operand.depends_on_row_count
        )
    try:
        result = rule.apply(step)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UnprovenError(
            f"{step.node.label} has operands that its rule does not support"
        ) from error
    results = result if isinstance(result, list) else [result] * len(step.node.outputs)
    return [
        _check_result(
            step, r if isinstance(r, Value) else Value(r), has_rows, depends_on_row_count, rule
        )
        for r in results
    ]


def _check_result(
    step: Step, value: Value, has_rows: bool, depends_on_row_count: bool, rule: Rule
) -> Value:
    has_untracked_row_count = any(
        not isinstance(dim, Rows) and contains_row_count(dim) for dim in value.shape
    )
    if has_untracked_row_count or (depends_on_row_count and value.elements is None):
        step.refuse(USES_ROW_COUNT)
    rows = [dim for dim in value.shape if isinstance(dim, Rows)]
    if len(rows) > 1:
        step.refuse("pairs every row with every other")
    if not rows:
        if has_rows and rule.keeps_rows:
            step.refuse(MIXES_ROWS)
        return value
    if rows[0].outer == 0 or rows[0].inner == 0:
        step.refuse("leaves the row axis empty")
    if rows[0].outer == 1 or rows[0].origin:
        return value
    attributed_rows = replace(rows[0], origin=step.node.label)
    return replace(value, shape=tuple(attributed_rows if d is rows[0] else d for d in value.shape))
