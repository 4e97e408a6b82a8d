"""Validates a job's inputs and captures a private copy of them. Runs in the submitting thread."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from engine.errors import InvalidArgumentError, QueueFullError
from engine.options import format_suggestions
from engine.tensors.convert import (
    ConversionError,
    cast_array,
    check_shape,
    fit_column_shape,
    to_array,
    to_container,
)
from engine.tensors.spec import STRING, Shape, TensorHandle, TensorSpec, format_type, get_byte_size
from engine.tensors.tables import ColumnSelector

MAX_INLINE_BYTES = 64 * 1024
"""Tensors up to this size are captured as ``bytes``, which are quicker to create and to join."""

_MAX_CACHE_ENTRIES = 1024

type CapturedInputs = tuple[Any, ...]
"""One job's inputs, in the order of its signature's specs: bytes, arrays, handles, containers."""

type ImportTensor = Callable[[Any, TensorSpec, bool], TensorHandle | None]
"""Captures a value on the graph's device, by a copy there if asked. Otherwise ``None``."""


def cache_put(cache: dict[Any, Any], key: Hashable, value: Any) -> None:
    """Add to a cache that is cleared when it is full, so that it needs no lock."""
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value


class InputSignature:
    """One combination of input shapes, validated once and shared by every job that has it."""

    __slots__ = (
        "execution_info",
        "has_unsized_values",
        "layout",
        "nbytes",
        "queue_key",
        "runner",
        "shapes",
        "shared_indices",
        "size",
        "specs",
    )

    def __init__(self, specs: tuple[TensorSpec, ...], shapes: tuple[Shape, ...]) -> None:
        self.specs = specs
        self.shapes = shapes
        self.layout = tuple(
            (spec.name, shape, spec.dtype) for spec, shape in zip(specs, shapes, strict=True)
        )
        self.nbytes = sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in self.layout)
        self.has_unsized_values = any(spec.containers or spec.dtype == STRING for spec in specs)
        """Whether ``nbytes`` omits strings or the contents of containers."""
        self.size = max(1, self.nbytes)
        """What such a job adds to a batch, in the cost model's unit."""
        self.runner: Any = None
        """The ``BatchRunner`` of such jobs."""
        self.queue_key: Hashable = None
        """Equal for signatures whose jobs may share a batch."""
        self.shared_indices: tuple[int, ...] = ()
        """The inputs whose values must also be equal for that."""
        self.execution_info: Any = None
        """What the executor has derived from the shapes."""

    def create_feed(self, inputs: CapturedInputs) -> dict[str, Any]:
        """One job's inputs as onnxruntime takes them."""
        feed = {}
        for (name, shape, dtype), value in zip(self.layout, inputs):  # noqa: B905 (hot path)
            feed[name] = ndarray(shape, dtype, value) if type(value) is bytes else value
        return feed

    def get_batch_key(self, inputs: CapturedInputs) -> Hashable:
        key: tuple[Hashable, ...] = (self.queue_key,)
        for index in self.shared_indices:
            key += (value if type(value := inputs[index]) is bytes else get_value_key(value),)
        return key


def get_inputs_size(inputs: CapturedInputs) -> int:
    return sum(len(value) if type(value) is bytes else get_byte_size(value) for value in inputs)


def get_value_key(value: Any) -> Hashable:
    """Equal only for equal captured values.

    A large array is compared by identity, which suffices for a variable, and is sound for as long
    as a job holds the array.
    """
    if type(value) is bytes:
        return value
    if type(value) is not ndarray or value.nbytes > MAX_INLINE_BYTES:
        return id(value)
    return tuple(value.flat) if value.dtype.hasobject else value.tobytes()


class _InputSet:
    """One set of input names, and the signatures seen with it."""

    __slots__ = ("fields", "signatures", "specs")

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.specs = tuple(specs)
        # No array's dtype is None, so strings and containers are always converted.
        self.fields = tuple(
            (spec.name, None if spec.containers or spec.dtype == STRING else spec.dtype, spec)
            for spec in specs
        )
        self.signatures: dict[tuple[Shape, ...], InputSignature] = {}


