"""Models and assertions that the tests of this package share."""

import time

import numpy as np
from onnx import helper, numpy_helper

from engine.model import compile_model, load_model
from engine.options import BUILT_IN_OPTIONS
from engine.tensors.compare import is_bit_equal
from tests.graphs.models import layers, of_nodes, tensor
from tests.support import make_reference_runner

LARGE = layers(800, 2)
FEED = {"x": np.random.default_rng(0).random((3, 800), np.float32)}


def compile_source(source, cache=None, **options):
    return compile_model(load_model(source, None, cache), {**BUILT_IN_OPTIONS, **options}, cache)


def run_session(session, feed):
    names = session.outputs.names
    return dict(zip(names, session.run(names, feed, None), strict=True))


def make_model_runner(model):
    session = compile_model(model, BUILT_IN_OPTIONS).create_session(1)
    return lambda feed: run_session(session, feed)


def assert_exact(compiled, source, feed=FEED):
    actual, expected = (
        run_session(compiled.create_session(1), feed),
        make_reference_runner(source)(feed),
    )
    assert list(actual) == list(expected)
    assert is_bit_equal(list(actual.values()), list(expected.values()))


def wait_for_timestamp_tick(path):
    """The cache trusts a fingerprint only once a further write would change it."""
    time.sleep(0.03 if path.stat().st_ctime_ns % 10**9 else 2.1)


def make_nested_model(width=800):
    """Weights in a ``Constant``, and in a branch's ``Constant``, initializer and outer scope."""
    rng = np.random.default_rng(0)
    a, b, c = (numpy_helper.from_array(rng.random((width, width), np.float32), n) for n in "abc")
    then_nodes = [
        helper.make_node("Constant", [], ["b"], value=b),
        helper.make_node("MatMul", ["h", "b"], ["t"]),
    ]
    else_nodes = [
        helper.make_node("MatMul", ["h", "c"], ["g"]),
        helper.make_node("MatMul", ["g", "a"], ["e"]),
    ]
    branches = {
        "then_branch": helper.make_graph(then_nodes, "then", [], [tensor("t", "f", None)]),
        "else_branch": helper.make_graph(else_nodes, "else", [], [tensor("e", "f", None)], [c]),
    }
    nodes = [
        helper.make_node("Constant", [], ["a"], value=a),
        helper.make_node("MatMul", ["x", "a"], ["h"]),
        helper.make_node("If", ["flag"], ["y"], **branches),
    ]
    inputs = [tensor("x", "f", ["N", width]), tensor("flag", bool, [])]
    return of_nodes(nodes, inputs, [tensor("y", "f", ["N", width])])


def make_forest(tree_count):
    """Trees of one split each, whose attributes take about 110 bytes per tree."""
    trees, zeros = np.arange(tree_count), [0] * tree_count
    node = helper.make_node(
        "TreeEnsembleRegressor",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=trees.repeat(3).tolist(),
        nodes_nodeids=[0, 1, 2] * tree_count,
        nodes_featureids=zeros * 3,
        nodes_modes=[b"BRANCH_LEQ", b"LEAF", b"LEAF"] * tree_count,
        nodes_values=np.linspace(0, 1, 3 * tree_count).tolist(),
        nodes_truenodeids=[1, 0, 0] * tree_count,
        nodes_falsenodeids=[2, 0, 0] * tree_count,
        target_treeids=trees.repeat(2).tolist(),
        target_nodeids=[1, 2] * tree_count,
        target_ids=zeros * 2,
        target_weights=[1.0, -1.0] * tree_count,
    )
    proto = of_nodes([node], [tensor("x", "f", ["N", 800])], [tensor("y", "f", ["N", 1])])
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return proto
