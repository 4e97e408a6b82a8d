"""Whether two results are equal, to the bit or within a tolerance. Pure functions."""

from typing import Any

import numpy as np

from engine.tensors.spec import Array, fetch_handle

DEFAULT_TOLERANCES = {
    **dict.fromkeys(["float32", "float64", "complex64", "complex128"], 1e-4),
    "float16": 8 * 2**-10,
    "bfloat16": 8 * 2**-7,
}
"""Relative to an output's largest magnitude. Outputs of any other type must be equal."""
ABSOLUTE_TOLERANCE = 1e-5

_MASK_MAGNITUDE = 1e9
"""Models write this much or more to mask an entry. As a scale it would excuse any difference."""


def is_bit_equal(actual: Any, expected: Any) -> bool:
    """All NaNs count as equal: IEEE 754 does not specify the sign and payload of a result."""
    return is_close(actual, expected, 0)


def is_close(actual: Any, expected: Any, tolerance: float | None, fraction: float = 1) -> bool:
    """Whether two tensors, sequences or maps differ by at most ``fraction`` of ``tolerance``.

    A ``tolerance`` of ``None`` selects ``DEFAULT_TOLERANCES``, and 0 requires equal bits.
    """
    actual, expected = fetch_handle(actual), fetch_handle(expected)
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(
            is_close(*pair, tolerance, fraction) for pair in zip(actual, expected, strict=True)
        )
    if isinstance(expected, dict):
        actual_values, expected_values = (np.array([*m.values()]) for m in (actual, expected))
        return list(actual) == list(expected) and is_close(
            actual_values, expected_values, tolerance, fraction
        )
    if expected is None:
        return True
    if actual.shape != expected.shape:
        return False
    if actual.tobytes() == expected.tobytes():
        return True
    if expected.dtype.name not in DEFAULT_TOLERANCES:
        return expected.dtype.hasobject and bool(np.array_equal(actual, expected))
    with np.errstate(all="ignore"):
        return _compare_floats(actual, expected, tolerance, fraction)


def _compare_floats(
    actual: Array, expected: Array, tolerance: float | None, fraction: float
) -> bool:
    relative = DEFAULT_TOLERANCES[expected.dtype.name] if tolerance is None else tolerance
    dtype = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = (np.ravel(array).astype(dtype) for array in (actual, expected))
    is_nan = np.isnan(actual) & np.isnan(expected)
    if not relative:
        return actual[~is_nan].tobytes() == expected[~is_nan].tobytes()
    magnitudes = np.where(np.isfinite(expected), np.abs(expected), 0)
    scale = np.maximum(magnitudes, magnitudes.max(where=magnitudes < _MASK_MAGNITUDE, initial=0))
    max_error = fraction * (min(ABSOLUTE_TOLERANCE, relative / 10) + relative * scale)
    return bool(((np.abs(actual - expected) <= max_error) | (actual == expected) | is_nan).all())
