"""Random graphs that mix safe and unsafe operators, and a search for false positives among them.

A graph grows node by node while onnxruntime runs it at one small row count. Each size that it needs
is written as a constant or read from any axis that is as long, so the row count is mistaken for
other lengths all the time.

    python -m tests.analysis.rows.generator FIRST_SEED LAST_SEED
"""

import math
import random
import sys
from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from engine.analysis.rows import Refusal, RowProof
from tests.analysis.rows import reference

END = 2**63 - 1


class GraphGenerator:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.choose = self.random.choice
        self.opset = self.choose([11, 13, 18, 21])
        self.row_count = self.choose([1, 2, 2, 3, 4])
        self.dynamic_size = self.choose([1, 2, 3, 4])
        self.nodes, self.inputs, self.feed = [], [], {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name in "xy"[: self.choose([1, 1, 2])]:
            dims = [
                self.choose([1, 2, 3, 4, 6, "time"]) for _ in range(self.choose([0, 1, 1, 2, 2, 3]))
            ]
            dims.insert(self.choose([0, 0, self.random.randint(0, len(dims))]), "batch")
            self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, dims))
            lengths = {"batch": self.row_count, "time": self.dynamic_size}
            self.shapes[name] = tuple(lengths.get(dim, dim) for dim in dims)
            self.feed[name] = np.ones(self.shapes[name], np.float32)

    def generate_model(self, transforms=None, max_transform_count=6) -> onnx.ModelProto:
        last, remaining_count = "x", self.random.randint(1, max_transform_count)
        for _ in range(30):
            node_count = len(self.nodes)
            source = self.choose([last, last, last, self.choose(list(self.shapes))])
            try:
                name = self.choose(transforms or TRANSFORMS)(self, source, self.shapes[source])
                (result,) = reference.create_session(self.make_model(name), optimize=False).run(
                    None, self.feed
                )
            except Exception:  # The transform is invalid for this tensor.
                result = None
            if result is None or not 0 < result.size <= 2000 or result.ndim > 5:
                del self.nodes[node_count:]
                continue
            last, self.shapes[name] = name, result.shape
            if (remaining_count := remaining_count - 1) == 0:
                break
        return self.make_model(last)

    def make_model(self, output: str) -> onnx.ModelProto:
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
        # onnxruntime runs nodes that feed no output, and they could fail.
        needed, live = {output}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                live.insert(0, node)
                needed.update(node.input, *(n.input for a in node.attribute for n in a.g.node))
        graph = helper.make_graph(live, "random", self.inputs, [result])
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def add_node(self, op: str, *inputs: str, outputs: int = 1, **attributes) -> str:
        names = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return self.choose(names)

    def add_constant(self, value, dtype=np.int64) -> str:
        return self.add_node("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def add_node_with_axes(
        self, op: str, x: str, axes: list[int] | None, since: int = 13, **more
    ) -> str:
        if axes is None:
            return self.add_node(op, x, **more)
        if self.opset >= since:
            return self.add_node(op, x, self.add_constant(axes), **more)
        return self.add_node(op, x, axes=axes, **more)

    def add_cast(self, x: str, to: int = TensorProto.FLOAT) -> str:
        return self.add_node("Cast", x, to=to)

    def choose_axis(self, shape) -> int:
        return self.random.randrange(-len(shape), len(shape))

    def add_weights(self, shape) -> str:
        values = [self.random.randint(-3, 3) for _ in range(math.prod(shape))]
        return self.add_constant(np.reshape(values, shape), np.float32)

    def add_size(self, n: int) -> str:
        """A vector of one element, which is `n` at the row count that the graph is built at."""
        positions = [(t, i) for t, s in self.shapes.items() for i, dim in enumerate(s) if dim == n]
        sample = self.random.random()
        if positions and sample < 0.65:
            tensor, axis = self.choose(positions)
            return self.add_node(
                "Gather", self.add_node("Shape", tensor), self.add_constant([axis])
            )
        if sample > 0.7 and (factors := [f for f in range(2, n) if n % f == 0]):
            factor = self.choose(factors)
            return self.add_node("Mul", self.add_size(factor), self.add_size(n // factor))
        if sample > 0.9 and n >= 0:
            op, a, generator = self.choose(
                [
                    ("Sub", n + 1, 1),
                    ("Div", 2 * n, 2),
                    ("Div", 2 * n + 1, 2),
                    ("Min", n, n + 1),
                    ("Max", n, 1),
                    ("Mod", n, n + 2),
                    ("Add", n - 1, 1),
                ]
            )
            return self.add_node(op, self.add_size(a), self.add_size(generator))
        return self.add_constant([n])

    def add_sizes(self, shape) -> str:
        return self.add_node("Concat", *map(self.add_size, shape), axis=0)

    def add_scalar(self, n: int) -> str:
        return self.add_node_with_axes("Squeeze", self.add_size(n), [0])

    def add_range(self, n: int, axis: int = 0, rank: int = 1) -> str:
        numbers = self.add_node(
            "Range", self.add_constant(0), self.add_scalar(n), self.add_constant(1)
        )
        others = [i for i in range(rank) if i != axis]
        return self.add_node_with_axes("Unsqueeze", numbers, others) if others else numbers

    def add_tensor_of_shape(self, shape) -> str:
        """Another tensor of this shape: an earlier one, weights, or weights that are broadcast."""
        earlier = [name for name, other in self.shapes.items() if other == tuple(shape)]
        sample = self.random.random()
        if earlier and sample < 0.5:
            return self.choose(earlier)
        if shape and sample > 0.75:
            seed = self.add_weights([self.choose([1, 1, dim]) for dim in shape])
            return self.add_node("Expand", seed, self.add_sizes(shape))
        return self.add_weights(shape)

    def add_indices(self, x: str) -> str:
        return self.add_cast(self.add_node("Greater", x, self.add_weights([])), TensorProto.INT64)


TRANSFORMS = []


def register_transform(function):
    TRANSFORMS.append(function)
    return function


@register_transform
def apply_unary(generator, x, shape):
    return generator.add_node(generator.choose(["Abs", "Neg", "Identity", "Relu", "Dropout"]), x)


@register_transform
@register_transform
def apply_binary(generator, x, shape):
    tail = [
        generator.choose([dim, dim, 1]) for dim in shape[generator.random.randint(0, len(shape)) :]
    ]
    other = (
        generator.choose(list(generator.shapes))
        if generator.random.random() < 0.5
        else generator.add_tensor_of_shape(tail)
    )
    return generator.add_node(
        generator.choose(["Add", "Sub", "Mul"]), *generator.random.sample([x, other], 2)
    )


@register_transform
@register_transform
@register_transform
def apply_reshape(generator, x, shape):
    target, cut = list(shape), generator.random.randrange(len(shape))
    for _ in range(generator.choose([1, 1, 2])):
        cut = generator.random.randrange(len(target))
        factor = generator.choose([f for f in range(1, target[cut] + 1) if target[cut] % f == 0])
        target = generator.choose(
            [
                [*target[:cut], math.prod(target[cut : cut + 2]), *target[cut + 2 :]],
                [*target[:cut], factor, target[cut] // factor, *target[cut + 1 :]],
                generator.random.sample(target, len(target)),
                list(
                    generator.choose(
                        [s for s in generator.shapes.values() if math.prod(s) == math.prod(shape)]
                    )
                ),
            ]
        )
    if generator.random.random() < 0.6:
        target[generator.random.randrange(len(target))] = generator.choose([-1, -1, 0])
    return generator.add_node("Reshape", x, generator.add_sizes(target))


@register_transform
def apply_flatten(generator, x, shape):
    return generator.add_node("Flatten", x, axis=generator.random.randint(-len(shape), len(shape)))


@register_transform
@register_transform
def apply_transpose(generator, x, shape):
    return generator.add_node(
        "Transpose", x, perm=generator.random.sample(range(len(shape)), len(shape))
    )


@register_transform
def apply_squeeze(generator, x, shape):
    return generator.add_node_with_axes(
        "Squeeze", x, generator.choose([None, [generator.choose_axis(shape)], [shape.index(1)]])
    )


@register_transform
def apply_unsqueeze(generator, x, shape):
    return generator.add_node_with_axes("Unsqueeze", x, [generator.choose_axis([*shape, 1])])


@register_transform
def apply_reduce(generator, x, shape):
    op, since = generator.choose([("ReduceSum", 13), ("ReduceMax", 18), ("ReduceL1", 18)])
    axes = generator.choose(
        [None, [generator.choose_axis(shape)], [generator.choose_axis(shape)], [-1]]
    )
    return generator.add_node_with_axes(op, x, axes, since, keepdims=generator.choose([0, 1]))


@register_transform
def apply_along_axis(generator, x, shape):
    axis = generator.choose_axis(shape)
    match generator.choose(["Hardmax", "ArgMax", "CumSum", "TopK", "Split"]):
        case "Hardmax":
            return generator.add_node("Hardmax", x, **generator.choose([{}, {"axis": axis}]))
        case "ArgMax":
            return generator.add_cast(
                generator.add_node("ArgMax", x, axis=axis, keepdims=generator.choose([0, 1]))
            )
        case "CumSum":
            return generator.add_node("CumSum", x, generator.add_constant(axis))
        case "TopK":
            return generator.add_cast(
                generator.add_node(
                    "TopK",
                    x,
                    generator.add_size(generator.choose([1, shape[axis]])),
                    axis=axis,
                    outputs=2,
                )
            )
    return generator.add_node(
        "Split", x, axis=axis, outputs=2, **({"num_outputs": 2} if generator.opset >= 18 else {})
    )


@register_transform
def apply_slice(generator, x, shape):
    axis = generator.choose_axis(shape)
    start, end = (
        generator.choose([0, 0, 0, 1, -1, -9]),
        generator.choose([END, END, shape[axis], 1, 2, 9, -1, -END]),
    )
    bounds = (
        generator.add_size(start),
        generator.add_size(end) if 0 < end < 9 else generator.add_constant([end]),
    )
    return generator.add_node(
        "Slice",
        x,
        *bounds,
        generator.add_constant([axis]),
        generator.add_constant([generator.choose([1, 1, 1, 2, -1])]),
    )


@register_transform
def apply_concat(generator, x, shape):
    return generator.add_node(
        "Concat", x, generator.add_tensor_of_shape(shape), axis=generator.choose_axis(shape)
    )


@register_transform
def apply_broadcast(generator, x, shape):
    if generator.choose([True, False]):
        return generator.add_node(
            "Tile",
            x,
            generator.add_sizes([generator.choose([1, 1, 2, generator.row_count]) for _ in shape]),
        )
    target = [
        generator.choose([2, generator.row_count]) if dim == 1 else generator.choose([1, dim])
        for dim in shape
    ]
    return generator.add_node(
        "Expand", x, generator.add_sizes(generator.choose([[], [], [generator.row_count]]) + target)
    )


@register_transform
def apply_pad(generator, x, shape):
    pads = [generator.choose([0, 0, 0, 0, 1, -1]) for _ in range(2 * len(shape))]
    return generator.add_node("Pad", x, generator.add_sizes(pads))


@register_transform
def apply_gather(generator, x, shape):
    axis = generator.choose_axis(shape)
    match generator.random.randrange(5):
        case 0:
            return generator.add_node(
                "Gather",
                x,
                generator.add_constant(generator.choose([0, -1, [0], [[1, 0]]])),
                axis=axis,
            )
        case 1:
            return generator.add_node("Gather", x, generator.add_range(shape[axis]), axis=axis)
        case 2:
            return generator.add_node(
                "Gather",
                generator.choose([generator.add_weights([2, 3]), *generator.shapes]),
                generator.add_indices(x),
            )
        case 3:
            return generator.add_node(
                "GatherElements",
                x,
                generator.add_indices(generator.add_tensor_of_shape(shape)),
                axis=axis,
            )
    index = generator.add_node_with_axes(
        "Unsqueeze",
        generator.add_indices(generator.add_tensor_of_shape(shape[: generator.choose([1, 2])])),
        [-1],
    )
    return generator.add_node("GatherND", x, index, **generator.choose([{}, {"batch_dims": 1}]))


@register_transform
def apply_gather_by_position(generator, x, shape):
    first, second = shape[:2]
    rows, columns = (
        generator.add_range(first, 0, 2),
        generator.add_range(generator.choose([second, second, second + 1, 1]), 1, 2),
    )
    if generator.choose([True, False]):
        index = generator.add_node(
            "Add",
            generator.add_node(
                "Mul", rows, generator.add_size(generator.choose([second, second, 1]))
            ),
            columns,
        )
        index = generator.add_node(
            "Add", index, generator.add_constant(generator.choose([0, 0, 0, -1, 1]))
        )
        return generator.add_node("Gather", generator.add_node("Flatten", x, axis=2), index)
    full = generator.add_node("Shape", generator.add_node("Add", rows, columns))
    parts = [
        generator.add_node_with_axes("Unsqueeze", generator.add_node("Expand", i, full), [-1])
        for i in (rows, columns)
    ]
    index = generator.add_node("Concat", *parts[:: generator.choose([1, 1, -1])], axis=-1)
    selected = generator.add_node("GatherND", x, index)
    return generator.choose(
        [
            selected,
            generator.add_node("ScatterND", generator.add_tensor_of_shape(shape), index, selected),
        ]
    )


@register_transform
def apply_scatter(generator, x, shape):
    if generator.choose([True, False]):
        return generator.add_node(
            "ScatterND",
            x,
            generator.add_constant([[0]]),
            generator.add_tensor_of_shape([1, *shape[1:]]),
        )
    return generator.add_node(
        "ScatterElements",
        x,
        generator.add_indices(generator.add_tensor_of_shape(shape)),
        generator.add_tensor_of_shape(shape),
        axis=generator.choose_axis(shape),
    )


@register_transform
def apply_transposed_product(generator, x, shape):
    """The optimizer fuses these two nodes."""
    order = generator.random.sample(range(len(shape)), len(shape))
    is_transposed, extra = (
        generator.add_node("Transpose", x, perm=order),
        generator.choose([[], [2]]),
    )
    if generator.choose([True, False]):
        return generator.add_node(
            "MatMul", is_transposed, generator.add_weights([shape[order[-1]], *extra])
        )
    return generator.add_node(
        "MatMul", generator.add_weights([*extra, shape[order[-2]]]), is_transposed
    )


@register_transform
def apply_product(generator, x, shape):
    other = generator.choose(list(generator.shapes))
    match generator.random.randrange(5):
        case 0:
            return generator.add_node(
                "MatMul",
                x,
                generator.add_tensor_of_shape(
                    [shape[-1], *generator.choose([[], [2], [generator.row_count]])]
                ),
            )
        case 1:
            return generator.add_node("MatMul", *generator.random.sample([x, other], 2))
        case 2:
            return generator.add_node("MatMul", generator.add_tensor_of_shape([2, shape[-2]]), x)
        case 3:
            flip = generator.choose([0, 1])
            bias = generator.add_tensor_of_shape(
                generator.choose([[2], [shape[flip], 1], [shape[flip], 2]])
            )
            return generator.add_node(
                "Gemm", x, generator.add_tensor_of_shape([shape[1 - flip], 2]), bias, transA=flip
            )
    left, right = (
        "".join(generator.random.sample("abcde", len(s))) for s in (shape, generator.shapes[other])
    )
    right = generator.choose([right, left])
    result = "".join(
        letter for letter in sorted(set(left + right)) if generator.random.random() < 0.8
    )
    return generator.add_node(
        "Einsum", x, other, equation=f"{left},{right}" + generator.choose(["", f"->{result}"])
    )


@register_transform
def apply_spatial(generator, x, shape):
    if len(shape) < 3:
        raise ValueError("onnxruntime can crash on a convolution with no spatial axis")
    kernel = [generator.choose([1, 2]) for _ in shape[2:]]
    window = {"strides": [generator.choose([1, 2]) for _ in kernel], "kernel_shape": kernel}
    window |= generator.choose(
        [{}, {"auto_pad": "SAME_UPPER"}, {"pads": [k - 1 for k in kernel] * 2}]
    )
    match generator.random.randrange(4):
        case 0:
            return generator.add_node(
                "Conv", x, generator.add_tensor_of_shape([2, shape[1], *kernel]), **window
            )
        case 1:
            return generator.add_node(
                "ConvTranspose", x, generator.add_tensor_of_shape([shape[1], 2, *kernel]), **window
            )
        case 2:
            return generator.add_node("GlobalMaxPool", x)
    return generator.add_cast(
        generator.add_node(
            "MaxPool",
            x,
            outputs=generator.choose([1, 2]),
            ceil_mode=generator.choose([0, 1]),
            **window,
        )
    )


@register_transform
def apply_resize(generator, x, shape):
    scales = [generator.choose([1, 1, 2]) for _ in shape]
    nothing = generator.add_constant([], np.float32)
    operands = [generator.add_constant(scales, np.float32)]
    if generator.choose([True, False]):
        operands = [
            nothing,
            generator.add_sizes([dim * s for dim, s in zip(shape, scales, strict=True)]),
        ]
    return generator.add_node(
        "Resize", x, nothing, *operands, mode=generator.choose(["nearest", "linear"])
    )


@register_transform
def apply_row_dependency(generator, x, shape):
    axis = generator.random.randrange(len(shape))
    match generator.random.randrange(4):
        case 0:
            return generator.add_node("Mul", x, generator.add_cast(generator.add_size(shape[axis])))
        case 1:
            return generator.add_node(
                "Add", x, generator.add_cast(generator.add_range(shape[axis], axis, len(shape)))
            )
        case 2:
            return generator.add_node("Trilu", x)
    return generator.add_node(
        "Add", x, generator.add_node("ConstantOfShape", generator.add_sizes(shape))
    )


@register_transform
def apply_branch(generator, x, shape):
    if generator.random.random() < 0.8:
        limit = generator.add_constant([generator.choose([0, 1, 2, 5, 20])])
        condition = generator.add_node(
            generator.choose(["Greater", "Equal"]),
            generator.add_size(generator.choose(shape)),
            limit,
        )
    else:
        condition = generator.add_node(
            "Greater", generator.add_node("ReduceMax", x, keepdims=0), generator.add_weights([])
        )
    make_branches = {}
    for key in ("then_branch", "else_branch"):
        name = f"{key}{len(generator.nodes)}"
        node = helper.make_node(
            generator.choose(["Neg", "Abs", "Transpose", "Hardmax"]), [x], [name]
        )
        result = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        make_branches[key] = helper.make_graph([node], key, [], [result])
    return generator.add_node("If", condition, **make_branches)


def check_seed(seed: int) -> str:
    """Check one graph, and return "batched", "refused", or "invalid" if it fails at every size."""
    generator = GraphGenerator(seed)
    model = generator.generate_model()
    proof, rng = RowProof(model), np.random.default_rng(seed)
    if proof.refusal:
        assert "could not be analyzed" not in proof.refusal.reason
        return "refused"
    session, outcome = reference.try_create_session(model, optimize=seed % 3 > 0), "refused"
    if session is None:
        return "invalid"
    for dynamic_size in (generator.dynamic_size, generator.choose([0, 1, 2, 6])):

        def make_feed(rows: int, dynamic_size: int = dynamic_size) -> reference.Feed:
            return reference.make_random_feed(model, proof, rng, rows, dynamic_size)

        if not isinstance(reference.prove_feed(proof, make_feed(1)), Refusal):
            compared_count = reference.check_batched_runs(session, proof, make_feed)
            outcome = "batched" if compared_count or outcome == "batched" else "invalid"
    return outcome


if __name__ == "__main__":
    outcomes = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            outcomes[check_seed(seed)] += 1
        except AssertionError as failure:
            outcomes["false positive"] += 1
            print(
                f"seed {seed}: {failure}",
                onnx.printer.to_text(GraphGenerator(seed).generate_model().graph),
            )
    print(dict(outcomes))
