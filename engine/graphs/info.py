"""What ``describe`` returns. Immutable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.random import Generator, default_rng

from engine.errors import InvalidArgumentError, UnknownTensorError
from engine.execution.backend import BatchingInfo
from engine.options import format_suggestions
from engine.tensors.spec import STRING, Dim, Shape, Specs, TensorSpec

type Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class GraphInfo:
    name: str
    inputs: Specs
    """What a job must give, so not the inputs that variables feed."""
    outputs: Specs
    """What a job returns, so not the tensors that update variables."""
    batching: BatchingInfo
    optional_inputs: Specs = field(default_factory=Specs)
    """Initializers that a job may override."""
    variables: Mapping[str, TensorSpec] = field(default_factory=dict)
    """Each variable, and the input that it feeds."""
    ops: tuple[str, ...] = ()
    gears: tuple[Any, ...] = ()
    device: str = "cpu"
    metadata: Mapping[str, Any] = field(default_factory=dict)
    gear_shapes: tuple[Shapes, ...] = ()
    """For each gear, input shapes that fit it."""

    def zeros(self, shapes: Shapes | None = None) -> dict[str, Any]:
        """Inputs of zeros, with the shapes that :meth:`shapes` gives."""
        return self._create_inputs(shapes, 0)

    def ones(self, shapes: Shapes | None = None) -> dict[str, Any]:
        """Like :meth:`zeros`, and safe as divisors."""
        return self._create_inputs(shapes, 1)

    def random(self, shapes: Shapes | None = None, seed: int | None = None) -> dict[str, Any]:
        """Like :meth:`zeros`: floats in [0, 1), and integers 0 or 1, which are safe as indices."""
        return self._create_inputs(shapes, default_rng(seed))

    def shapes(self, given: Shapes | None = None) -> dict[str, Shape]:
        """Check ``given``, by default the first gear, and add the shapes of the other inputs.

        A free dimension is 1, unless ``given`` has one of the same name.
        """
        if not isinstance(given, Mapping | None):
            raise InvalidArgumentError(f"shapes must map input names to shapes, got {given!r}")
        specs = self._feedable_specs
        shapes: dict[str, Shape] = {}
        sizes: dict[Dim, int] = {}
        for name, shape in (given or next(iter(self.gear_shapes), {})).items():
            if name not in specs:
                known = format_suggestions(name, specs)
                raise UnknownTensorError(f"graph {self.name!r}: unknown input {name!r}; {known}")
            spec = specs[name]
            if not _is_shape(shape) or not spec.allows(map(int, shape)):
                raise InvalidArgumentError(
                    f"graph {self.name!r}: input {name!r} must be {spec}, got the shape {shape!r}"
                )
            shapes[name] = tuple(map(int, shape))
            sizes.update((d, n) for d, n in zip(spec.shape or (), shapes[name], strict=False) if d)
        return {
            spec.name: tuple(d if isinstance(d, int) else sizes.get(d, 1) for d in spec.shape or ())
            for spec in self.inputs
        } | shapes

    @property
    def _feedable_specs(self) -> dict[str, TensorSpec]:
        specs = (*self.inputs, *self.optional_inputs, *self.variables.values())
        return {spec.name: spec for spec in specs}

    def _create_inputs(self, given: Shapes | None, fill: Generator | int) -> dict[str, Any]:
        specs, shapes = self._feedable_specs, self.shapes(given)
        try:
            return {name: _create_value(specs[name], shape, fill) for name, shape in shapes.items()}
        except (MemoryError, ValueError) as error:
            raise InvalidArgumentError(
                f"graph {self.name!r}: cannot make inputs of the shapes {shapes}: {error}"
            ) from None


def _is_shape(shape: object) -> bool:
    return isinstance(shape, list | tuple) and all(
        isinstance(size, int | np.integer) and size >= 0 for size in shape
    )


def _create_value(spec: TensorSpec, shape: Shape, fill: Generator | int) -> Any:
    if spec.dtype == STRING:
        text = "1" * fill if isinstance(fill, int) else str(fill.integers(10))
        value = np.full(shape, text, dtype=object)
    elif isinstance(fill, int):
        value = np.ones(shape, spec.dtype) if fill else np.zeros(shape, spec.dtype)
    elif spec.dtype.kind == "b" or "int" in spec.dtype.name:
        value = np.asarray(fill.integers(2, size=shape)).astype(spec.dtype)
    else:
        value = np.asarray(fill.random(shape, np.float32)).astype(spec.dtype)
    return spec.wrap_tensor(value)
