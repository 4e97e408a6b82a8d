"""Whether batching or more threads leave every bit of a result unchanged on the CPU.

The analysis reads the graph as onnxruntime has optimized it, since its fusions and layout changes
decide which kernels run. Each node needs an entry in the allowlist, whose conditions come from the
kernel's source, and the entry's probes must pass on this machine. Any thread may call.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx

from engine.analysis.kernels import elementwise, products, reductions
from engine.analysis.kernels.call import KernelCall, list_kernel_calls
from engine.analysis.kernels.probe import (
    Config,
    confirm_batch_invariance,
    confirm_thread_invariance,
)
from engine.analysis.kernels.registry import find_kernel
from engine.analysis.rows import RowProof
from engine.analysis.rows.graph import Graph, read_model
from engine.analysis.rows.inputs import InputAxes, read_input
from engine.analysis.rows.interpreter import Context, interpret_graph
from engine.analysis.rows.step import Step
from engine.analysis.rows.values import UnprovenError, Value

__all__ = [
    "ThreadLimit",
    "elementwise",
    "find_thread_limit",
    "products",
    "prove_batch_invariance",
    "reductions",
]


@dataclass(frozen=True)
class ThreadLimit:
    thread_count: int
    reason: str | None = None
    """Names the node that allows no more threads, if one does."""


def check_batch_invariance(call: KernelCall, config: Config) -> None:
    """Raise ``UnprovenError`` unless a row's bits are independent of the other rows in the call."""
    kernel = find_kernel(call)
    kernel.check_batch(call)
    if not all(confirm_batch_invariance(probe, config) for probe in kernel.list_probes(call)):
        call.step.refuse("has a kernel that is not batch-invariant on this CPU")


def prove_batch_invariance(
    optimized_model: onnx.ModelProto, input_axes: InputAxes, config: Mapping[str, str]
) -> RowProof:
    """The row proof, with the further condition that every node with rows is batch-invariant."""

    def make_step_check(graph: Graph) -> Callable[[Step], None]:
        calls, entries = list_kernel_calls(graph), tuple(config.items())

        def check_step(step: Step) -> None:
            if (call := calls[step.node].with_step(step)).has_rows():
                check_batch_invariance(call, entries)

        return check_step

    return RowProof(optimized_model, input_axes=input_axes, make_step_check=make_step_check)


def find_thread_limit(
    optimized_model: onnx.ModelProto,
    max_thread_count: int,
    config: Mapping[str, str],
    input_shapes: Mapping[str, tuple[int, ...]] | None = None,
) -> ThreadLimit:
    """The most threads, up to ``max_thread_count``, that give the bits of one for any input.

    With ``input_shapes``, the limit holds only for runs in which those inputs have those shapes.
    """
    limit = ThreadLimit(max_thread_count)
    try:
        calls = _infer_call_shapes(optimized_model, input_shapes or {})
        for call in calls:
            if (thread_count := find_kernel(call).get_thread_limit(call)) < limit.thread_count:
                qualifier = f" above {thread_count} threads" if thread_count > 1 else ""
                reason = f"{call.step.node.label} is not thread-invariant{qualifier}"
                limit = ThreadLimit(math.floor(thread_count), reason)
        entries = tuple(config.items())
        for call in calls if limit.thread_count > 1 else ():
            for probe in find_kernel(call).list_probes(call):
                if not confirm_thread_invariance(probe, entries, limit.thread_count):
                    call.step.refuse("is not thread-invariant on this CPU")
    except UnprovenError as error:
        return ThreadLimit(1, str(error))
    return limit


def _infer_call_shapes(
    model: onnx.ModelProto, input_shapes: Mapping[str, tuple[int, ...]]
) -> list[KernelCall]:
    """Every call, with those of its operands' shapes that hold for all inputs."""
    graph = read_model(model)
    calls = list_kernel_calls(graph)
    inputs: dict[str, Value] = {}
    for info in model.graph.input:
        with contextlib.suppress(UnprovenError):
            inputs[info.name] = read_input(info).make_symbolic_value(None, 0)
    inputs |= {name: Value(shape) for name, shape in input_shapes.items()}

    def record_step(step: Step) -> None:
        if step.node in calls:
            calls[step.node] = calls[step.node].with_step(step)

    with contextlib.suppress(UnprovenError):
        interpret_graph(graph, [*map(inputs.get, graph.inputs)], {}, Context(record_step, True))
    return list(calls.values())
