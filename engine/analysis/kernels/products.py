"""Allowlist entries for kernels that are built on MLAS's matrix product.

With a prepacked right operand, each output element is summed over the same blocks of K whatever M,
N and the thread count are. Without one there are three exceptions: M = 1 and N = 1 have kernels of
their own, and the block size grows as N shrinks. Threads divide M or N, and so can reach all three.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorProto

from engine.analysis.kernels.call import KernelCall, get_min_size
from engine.analysis.kernels.elementwise import make_elementwise_probe
from engine.analysis.kernels.probe import ROWS, Probe
from engine.analysis.kernels.registry import (
    FLOAT32,
    FLOATS,
    INTEGERS,
    Kernel,
    find_kernel,
    refuse_batch,
    register_kernel,
)
from engine.analysis.rows.interpreter import infer_outputs
from engine.analysis.rows.sizes import create_unique_symbol
from engine.analysis.rows.values import Dim, Rows, Shape, find_row_axis, flatten_dims

_MICROSOFT = "com.microsoft"
_NOT_PREPACKED = "has no constant weights, so its kernel is not batch-invariant"

_MIN_K_BLOCK = 128
_MIN_STABLE_N = 65
"""From this N on, the block size is ``_MIN_K_BLOCK``."""
_N_ALIGNMENT = 16
_MIN_THREADED_PRODUCTS = 64 * 1024
_N_BIT_TILE_ROWS = 128

_PACKED_PROBE = Probe("MatMul", (("float32", (ROWS, 300)), ("float32", (300, 277))))
_STACKED_PROBE = Probe("MatMul", (("float32", (ROWS, 2, 19, 40)), ("float32", (ROWS, 2, 40, 93))))
_DOUBLE_PROBE = Probe("MatMul", (("float64", (ROWS, 100)), ("float64", (100, 677))))
_CONV_PROBE = Probe("Conv", (("float32", (ROWS, 11, 131)), ("float32", (21, 11, 3))))
_BLOCKED_CONV_PROBES = (
    Probe("Conv", (("float32", (ROWS, 32, 9, 7)), ("float32", (32, 32, 3, 3)))),
    Probe("Conv", (("float32", (ROWS, 160, 5, 7)), ("float32", (32, 160, 1, 1)))),
)
_INTEGER_PROBES = tuple(
    Probe("MatMulInteger", (("uint8", (ROWS, 300)), (dtype, (300, 277))))
    for dtype in ("uint8", "int8")
)


def _get_gemm_thread_limit(m: Dim, n: Dim, k: Dim) -> float:
    """For one product whose right operand is not prepacked."""
    min_m, min_n = get_min_size(m), get_min_size(n)
    is_one_block = isinstance(k, int) and k <= _MIN_K_BLOCK
    if is_one_block and isinstance(m, int) and m * _MIN_K_BLOCK <= _MIN_THREADED_PRODUCTS:
        min_n = max(min_n, 2)  # with N = 1 it is too small to be divided
    if min_n < 2:
        return 1
    if is_one_block:  # a thread gets a single row only if there are this many
        return _MIN_K_BLOCK
    thread_count = 1
    while 2 * (thread_count + 1) <= min_m and (
        min_n // (thread_count + 1) - _N_ALIGNMENT * thread_count >= _MIN_STABLE_N
    ):
        thread_count += 1
    return thread_count


def _is_prepacked(call: KernelCall) -> bool:
    is_float32 = call.element_types[0] == TensorProto.FLOAT
    return is_float32 and 1 in call.constant_operands and len(call.step.get_shape(1)) == 2


def _get_operand_shapes(call: KernelCall) -> tuple[Shape, Shape]:
    """As ``[..., M, K]`` and ``[..., K, N]``."""
    step = call.step
    if not (step.has_operand(0) and step.has_operand(1)):
        step.refuse("multiplies matrices of unknown shape")
    if step.get_attribute("transBatchA", 0) or step.get_attribute("transBatchB", 0):
        step.refuse("has transposed batch axes")
    left, right = step.get_shape(0), step.get_shape(1)
    left, right = (1, *left)[-max(2, len(left)) :], right if len(right) > 1 else (*right, 1)
    if step.get_attribute("transA", 0):
        left = (*left[:-2], left[-1], left[-2])
    if step.get_attribute("transB", 0):
        right = (*right[:-2], right[-1], right[-2])
    return left, right


def _check_product(call: KernelCall) -> None:
    if _is_prepacked(call):
        return
    left, right = _get_operand_shapes(call)
    m, n = left[-2], right[-1]
    if find_row_axis([n]) is not None:
        call.reject(_NOT_PREPACKED)
    has_vector_kernels = call.element_types[0] == TensorProto.FLOAT
    if not has_vector_kernels or min(get_min_size(m), get_min_size(n)) > 1:
        return
    # If the right operand is one matrix, the left one's leading axes become part of M.
    has_one_left_matrix = all(dim in (1, Rows()) for dim in left[:-2])
    is_stacked = get_min_size(*right[:-2]) > 1 or (
        find_row_axis(right) is not None and (len(left) < len(right) or has_one_left_matrix)
    )
    if find_row_axis([m]) is not None or not is_stacked:
        call.reject(_NOT_PREPACKED, m, n)


def _get_product_thread_limit(call: KernelCall) -> float:
    """Up to as many threads as there are matrices, none of them is divided."""
    if _is_prepacked(call):
        return math.inf
    left, right = _get_operand_shapes(call)
    matrix_count = get_min_size(*right[:-2]) if call.element_types[0] == TensorProto.FLOAT else 1
    (*_, m, k), n = left, right[-1]
    limits = [_get_gemm_thread_limit(size, n, k) for size in (m, flatten_dims(left[:-1]))]
    return max(matrix_count, min(limits))


def _list_product_probes(call: KernelCall) -> Sequence[Probe]:
    if call.element_types[0] == TensorProto.DOUBLE:
        return [_DOUBLE_PROBE]
    return [_PACKED_PROBE if _is_prepacked(call) else _STACKED_PROBE]


def _check_fused_product(call: KernelCall) -> None:
    _check_product(call)
    if _get_activation_thread_limit(call) == 1:
        call.require_packet_alignment(infer_outputs(call.step)[0].shape)


def _get_activation_thread_limit(call: KernelCall) -> float:
    """1 if the activation that is fused into the product depends on an element's position."""
    return find_kernel(call, call.step.get_attribute("activation")).get_thread_limit(call)


