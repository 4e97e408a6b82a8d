"""What a graph declares about a value. Immutable."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from engine.errors import UnknownTensorError
from engine.options import format_suggestions

type Array = NDArray[Any]
type Shape = tuple[int, ...]
type Dim = int | str | None
STRING: np.dtype[Any] = np.dtype(object)


@dataclass(frozen=True)
class TensorSpec:
    """A graph's input or output, or a variable."""

    name: str
    dtype: np.dtype[Any]
    """``object`` for strings. For a sequence, a map or an optional: that of the values in it."""
    shape: tuple[Dim, ...] | None
    """A free dimension is its name, or ``None``. The whole is ``None`` if the rank is unknown."""
    containers: tuple[str, ...] = ()
    """Empty for a tensor; else outermost first, as in ``("seq", "map")`` or ``("optional",)``."""
    key_dtype: np.dtype[Any] | None = None
    """The type of a map's keys."""

    @property
    def nbytes(self) -> int | None:
        """The size in bytes, or ``None`` if the declaration leaves it open."""
        if self.containers or self.dtype == STRING or self.shape is None or self.free_axes:
            return None
        return math.prod(d for d in self.shape if isinstance(d, int)) * self.dtype.itemsize

    @property
    def free_axes(self) -> tuple[int, ...]:
        return tuple(i for i, dim in enumerate(self.shape or ()) if not isinstance(dim, int))

    def allows(self, shape: Iterable[Dim] | None) -> bool:
        """Whether a value could have both this shape and the declared one."""
        if self.shape is None or shape is None:
            return True
        dims = tuple(shape)
        return len(dims) == len(self.shape) and all(
            a == b or not (isinstance(a, int) and isinstance(b, int))
            for a, b in zip(self.shape, dims, strict=True)
        )

    def accepts_value(self, value: Array) -> bool:
        """On the path of every commit of a growing cache, so quicker than ``allows``."""
        if self.shape is None or value.dtype != self.dtype:
            return bool(value.dtype == self.dtype)
        if len(shape := value.shape) != len(self.shape):
            return False
        for axis, size in self._fixed_sizes:  # noqa: SIM110 (hot path)
            if shape[axis] != size:
                return False
        return True

    @functools.cached_property
    def _fixed_sizes(self) -> tuple[tuple[int, int], ...]:
        return tuple((i, dim) for i, dim in enumerate(self.shape or ()) if isinstance(dim, int))

    def wrap_tensor(self, tensor: Array) -> Any:
        """A value of this type that holds just ``tensor``."""
        value: Any = tensor
        for container in reversed(self.containers):
            if container == "seq":
                value = [value]
            elif container == "map":
                value = {"" if self.key_dtype == STRING else 0: value.item()}
        return value

    def __str__(self) -> str:
        text = format_type(self.dtype, self.shape)
        for container in reversed(self.containers):
            keys = f"{format_type(self.key_dtype, None)}, " if container == "map" else ""
            text = f"{container}({keys}{text})"
        return text


class Specs(tuple[TensorSpec, ...]):
    """A tuple of :class:`TensorSpec` that can also be indexed by name."""

    def __getitem__(self, key: str | SupportsIndex | slice) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if (spec := self._specs_by_name.get(key)) is not None:
            return spec
        raise UnknownTensorError(f"no tensor {key!r}; {format_suggestions(key, self.names)}")

    def __contains__(self, item: object) -> bool:
        return item in self._specs_by_name if isinstance(item, str) else super().__contains__(item)

    def index(self, value: Any, *bounds: SupportsIndex) -> int:
        return super().index(self[value] if isinstance(value, str) else value, *bounds)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self)

    @functools.cached_property
    def _specs_by_name(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self}


class TensorHandle:
    """Stands in the variable store for a tensor that is not a contiguous array in this process."""

    __slots__ = ()

    dtype: np.dtype[Any]
    shape: Shape
    nbytes: int

    def copy(self) -> Array:
        """Fetch it. Slow, so never under a lock. Raises an ``EngineError`` if it is lost."""
        raise NotImplementedError

    @classmethod
    def copy_all(cls, values: Sequence[Any]) -> list[Array]:
        """Fetch many of this class, in as few round trips as possible."""
        return [value.copy() for value in values]

    def split(self, axis: int, lengths: Sequence[int]) -> Sequence[Any]:
        """Its parts with those ``lengths`` on ``axis``."""
        return np.split(self.copy(), np.cumsum(lengths[:-1]), axis)

    def tobytes(self) -> bytes:
        return self.copy().tobytes()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.copy(), dtype)


class ConcatenatedTensor(TensorHandle):
    """A batch's input whose ``parts`` include handles. They are joined where it is needed."""

    __slots__ = ("axis", "dtype", "nbytes", "parts", "shape")

    def __init__(self, parts: Sequence[Any], axis: int) -> None:
        self.parts = parts
        self.axis = axis
        self.dtype, shape = parts[0].dtype, parts[0].shape
        self.shape = *shape[:axis], sum([part.shape[axis] for part in parts]), *shape[axis + 1 :]
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def copy(self) -> Array:
        return np.concatenate(self.parts, self.axis)


def fetch_handle(value: Any) -> Any:
    """``value``, fetched if it is a :class:`TensorHandle`."""
    return value.copy() if isinstance(value, TensorHandle) else value


def fetch_handles(values: Mapping[str, Any]) -> dict[str, Any]:
    """``values`` with every :class:`TensorHandle` fetched, one by one."""
    return {name: v.copy() if isinstance(v, TensorHandle) else v for name, v in values.items()}


def fetch_to_host(*groups: Mapping[str, Any]) -> list[dict[str, Array]]:
    """Each group of values, with every :class:`TensorHandle` fetched."""
    handles = [v for values in groups for v in values.values() if isinstance(v, TensorHandle)]
    fetched = iter(handles[0].copy_all(handles) if handles else ())
    return [
        {name: next(fetched) if isinstance(v, TensorHandle) else v for name, v in values.items()}
        for values in groups
    ]


def is_ml_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether it is bfloat16, a float8, or a type narrower than a byte."""
    return dtype.type.__module__ == "ml_dtypes"


def format_type(dtype: np.dtype[Any] | None, shape: Iterable[Dim] | None) -> str:
    """``int64 [batch, 12]``, as error messages spell a type."""
    name = "string" if dtype == STRING else np.dtype(dtype).name
    if shape is None:
        return name
    return f"{name} [{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def get_byte_size(value: Any) -> int:
    """The bytes that a value counts for against a limit."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(len, value.flat)) if value.dtype.hasobject else 0)
    if isinstance(value, TensorHandle):
        return value.nbytes
    if isinstance(value, list):
        return sum(map(get_byte_size, value))
    if isinstance(value, dict):
        return sum(map(get_byte_size, value)) + sum(map(get_byte_size, value.values()))
    return len(value) if isinstance(value, str) else 8


def copy_value(value: Any) -> Any:
    """A copy of a tensor, sequence or map that shares nothing mutable with it."""
    if isinstance(value, list):
        return [copy_value(item) for item in value]
    return value.copy() if isinstance(value, (np.ndarray, dict, TensorHandle)) else value


def has_same_values(a: Array, b: Array) -> bool:
    """Whether two contiguous arrays are identical, NaNs included."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if not a.dtype.hasobject:
        a, b = a.reshape(-1).view(np.uint8), b.reshape(-1).view(np.uint8)
    return bool(np.array_equal(a, b))
