"""Converts a user's value to the array that a graph expects, losing only float precision."""

import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import ml_dtypes
import numpy as np
from numpy.ma import MaskedArray

from engine.errors import EngineError, InvalidArgumentError
from engine.tensors.spec import (
    STRING,
    Array,
    Shape,
    TensorSpec,
    format_type,
    is_ml_dtype,
)

_finfo: Any = ml_dtypes.finfo  # these know numpy's own types too
_iinfo: Any = ml_dtypes.iinfo
_MASKED = "a masked array; fill it first"
_MISSING_STRING = "nan"
"""What onnxruntime makes of NaN in an array of strings."""


class ConversionError(Exception):
    """Why a value cannot be used. The caller knows its name, and turns this into the error."""

    def with_context(self, subject: str, spec: TensorSpec | None) -> InvalidArgumentError:
        return InvalidArgumentError(f"{subject} must be {spec or 'a tensor'}, got {self}")


def to_array(value: Any, dtype: np.dtype[Any] | None) -> Array:
    """View ``value`` as an array, to be cast to ``dtype`` (``None``: whatever it holds)."""
    listed = isinstance(value, list | tuple)
    if listed and _contains_masked_array(value):
        raise ConversionError(_MASKED)
    try:
        array = np.asanyarray(value, dtype=object if dtype == STRING and listed else None)
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, EngineError) or type(value) is np.ndarray:  # from a signal handler
            raise
        if (fetched := _fetch_dlpack(value)) is not None:  # a GPU tensor refuses ``__array__``
            return fetched
        raise ConversionError(f"a {type(value).__name__} that is not an array ({error})") from None
    if isinstance(array, MaskedArray):
        raise ConversionError(_MASKED)
    if array.dtype == STRING and not isinstance(value, numbers.Real) and _is_boxed(array, value):
        if (fetched := _fetch_dlpack(value)) is not None:
            return fetched
        raise ConversionError("None" if value is None else f"a {type(value).__name__}")
    if listed or isinstance(value, str | bytes):
        # numpy's guess at one type for all items cuts text at a trailing NUL, turns numbers
        # beside text into text, and rounds large integers beside floats.
        kind = array.dtype.kind
        if kind in "SU" or (kind == "f" and dtype is not None and _may_round(array, dtype)):
            return np.array(value, dtype=object)
    return np.asarray(array)


def cast_array(array: Array, dtype: np.dtype[Any]) -> Array:
    """``array`` in ``dtype``; the same object if it needs no change."""
    if dtype == STRING:
        return _to_strings(array)
    if array.dtype == dtype:
        return array
    if array.dtype == STRING:
        return _convert_objects(array, dtype)
    source, target = _get_kind(array.dtype), _get_kind(dtype)
    got = format_type(array.dtype, array.shape)
    if source == "?" or (source == "c" and target != "c"):
        raise ConversionError(got)
    if is_ml_dtype(array.dtype):
        array = array.astype(np.float64 if source == "f" else np.int64)
    if (
        source == "i"
        and target == "i"
        and not is_ml_dtype(dtype)
        and np.can_cast(array.dtype, dtype)
    ):
        return array.astype(dtype)
    if target == "i":
        if source == "f" and not (np.isfinite(array) & (np.trunc(array) == array)).all():
            missing = " (NaN, or missing)" if np.isnan(array).any() else ""
            raise ConversionError(f"{got} with values that are not whole numbers{missing}")
        if not _is_in_range(array, dtype):
            raise ConversionError(f"{got} with values out of range")
        return array.astype(dtype)
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    if _has_overflowed(array.astype(np.float64) if source == "i" else array, result):
        raise ConversionError(f"{got} with values too large for {dtype.name}")
    return result


def to_tensor(value: Any, spec: TensorSpec | None) -> Array:
    """A private, contiguous array for ``spec``, or of the value's own type without one."""
    array = to_array(value, spec.dtype if spec else None)
    if spec is None:
        numeric = _get_kind(array.dtype) != "?"
        result = cast_array(array, array.dtype.newbyteorder("=") if numeric else STRING)
    else:
        check_shape(array, spec)
        result = cast_array(array, spec.dtype)
    return np.array(result, order="C", copy=True if result is array else None)


def fit_column_shape(shape: Shape, spec: TensorSpec) -> Shape:
    """A column of N values fits an input that is declared as ``[N, 1]``."""
    is_column = len(shape) == 1 and spec.shape is not None and spec.shape[1:] == (1,)
    return (*shape, 1) if is_column else shape


def check_shape(array: Array, spec: TensorSpec) -> None:
    if not spec.allows(array.shape):
        raise ConversionError(format_type(array.dtype, array.shape))


def to_container(value: Any, spec: TensorSpec, depth: int = 0) -> Any:
    """A private copy of a sequence, map or optional, with every tensor in it converted."""
    if depth == len(spec.containers):
        return to_tensor(value, spec)
    match spec.containers[depth]:
        case "optional":
            return None if value is None else to_container(value, spec, depth + 1)
        case "seq" if isinstance(value, list | tuple):
            return [to_container(item, spec, depth + 1) for item in value]
        case "map" if isinstance(value, Mapping):
            keys = to_tensor(list(value), TensorSpec("", np.dtype(spec.key_dtype), (None,)))
            items = to_tensor(list(value.values()), TensorSpec("", spec.dtype, (None,)))
            return dict(zip(keys.tolist(), items.tolist(), strict=True))
    raise ConversionError(f"a {type(value).__name__}")


