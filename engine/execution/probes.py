"""Synthetic inputs for comparisons, and whether a comparison shows anything. Pure functions."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy import ndarray

from engine.tensors.compare import ABSOLUTE_TOLERANCE, DEFAULT_TOLERANCES
from engine.tensors.spec import Array

PROBE_FRACTION = 0.3
"""Of the tolerance, for a constant input. Others like it can differ three times as much."""
PROBE_CONSTANTS = 0, -23.02585
"""Silence as samples, and as log-mel features. Zeros alone are weak, since they sum exactly."""

_MIN_VISIBLE_DIFFERENCE = 100 * ABSOLUTE_TOLERANCE
_MIN_SIGNAL_SIZE = 64
"""An input with fewer may hold settings, such as a sample rate."""


def make_constant_input(value: Any, constant: float) -> Any:
    """A signal with ``constant`` (0 for integers) for all but its first value. Else ``value``.

    A model that divides by the spread of what it sees magnifies rounding most on such an input.
    """
    if not isinstance(value, ndarray) or value.dtype.hasobject or value.size < _MIN_SIGNAL_SIZE:
        return value
    result = np.full_like(value, constant if value.dtype.name in DEFAULT_TOLERANCES else 0)
    result.flat[0] = value.flat[0]
    return result


def differs_from(array: Array, background: Any) -> bool:
    """Whether it differs from ``background`` by enough for a comparison to notice."""
    if array.dtype.name not in DEFAULT_TOLERANCES:
        return bool((array != background).any())
    with np.errstate(all="ignore"):
        return bool((np.abs(array - background) > _MIN_VISIBLE_DIFFERENCE).any())


def has_distinct_rows(feed: Mapping[str, Array], axes: Mapping[str, int | None]) -> bool:
    """Identical rows give the same result even in a graph that mixes rows."""
    return any(
        differs_from(feed[name], feed[name].take([0], axis))
        for name, axis in axes.items()
        if axis is not None
    )


def is_near_zero(outputs: Iterable[Any]) -> bool:
    """Whether a result's floats are all so near zero that scaling them would go unseen."""
    floats = [v for v in outputs if isinstance(v, ndarray) and v.dtype.name in DEFAULT_TOLERANCES]
    return bool(floats) and not any(differs_from(array, 0) for array in floats)
