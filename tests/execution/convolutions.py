"""Graphs that the rules apply to."""

import numpy as np
from onnx import helper, numpy_helper

from tests.graphs.models import of_nodes, tensor


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def create_model(nodes, x, initializers, opset=21):
    """``nodes`` are ``(operator, inputs, output, attributes)``, and lead from ``x`` to ``y``."""
    proto = of_nodes(
        [
            helper.make_node(op, inputs, [output], **attributes)
            for op, inputs, output, attributes in nodes
        ],
        [x],
        [tensor("y", np.float32, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in initializers.items()],
    )
    proto.opset_import[0].version = opset
    return proto


def convolution(filters, channels, kernel, *, bias=True, opset=21, declared=True, **attributes):
    initializers = {"w": noise(filters, channels, *kernel)} | (
        {"b": noise(filters)} if bias else {}
    )
    x = tensor("x", np.float32, ["N", channels if declared else None, *[None] * len(kernel)])
    return create_model([("Conv", ["x", *initializers], "y", attributes)], x, initializers, opset)


def residual_block(last=("Identity", ["sum"], "y", {})):
    """Over ``x`` [N, 32, L]. The first convolution's output is also read where it is not lifted."""
    nodes = [
        ("Conv", ["x", "w"], "a", {"pads": [1, 1]}),
        ("LeakyRelu", ["a"], "b", {"alpha": 0.3}),
        ("Conv", ["b", "w"], "c", {"pads": [1, 1]}),
        ("Relu", ["c"], "d", {}),
        ("Add", ["a", "d"], "sum", {}),
        last,
    ]
    return create_model(
        nodes, tensor("x", np.float32, ["N", 32, "L"]), {"w": noise(32, 32, 3) / 10}
    )
