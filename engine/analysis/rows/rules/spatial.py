"""Rules for operators on images and signals, which take each entry of the first axis alone."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from engine.analysis.rows.sizes import (
    Size,
    contains_row_count,
    create_unique_symbol,
    derive_symbol,
    divide_exactly,
    floor_divide,
)
from engine.analysis.rows.step import (
    USES_ROW_COUNT,
    Result,
    Step,
    register_contrib_rule,
    register_nchwc_rule,
    register_rule,
)
from engine.analysis.rows.values import Dim, Element, Rows, Shape, get_length

_RESAMPLES = "resamples the row axis"


def _is_channels_last(step: Step) -> bool:
    return bool(step.get_attribute("channels_last", 0)) or step.node.op.endswith("NhwcMaxPool")


def _get_window_geometry(
    step: Step, kernel: Sequence[Dim]
) -> list[tuple[Size, Size, int, int, int]]:
    """For each spatial axis: its length, the window extent, the stride, and the two paddings."""
    rank = len(kernel)
    unpadded = step.get_attribute("auto_pad", "NOTSET") == "VALID"
    pads = [0] * 2 * rank if unpadded else step.get_attribute("pads") or [0] * 2 * rank
    dilations = step.get_attribute("dilations") or [1] * rank
    extents = [
        (k - 1) * d + 1 for k, d in zip(step.require_non_row_dims(*kernel), dilations, strict=True)
    ]
    strides = step.get_attribute("strides") or [1] * rank
    sizes = step.require_non_row_dims(
        *step.get_shape()[slice(1, -1) if _is_channels_last(step) else slice(2, None)]
    )
    return list(zip(sizes, extents, strides, pads[:rank], pads[rank:], strict=True))


def _count_windows(step: Step, kernel: Sequence[Dim]) -> list[Size]:
    """How many windows fit along each spatial axis."""
    same, ceil = (
        step.get_attribute("auto_pad", "").startswith("SAME"),
        step.get_attribute("ceil_mode", 0),
    )
    counts: list[Size] = []
    for size, extent, stride, before, after in _get_window_geometry(step, kernel):
        span = size + before + after - extent
        if same and set(step.get_attribute("dilations") or [1]) == {1} and not ceil:
            counts.append(floor_divide(size + (stride - 1), stride))
        elif same or (isinstance(span, int) and span < 0):
            counts.append(create_unique_symbol())  # runtimes disagree
        elif not isinstance(span, int) or not isinstance(size, int):
            unchanged = stride == 1 and span + 1 == size
            counts.append(
                size if unchanged else derive_symbol("windows", size, span, stride, before, ceil)
            )
        elif ceil:
            last = -(-span // stride)
            counts.append(last if last * stride >= size + before else last + 1)
        else:
            counts.append(span // stride + 1)
    return counts


def _infer_convolution_shape(step: Step, weights: Shape) -> Shape:
    if _is_channels_last(step):
        return (step.get_batch_dim(), *_count_windows(step, weights[2:]), weights[0])
    return (step.get_batch_dim(), weights[0], *_count_windows(step, weights[2:]))


@register_rule("Conv ConvInteger")
def infer_convolution(step: Step) -> Shape:
    return _infer_convolution_shape(step, step.get_shape(1))


@register_contrib_rule("FusedConv", rows=(0, 3))
@register_nchwc_rule("Conv", rows=(0, 3))
def infer_fused_convolution(step: Step) -> Shape:
    step.get_batch_dim((0, 3))
    return _infer_convolution_shape(step, step.get_shape(1))


@register_rule("QLinearConv")
@register_contrib_rule("QLinearConv")
def infer_quantized_convolution(step: Step) -> Shape:
    return _infer_convolution_shape(step, step.get_shape(3))


@register_rule("ConvTranspose")
def infer_transposed_convolution(step: Step) -> Shape:
    weights = step.get_shape(1)
    channels = get_length(weights[1]) * step.get_attribute("group", 1)
    geometry = _get_window_geometry(step, weights[2:])
    if step.get_attribute("output_shape") or step.get_attribute("auto_pad", "").startswith("SAME"):
        return (step.get_batch_dim(), channels, *(create_unique_symbol() for _ in geometry))
    extras = step.get_attribute("output_padding") or [0] * len(geometry)
    sizes = [
        (size - 1) * stride + extra + extent - before - after
        for (size, extent, stride, before, after), extra in zip(geometry, extras, strict=True)
    ]
    return (step.get_batch_dim(), channels, *sizes)


@register_rule("AveragePool LpPool MaxPool")
@register_contrib_rule("NhwcMaxPool QLinearAveragePool")
@register_nchwc_rule("AveragePool MaxPool")
def infer_pool(step: Step) -> Result:
    if any(step.node.outputs[1:]):
        step.require_non_row_dims(*step.get_shape(), reason="returns flat indices across all rows")
    channels = step.get_shape()[-1 if _is_channels_last(step) else 1]
    return _infer_convolution_shape(step, (channels, 1, *step.get_attribute("kernel_shape")))


@register_rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
@register_contrib_rule("QLinearGlobalAveragePool")
@register_nchwc_rule("GlobalAveragePool GlobalMaxPool")
def infer_global_pool(step: Step) -> Shape:
    shape = step.get_shape()
    ones = [1] * (len(shape) - 2)
    if _is_channels_last(step):
        return (step.get_batch_dim(), *ones, shape[-1])
    return (step.get_batch_dim(), shape[1], *ones)


@register_nchwc_rule("ReorderInput")
def infer_reorder_input(step: Step) -> Shape:
    """The channels are padded to a multiple of the CPU's block size, which divides 16."""
    shape = step.get_shape(rank=4)
    channels, *spatial_dims = step.require_non_row_dims(
        *((shape[3], *shape[1:3]) if _is_channels_last(step) else shape[1:])
    )
    if divide_exactly(channels, 16) is None:
        channels = derive_symbol("blocked", channels, min_value=1)
    return (step.get_batch_dim(), channels, *spatial_dims)