class InputValidator:
    """The inputs of one execution plan. Any thread may use it."""

    def __init__(
        self,
        subject: str,
        required: Sequence[TensorSpec],
        optional: Sequence[TensorSpec],
        *,
        unused: Collection[str],
        variables: Collection[str],
        max_bytes: int,
        on_new_signature: Callable[[InputSignature], None],
        import_tensor: ImportTensor | None = None,
    ) -> None:
        """``unused`` inputs are ignored. ``on_new_signature`` may raise to refuse a job."""
        self._subject = subject
        self._required = _InputSet(required)
        self._required_count = len(required)
        self._optional = tuple(optional)
        self.names = tuple(spec.name for spec in (*required, *optional))
        # A column that is bound to a variable is selected, so that it is refused.
        optional_names = (*(spec.name for spec in optional), *variables)
        self._column_selector = ColumnSelector(subject, required, optional_names)
        self._unused = unused
        self._variables = variables
        self._max_bytes = max_bytes
        self._on_new_signature = on_new_signature
        self._import_tensor = import_tensor
        self._last_signature: InputSignature | None = None
        self._input_sets: dict[tuple[str, ...], _InputSet] = {}
        self._integers: dict[tuple[str, int], tuple[Shape, Any]] = {}

    def capture_inputs(self, inputs: Any, copy: bool) -> tuple[InputSignature, CapturedInputs]:
        """``inputs`` is a dict, or a table that may have further columns."""
        if type(inputs) is not dict:
            inputs = self._column_selector.select_columns(inputs)
        has_required_count = len(inputs) == self._required_count
        if has_required_count and (signature := self._last_signature) is not None:
            captured: CapturedInputs = ()
            for name, shape, last_dtype in signature.layout:
                value = inputs.get(name)
                if (
                    type(value) is not ndarray
                    or value.dtype is not last_dtype
                    or value.shape != shape
                ):
                    break
                captured += (value.tobytes(),)
            else:
                return signature, captured
        input_set = self._required if has_required_count else self._find_input_set(inputs)
        shapes: tuple[Shape, ...] = ()
        captured = ()
        for name, dtype, spec in input_set.fields:
            value = inputs.get(name)
            if type(value) is ndarray and value.dtype is dtype and value.nbytes <= MAX_INLINE_BYTES:
                shapes += (value.shape,)
                captured += (value.tobytes(),)
                continue
            if value is None:
                self._find_input_set(inputs)  # raises if the name is missing
            shape, converted = self._convert_value(spec, value, copy)
            shapes += (shape,)
            captured += (converted,)
        signature = input_set.signatures.get(shapes) or self._create_signature(input_set, shapes)
        is_inline = signature.nbytes <= MAX_INLINE_BYTES and not signature.has_unsized_values
        self._last_signature = signature if has_required_count and is_inline else None
        return signature, captured

    def _find_input_set(self, inputs: Mapping[str, Any]) -> _InputSet:
        given_names = tuple(inputs)
        if input_set := self._input_sets.get(given_names):
            return input_set
        problems = [
            f"missing input {spec.name!r} ({spec})"
            for spec in self._required.specs
            if spec.name not in inputs
        ]
        for name in given_names:
            if name in self._variables:
                problems.append(f"input {name!r} is bound to a variable; use set_variable")
            elif name not in self.names and name not in self._unused:
                problems.append(f"unknown input {name!r} ({format_suggestions(name, self.names)})")
        if problems:
            raise InvalidArgumentError(f"{self._subject}: {'; '.join(problems[:8])}")
        extra = [spec for spec in self._optional if spec.name in inputs]
        input_set = _InputSet([*self._required.specs, *extra]) if extra else self._required
        cache_put(self._input_sets, given_names, input_set)
        return input_set

    def _convert_value(self, spec: TensorSpec, value: Any, copy: bool) -> tuple[Shape, Any]:
        if type(value) is int and (cached := self._integers.get((spec.name, value))):
            return cached
        if type(value) is list and len(value) == 1 and type(text := value[0]) is str:
            shape = fit_column_shape((1,), spec)  # a string column of a one-row table
            if spec.dtype is STRING and not spec.containers and text.isascii():
                return shape, np.array(value, STRING, ndmin=len(shape))
        try:
            if spec.containers:
                return (), to_container(value, spec)
            if self._import_tensor and (tensor := self._import_tensor(value, spec, copy)):
                return tensor.shape, tensor
            array = to_array(value, spec.dtype)
            if array.ndim == 1:
                array = array.reshape(fit_column_shape(array.shape, spec))
            check_shape(array, spec)
            if (nbytes := array.size * spec.dtype.itemsize) > self._max_bytes:
                raise QueueFullError(
                    f"{self._subject}: input {spec.name!r} has {nbytes:,} bytes, "
                    f"and max_queued_bytes is {self._max_bytes:,}"
                )
            result = cast_array(array, spec.dtype)
            if nbytes > MAX_INLINE_BYTES or spec.dtype == STRING:
                needs_copy = copy and result is array
                return result.shape, np.array(result, order="C", copy=True if needs_copy else None)
        except ConversionError as error:
            raise error.with_context(f"{self._subject}: input {spec.name!r}", spec) from None
        except MemoryError as error:
            raise QueueFullError(
                f"{self._subject}: no memory for a copy of input {spec.name!r}: {error}"
            ) from None
        captured = result.shape, result.tobytes()
        if type(value) is int:
            cache_put(self._integers, (spec.name, value), captured)
        return captured

    def _create_signature(self, input_set: _InputSet, shapes: tuple[Shape, ...]) -> InputSignature:
        fitted_shapes = tuple(map(fit_column_shape, shapes, input_set.specs, strict=True))
        for spec, shape in zip(input_set.specs, fitted_shapes, strict=True):
            if not spec.containers and not spec.allows(shape):
                error = ConversionError(format_type(spec.dtype, shape))
                raise error.with_context(f"{self._subject}: input {spec.name!r}", spec)
        signature = InputSignature(input_set.specs, fitted_shapes)
        self._on_new_signature(signature)
        cache_put(input_set.signatures, shapes, signature)
        return signature
