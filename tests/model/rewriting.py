"""Applies a rule, and compares the result with the original under plain onnxruntime."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from engine.analysis.shapes import infer_shapes
from engine.model import Model, load_model
from engine.model.rewrites import EXACT_RULES, INEXACT_RULES, iterate_rewrites
from tests.model.support import make_model_runner
from tests.support import make_reference_runner

THIN, LIFT = INEXACT_RULES
(EXACT_LIFT,) = EXACT_RULES
OPSETS = st.sampled_from([11, 13, 21])
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def apply_rule(rule, proto, sample_feed=None):
    shapes = infer_shapes(proto, sample_feed) if sample_feed else {}
    return next(iterate_rewrites(load_model(proto, None), rule, shapes), None)


def list_operators(model):
    return [node.op_type for node in model.proto.graph.node if node.op_type != "Constant"]


def try_run(source, x):
    run = make_model_runner(source) if isinstance(source, Model) else make_reference_runner(source)
    try:
        return run(x if isinstance(x, dict) else {"x": x})["y"]
    except Exception:
        return None


def assert_same(rule, proto, x):
    rewritten = apply_rule(rule, proto)
    assert rewritten is not None
    actual, expected = try_run(rewritten, x), try_run(proto, x)
    assert (actual is None) == (expected is None)
    if expected is not None:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def inject_non_finite(x, data):
    if x.size and (bad := data.draw(st.sampled_from([None, np.nan, np.inf, -np.inf]))):
        x.flat[data.draw(st.integers(0, x.size - 1))] = bad
    return x
