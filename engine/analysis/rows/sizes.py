"""Sizes: integers, or polynomials over the row count and other lengths that are not known yet."""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

# The proof's one assumption: no axis is this long, and arithmetic on lengths does not overflow.
# Exporters write an unbounded Slice with an end of at least this value.
MAX_AXIS_LENGTH = 10**9

_MAX_FACTORS = 256
_symbol_counter = itertools.count()


@dataclass(frozen=True, order=True, slots=True)
class Symbol:
    """An unknown integer. Every symbol but the row count is the same in batched and solo runs."""

    name: str
    min_value: int | None = field(compare=False)
    # Set when the symbol is the smaller of this size and a constant above 1.
    capped_size: Size | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return self.name


type Monomial = tuple[Symbol, ...]


@dataclass(frozen=True, slots=True)
class Polynomial:
    """A sum of products in canonical form, so that `==` means equal for all values."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _collect_terms(self.terms + _get_terms(other))

    def __mul__(self, other: Size) -> Size:
        return _collect_terms(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms
            for right, b in _get_terms(other)
        )

    def __radd__(self, other: int) -> Size:
        return self + other

    def __rmul__(self, other: int) -> Size:
        return self * other

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: int) -> Size:
        return self * -1 + other


type Size = int | Polynomial


def _get_terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def _collect_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    nonzero_terms = sorted((t for t in sums.items() if t[1]), key=lambda t: (len(t[0]), t[0]))
    if not nonzero_terms or not nonzero_terms[-1][0]:
        return nonzero_terms[0][1] if nonzero_terms else 0
    if sum(len(monomial) for monomial, _ in nonzero_terms) > _MAX_FACTORS:
        raise OverflowError("a size polynomial has too many factors")
    return Polynomial(tuple(nonzero_terms))


def make_symbol(name: str, min_value: int | None, capped_size: Size | None = None) -> Polynomial:
    return Polynomial((((Symbol(name, min_value, capped_size),), 1),))


def create_unique_symbol(min_value: int | None = 0) -> Polynomial:
    """A size that does not depend on the row count, and is not known to equal any other."""
    return make_symbol(f"#{next(_symbol_counter)}", min_value)


def derive_symbol(
    *key_parts: object, min_value: int | None = 0, capped_size: Size | None = None
) -> Polynomial:
    """Return the symbol for `key_parts`, none of which may depend on the row count."""
    return make_symbol(
        hashlib.blake2b(repr(key_parts).encode(), digest_size=16).hexdigest(),
        min_value,
        capped_size,
    )


_ROW_SYMBOL = Symbol("rows", 1)
ROWS = make_symbol(_ROW_SYMBOL.name, _ROW_SYMBOL.min_value)


def contains_row_count(size: Size) -> bool:
    return isinstance(size, Polynomial) and any(_ROW_SYMBOL in term for term, _ in size.terms)


def multiply_sizes(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def get_max_coefficient(size: Size) -> int:
    """The largest coefficient, without its sign."""
    return max(abs(factor) for _, factor in _get_terms(size))


def get_lower_bound(size: Size) -> int | None:
    if isinstance(size, int):
        return size
    total = 0
    for monomial, factor in size.terms:
        bounds = [s.min_value for s in monomial if s.min_value is not None and s.min_value >= 0]
        if monomial and (factor < 0 or len(bounds) < len(monomial)):
            return None
        total += factor * math.prod(bounds)
    return total


def is_at_least(size: Size, other: Size) -> bool:
    """Whether `size >= other` is certain."""
    bound = get_lower_bound(size - other)
    return bound is not None and bound >= 0


def divide_exactly(size: Size, divisor: Size) -> Size | None:
    """The polynomial that gives `size` when multiplied by `divisor`, if there is one."""
    if divisor == 0:
        return None
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    leading_monomial, leading_factor = _get_terms(divisor)[-1]
    quotient: Size = 0
    while size != 0:
        monomial, factor = _get_terms(size)[-1]
        rest = Counter(monomial)
        rest.subtract(leading_monomial)
        if factor % leading_factor or any(count < 0 for count in rest.values()):
            return None
        term = _collect_terms([(tuple(sorted(rest.elements())), factor // leading_factor)])
        quotient, size = quotient + term, size - term * divisor
    return quotient


def floor_divide(size: Size, divisor: Size) -> Size:
    """`size // divisor`, where neither is negative or depends on the row count."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    exact = divide_exactly(size, divisor)
    return derive_symbol("//", size, divisor) if exact is None else exact


def compute_minimum(a: Size, b: Size) -> Size:
    """The smaller of two sizes, where neither is negative or depends on the row count."""
    if is_at_least(a, b):
        return b
    if is_at_least(b, a):
        return a
    a, b = (b, a) if isinstance(a, int) else (a, b)
    min_value = min(get_lower_bound(a) or 0, get_lower_bound(b) or 0)
    return derive_symbol(
        "min", a, b, min_value=min_value, capped_size=a if isinstance(b, int) and b > 1 else None
    )


def broadcast_sizes(a: Polynomial, b: Polynomial) -> Size:
    """The length that two lengths broadcast to, if they do."""
    for full, capped in ((a, b), (b, a)):
        first = capped.terms[-1][0][0]
        if first.capped_size == full and capped == make_symbol(first.name, None):
            return full
    min_value = min(get_lower_bound(a) or 0, get_lower_bound(b) or 0)
    return derive_symbol("broadcast", sorted([repr(a), repr(b)]), min_value=max(min_value, 0))
