"""The proof that a graph's rows are independent, so that jobs can be batched.

The analysis is static. A `RowProof` is immutable after construction, so any thread may use
it. docs/batching-proof.md explains the method.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import onnx

from engine.analysis.rows.graph import Graph, read_model
from engine.analysis.rows.inputs import (
    Input,
    InputAxes,
    check_dimension_names,
    find_primary_input,
    iterate_candidate_axes,
    read_input,
)
from engine.analysis.rows.interpreter import find_output_axes
from engine.analysis.rows.step import Step
from engine.analysis.rows.values import (
    Rows,
    TimeAxisError,
    UndecidedError,
    UnprovenError,
    Value,
    make_constant,
)

__all__ = ["OutputAxes", "Refusal", "RowProof"]

# For each output, its row axis: k * rows long for a constant k >= 1, with each job's rows
# contiguous and in order. None means that every job gets the whole output. Axis 0 of a sequence
# of maps is the list.
type OutputAxes = Mapping[str, int | None]
type StepCheck = Callable[[Step], None]


@dataclass(frozen=True)
class Refusal:
    """Why jobs are not batched: one sentence that names a node or an input."""

    reason: str


class RowProof:
    """Whether, and along which axes, a model's jobs can be batched.

    The proof covers jobs that have at least one row, the same row count in all their inputs and
    equal lengths on axes of the same name, and that agree with each other on every other axis and
    on the values of inputs without rows. `shared` names inputs that must get no row axis.

    Attributes:
        refusal: Set if the graph is not batchable at any shape.
        input_axes: The row axis of each required input, or None if it has none.
        general: The result for all shapes and values, if there is one; `prove` is then not needed.
        decisive: The inputs without rows whose values `prove` reads.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        shared: Collection[str] = (),
        *,
        input_axes: InputAxes | None = None,
        make_step_check: Callable[[Graph], StepCheck] = lambda graph: lambda step: None,
    ) -> None:
        """`input_axes` disables the axis search. `make_step_check` adds a node condition."""
        self.refusal: Refusal | None = None
        self.input_axes: InputAxes = {}
        self.general: OutputAxes | None = None
        self.decisive: frozenset[str] = frozenset()
        self.nonempty_output_axes: OutputAxes | None = None  # the result if no input is empty
        self._graph: Graph | None = None  # retained only if `prove` needs it
        try:
            self._analyze_model(model, shared, input_axes, make_step_check)
        except Exception as error:
            self.refusal = _make_refusal(error)
            constants = {tensor.name for tensor in model.graph.initializer}
            self.input_axes = {i.name: None for i in model.graph.input if i.name not in constants}

    def prove(
        self, shapes: Mapping[str, tuple[int, ...]], values: Mapping[str, npt.NDArray[np.generic]]
    ) -> OutputAxes | Refusal:
        """The result for jobs with these shapes, at any row count, and these `decisive` values."""
        if self.general is not None:
            return self.general
        if self._graph is None:
            assert self.refusal is not None
            return self.refusal
        try:
            inputs = {
                name: make_constant(np.asarray(values[name]))
                if name in self.decisive
                else Value(
                    tuple(Rows() if i == axis else int(n) for i, n in enumerate(shapes[name]))
                )
                for name, axis in self.input_axes.items()
            }
            if self.nonempty_output_axes is not None and all(
                0 not in v.shape for v in inputs.values()
            ):
                return self.nonempty_output_axes
            return find_output_axes(self._graph, inputs, self._check_step)
        except Exception as error:
            return _make_refusal(error)

    def _analyze_model(
        self,
        model: onnx.ModelProto,
        shared: Collection[str],
        input_axes: InputAxes | None,
        make_step_check: Callable[[Graph], StepCheck],
    ) -> None:
        graph = read_model(model)
        if graph.captures:
            raise UnprovenError(f"{min(graph.captures)!r} is read before any node produces it")
        inputs = [read_input(info) for info in model.graph.input if info.name in graph.inputs]
        self._check_step = make_step_check(graph)
        prove_axes = functools.partial(_prove_input_axes, graph, inputs, self._check_step)
        outcome: OutputAxes | UndecidedError
        if input_axes is None:
            self.input_axes, outcome = _search_input_axes(prove_axes, inputs, shared)
        else:
            self.input_axes = input_axes
            try:
                outcome = prove_axes(input_axes, 1)
            except UndecidedError as undecided:
                outcome = undecided.copy()
        if not isinstance(outcome, UndecidedError):
            self.nonempty_output_axes = outcome
            try:
                self.general = prove_axes(self.input_axes, 0)
            except UnprovenError:
                self._graph = graph
            return
        decisive = {i.name for i in inputs if i.is_tracked and self.input_axes[i.name] is None}
        if not decisive and all(i.dynamic_axes in ([], [self.input_axes[i.name]]) for i in inputs):
            raise outcome.copy()  # a job's shapes and values add no information
        self.decisive, self._graph = frozenset(decisive), graph


def _prove_input_axes(
    graph: Graph, inputs: Sequence[Input], check_step: StepCheck, axes: InputAxes, min_value: int
) -> OutputAxes:
    check_dimension_names(inputs, axes)
    values = {i.name: i.make_symbolic_value(axes[i.name], min_value) for i in inputs}
    return find_output_axes(graph, values, check_step)


def _search_input_axes(
    prove_axes: Callable[[InputAxes, int], OutputAxes],
    inputs: Sequence[Input],
    shared: Collection[str],
) -> tuple[InputAxes, OutputAxes | UndecidedError]:
    """Return the first candidate axes that are not refused, or raise the first refusal."""
    primary_input = find_primary_input(inputs, shared)
    refusals: list[UnprovenError] = []
    for axis in primary_input.dynamic_axes:
        for axes in iterate_candidate_axes(inputs, shared, primary_input, axis):
            try:
                return axes, prove_axes(axes, 1)
            except UndecidedError as undecided:
                return axes, undecided.copy()
            except UnprovenError as refusal:
                refusals.append(refusal.copy())
        # Batching along another axis of `primary_input` could be sound, but is only expected
        # if `axis` is the time axis of a recurrent layer.
        if primary_input.is_batch_axis(axis) or not isinstance(refusals[0], TimeAxisError):
            break
    first = primary_input.dynamic_axes[0]
    if first and not primary_input.is_batch_axis(first):
        fixed = f"input {primary_input.name!r} fixes its first axis at {primary_input.dims[0]}"
        raise UnprovenError(f"{fixed}, and with rows on its axis {first}, {refusals[0]}")
    raise refusals[0].copy()


def _make_refusal(error: Exception) -> Refusal:
    if isinstance(error, UnprovenError):
        return Refusal(str(error))
    return Refusal(f"the graph could not be analyzed ({type(error).__name__}: {error})")
