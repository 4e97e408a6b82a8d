"""Other ways to write a graph that onnxruntime may run faster on a CPU. Pure functions.

A rewritten graph returns what the original returns: to the bit under ``EXACT_RULES``, and up to
rounding under ``INEXACT_RULES``. What failed still fails. A run with a shape that a rule does not
cover fails too, and is then repeated on the original. A trial decides whether a rule gains.
"""

from engine.model.rewrites.convolutions import lift_exactly_to_2d, lift_to_2d, spread_taps
from engine.model.rewrites.editor import Rule, has_rewrite_candidates, iterate_rewrites

__all__ = ["EXACT_RULES", "INEXACT_RULES", "Rule", "has_rewrite_candidates", "iterate_rewrites"]

# The 2-D kernel divides its work among threads by the rows of its output, and this has one.
EXACT_RULES = (Rule("1-D convolution", lift_exactly_to_2d, suits_threads=False),)
INEXACT_RULES = (
    Rule("thin convolution", spread_taps, suits_threads=True),
    Rule("1-D convolution", lift_to_2d, suits_threads=False),
)
"""Those that suit threads come first."""
