"""Formats each tensor as one line of text. Pure functions: any thread may call them.

numpy's own formatting is not used: it follows the host's print options, spans lines, and does not
bound the text of a tensor with many short axes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_MAX_UNABBREVIATED_SIZE = 100  # A tensor with more elements is abbreviated.
_ITEMS_PER_AXIS = 6  # An abbreviated axis shows this many items, from its two ends.
_MAX_ITEMS = _ITEMS_PER_AXIS**3
_MAX_CHARACTERS = 500


def format_line(name: str, value: Any) -> str:
    """Return ``name: value`` with no control characters. Raises `TypeError` on an unknown value."""
    escaped_name = name if name.isprintable() else repr(name)[1:-1]
    return f"{escaped_name}: {_format_value(value)}"


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return _format_tensor(value)
    if isinstance(value, Mapping):
        keys = list(value)
        pairs = _join_edge_items(
            keys,
            _ITEMS_PER_AXIS,
            lambda key: f"{_format_element(key)}: {_format_value(value[key])}",
        )
        return f"Map(length={len(keys)}, value={{{pairs}}})"
    if isinstance(value, list | tuple):
        items = _join_edge_items(value, _ITEMS_PER_AXIS, _format_value)
        return f"Sequence(length={len(value)}, value=[{items}])"
    return "None" if value is None else _format_element(value)


def _format_tensor(array: np.ndarray[Any, Any]) -> str:
    dtype = "string" if array.dtype.kind in "OSUT" else array.dtype.name
    if array.size == 0:
        text = "[]"
    elif array.ndim == 0:
        text = _format_element(array[()])
    else:
        text = _format_axis(
            array,
            array.shape
            if array.size <= _MAX_UNABBREVIATED_SIZE
            else _choose_item_counts(array.shape),
        )
    return f"Tensor(shape={list(array.shape)}, dtype={dtype}, value={text})"


def _choose_item_counts(shape: Sequence[int]) -> list[int]:
    """Choose how many items each axis shows, favouring the innermost."""
    item_counts: list[int] = []
    budget = _MAX_ITEMS
    for size in reversed(shape):
        item_counts.insert(0, min(size, _ITEMS_PER_AXIS, budget))
        budget //= item_counts[0]
    return item_counts


def _format_axis(array: Any, item_counts: Sequence[int]) -> str:
    inner_counts = item_counts[1:]
    format_item = (lambda row: _format_axis(row, inner_counts)) if inner_counts else _format_element
    return f"[{_join_edge_items(array, item_counts[0], format_item)}]"


def _join_edge_items(items: Any, max_count: int, format_item: Callable[[Any], str]) -> str:
    if len(items) <= max_count:
        return ", ".join(map(format_item, items))
    first, last = items[: (max_count + 1) // 2], items[len(items) - max_count // 2 :]
    return ", ".join([*map(format_item, first), "...", *map(format_item, last)])


def _format_element(item: Any) -> str:
    if isinstance(item, np.floating):
        return repr(_round_to_shortest(item))
    if isinstance(item, np.complexfloating):
        return repr(complex(_round_to_shortest(item.real), _round_to_shortest(item.imag)))
    if isinstance(item, np.generic):
        item = item.item()
        # Only ml_dtypes types reach this as floats, and float32 represents them all.
        if isinstance(item, float):
            item = _round_to_shortest(np.float32(item))
    if isinstance(item, bytes):
        item = item[: 4 * _MAX_CHARACTERS + 1].decode(errors="replace")
    if isinstance(item, str):
        return repr(item[:_MAX_CHARACTERS]) + ("..." if len(item) > _MAX_CHARACTERS else "")
    if isinstance(item, int | float | complex):
        return repr(item)
    raise TypeError(f"cannot format a {type(item).__name__}")


def _round_to_shortest(number: np.floating[Any]) -> float:
    """Return the float with the fewest digits that still identify ``number`` in its own dtype."""
    return float(np.format_float_scientific(number, unique=True))