@register_nchwc_rule("ReorderOutput")
def infer_reorder_output(step: Step) -> Shape:
    spatial_dims, channels = step.get_shape(rank=4)[2:], step.get_attribute("channels")
    return (
        step.get_batch_dim(),
        *((*spatial_dims, channels) if _is_channels_last(step) else (channels, *spatial_dims)),
    )


@register_nchwc_rule("Upsample")
def infer_upsample_blocked(step: Step) -> Shape:
    sizes = step.require_non_row_dims(*step.get_shape(rank=4)[1:])
    return (
        step.get_batch_dim(),
        *map(operator.mul, sizes, step.get_attribute("scales")[1:], strict=True),
    )


@register_rule("DepthToSpace SpaceToDepth")
def infer_depth_space_shuffle(step: Step) -> Shape:
    channels, *spatial_dims = step.require_non_row_dims(*step.get_shape(rank=4)[1:])
    block = step.get_attribute("blocksize")
    if step.node.op == "DepthToSpace":
        return (
            step.get_batch_dim(),
            floor_divide(channels, block**2),
            *(s * block for s in spatial_dims),
        )
    return (
        step.get_batch_dim(),
        channels * block**2,
        *(floor_divide(s, block) for s in spatial_dims),
    )


@register_rule("GridSample", rows=(0, 1))
@register_contrib_rule("GridSample", rows=(0, 1))
def infer_grid_sample(step: Step) -> Shape:
    return (step.get_batch_dim((0, 1)), step.get_shape(0)[1], *step.get_shape(1)[1:-1])


def _infer_scaled_dim(step: Step, dim: Dim, scale: Element) -> Dim:
    if scale == 1.0:
        return dim
    if isinstance(dim, Rows):
        (step.refuse if isinstance(scale, float) else step.raise_undecided)(_RESAMPLES)
    if not isinstance(scale, float):
        return create_unique_symbol()
    if isinstance(dim, int):
        return math.floor(np.float32(dim) * np.float32(scale))
    return derive_symbol("scaled", dim, scale)


def _infer_resized_dim(step: Step, dim: Dim, size: Size) -> Dim:
    if size == get_length(dim):
        return dim
    step.require_non_row_dims(dim, reason=_RESAMPLES)
    return step.refuse(USES_ROW_COUNT) if contains_row_count(size) else size


@register_rule("Resize Upsample", sizes=(3,))
def infer_resize(step: Step) -> Shape:
    shape = list(step.get_shape())
    # These two move the samples of an axis even if they keep its length.
    if step.get_attribute("coordinate_transformation_mode", "").startswith("tf_"):
        step.require_non_row_dims(*shape, reason=_RESAMPLES)
    # An interpolating kernel gives neighbours on its axes a weight of 0, and 0 * inf is NaN.
    if step.get_attribute("mode", "nearest") != "nearest":
        step.require_non_row_dims(*shape[1 if len(shape) >= 4 else 0 :], reason=_RESAMPLES)
    if step.get_attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        step.refuse("has no rule for keeping the aspect ratio")
    axes = step.normalize_axes(step.get_attribute("axes") or range(len(shape)), len(shape))
    if step.has_operand(3) and step.get_shape(3) != (0,):
        for axis, size in zip(axes, step.get_sizes(3), strict=True):
            shape[axis] = _infer_resized_dim(step, shape[axis], size)
        return tuple(shape)
    scales = (
        step.get_attribute("scales")
        or step.get_value(step.list_operands((1, 2))[-1]).get_elements()
    )
    if scales is None:
        step.raise_undecided("takes scales that are not known")
    for axis, scale in zip(axes, scales, strict=True):
        shape[axis] = _infer_scaled_dim(step, shape[axis], scale)
    return tuple(shape)


@register_rule("STFT")
def infer_short_time_fourier(step: Step) -> Shape:
    if step.get_shape()[2:] not in ((), (1,)):
        step.refuse("has no rule for a complex signal")
    frame = step.get_sizes(3)[0] if step.has_operand(3) else get_length(step.get_shape(2)[0])
    bins = floor_divide(frame, 2) + 1 if step.get_attribute("onesided", 1) else frame
    return (step.get_batch_dim(), create_unique_symbol(), bins, 2)
