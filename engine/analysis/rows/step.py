"""The rule registry, and the view of a node that a rule receives."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import onnx

from engine.analysis.rows.graph import Graph, Node
from engine.analysis.rows.sizes import (
    ROWS,
    Polynomial,
    Size,
    broadcast_sizes,
    contains_row_count,
    create_unique_symbol,
    divide_exactly,
)
from engine.analysis.rows.values import (
    Dim,
    Elements,
    Rows,
    Shape,
    UndecidedError,
    Unknown,
    UnprovenError,
    Value,
    get_length,
    get_tracked_shape,
)

ALL_OPERANDS = range(1 << 31)
MIXES_ROWS = "combines values from different rows"
USES_ROW_COUNT = "computes with the number of rows"
ROW_AXIS_MISMATCH = "aligns the row axis with an axis that is independent of the row count"

# A single result applies to every output of the node; a list has an entry for each.
type Result = Shape | Value | list[Shape] | list[Value]
type Apply = Callable[["Step"], Result]


@dataclass(frozen=True, slots=True)
class Rule:
    """Infers an operator's outputs, or raises. The interpreter enforces the flags."""

    apply: Apply
    rows: Container[int]  # operands that may have a row axis
    sizes: Container[int]  # operands that are read as sizes, so may depend on the row count
    affine_indices: Container[int]  # operands that may depend on the position of their row
    keeps_rows: bool  # whether every output has rows if an operand has


RULES: dict[str, Rule] = {}


def register_rule[F: Apply](
    names: str,
    *,
    domain: str = "",
    rows: Container[int] = (0,),
    sizes: Container[int] = (),
    affine_indices: Container[int] = (),
    keeps_rows: bool = True,
) -> Callable[[F], F]:
    """Register a function as the rule for the space-separated operators `names`."""

    def register(apply: F) -> F:
        for name in names.split():
            RULES[f"{domain}.{name}" if domain else name] = Rule(
                apply, rows, sizes, affine_indices, keeps_rows
            )
        return apply

    return register


register_contrib_rule = functools.partial(register_rule, domain="com.microsoft")
register_nchwc_rule = functools.partial(register_rule, domain="com.microsoft.nchwc")
register_ml_rule = functools.partial(register_rule, domain="ai.onnx.ml")


