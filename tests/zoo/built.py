"""Models that are built locally from fixed seeds. Each has one float32 input, "x"."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.zoo.cache import get_cached_file

FEATURE_COUNT = 32


def tiny_mlp() -> Path:
    """x [batch, 32] -> y [batch, 10], in about 10 µs: less than a dispatch to another thread."""
    return get_cached_file("tiny_mlp.onnx", lambda path: _save_mlp(path, [64, 64]), recipe=__file__)


def wide_mlp() -> Path:
    """x [batch, 32] -> y [batch, 10], through three hidden layers of 1,024."""
    return get_cached_file(
        "wide_mlp.onnx", lambda path: _save_mlp(path, [1024] * 3), recipe=__file__
    )


def channel_means() -> Path:
    """x [batch, 3, height, width] -> y [batch, 3]: one cheap pass over an input of any size."""

    def write_file(path: Path) -> None:
        nodes = [
            helper.make_node("GlobalAveragePool", ["x"], ["pooled"]),
            helper.make_node("Flatten", ["pooled"], ["y"]),
        ]
        _save_model(path, nodes, [], x_shape=["batch", 3, "height", "width"], y_shape=["batch", 3])

    return get_cached_file("channel_means.onnx", write_file, recipe=__file__)


def build_dense_cnn(batch_size: int | str) -> Path:
    """x [batch_size, 3, 32, 32] -> y [batch_size, 10]: two convolutions, then 32 MB of `Gemm`."""

    def write_file(path: Path) -> None:
        rng = np.random.default_rng(0)
        shapes = {"k0": (16, 3, 3, 3), "k1": (64, 16, 3, 3), "w0": (2048, 4096), "w1": (10, 2048)}
        arrays = {
            name: rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(np.float32)
            for name, shape in shapes.items()
        }
        # Exporters write a fixed batch size into the target of the Reshape.
        arrays["target"] = np.array([batch_size if isinstance(batch_size, int) else -1, 4096])
        convolution = {"strides": [2, 2], "pads": [1] * 4}
        nodes = [
            helper.make_node("Conv", ["x", "k0"], ["conv0"], **convolution),
            helper.make_node("Relu", ["conv0"], ["features0"]),
            helper.make_node("Conv", ["features0", "k1"], ["conv1"], **convolution),
            helper.make_node("Relu", ["conv1"], ["features1"]),
            helper.make_node("Reshape", ["features1", "target"], ["flat"]),
            helper.make_node("Gemm", ["flat", "w0"], ["linear"], transB=1),
            helper.make_node("Relu", ["linear"], ["hidden"]),
            helper.make_node("Gemm", ["hidden", "w1"], ["y"], transB=1),
        ]
        weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
        _save_model(path, nodes, weights, x_shape=[batch_size, 3, 32, 32], y_shape=[batch_size, 10])

    return get_cached_file(f"dense_cnn_{batch_size}.onnx", write_file, recipe=__file__)


def forest(zipmap: bool = True) -> Path:
    """A scikit-learn random forest of 100 trees over x [batch, 32], with three classes.

    The outputs are "output_label" and "output_probability" (a list of dicts), as skl2onnx writes
    them by default; with `zipmap=False`, "label" and "probabilities" (an array).
    """

    def write_file(path: Path) -> None:
        from skl2onnx import convert_sklearn
        from skl2onnx.common.data_types import FloatTensorType
        from sklearn.datasets import make_classification
        from sklearn.ensemble import RandomForestClassifier

        rows, labels = make_classification(
            1000, FEATURE_COUNT, n_informative=12, n_classes=3, random_state=0
        )
        classifier = RandomForestClassifier(100, max_depth=8, random_state=0).fit(rows, labels)
        model = convert_sklearn(
            classifier,
            initial_types=[("x", FloatTensorType([None, FEATURE_COUNT]))],
            options={"zipmap": zipmap},
            target_opset={"": 21, "ai.onnx.ml": 3},
        )
        onnx.save(model, path)

    return get_cached_file(
        "forest.onnx" if zipmap else "forest_arrays.onnx", write_file, recipe=__file__
    )


def _save_mlp(path: Path, hidden_sizes: list[int]) -> None:
    rng = np.random.default_rng(0)
    nodes, weights, input_name = [], [], "x"
    for layer, (fan_in, fan_out) in enumerate(pairwise([FEATURE_COUNT, *hidden_sizes, 10])):
        for name, shape in (f"w{layer}", (fan_in, fan_out)), (f"b{layer}", fan_out):
            array = rng.normal(0, (2 / fan_in) ** 0.5, shape).astype(np.float32)
            weights.append(numpy_helper.from_array(array, name))
        linear = "y" if layer == len(hidden_sizes) else f"linear{layer}"
        nodes.append(helper.make_node("Gemm", [input_name, f"w{layer}", f"b{layer}"], [linear]))
        if linear != "y":
            input_name = f"hidden{layer}"
            nodes.append(helper.make_node("Relu", [linear], [input_name]))
    _save_model(path, nodes, weights, x_shape=["batch", FEATURE_COUNT], y_shape=["batch", 10])


def _save_model(path: Path, nodes: list, weights: list, *, x_shape: list, y_shape: list) -> None:
    graph = helper.make_graph(
        nodes,
        path.stem,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x_shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, y_shape)],
        weights,
    )
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
