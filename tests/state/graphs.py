"""Small stateful graphs, and helpers that add and run them."""

import gc

import numpy as np

from engine import Variable
from engine.runtime.ort_session import OrtSession
from tests.support import RUNNING_SUM, f32, parse_model

SCALE = parse_model("scale (float[N, 1] x, float[1] w) => (float[N, 1] y) { y = Mul(x, w) }")
APPEND = parse_model("""
    append (float[N] x, float[M] seen) => (float[K] y, float[K] longer) {
        longer = Concat<axis = 0>(seen, x)
        y = Identity(longer)
    }""")
PAIR = parse_model("""
    pair (int64[1] index, float[1] a, float[1] b) => (float[1] y, float[1] a2, float[1] b2)
        <float[3] table = {1, 2, 3}, float[1] one = {1}, float[1] zero = {0}> {
        a2 = Add(a, one)
        picked = Gather(table, index)
        b2 = Add(b, picked)
        y = Identity(b2)
    }""")
"""Counts its runs in ``a`` and sums ``index + 1`` in ``b``. An index over 2 fails."""


def add_sum(session, name="sum", **options):
    variables = {"total": Variable("next", f32(0))}
    session.add_graph(name, RUNNING_SUM, variables=variables, **options)


def add_append(session, **options):
    session.add_graph("append", APPEND, variables={"seen": Variable("longer", f32())}, **options)


def add_pair(session):
    session.add_graph(
        "pair",
        PAIR,
        variables={"a": Variable("a2", f32(0)), "b": Variable("b2", f32(0))},
        ops={
            "reset": {"a": "zero", "b": "zero"},
            "count": {"a": "a2"},
            "pick": {"b": "picked"},
            "swap": {"a": "b", "b": "a"},
        },
    )


def count_ort_sessions():
    """The onnxruntime sessions in the process, including those that only a cycle retains."""
    return sum(type(each) is OrtSession for each in gc.get_objects())


def submit_sum(scope, value, **options):
    return scope.run_graph_async("sum", {"x": f32(value)}, **options)


def submit_pair(scope, index, **options):
    return scope.run_graph_async("pair", {"index": [index]}, **options)


def get_y(job):
    return job.result()["y"].item()


def read_variables(scope):
    return {
        name: np.squeeze(scope.get_variable(name)).tolist() for name in scope.get_all_variables()
    }
