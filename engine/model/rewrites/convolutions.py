"""Convolutions, put in the form that onnxruntime's fastest kernel takes.

That kernel is for 2-D float32 convolutions only. It computes a block of output channels at once,
however few are needed, and takes input channels in fours unless there are less than a block.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx

from engine.model.rewrites.editor import BLOCK, Editor, get_attributes

_END = 2**62
_ACTIVATIONS = frozenset({"HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"})
"""What onnxruntime can fuse with that kernel."""
_EXACT_CONSUMERS = frozenset({"Conv", "MaxPool", "Relu", "Slice", "Split"})
"""onnxruntime folds none of these into a convolution in a way that rounds."""
_MAX_LENGTHS = {128: 16_384, 256: 64, 512: 32, 1024: 16}
"""For each block size of K in MLAS's matrix product, the longest output that gets it."""


@dataclass(frozen=True)
class Conv:
    filters: int
    channels: int
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]


def lift_to_2d(editor: Editor, node: onnx.NodeProto) -> bool:
    """A 1-D convolution becomes one over a one-channel image, whose rows are the channels.

    Otherwise onnxruntime unfolds the input and repacks the weights, for each row of a batch. An
    image of one row and many channels would be as fast, but this one is summed in the same order.
    """
    images = editor.replacements
    if node.op_type in _ACTIVATIONS and node.input[0] in images:
        image = editor.add_node_like(node, images[node.input[0]])
    elif (conv := read_conv(editor, node)) and conv.filters >= BLOCK and len(conv.kernel) == 1:
        # With one tap it is a plain matrix product already.
        if conv.kernel == [1] or editor.read_finite_constant(node.input[1]) is None:
            return False
        image = editor.add_node_like(
            node,
            *(editor.add_node("Unsqueeze", name, axes=[1]) for name in node.input[:2]),
            *node.input[2:],
            kernel_shape=[conv.channels, *conv.kernel],
            strides=[1, *conv.strides],
            dilations=[1, *conv.dilations],
            pads=[0, conv.pads[0], 0, conv.pads[1]],
        )
    else:
        return False
    images[node.output[0]] = image
    editor.add_node("Squeeze", image, axes=[2])
    return True


def lift_exactly_to_2d(editor: Editor, node: onnx.NodeProto) -> bool:
    """``lift_to_2d`` for the output lengths at which both kernels do the same operations.

    The 2-D kernel sums each output element in one chain of fused multiply-adds. So does the
    original's matrix product, if the output is longer than 1 and K fits one block.
    """
    if node.op_type == "Relu":
        return lift_to_2d(editor, node)
    conv, output_name = read_conv(editor, node), node.output[0]
    if conv is None or output_name not in editor.sample_shapes:
        return False
    product_count = conv.channels * math.prod(conv.kernel)
    max_length = next((n for k, n in _MAX_LENGTHS.items() if product_count <= k), 0)
    bias = editor.read_constant(node.input[2]) if any(node.input[2:]) else np.zeros(1)
    if (
        not 2 <= editor.sample_shapes[output_name][-1] <= max_length
        or not {consumer.op_type for consumer in editor.consumers[output_name]} <= _EXACT_CONSUMERS
        # The 2-D kernel skips padding, which can change the sign of a zero sum.
        or bias is None
        or (any(conv.pads) and not bias.all())
        or not lift_to_2d(editor, node)
    ):
        return False
    image = editor.replacements[output_name]
    length = editor.add_node("Gather", editor.add_node("Shape", image), 3)
    is_too_short = np.int32(np.arange(max_length + 1) < 2)
    editor.add_check("Gather", [0], editor.add_node("Gather", is_too_short, length))
    editor.add_node("Squeeze", image, axes=[2])
    return True


def spread_taps(editor: Editor, node: onnx.NodeProto) -> bool:
    """A convolution with few filters fills the block: its kernel is cut into pieces along one
    axis, each piece becomes a filter, and their outputs are shifted and summed."""
    conv = read_conv(editor, node)
    if conv is None or len(conv.kernel) > 2 or (axis := _select_split_axis(conv)) is None:
        return False
    x, stored, *rest = node.input
    weights, filters = editor.read_finite_constant(stored), conv.filters
    bias = editor.read_constant(rest[0]) if any(rest) else np.zeros(filters, np.float32)
    if weights is None or bias is None or bias.shape != (filters,):
        return False
    taps, piece, along = conv.kernel[axis], _get_segment_length(conv, axis), 2 + axis
    last = taps - piece
    starts = [*range(0, last, piece), last]
    # The last two pieces may overlap, and halve what they share. A zero would spread NaN.
    weights = np.moveaxis(weights, along, -1).copy()
    shared = weights[..., last : starts[-2] + piece]
    if not np.array_equal(shared / 2 * 2, shared):  # too small to halve
        return False
    shared /= 2
    pieces = np.moveaxis(np.concatenate([weights[..., s : s + piece] for s in starts]), -1, along)
    if len(conv.kernel) == 2 and conv.channels > BLOCK and conv.channels % 4:
        # A wrong number of channels would be filled up silently, so there must be no doubt of it.
        if (editor.get_dims(x) or ())[1:2] != (conv.channels,):
            return False
        missing = -conv.channels % 4  # both get the zeros, which meet only each other
        x = editor.add_node("Pad", x, [0, 0, 0, 0, 0, missing, 0, 0])
        pieces = np.pad(pieces, [(0, 0), (0, missing), (0, 0), (0, 0)])
    bias = np.pad(bias, (0, len(pieces) - filters))
    parts = editor.add_node_like(node, x, pieces, bias, kernel_shape=pieces.shape[2:])
    editor.add_check(
        "Gather", parts, last, axis=along, name=f"the check that {node.output[0]} is not empty"
    )
    shifted = [
        editor.add_node("Slice", parts, [first, s], [first + filters, s - last or _END], [1, along])
        for first, s in zip(range(0, len(pieces), filters), starts, strict=True)
    ]
    editor.add_node("Sum", *shifted)
    return True


def _select_split_axis(conv: Conv) -> int | None:
    """The one that saves most. Only padding says that the input is long beside the kernel."""
    rank = len(conv.kernel)
    axes = [
        axis
        for axis, taps in enumerate(conv.kernel)
        if conv.strides[axis] == conv.dilations[axis] == 1
        and conv.pads[axis] + conv.pads[rank + axis] >= taps - 1 > 0
        and 2 * conv.filters <= BLOCK
    ]
    return min(
        axes, key=lambda axis: _get_segment_length(conv, axis) / conv.kernel[axis], default=None
    )


def _get_segment_length(conv: Conv, axis: int) -> int:
    return math.ceil(conv.kernel[axis] / (BLOCK // conv.filters))


def read_conv(editor: Editor, node: onnx.NodeProto) -> Conv | None:
    """``node``, if it is an ungrouped float32 convolution with fixed weights and explicit pads."""
    if node.op_type != "Conv" or (weights := editor.get_constant(node.input[1])) is None:
        return None
    given, rank = get_attributes(node), len(weights.dims) - 2
    if (
        weights.data_type != onnx.TensorProto.FLOAT
        or rank < 1
        or 0 in weights.dims
        or given.get("group", 1) != 1
        or given.get("auto_pad", b"NOTSET") != b"NOTSET"
    ):
        return None
    filters, channels, *kernel = weights.dims
    strides, dilations = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    return Conv(filters, channels, kernel, strides, dilations, given.get("pads", [0, 0] * rank))