@dataclass(slots=True)
class Step:
    """One node, with what is known about its operands."""

    node: Node
    operands: Sequence[Value | None]
    assumptions: list[str]
    run_subgraph: Callable[[Graph, Sequence[Value]], list[Value]]  # interprets one of its subgraphs

    # Refusals

    def refuse(self, reason: str) -> NoReturn:
        raise UnprovenError(f"{self.node.label} {reason}")

    def raise_undecided(self, reason: str) -> NoReturn:
        raise UndecidedError(f"{self.node.label} {reason}")

    def record_assumption(self, reason: str) -> None:
        """Continue on an assumption. The result is then undecided, unless a refusal follows."""
        self.assumptions.append(f"{self.node.label} {reason}")

    # Reading operands and attributes

    def has_operand(self, index: int) -> bool:
        return index < len(self.operands) and self.operands[index] is not None

    def list_operands(self, indices: Container[int] = ALL_OPERANDS) -> list[int]:
        return [i for i in range(len(self.operands)) if i in indices and self.has_operand(i)]

    def get_value(self, index: int = 0) -> Value:
        value = self.operands[index] if index < len(self.operands) else None
        if value is None:
            self.refuse(f"is missing operand {index}")
        return value

    def get_shape(self, index: int = 0, rank: int | None = None) -> Shape:
        shape = self.get_value(index).shape
        if rank is not None and len(shape) != rank:
            self.refuse(f"has no rule for an operand of rank {len(shape)}")
        return shape

    def get_attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.node.attributes.get(name)
        if attribute is None:
            return default
        content = onnx.helper.get_attribute_value(attribute)
        return content.decode() if isinstance(content, bytes) else content

    def count_attribute_items(self, *names: str) -> int:
        """The total length of these list attributes, which may be too long to copy."""
        values = [self.node.attributes[name] for name in names if name in self.node.attributes]
        return sum(len(a.ints) + len(a.floats) + len(a.strings) for a in values)

    def get_sizes(self, index: int) -> list[Size]:
        """The elements of a small integer operand."""
        elements = self.get_value(index).get_elements()
        if elements is None:
            self.raise_undecided(f"takes its operand {index} from values that are not known")
        if Unknown.ROW_COUNT_DEPENDENT in elements.flat:
            self.refuse(USES_ROW_COUNT)
        return [
            e if isinstance(e, int | Polynomial) else create_unique_symbol(None)
            for e in elements.flat
        ]

    def get_size_list(self, name: str, index: int) -> list[Size] | None:
        """A list that is an attribute in older opsets and an operand in newer ones."""
        values: list[Size] | None = (
            self.get_sizes(index) if self.has_operand(index) else self.get_attribute(name)
        )
        return values

    def require_integers(self, sizes: Sequence[Dim]) -> list[int]:
        numbers = [size for size in sizes if isinstance(size, int)]
        if len(numbers) < len(sizes):
            if any(contains_row_count(get_length(size)) for size in sizes):
                self.refuse(USES_ROW_COUNT)
            self.raise_undecided("depends on a size or a value that is not known")
        return numbers

    def normalize_axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            self.refuse(f"names axis {axis} of a tensor of rank {rank}")
        return axis % rank

    def normalize_axes(self, axes: Sequence[Size], rank: int) -> list[int]:
        values = [self.normalize_axis(axis, rank) for axis in self.require_integers(axes)]
        if len(set(values)) < len(values):
            self.refuse("names an axis twice")
        return values

    # Axis constraints

    def require_non_row_dims(self, *dims: Dim, reason: str = MIXES_ROWS) -> list[Size]:
        """Axes that the operator works along, so that none may be the row axis."""
        sizes = [dim for dim in dims if not isinstance(dim, Rows)]
        if len(sizes) < len(dims):
            self.refuse(reason)
        return sizes

    def make_dim(self, size: Size) -> Dim:
        """The axis of this length, along which a tensor repeats itself."""
        if not contains_row_count(size):
            return size
        inner = divide_exactly(size, ROWS)
        if inner is None or contains_row_count(inner):
            self.refuse("makes an axis that is not a multiple of the number of rows")
        return Rows(1, inner)

    def unify_dims(self, first: Dim, *others: Dim) -> Dim:
        """Axes that the operator pairs up entry by entry, and that must be equally long."""
        for other in others:
            if other == first:
                continue
            if isinstance(first, Rows) and isinstance(other, Rows):
                differences = (first.outer - other.outer, first.inner - other.inner)
                if any(isinstance(difference, int) and difference for difference in differences):
                    self.refuse(MIXES_ROWS)
                self.record_assumption("pairs up row axes that may be folded differently")
            elif isinstance(first, Rows) or isinstance(other, Rows):
                self.refuse(ROW_AXIS_MISMATCH)
            elif isinstance(other, int):
                if isinstance(first, int):
                    self.refuse(f"pairs up axes of lengths {first} and {other}")
                first = other
        return first

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, dim in enumerate(shape, len(result) - len(shape)):
                other = result[axis]
                if dim == 1 or dim == other:
                    continue
                if other == 1:
                    result[axis] = dim
                elif isinstance(dim, Polynomial) and isinstance(other, Polynomial):
                    result[axis] = broadcast_sizes(dim, other)
                else:
                    result[axis] = self.unify_dims(other, dim)
        return tuple(result)

    def get_batch_dim(self, indices: Container[int] = (0,)) -> Dim:
        """The first axis of these operands, which the operator takes one entry at a time."""
        shapes = [self.get_shape(index) for index in self.list_operands(indices)]
        for shape in shapes:
            self.require_non_row_dims(*shape[1:])
        return self.unify_dims(*(shape[0] for shape in shapes))

    # Constant folding

    def fold_constants(
        self, shape: Sequence[Dim], compute: Callable[..., object], indices: Iterable[int] = (0,)
    ) -> Value:
        """Return a value of `shape`. If it is tracked, `compute` derives its elements."""
        dims = get_tracked_shape(shape)
        if dims is not None:
            operands = [self.get_value(index) for index in indices]
            if any(operand.elements is not None for operand in operands):
                arrays = [operand.get_elements() for operand in operands]
                if all(array is not None for array in arrays):
                    elements: Elements = np.asarray(compute(*arrays), dtype=object)
                    return Value(dims, elements.reshape(dims))
        return Value(tuple(shape))