def _get_kind(dtype: np.dtype[Any]) -> str:
    """``i`` for integers and bool, ``f`` for floats, ``c`` for complex, ``?`` for the rest."""
    if is_ml_dtype(dtype):
        return "i" if "int" in dtype.name else "f"
    return "i" if dtype.kind in "biu" else dtype.kind if dtype.kind in "fc" else "?"


def _fetch_dlpack(value: Any) -> Array | None:
    """``value`` on the host, or ``None`` if it cannot be exported through DLPack."""
    try:
        return np.from_dlpack(value, device="cpu")
    except AttributeError, BufferError, RuntimeError, TypeError, ValueError:
        return None


def _is_boxed(array: Array, value: Any) -> bool:
    """Whether numpy could make nothing of ``value``, and only wrapped it."""
    return not array.ndim and array.item() is value


def _contains_masked_array(items: Any) -> bool:
    kinds = set(map(type, items))
    if any(issubclass(kind, MaskedArray) for kind in kinds):
        return True
    return not kinds.isdisjoint((list, tuple)) and any(
        _contains_masked_array(item) for item in items if isinstance(item, list | tuple)
    )


def _may_round(array: Array, dtype: np.dtype[Any]) -> bool:
    """Whether a list read as floats could have rounded an integer that ``dtype`` can hold."""
    return _get_kind(dtype) == "i" and bool((np.abs(array) >= np.float64(2**53)).any())


def _is_missing(item: object) -> bool:
    """``None``, NaN or ``pandas.NA``."""
    if isinstance(item, float | np.floating):
        return math.isnan(item)
    return item is None or type(item).__name__ == "NAType"


def _is_in_range(array: Array, dtype: np.dtype[Any]) -> bool:
    if not array.size:
        return True
    info = None if dtype.kind == "b" else _iinfo(dtype)
    low, high = (info.min, info.max) if info else (0, 1)
    # Python compares its own ints and floats exactly; numpy would round 2**63 - 1 first.
    return bool(low <= array.min().item() and array.max().item() <= high)


def _has_overflowed(array: Array, result: Array) -> bool:
    if is_ml_dtype(result.dtype):
        # Some small floats have no infinity: they saturate, or give NaN.
        wide = result.astype(np.float64)
        info = _finfo(result.dtype)
        beyond = np.abs(array) > np.float64(info.max) * (1 + float(info.eps) / 4)
        changed = (wide != array) & ~(np.isnan(wide) & np.isnan(array))
        return bool((changed & (beyond | ~np.isfinite(wide) | np.isnan(array))).any())
    infinite = np.isinf(result)
    return bool(np.count_nonzero(infinite) and (infinite & np.isfinite(array)).any())


def _convert_objects(array: Array, dtype: np.dtype[Any]) -> Array:
    """Cast Python numbers. For an integer ``dtype``, no integer among them becomes a float."""
    flat = np.empty(array.size, object)
    is_float = _get_kind(dtype) != "i"
    for index, item in enumerate(array.flat):
        if isinstance(item, np.generic | np.ndarray) and not item.ndim:
            item = item.item() if _get_kind(item.dtype) != "?" else item
        if _is_missing(item):
            item = math.nan
        elif isinstance(item, np.timedelta64) or not (
            isinstance(item, numbers.Real) or (is_float and isinstance(item, Decimal))
        ):
            raise ConversionError(f"a value of type {type(item).__name__}")
        flat[index] = item
    if is_float:
        try:
            return cast_array(flat.astype(np.float64).reshape(array.shape), dtype)
        except OverflowError:
            raise ConversionError(f"integers too large for {dtype.name}") from None
    result = np.empty(flat.shape, dtype)
    whole = np.array([isinstance(item, numbers.Integral) for item in flat], dtype=bool)
    try:
        result[~whole] = cast_array(flat[~whole].astype(np.float64), dtype)
        with np.errstate(all="ignore"):
            result[whole] = flat[whole].astype(dtype)
        exact = all(a == b for a, b in zip(result[whole].tolist(), flat[whole], strict=True))
    except OverflowError, ValueError, TypeError:
        exact = False
    if not exact:
        raise ConversionError(f"integers that {dtype.name} cannot hold exactly")
    return result.reshape(array.shape)


def _decode_string(item: object) -> object:
    if isinstance(item, bytes):
        return item.decode()
    return _MISSING_STRING if _is_missing(item) else item


def _to_strings(array: Array) -> Array:
    """onnxruntime reads only object arrays of ``str`` correctly."""
    # pandas gives the float type to a column in which every value is missing.
    if array.dtype.kind not in "OSUT" and not all(map(_is_missing, array.flat)):
        raise ConversionError(format_type(array.dtype, array.shape))
    items = array.ravel().tolist()
    try:
        items = [item if type(item) is str else _decode_string(item) for item in items]
        "".join(items).encode()
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise ConversionError(f"text that is not valid UTF-8 ({error.reason})") from None
    except TypeError:
        other = next(item for item in items if not isinstance(item, str))
        raise ConversionError(f"a value of type {type(other).__name__}") from None
    # onnxruntime calls str() on each, which a subclass such as an enum may redefine.
    return np.array(list(map(str.__str__, items)), dtype=object).reshape(array.shape)
