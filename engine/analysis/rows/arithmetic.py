"""Operators on single elements, for constant propagation through shape computations.

A result is exactly what the runtime computes, or else `Unknown`.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from engine.analysis.rows.sizes import (
    Polynomial,
    Size,
    compute_minimum,
    contains_row_count,
    divide_exactly,
    floor_divide,
    get_max_coefficient,
    is_at_least,
)
from engine.analysis.rows.values import Element, Unknown, is_row_count_dependent

# Elements do not carry their width, so results must be right in the narrowest.
_INT32_LIMIT = 2**31
_FLOAT32_LIMIT = 1e38


def make_unknown(*operands: Element) -> Unknown:
    return (
        Unknown.ROW_COUNT_DEPENDENT
        if any(map(is_row_count_dependent, operands))
        else Unknown.SHARED
    )


def compute_element(op: str, *operands: Element) -> Element:
    if op == "Where" and isinstance(operands[0], int):
        return operands[1 if operands[0] else 2]
    result: Element | None = None
    if op in _SIZE_OPERATIONS and all(isinstance(e, int | Polynomial) for e in operands):
        result = _SIZE_OPERATIONS[op](*operands)
    elif op in _FLOAT_OPERATIONS and all(
        isinstance(e, float) and math.isfinite(e) for e in operands
    ):
        result = _FLOAT_OPERATIONS[op](*operands)
    return _require_representable(result, *operands)


def multiply_all(elements: Iterable[Element]) -> Element:
    """Starting from the integer 1 leaves floats unknown: their product depends on the order."""
    one: Element = 1
    factors = list(elements)
    return (
        functools.reduce(functools.partial(compute_element, "Mul"), factors, one)
        if factors
        else make_unknown()
    )


def cast_element(element: Element, to: int) -> Element:
    if to == TensorProto.BOOL:
        return compute_element(
            "Not", compute_element("Equal", element, 0.0 if isinstance(element, float) else 0)
        )
    if to == TensorProto.INT64 and isinstance(element, int):
        return element
    result: Element | None = None
    if to in (TensorProto.INT32, TensorProto.INT64):
        if not isinstance(element, float):
            result = element
        elif math.isfinite(element):
            result = int(element)
    elif to == TensorProto.FLOAT and isinstance(element, int | float) and abs(element) < 2**53:
        result = float(element)
    return _require_representable(result, element)


def _require_representable(result: Element | None, *operands: Element) -> Element:
    if isinstance(result, float) and abs(result) < _FLOAT32_LIMIT:
        return float(np.float32(result))
    if isinstance(result, int | Polynomial) and get_max_coefficient(result) < _INT32_LIMIT:
        return int(result) if isinstance(result, bool) else result
    return make_unknown(*operands)


def _compare_less(a: Size, b: Size) -> int | None:
    return 1 if is_at_least(b, a + 1) else 0 if is_at_least(a, b) else None


def _compare_less_or_equal(a: Size, b: Size) -> int | None:
    return _compare_less(a, b + 1)


def _compare_equal(a: Size, b: Size) -> int | None:
    return 1 if a == b else 0 if _compare_less(a, b) or _compare_less(b, a) else None


def _are_nonnegative_and_row_independent(*sizes: Size) -> bool:
    return all(is_at_least(size, 0) and not contains_row_count(size) for size in sizes)


def _divide_sizes(a: Size, b: Size) -> Size | None:
    if not is_at_least(b, 1):
        return None
    return (
        floor_divide(a, b) if _are_nonnegative_and_row_independent(a, b) else divide_exactly(a, b)
    )


def _compute_modulo(a: Size, b: Size) -> Size | None:
    # Without negative operands, the two kinds of Mod agree.
    quotient = _divide_sizes(a, b) if is_at_least(a, 0) else None
    return None if quotient is None else a - quotient * b


def _compute_min(a: Size, b: Size) -> Size | None:
    return (
        b
        if is_at_least(a, b)
        else a
        if is_at_least(b, a)
        else compute_minimum(a, b)
        if _are_nonnegative_and_row_independent(a, b)
        else None
    )


def _compute_max(a: Size, b: Size) -> Size | None:
    return a if is_at_least(a, b) else b if is_at_least(b, a) else None


def _restrict_to_integers(function: Callable[..., int]) -> Callable[..., int | None]:
    return lambda *sizes: function(*sizes) if all(isinstance(s, int) for s in sizes) else None


_SIZE_OPERATIONS: Mapping[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide_sizes,
    "Mod": _compute_modulo,
    "Min": _compute_min,
    "Max": _compute_max,
    "Neg": lambda a: a * -1,
    "Abs": lambda a: _compute_max(a, a * -1),
    "Equal": _compare_equal,
    "Less": _compare_less,
    "LessOrEqual": _compare_less_or_equal,
    "Greater": lambda a, b: _compare_less(b, a),
    "GreaterOrEqual": lambda a, b: _compare_less_or_equal(b, a),
    "Not": _restrict_to_integers(operator.not_),
    "And": _restrict_to_integers(operator.and_),
    "Or": _restrict_to_integers(operator.or_),
    "Xor": _restrict_to_integers(operator.xor),
}

# Computing these in double precision and rounding gives the exact float32 result.
_FLOAT_OPERATIONS: Mapping[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a / b if b else None,
    "Neg": operator.neg,
    "Floor": lambda a: float(math.floor(a)),
    "Ceil": lambda a: float(math.ceil(a)),
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
}