def _list_fused_product_probes(call: KernelCall) -> Sequence[Probe]:
    width = 7 if _get_activation_thread_limit(call) > 1 else 3 * call.get_lane_count()
    activation = make_elementwise_probe(call, call.step.get_attribute("activation"), width)
    return [*_list_product_probes(call), activation]


def _get_conv_thread_limit(call: KernelCall) -> float:
    """Each group of each image is a product of the filters with the unfolded input."""
    step = call.step
    filter_count, *kernel_dims = step.require_integers(step.get_shape(1))
    output_size = (
        flatten_dims(infer_outputs(step)[0].shape[2:])
        if step.has_operand(0)
        else create_unique_symbol()
    )
    m = filter_count // step.get_attribute("group", 1)
    if m == 1 < filter_count:  # depthwise: threads take whole groups
        return math.inf
    return _get_gemm_thread_limit(m, output_size, flatten_dims(kernel_dims))


def _get_conv_transpose_thread_limit(call: KernelCall) -> float:
    step = call.step
    channel_count, *kernel_dims = step.require_integers(step.get_shape(1))
    input_size = (
        flatten_dims(step.get_shape(0)[2:]) if step.has_operand(0) else create_unique_symbol()
    )
    k = channel_count // step.get_attribute("group", 1)
    return _get_gemm_thread_limit(flatten_dims(kernel_dims), input_size, k)


def _has_constant_weights(call: KernelCall) -> bool:
    return {1, 2} <= call.constant_operands


def _check_recurrent_layer(call: KernelCall) -> None:
    if not _has_constant_weights(call):
        call.reject(_NOT_PREPACKED)


def _list_recurrent_probes(call: KernelCall) -> Sequence[Probe]:
    gate_count, hidden_size = 4 if call.step.node.op == "LSTM" else 3, 37
    weights = [("float32", (1, gate_count * hidden_size, size)) for size in (300, hidden_size)]
    operands = ("float32", (3, ROWS, 300)), *weights
    return [Probe(call.step.node.op, operands, (("hidden_size", hidden_size),))]


def _get_head_count(call: KernelCall) -> float:
    """Attention multiplies one matrix for each head."""
    step = call.step
    return get_min_size(
        step.get_attribute("num_heads") or step.get_attribute("q_num_heads") or step.get_shape(0)[1]
    )


def _check_packed_attention(call: KernelCall) -> None:
    if 1 not in call.constant_operands:
        call.reject(_NOT_PREPACKED)


