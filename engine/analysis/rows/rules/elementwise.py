"""Rules for operators that work on each element alone, with or without broadcasting."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from engine.analysis.rows import arithmetic
from engine.analysis.rows.sizes import Polynomial, is_at_least
from engine.analysis.rows.step import (
    ALL_OPERANDS,
    ROW_AXIS_MISMATCH,
    Result,
    Step,
    register_contrib_rule,
    register_ml_rule,
    register_rule,
)
from engine.analysis.rows.values import AffineIndex, Element, Shape, Value


def _map_elements(step: Step, function: Callable[..., Element], indices: list[int]) -> Value:
    shape = step.broadcast_shapes(*map(step.get_shape, indices))
    return step.fold_constants(shape, np.frompyfunc(function, len(indices), 1), indices)


@register_rule(
    """Abs Acos Acosh And Asin Asinh Atan Atanh BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Ceil Celu Cos Cosh Div Elu Equal Erf Exp Expm1 Floor GeGLU Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p Mean Mish
    Mod Neg Not Or Pow PRelu Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt StringConcat Sub Sum SwiGLU Swish Tan Tanh ThresholdedRelu Where Xor""",
    rows=ALL_OPERANDS,
)
def infer_elementwise(step: Step) -> Value:
    return _map_elements(
        step, functools.partial(arithmetic.compute_element, step.node.op), step.list_operands()
    )


@register_rule("Clip")
@register_ml_rule("Binarizer CategoryMapper LabelEncoder")
@register_contrib_rule("Gelu MurmurHash3 QLinearLeakyRelu QLinearSigmoid QuickGelu")
def infer_unary(step: Step) -> Shape:
    return step.get_shape()


@register_contrib_rule("BiasGelu FastGelu")
def infer_biased_activation(step: Step) -> Shape:
    step.require_non_row_dims(step.get_shape()[-1], reason=ROW_AXIS_MISMATCH)
    return step.get_shape()


@register_contrib_rule("QLinearAdd QLinearMul", rows=(0, 3))
def infer_quantized_binary(step: Step) -> Shape:
    return step.broadcast_shapes(step.get_shape(0), step.get_shape(3))


def _get_affine_index(value: Value) -> AffineIndex | None:
    if value.affine_indices:
        return value.affine_indices[0] if len(value.affine_indices) == 1 else None
    elements = [] if value.elements is None else list(value.elements.flat)
    if (
        len(elements) == 1
        and isinstance(elements[0], int | Polynomial)
        and not value.depends_on_row_count
    ):
        return AffineIndex(0, elements[0], elements[0])
    return None


def _combine_affine_indices(
    op: str, a: AffineIndex | None, b: AffineIndex | None, origin: str
) -> AffineIndex | None:
    if a is None or b is None or a.step is None or b.step is None:
        return None
    if op == "Add":
        return AffineIndex(a.step + b.step, a.low + b.low, a.high + b.high, origin)
    for affine_index, step, factor in ((a, a.step, b), (b, b.step, a)):
        if (
            op == "Mul"
            and factor == AffineIndex(0, factor.low, factor.low)
            and is_at_least(factor.low, 0)
        ):
            return AffineIndex(
                step * factor.low,
                affine_index.low * factor.low,
                affine_index.high * factor.low,
                origin,
            )
    return None


@register_rule("Add Mul Max Min", rows=ALL_OPERANDS, affine_indices=ALL_OPERANDS)
def infer_index_arithmetic(step: Step) -> Value:
    """Like `infer_elementwise`, and tracks the sums and products that form flat indices."""
    op, operands = step.node.op, [step.get_value(index) for index in step.list_operands()]

    def reduce_elements(*elements: Element) -> Element:
        return functools.reduce(functools.partial(arithmetic.compute_element, op), elements)

    result = _map_elements(step, reduce_elements, step.list_operands())
    if not any(operand.affine_indices for operand in operands):
        return result
    origin = max(operand.position_source for operand in operands)
    affine_index = _combine_affine_indices(
        op, _get_affine_index(operands[0]), _get_affine_index(operands[-1]), origin
    )
    if affine_index is None and origin:
        affine_index = AffineIndex(None, origin=origin)
    return result if affine_index is None else replace(result, affine_indices=(affine_index,))


@register_rule("Identity", sizes=(0,), affine_indices=(0,))
def infer_identity(step: Step) -> Value:
    return step.get_value()


@register_rule("Cast", affine_indices=(0,))
def infer_cast(step: Step) -> Value:
    to, source = step.get_attribute("to"), step.get_value()
    result = _map_elements(step, lambda element: arithmetic.cast_element(element, to), [0])
    if to == TensorProto.INT64:
        return replace(result, affine_indices=source.affine_indices)
    if source.position_source:
        return replace(result, affine_indices=(AffineIndex(None, origin=source.position_source),))
    return result


@register_rule("CastLike", rows=ALL_OPERANDS, sizes=(1,), affine_indices=(1,), keeps_rows=False)
def infer_cast_like(step: Step) -> Value:
    return _map_elements(step, arithmetic.make_unknown, [0])


@register_rule("Dropout")
def infer_dropout(step: Step) -> Result:
    if step.has_operand(2) and step.require_integers(step.get_sizes(2)) != [0]:
        step.refuse("is random in training mode")
    return step.get_shape()


@register_rule(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    rows=ALL_OPERANDS,
)
def infer_random(step: Step) -> Result:
    step.refuse("is random")


@register_rule("QuantizeLinear DequantizeLinear")
@register_contrib_rule("QuantizeLinear DequantizeLinear")
def infer_quantize(step: Step) -> Shape:
    shape = step.get_shape()
    if step.get_attribute("block_size", 0):
        step.require_non_row_dims(*shape, reason=ROW_AXIS_MISMATCH)
    elif any(step.get_shape(index) not in ((), (1,)) for index in step.list_operands((1, 2))):
        step.require_non_row_dims(
            shape[step.normalize_axis(step.get_attribute("axis", 1), len(shape))],
            reason=ROW_AXIS_MISMATCH,
        )
    return shape


@register_rule("DynamicQuantizeLinear")
def infer_dynamic_quantize(step: Step) -> Result:
    step.require_non_row_dims(*step.get_shape(), reason="takes one scale from all rows together")
    shapes: list[Shape] = [step.get_shape(), (), ()]
    return shapes


@register_contrib_rule("DynamicQuantizeLSTM DynamicQuantizeMatMul", rows=ALL_OPERANDS)
def infer_fused_dynamic_quantize(step: Step) -> Result:
    step.refuse("takes one scale from all rows together")
