"""The graph's inputs: their candidate row axes and symbolic shapes."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from engine.analysis.rows.graph import TRACKED_TYPES
from engine.analysis.rows.sizes import create_unique_symbol, make_symbol
from engine.analysis.rows.values import MAX_ELEMENTS, Dim, Rows, UnprovenError, Value

type InputAxes = Mapping[str, int | None]

_MAX_CANDIDATES = 12


@dataclass(frozen=True, slots=True)
class Input:
    name: str
    dims: tuple[int | str, ...]  # a dynamic axis is its name, or "" if it has none
    is_tracked: bool  # whether the proof tracks its element values

    @property
    def dynamic_axes(self) -> list[int]:
        """The dynamic axes, those named like a batch axis first."""
        axes = [axis for axis, dim in enumerate(self.dims) if isinstance(dim, str)]
        return sorted(axes, key=lambda axis: not self.is_batch_axis(axis))

    def is_batch_axis(self, axis: int) -> bool:
        name = str(self.dims[axis]).lower()
        return "batch" in name or name in ("b", "bs")

    def make_symbolic_value(self, rows: int | None, min_value: int) -> Value:
        """Return the input with a symbol of at least `min_value` for each dynamic axis."""

        def make_dim(declared: int | str) -> Dim:
            if isinstance(declared, int):
                return declared
            return (
                make_symbol(f"${declared}", min_value)
                if declared
                else create_unique_symbol(min_value)
            )

        return Value(tuple(Rows() if i == rows else make_dim(d) for i, d in enumerate(self.dims)))


def read_input(info: onnx.ValueInfoProto) -> Input:
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        raise UnprovenError(f"input {info.name!r} is not a tensor of declared rank")
    dims: list[int | str] = []
    for dim in tensor.shape.dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            dims.append(dim.dim_value)
        else:
            # A name such as "?" marks an unknown length; it does not equate two axes.
            dims.append(dim.dim_param if dim.dim_param.isidentifier() else "")
    min_element_count = math.prod(dim for dim in dims if isinstance(dim, int))
    is_tracked = (
        tensor.elem_type in TRACKED_TYPES and len(dims) <= 1 and min_element_count <= MAX_ELEMENTS
    )
    return Input(info.name, tuple(dims), is_tracked)


def check_dimension_names(inputs: Sequence[Input], axes: InputAxes) -> None:
    """onnxruntime assumes that axes of one name are equal, so all or none must be row axes."""
    row_names = {i.dims[axis] for i in inputs if (axis := axes[i.name]) is not None} - {""}
    for entry in inputs:
        for axis, dim in enumerate(entry.dims):
            if dim in row_names and axis != axes[entry.name]:
                raise UnprovenError(
                    f"axis {axis} of input {entry.name!r} cannot hold rows, "
                    f"but is declared to be as long as the row axis {dim!r}"
                )


def find_primary_input(inputs: Sequence[Input], shared: Collection[str]) -> Input:
    """Return the input whose declaration best identifies the row axis."""
    if not (candidates := [i for i in inputs if i.dynamic_axes and i.name not in shared]):
        names = ", ".join(repr(i.name) for i in inputs)
        raise UnprovenError(
            f"no input has a dynamic axis to batch along (inputs: {names or 'none'})"
        )
    return min(
        candidates, key=lambda i: (not i.is_batch_axis(i.dynamic_axes[0]), i.dynamic_axes[0] != 0)
    )


def iterate_candidate_axes(
    inputs: Sequence[Input], shared: Collection[str], primary_input: Input, axis: int
) -> Iterator[InputAxes]:
    """Yield row axes for all inputs, given `axis` of `primary_input`, most probable first."""
    name = primary_input.dims[axis]
    others = {dim for index, dim in enumerate(primary_input.dims) if index != axis and dim}

    def list_axes(entry: Input) -> Sequence[int | None]:
        if entry.name in shared:
            return [None]
        if entry is primary_input:
            return [axis]
        if name and name in entry.dims:
            return [entry.dims.index(name)]
        dynamic_axes = [index for index in entry.dynamic_axes if entry.dims[index] not in others]
        # Ties prefer the axis of `primary_input`, as in [time, batch, features].
        dynamic_axes.sort(key=lambda index: (not entry.is_batch_axis(index), index != axis))
        return [*dynamic_axes, None]

    choices = {entry.name: list_axes(entry) for entry in inputs}
    first = {key: choice[0] for key, choice in choices.items()}
    ambiguous_names = [key for key, choice in choices.items() if len(choice) > 1]
    variants = (
        first | dict(zip(changed, selected_axes, strict=True))
        for count in range(len(ambiguous_names) + 1)
        for changed in itertools.combinations(ambiguous_names, count)
        for selected_axes in itertools.product(*(choices[key][1:] for key in changed))
    )
    return itertools.islice(variants, _MAX_CANDIDATES)