def _list_n_bit_probes(call: KernelCall) -> Sequence[Probe]:
    step = call.step
    bits, block_size = step.get_attribute("bits", 4), step.get_attribute("block_size")
    n, block_count = 100, 20
    operands = [
        ("float32", (ROWS, block_count * block_size)),
        ("uint8", (n, block_count, block_size * bits // 8)),
        ("float32", (n * block_count,)),
    ]
    if call.has_operand(3):
        is_packed = call.element_types[3] == TensorProto.UINT8
        count = n * block_count * bits // 8 if is_packed else n * block_count
        operands.append(("uint8" if is_packed else "float32", (count,)))
    attributes = {"K": block_count * block_size, "N": n, "bits": bits, "block_size": block_size}
    attributes["accuracy_level"] = step.get_attribute("accuracy_level", 0)
    probe = Probe(step.node.op, tuple(operands), tuple(attributes.items()))
    m = flatten_dims(step.get_shape()[:-1]) if step.has_operand(0) else None
    if isinstance(m, Rows) or m == 1 or (isinstance(m, int) and m % _N_BIT_TILE_ROWS != 1):
        return [probe]
    # Threads take tiles of rows, and a last tile of one row gets the kernel for M = 1.
    tiled_input = "float32", (ROWS, _N_BIT_TILE_ROWS + 1, block_count * block_size)
    return [probe, replace(probe, operands=(tiled_input, *probe.operands[1:]))]


def _check_n_bit_product(call: KernelCall) -> None:
    """Without prepacked weights, or with ``g_idx``, it dequantizes for an unpacked product."""
    if not _has_constant_weights(call) or call.has_operand(4):
        refuse_batch(call)


_PRODUCT = Kernel(_check_product, _get_product_thread_limit, _list_product_probes)
register_kernel("Gemm MatMul", FLOATS, _PRODUCT)
register_kernel("MatMul", INTEGERS, Kernel())
register_kernel("FusedMatMul", FLOATS, _PRODUCT, domain=_MICROSOFT)
register_kernel(
    "FusedGemm",
    FLOAT32,
    Kernel(
        _check_fused_product,
        lambda call: min(_get_product_thread_limit(call), _get_activation_thread_limit(call)),
        _list_fused_product_probes,
    ),
    domain=_MICROSOFT,
)

# Convolutions take one image at a time.
_CONV = Kernel(get_thread_limit=_get_conv_thread_limit, list_probes=lambda call: [_CONV_PROBE])
register_kernel("Conv", FLOAT32, _CONV)
register_kernel("FusedConv", FLOAT32, _CONV, domain=_MICROSOFT)
register_kernel(
    "ConvTranspose",
    FLOAT32,
    Kernel(get_thread_limit=_get_conv_transpose_thread_limit, list_probes=_CONV.list_probes),
)
# The blocked layout divides its work by rows of the output, and sums each element in one order.
register_kernel(
    "AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput Upsample",
    FLOAT32,
    Kernel(list_probes=lambda call: _BLOCKED_CONV_PROBES),
    domain="com.microsoft.nchwc",
)

register_kernel(
    "GRU LSTM",
    FLOAT32,
    Kernel(
        _check_recurrent_layer,
        lambda call: math.inf if _has_constant_weights(call) else 1,
        _list_recurrent_probes,
    ),
)
_ATTENTION = Kernel(get_thread_limit=_get_head_count, list_probes=lambda call: [_STACKED_PROBE])
register_kernel("Attention", FLOAT32, _ATTENTION)
register_kernel("MultiHeadAttention", FLOAT32, _ATTENTION, domain=_MICROSOFT)
register_kernel(
    "Attention",
    FLOAT32,
    Kernel(_check_packed_attention, _get_head_count, lambda call: [_PACKED_PROBE, _STACKED_PROBE]),
    domain=_MICROSOFT,
)
# With more threads than heads, a decode step divides the cache between threads.
register_kernel("GroupQueryAttention", FLOAT32, _ATTENTION, domain=_MICROSOFT)
register_kernel("RotaryEmbedding", FLOAT32, Kernel())
register_kernel("RotaryEmbedding", FLOAT32, Kernel(), domain=_MICROSOFT)

# Integer sums are exact, except that some CPUs saturate pairs of products.
_INTEGER_PRODUCT = Kernel(list_probes=lambda call: _INTEGER_PROBES)
register_kernel("ConvInteger MatMulInteger QLinearConv QLinearMatMul", INTEGERS, _INTEGER_PRODUCT)
register_kernel(
    "MatMulIntegerToFloat QGemm QLinearConv", INTEGERS, _INTEGER_PRODUCT, domain=_MICROSOFT
)
register_kernel(
    """DequantizeLinear QLinearAdd QLinearAveragePool QLinearGlobalAveragePool QLinearLeakyRelu
    QLinearMul QLinearSigmoid QLinearSoftmax""",
    INTEGERS,
    Kernel(),
    domain=_MICROSOFT,
)
register_kernel("QLinearConcat QuantizeLinear", FLOAT32, Kernel(), domain=_MICROSOFT)
register_kernel("DequantizeLinear", INTEGERS, Kernel())
register_kernel("QuantizeLinear", FLOAT32, Kernel())
# Dynamic quantization has no entry: which values a NaN hides from its search for the range depends
# on the threads' blocks.
register_kernel(
    "MatMulNBits",
    FLOAT32,
    Kernel(
        _check_n_bit_product,
        lambda call: math.inf if _has_constant_weights(call) and not call.has_operand(4) else 1,
        _list_n_bit_probes,
    ),
    domain=_MICROSOFT,
)
