"""Each rule gives plain onnxruntime's answers, its NaNs and its errors."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from engine.model import load_model
from engine.model.rewrites import has_rewrite_candidates, iterate_rewrites
from engine.tensors.compare import is_bit_equal, is_close
from tests.analysis.differential import draw_values
from tests.benchmarks.workloads import MODELS
from tests.execution.convolutions import convolution, noise, residual_block
from tests.graphs.models import tensor
from tests.model.rewriting import (
    EXACT_LIFT,
    LIFT,
    OPSETS,
    THIN,
    apply_rule,
    assert_same,
    inject_non_finite,
    list_operators,
    seeded,
    try_run,
)
from tests.model.support import make_model_runner
from tests.support import DOUBLE, make_reference_runner, parse_model


@seeded
@given(st.data(), st.sampled_from([16, 17, 40]), st.sampled_from([1, 5, 9, 16, 18, 33]), OPSETS)
def test_any_1d_convolution(data, filters, channels, opset):
    def draw_integer(low, high):
        return data.draw(st.integers(low, high))

    proto = convolution(
        filters,
        channels,
        [draw_integer(2, 7)],
        bias=draw_integer(0, 1),
        opset=opset,
        strides=[draw_integer(1, 3)],
        dilations=[draw_integer(1, 3)],
        pads=[draw_integer(0, 8), draw_integer(0, 8)],
    )
    assert_same(
        LIFT,
        proto,
        inject_non_finite(noise(draw_integer(0, 3), channels, draw_integer(1, 30)), data),
    )


@seeded
@given(st.data(), st.integers(1, 8), st.sampled_from([1, 8, 18, 32]), st.integers(1, 2), OPSETS)
def test_any_thin_convolution(data, filters, channels, rank, opset):
    def draw_integers(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(rank)]

    kernel, strides = draw_integers(2, 21), draw_integers(1, 2)
    strides[data.draw(st.integers(0, rank - 1))] = 1
    before = [data.draw(st.integers(0, taps - 1)) for taps in kernel]
    after = [
        k - 1 - pad + more for k, pad, more in zip(kernel, before, draw_integers(0, 1), strict=True)
    ]
    proto = convolution(
        filters,
        channels,
        kernel,
        bias=data.draw(st.booleans()),
        opset=opset,
        strides=strides,
        pads=before + after,
    )
    assert_same(THIN, proto, inject_non_finite(noise(2, channels, *draw_integers(1, 12)), data))


@pytest.mark.parametrize(
    ("rule", "proto", "shape"),
    [
        (THIN, convolution(1, 4, [5, 1], pads=[2, 0, 2, 0]), (1, 4, 0, 3)),
        (THIN, convolution(1, 4, [5], pads=[2, 2]), (1, 4, 0)),
        (LIFT, convolution(16, 4, [5]), (1, 4, 4)),
        (LIFT, convolution(16, 32, [3], declared=False), (1, 28, 9)),
        (LIFT, convolution(16, 32, [3], declared=False), (1, 33, 9)),
        (LIFT, convolution(16, 4, [5], pads=[2, 2]), (1, 4, 0)),
    ],
)
def test_an_input_that_does_not_fit_still_fails(rule, proto, shape):
    assert try_run(proto, noise(*shape)) is None
    assert_same(rule, proto, noise(*shape))


@pytest.mark.parametrize("bad", [0, np.nan, np.inf])
def test_an_activation_is_lifted_with_its_convolution(bad):
    x = noise(2, 32, 9)
    x[1, 3, 4] = bad
    assert_same(LIFT, residual_block(), x)
    assert list_operators(apply_rule(LIFT, residual_block())).count("Squeeze") == 3  # all but c


def test_later_copies_leave_more_and_more_of_the_start():
    copies = list(iterate_rewrites(load_model(residual_block(), None), LIFT, {}))
    assert [sum(len(n.attribute) > 1 for n in c.proto.graph.node) for c in copies] == [2, 1]
    for copy in copies:
        x = noise(1, 32, 9)
        assert is_close(try_run(copy, x), try_run(residual_block(), x), None)


def test_a_convolution_in_a_branch_may_use_outer_weights():
    proto = parse_model("""
        g (float[N, 2, L] x) => (float[N, 16, M] y) <bool yes = {1}> {
            y = If(yes) <then_branch = a () => (float[N, 16, M] z) { z = Conv(x, w) },
                         else_branch = b () => (float[N, 16, M] v) { v = Conv(x, w) }>
        }""")
    proto.graph.initializer.append(numpy_helper.from_array(noise(16, 2, 3), "w"))
    assert_same(LIFT, proto, noise(2, 2, 8))


def test_a_node_that_nothing_reads_still_fails():
    proto = convolution(16, 4, [3])
    proto.graph.initializer.append(numpy_helper.from_array(np.array(8), "index"))
    proto.graph.node.append(helper.make_node("Gather", ["x", "index"], ["unread"], axis=2))
    assert try_run(proto, noise(1, 4, 8)) is None
    assert_same(LIFT, proto, noise(1, 4, 8))


@seeded
@given(st.data(), st.sampled_from([16, 17, 130]), st.sampled_from([1, 9, 40, 64, 129, 300]), OPSETS)
def test_exact_lift_keeps_every_bit_or_fails(data, filters, channels, opset):
    def draw_integer(low, high):
        return data.draw(st.integers(low, high))

    pads = [draw_integer(0, 2), draw_integer(0, 2)]
    kernel, strides = [draw_integer(2, 3)], [draw_integer(1, 2)]
    proto = convolution(filters, channels, kernel, opset=opset, strides=strides, pads=pads)
    proto.graph.node[0].output[0] = "sum"
    proto.graph.node.append(helper.make_node("Relu", ["sum"], ["y"]))
    sample = noise(1, channels, 9)
    rewritten = apply_rule(EXACT_LIFT, proto, {"x": sample})
    assert is_bit_equal(try_run(rewritten, sample), try_run(proto, sample))
    rng = np.random.default_rng(draw_integer(0, 1000))
    for length in 2, 3, 17, 33, 66, 140:
        x = draw_values(rng, np.float32, (2, channels, length))
        actual = try_run(rewritten, x)
        assert actual is None or is_bit_equal(actual, try_run(proto, x))


def test_exact_lift_leaves_convolutions_whose_sums_it_would_change():
    def is_rewritten(channels=4, length=9, consumer=("Relu",), **options):
        proto = convolution(16, channels, [3], **options)
        proto.graph.node[0].output[0] = "sum"
        proto.graph.node.append(helper.make_node(consumer[0], ["sum", *consumer[1:]], ["y"]))
        return apply_rule(EXACT_LIFT, proto, {"x": noise(1, channels, length)}) is not None

    assert is_rewritten()
    assert not is_rewritten(length=3)
    assert not is_rewritten(channels=400)
    assert not is_rewritten(channels=100, length=40)
    assert not is_rewritten(consumer=("Add", "sum"))
    assert not is_rewritten(bias=False, pads=[1, 1])


def fed_weights(proto):
    weights = proto.graph.initializer[0]
    proto.graph.input.append(tensor(weights.name, np.float32, list(weights.dims)))
    return proto


def with_weights(proto, value):
    weights = proto.graph.initializer[0]
    weights.raw_data = np.full(weights.dims, value, np.float32).tobytes()
    return proto


def of_another_domain(proto):
    proto.graph.node[0].domain = "mine"
    proto.opset_import.append(helper.make_opsetid("mine", 1))
    return proto


@pytest.mark.parametrize(
    ("rule", "proto"),
    [
        (THIN, convolution(1, 18, [3, 3], pads=[1] * 4, declared=False)),
        (LIFT, convolution(16, 4, [3], auto_pad="SAME_UPPER")),
        (LIFT, convolution(16, 4, [3], opset=10)),
        (LIFT, convolution(16, 4, [3, 3])),
        (LIFT, fed_weights(convolution(16, 4, [3]))),
        (LIFT, of_another_domain(convolution(16, 4, [3]))),
        (THIN, convolution(9, 4, [3], pads=[1, 1])),
        (THIN, convolution(2, 4, [3])),
        (THIN, convolution(2, 4, [3], pads=[2, 2], dilations=[2])),
        (THIN, convolution(2, 4, [3], pads=[1, 1], group=2, declared=False)),
        (THIN, fed_weights(convolution(2, 4, [3], pads=[1, 1]))),
        (LIFT, with_weights(convolution(16, 4, [3], pads=[1, 1]), np.inf)),
        (THIN, with_weights(convolution(2, 4, [3], pads=[1, 1]), np.inf)),
        (THIN, with_weights(convolution(8, 4, [3], pads=[1, 1]), 1e-45)),
    ],
)
def test_rule_skips_nodes_outside_its_preconditions(rule, proto):
    assert apply_rule(rule, proto) is None


@pytest.mark.parametrize(
    ("name", "rule", "tolerance"),
    [
        ("basic_pitch", THIN, 1e-5),
        ("piper", LIFT, 5e-5),
    ],
)
def test_published_models(name, rule, tolerance):
    workload = MODELS[name].load()
    plain = make_reference_runner(workload.model)
    rewritten = make_model_runner(apply_rule(rule, onnx.load(workload.model)))
    for job in workload.jobs[:3]:
        actual = rewritten(job)
        for output, expected in plain(job).items():
            np.testing.assert_allclose(
                actual[output], expected, rtol=0, atol=tolerance, strict=True
            )


def test_only_a_graph_with_a_convolution_has_candidates():
    assert has_rewrite_candidates(load_model(convolution(16, 4, [3]), None))
    assert not has_rewrite_candidates(load_model(DOUBLE, None))
