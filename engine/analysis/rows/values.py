"""What the proof knows about a tensor, and the errors that end it.

Every `Value` states how the tensor in a batched run relates to the tensors of the solo runs:

- With a `Rows` axis, it is their concatenation along that axis.
- Without one, it equals each of them.

There are two exceptions, and neither may reach an output: `elements` that depend on the row
count, and `affine_indices` that depend on a row's position.
"""

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from engine.analysis.rows.sizes import ROWS, Polynomial, Size, contains_row_count, multiply_sizes

# Tensors with more elements than this are known by shape alone.
MAX_ELEMENTS = 64


class UnprovenError(Exception):
    """The proof failed. The message names the node or the input, and the cause."""

    def copy(self) -> Self:
        """Without the traceback, which in a local variable would form a cycle of every caller."""
        return type(self)(*self.args)


class UndecidedError(UnprovenError):
    """The proof needs a job's shapes and the values of its inputs without rows."""


class TimeAxisError(UnprovenError):
    """A recurrent operator steps along the rows: they may be on another axis of the input."""


@dataclass(frozen=True, slots=True)
class Rows:
    """The row axis: three axes `[outer, row count, inner]` folded into one.

    Each job's part is contiguous only if `outer` is 1; otherwise `origin` names the node that
    interleaved them. `is_transposed` is set once a transposition has moved the axis.
    """

    outer: Size = 1
    inner: Size = 1
    origin: str = field(default="", compare=False)
    is_transposed: bool = field(default=False, compare=False)


type Dim = Size | Rows
type Shape = tuple[Dim, ...]


def get_length(dim: Dim) -> Size:
    return ROWS * dim.outer * dim.inner if isinstance(dim, Rows) else dim


def find_row_axis(shape: Sequence[Dim]) -> int | None:
    for axis, dim in enumerate(shape):
        if isinstance(dim, Rows):
            return axis
    return None


def flatten_dims(dims: Sequence[Dim]) -> Dim:
    """The single axis that these adjacent axes of one tensor fold into."""
    for axis, dim in enumerate(dims):
        if isinstance(dim, Rows):
            before, after = (
                multiply_sizes(map(get_length, d)) for d in (dims[:axis], dims[axis + 1 :])
            )
            return replace(dim, outer=before * dim.outer, inner=dim.inner * after)
    return multiply_sizes(map(get_length, dims))


class Unknown(enum.Enum):
    """An element that the proof does not track."""

    SHARED = enum.auto()  # the same in every run
    ROW_COUNT_DEPENDENT = enum.auto()  # may depend on the row count


# An int is an int32, int64 or bool, and a float is a float32. Other types are `Unknown`.
type Element = Size | float | Unknown
type Elements = npt.NDArray[Any]  # of dtype object


def is_row_count_dependent(element: Element) -> bool:
    return element is Unknown.ROW_COUNT_DEPENDENT or (
        isinstance(element, Polynomial) and contains_row_count(element)
    )


def get_tracked_shape(shape: Sequence[Dim]) -> tuple[int, ...] | None:
    """The shape as integers, if the proof tracks the elements of such a tensor."""
    dims = tuple(dim for dim in shape if isinstance(dim, int) and 0 <= dim <= MAX_ELEMENTS)
    return dims if len(dims) == len(shape) and math.prod(dims) <= MAX_ELEMENTS else None


def pack_elements(elements: Iterable[Element], shape: Sequence[int] = (-1,)) -> Elements:
    return np.array(list(elements), dtype=object).reshape(shape)


@dataclass(frozen=True, slots=True)
class AffineIndex:
    """Integers `step * position + offset`, where `position` is the row's index in the batch.

    The offsets, from `low` to `high`, obey the usual statement of a `Value`. A `step` of None
    stands for any dependence on the position. `origin` names the node that generated the indices.
    """

    step: Size | None
    low: Size = 0
    high: Size = 0
    origin: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    shape: Shape
    elements: Elements | None = None
    # One entry describes all elements; several describe one entry of the last axis each.
    affine_indices: tuple[AffineIndex, ...] = ()
    # Set for a sequence of tensors, whose own shape is empty.
    items: tuple[Value, ...] | None = None

    @property
    def depends_on_row_count(self) -> bool:
        """Whether its elements depend on the row count."""
        return self.elements is not None and any(map(is_row_count_dependent, self.elements.flat))

    @property
    def position_source(self) -> str:
        """The node that made its elements depend on the position of their row, if one did."""
        for affine_index in self.affine_indices:
            if affine_index.step != 0:
                return affine_index.origin
        return ""

    def get_elements(self) -> Elements | None:
        """Its elements, known or not, if it is small and has no rows."""
        if self.elements is not None:
            return self.elements
        shape = get_tracked_shape(self.shape)
        return None if shape is None else np.full(shape, Unknown.SHARED, dtype=object)


def make_constant(array: npt.NDArray[np.generic]) -> Value:
    if get_tracked_shape(array.shape) is None or array.dtype not in (
        np.int32,
        np.int64,
        np.bool_,
        np.float32,
    ):
        return Value(array.shape)
    numbers = array.astype(np.int64) if array.dtype == np.bool_ else array
    return Value(array.shape, pack_elements(numbers.ravel().tolist(), array.shape))
