"""The rules, one module per family of operators. Importing this package registers them all.

A rule computes output shapes. It may copy a `Rows` axis from an operand to a result only if the
operator treats each entry of that axis on its own, in the same way, and preserves its index.
"""

from engine.analysis.rows.rules import (
    attention,
    classical,
    control,
    elementwise,
    indexing,
    layout,
    products,
    reductions,
    spatial,
)

__all__ = [
    "attention",
    "classical",
    "control",
    "elementwise",
    "indexing",
    "layout",
    "products",
    "reductions",
    "spatial",
]
