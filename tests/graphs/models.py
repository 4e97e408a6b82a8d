"""Models and measurements that several of these tests use."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import parse_model, run_python

requires_two_cores = pytest.mark.skipif(os.process_cpu_count() < 2, reason="needs two cores")


def plus(amount):
    return parse_model(
        f"plus (float[N] x) => (float[N] y) <float k = {{{amount}}}> {{ y = Add(x, k) }}"
    )


def of_nodes(nodes, inputs, outputs, initializers=()):
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def tensor(name, dtype, shape):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, code, shape)


def identity(dtype, shape=None):
    node = helper.make_node("Identity", ["x"], ["y"])
    return of_nodes([node], [tensor("x", dtype, shape)], [tensor("y", dtype, shape)])


def layers(width, depth=1, seed=0):
    """``x`` [N, width] through ``depth`` matrices ``w0``, ``w1``, ... to ``h1``, ..., ``y``."""
    rng = np.random.default_rng(seed)
    names = ["x", *(f"h{i}" for i in range(1, depth)), "y"]
    nodes = [helper.make_node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(depth)]
    weights = [
        numpy_helper.from_array(rng.random((width, width), np.float32) / width, f"w{i}")
        for i in range(depth)
    ]
    x, y = (tensor(name, np.float32, ["N", width]) for name in "xy")
    return of_nodes(nodes, [x], [y], weights)


def save_external(proto, path, **options):
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    options = {"location": "weights.bin", "size_threshold": 0, **options}
    onnx.save(copy, path, save_as_external_data=True, **options)
    return path


def run_in_subprocess(function, *arguments, **options):
    """Call a test module's function in a fresh interpreter, which must exit 0 with no output."""
    name = function.__name__
    source = f"import sys, engine; from {function.__module__} import {name}; {name}(*sys.argv[1:])"
    process = run_python(source, *arguments, timeout=100, **options)
    assert (process.returncode, process.stderr, process.stdout) == (0, "", ""), (
        process.stderr + process.stdout
    )
