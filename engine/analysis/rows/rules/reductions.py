"""Rules for operators that work along some axes: reductions, normalizations, scans and sorts."""

from engine.analysis.rows import arithmetic
from engine.analysis.rows.rules.layout import replace_axis
from engine.analysis.rows.sizes import create_unique_symbol
from engine.analysis.rows.step import Result, Step, register_contrib_rule, register_rule
from engine.analysis.rows.values import Shape, flatten_dims, get_length


def _require_non_row_axis(step: Step, axis: int) -> int:
    axis = step.normalize_axis(axis, len(step.get_shape()))
    step.require_non_row_dims(step.get_shape()[axis])
    return axis


def _infer_reduced_shape(step: Step, axes: list[int]) -> Shape:
    shape, keep = step.get_shape(), step.get_attribute("keepdims", 1)
    step.require_non_row_dims(*(shape[axis] for axis in axes))
    return tuple(1 if i in axes else dim for i, dim in enumerate(shape) if keep or i not in axes)


@register_rule(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum
    ReduceSumSquare"""
)
def infer_reduce(step: Step) -> Shape:
    rank = len(step.get_shape())
    axes = step.normalize_axes(step.get_size_list("axes", 1) or [], rank)
    if not axes and not step.get_attribute("noop_with_empty_axes", 0):
        axes = list(range(rank))
    return _infer_reduced_shape(step, axes)


@register_rule("ReduceProd")
def infer_reduce_product(step: Step) -> Result:
    """Shape computations use this operator, so the rule tracks the elements of a vector."""
    shape = infer_reduce(step)
    if len(step.get_shape()) != 1 or get_length(flatten_dims(shape)) != 1:
        return shape
    return step.fold_constants(shape, arithmetic.multiply_all)


@register_rule("ArgMax ArgMin")
def infer_arg_extreme(step: Step) -> Shape:
    return _infer_reduced_shape(step, [_require_non_row_axis(step, step.get_attribute("axis", 0))])


@register_rule("TopK")
def infer_top_k(step: Step) -> Shape:
    count = step.get_sizes(1)[0] if step.has_operand(1) else step.get_attribute("k")
    return replace_axis(
        step.get_shape(), _require_non_row_axis(step, step.get_attribute("axis", -1)), count
    )


@register_rule("CumSum CumProd")
def infer_cumulative(step: Step) -> Shape:
    (axis,) = step.require_integers(step.get_sizes(1))
    _require_non_row_axis(step, axis)
    return step.get_shape()


@register_rule("Softmax LogSoftmax Hardmax")
@register_contrib_rule("QLinearSoftmax")
def infer_softmax(step: Step) -> Shape:
    if step.get_attribute("opset", step.node.opset) >= 13:
        _require_non_row_axis(step, step.get_attribute("axis", -1))
    else:
        # Before opset 13, all axes from `axis` on count as one.
        default = -1 if "QLinear" in step.node.op else 1
        step.require_non_row_dims(
            *step.get_shape()[_require_non_row_axis(step, step.get_attribute("axis", default)) :]
        )
    return step.get_shape()


@register_rule("LpNormalization")
def infer_lp_normalization(step: Step) -> Shape:
    _require_non_row_axis(step, step.get_attribute("axis", -1))
    return step.get_shape()


@register_rule("MeanVarianceNormalization")
def infer_mean_variance_normalization(step: Step) -> Shape:
    if step.node.opset < 9:
        step.require_non_row_dims(*step.get_shape())
    for axis in step.get_attribute("axes", [0, 2, 3]) or range(len(step.get_shape())):
        _require_non_row_axis(step, axis)
    return step.get_shape()


@register_rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def infer_layer_normalization(step: Step) -> Result:
    shape = step.get_shape()
    axis = step.normalize_axis(step.get_attribute("axis", -1), len(shape))
    statistics = (*shape[:axis], *(1 for _ in step.require_non_row_dims(*shape[axis:])))
    step.broadcast_shapes(*map(step.get_shape, step.list_operands()))
    return [shape, statistics, statistics]


@register_contrib_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", rows=(0, 1))
def infer_skip_layer_normalization(step: Step) -> Result:
    shape = step.get_shape()
    step.require_non_row_dims(shape[-1])
    for dims in zip(shape[::-1], step.get_shape(1)[::-1], strict=False):
        # The kernel repeats a shorter skip tensor; it broadcasts only along the first axis.
        if dims != (shape[0], 1) or len(shape) != 3:
            step.unify_dims(*dims)
    statistics = (*shape[:-1], 1)
    return [shape, statistics, statistics, shape]


@register_rule("BatchNormalization")
def infer_batch_normalization(step: Step) -> Result:
    if step.get_attribute("training_mode", 0) or len(step.node.outputs) > 1:
        step.refuse("takes its statistics from all rows in training mode")
    shape = step.get_shape()
    step.require_non_row_dims(*(shape[1:2] if step.get_attribute("spatial", 1) else shape[1:]))
    return shape


@register_rule("InstanceNormalization GroupNormalization LRN")
@register_contrib_rule("GroupNorm")
def infer_sample_normalization(step: Step) -> Shape:
    step.get_batch_dim()
    return step.get_shape()


@register_rule("Det")
def infer_determinant(step: Step) -> Shape:
    step.require_non_row_dims(*step.get_shape()[-2:])
    return step.get_shape()[:-2]


@register_rule("NonZero")
def infer_non_zero(step: Step) -> Shape:
    step.require_non_row_dims(*step.get_shape(), reason="lists positions from all rows together")
    return (len(step.get_shape()) or create_unique_symbol(), create_unique_symbol())
