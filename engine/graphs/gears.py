"""Gears: the only input shapes that a graph accepts. Immutable."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import InvalidArgumentError
from engine.options import check_count, format_suggestions
from engine.tensors.spec import Shape, Specs, format_type

type Sizes = dict[tuple[str, int], int]
"""The size that a gear sets for each axis of each input."""


class Gears:
    """Each gear is a batch size, a ``(height, width)`` pair, or a dict of shapes by input."""

    def __init__(
        self, gears: Sequence[Any], inputs: Specs, row_axes: Mapping[str, int | None]
    ) -> None:
        self._inputs = inputs
        self._row_axes = row_axes
        self.declared = tuple(tuple(gear) if isinstance(gear, list) else gear for gear in gears)
        self._sizes = [self._parse_gear(gear) for gear in self.declared]

    def check_shapes(self, subject: str, shapes: Mapping[str, Shape]) -> None:
        if self._sizes and not any(_matches_gear(gear, shapes) for gear in self._sizes):
            inputs = self._inputs
            actual = ", ".join(
                f"{name!r} {format_type(inputs[name].dtype, shape)}"
                for name, shape in shapes.items()
                if name in inputs.names
            )
            raise InvalidArgumentError(
                f"{subject}: {actual} fits none of its gears {list(self.declared)}"
            )

    def list_shapes(self) -> tuple[dict[str, Shape], ...]:
        """For each gear, shapes that fit it. A dimension that it leaves free is 1."""
        return tuple(map(self._get_gear_shapes, self._sizes))

    def _get_gear_shapes(self, gear: Sizes) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name in dict.fromkeys(name for name, _ in gear):
            dims = self._inputs[name].shape or [size for (n, _), size in gear.items() if n == name]
            shapes[name] = tuple(
                gear.get((name, axis), dim if isinstance(dim, int) else 1)
                for axis, dim in enumerate(dims)
            )
        return shapes

    def _parse_gear(self, gear: Any) -> Sizes:
        sizes = {}
        if isinstance(gear, Mapping):
            for name, shape in gear.items():
                if name not in self._inputs.names:
                    known = format_suggestions(name, self._inputs.names)
                    raise InvalidArgumentError(f"gears: unknown input {name!r}; {known}")
                if not isinstance(shape, list | tuple) or not self._inputs[name].allows(shape):
                    spec = self._inputs[name]
                    raise InvalidArgumentError(f"gears: input {name!r} is {spec}, not {shape!r}")
                sizes.update({(name, axis): size for axis, size in enumerate(shape)})
        for spec in self._inputs:
            rows = self._row_axes.get(spec.name, 0)
            others = [axis for axis in spec.free_axes if axis]
            if isinstance(gear, numbers.Integral) and rows in spec.free_axes:
                sizes[spec.name, rows] = gear
            elif isinstance(gear, tuple) and len(gear) == len(others) == 2:
                sizes.update({(spec.name, axis): n for axis, n in zip(others, gear, strict=True)})
        if not sizes:
            raise InvalidArgumentError(
                f"gear {gear!r} fits no input: it must be a batch size for a free batch axis, "
                "(height, width) for two more free axes, or a dict of shapes by input"
            )
        return {key: check_count("a size in a gear", size) for key, size in sizes.items()}


def _matches_gear(gear: Sizes, shapes: Mapping[str, Shape]) -> bool:
    return all(
        name not in shapes or shapes[name][axis : axis + 1] == (size,)
        for (name, axis), size in gear.items()
    )
