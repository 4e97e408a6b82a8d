"""Rules for matrix products and for the recurrent layers that are built from them."""

from engine.analysis.rows.step import (
    ALL_OPERANDS,
    ROW_AXIS_MISMATCH,
    Result,
    Step,
    register_contrib_rule,
    register_rule,
)
from engine.analysis.rows.values import Dim, Rows, Shape, TimeAxisError, find_row_axis


def _infer_product_shape(step: Step, left: Shape, right: Shape) -> Shape:
    step.require_non_row_dims(left[-1], right[-2 if len(right) > 1 else 0])
    columns = right[-1:] if len(right) > 1 else ()
    return (*step.broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns)


def _transpose_shape(shape: Shape, flag: int) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1]) if flag else shape


def _check_scales(step: Step, operand: int, scales: tuple[int, ...]) -> None:
    """A scale or zero point per matrix row or column cannot match a variable row count."""
    if find_row_axis(step.get_shape(operand)) is not None and any(
        step.get_shape(index) not in ((), (1,)) for index in step.list_operands(scales)
    ):
        step.refuse(ROW_AXIS_MISMATCH)


@register_rule("MatMul", rows=(0, 1))
@register_contrib_rule("FusedMatMul", rows=(0, 1))
def infer_matmul(step: Step) -> Shape:
    if step.get_attribute("transBatchA", 0) or step.get_attribute("transBatchB", 0):
        step.refuse("has no rule for transposed batch axes")
    # onnxruntime fuses a Transpose into this node, and ignores it if the other operand is a vector.
    is_transposed = any(isinstance(dim, Rows) and dim.is_transposed for dim in step.get_shape(0))
    if len(step.get_shape(1)) == 1 and (is_transposed or step.get_attribute("transA", 0)):
        step.refuse("multiplies transposed rows with a vector, which onnxruntime gets wrong")
    left = _transpose_shape(step.get_shape(0), step.get_attribute("transA", 0))
    return _infer_product_shape(
        step, left, _transpose_shape(step.get_shape(1), step.get_attribute("transB", 0))
    )


@register_rule("MatMulInteger", rows=(0, 1))
def infer_matmul_integer(step: Step) -> Shape:
    _check_scales(step, 0, (2,))
    _check_scales(step, 1, (3,))
    return _infer_product_shape(step, step.get_shape(0), step.get_shape(1))


@register_rule("QLinearMatMul", rows=(0, 3))
def infer_quantized_matmul(step: Step) -> Shape:
    _check_scales(step, 0, (1, 2, 6, 7))
    _check_scales(step, 3, (4, 5, 6, 7))
    return _infer_product_shape(step, step.get_shape(0), step.get_shape(3))


@register_contrib_rule("MatMulNBits")
def infer_matmul_n_bits(step: Step) -> Shape:
    return _infer_product_shape(
        step, step.get_shape(0), (step.get_attribute("K"), step.get_attribute("N"))
    )


def _infer_gemm_shape(step: Step, second: int, bias: int) -> Shape:
    left = _transpose_shape(step.get_shape(0, rank=2), step.get_attribute("transA", 0))
    shape = _infer_product_shape(
        step,
        left,
        _transpose_shape(step.get_shape(second, rank=2), step.get_attribute("transB", 0)),
    )
    if step.has_operand(bias):
        # The bias is broadcast to the product, never the other way.
        for dim, other in zip(shape[::-1], step.get_shape(bias)[::-1], strict=False):
            if other != 1 and find_row_axis((dim, other)) is not None:
                step.unify_dims(dim, other)
    return shape


@register_rule("Gemm", rows=(0, 1, 2))
@register_contrib_rule("FusedGemm", rows=(0, 1, 2))
def infer_gemm(step: Step) -> Shape:
    return _infer_gemm_shape(step, 1, 2)


@register_contrib_rule("QGemm")
def infer_quantized_gemm(step: Step) -> Shape:
    _check_scales(step, 0, (1, 2, 7, 8))
    return _infer_gemm_shape(step, 3, 6)


@register_contrib_rule("CDist", rows=(0, 1))
def infer_distances(step: Step) -> Shape:
    return _infer_product_shape(step, step.get_shape(0, rank=2), step.get_shape(1, rank=2)[::-1])


@register_rule("Einsum", rows=ALL_OPERANDS)
def infer_einsum(step: Step) -> Shape:
    terms, arrow, result = (
        step.get_attribute("equation").replace(" ", "").replace("...", ".").partition("->")
    )
    dims: dict[str, Dim] = {}
    ellipsis: Shape = ()
    for index, term in enumerate(terms.split(",")):
        shape = step.get_shape(index)
        if "." in term:
            start = term.index(".")
            end = len(shape) - (len(term) - start - 1)
            ellipsis = step.broadcast_shapes(ellipsis, shape[start:end])
            term, shape = term.replace(".", ""), shape[:start] + shape[end:]
        for letter, dim in zip(term, shape, strict=True):
            if term.count(letter) > 1:
                step.require_non_row_dims(dim, reason="takes a diagonal across rows")
            (dims[letter],) = step.broadcast_shapes((dims.get(letter, 1),), (dim,))
    if not arrow:
        if terms not in (terms.lower(), terms.upper()):
            step.refuse("leaves it to the runtime to order uppercase and lowercase labels")
        result = "." + "".join(sorted(letter for letter in dims if terms.count(letter) == 1))
    step.require_non_row_dims(*(dim for letter, dim in dims.items() if letter not in result))
    step.require_non_row_dims(*(() if "." in result else ellipsis))
    return tuple(d for letter in result for d in (ellipsis if letter == "." else (dims[letter],)))


@register_rule("RNN GRU LSTM", rows=(0, 4, 5, 6))
def infer_recurrent(step: Step) -> Result:
    batch_first = step.get_attribute("layout", 0)
    first, second, features = step.get_shape(0, rank=3)
    time, batch = (second, first) if batch_first else (first, second)
    if isinstance(time, Rows):
        raise TimeAxisError(f"{step.node.label} carries its state from each row to the next")
    step.require_non_row_dims(features)
    if step.has_operand(4):
        batch = step.unify_dims(batch, *step.get_shape(4, rank=1))
    for index in step.list_operands((5, 6)):
        initial = list(step.get_shape(index, rank=3))
        batch = step.unify_dims(batch, initial.pop(0 if batch_first else 1))
        step.require_non_row_dims(*initial)
    directions = 2 if step.get_attribute("direction") == "bidirectional" else 1
    hidden = step.get_attribute("hidden_size") or step.get_shape(2)[-1]
    if batch_first:
        return [(batch, time, directions, hidden), *[(batch, directions, hidden)] * 2]
    return [(time, directions, batch, hidden), *[(directions, batch, hidden)] * 2]
