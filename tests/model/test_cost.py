"""Graphs whose inputs' values, and not only their shapes, decide how long a run takes."""

import pytest

from engine.model import load_model
from tests import zoo
from tests.support import COUNT, parse_model

BRANCH = "If(c) <then_branch = a () => (int64[1] t) {{ t = {} }}, else_branch = b () => (int64[1] e) {{ e = Shape(x) }}>"  # noqa: E501
GROW = '<domain: "local", opset_import: ["": 21]> Grow (v, size) => (w) { w = Expand(v, size) }'


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Expand(x, n)", False),
        ("m = Add(n, n)  y = Tile(x, m)", False),
        ("s = Shape(n)  y = Expand(x, s)", True),
        ("y = Slice(x, n, n)", True),
        (f"s = {BRANCH.format('Abs(n)')}  y = ConstantOfShape(s)", False),
        (f"s = {BRANCH.format('Shape(n)')}  y = ConstantOfShape(s)", True),
        ("y = local.Grow(x, n)", False),
        ("s = Shape(n)  y = local.Grow(x, s)", True),
    ],
)
def test_only_a_value_that_sets_a_size_counts(body, expected):
    text = f"g (float[1] x, int64[1] n, bool c) => (float[N] y) {{ {body} }} {GROW}"
    assert load_model(parse_model(text, '"": 21, "local": 1'), None).has_bounded_outputs == expected


def test_published_models_have_bounded_outputs_and_a_loop_does_not():
    assert all(
        load_model(path(), None).has_bounded_outputs
        for path in (zoo.minilm, zoo.silero, zoo.magika)
    )
    assert not load_model(COUNT, None).has_bounded_outputs


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Slice(x, n, n)", False),
        ("s = Shape(n)  y = Slice(x, s, s)", True),
        (f"s = {BRANCH.format('Shape(n)')}  y = ConstantOfShape(s)", False),
        ("i = NonZero(x)  y = GatherND(x, i)", False),
    ],
)
def test_value_that_skips_work_makes_cost_data_dependent(body, expected):
    proto = parse_model(f"g (float[1] x, int64[1] n, bool c) => (float[N] y) {{ {body} }}")
    assert load_model(proto, None).has_bounded_outputs
    assert load_model(proto, None).has_shape_determined_cost == expected
