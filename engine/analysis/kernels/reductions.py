"""Allowlist entries for kernels that work along an axis: reductions, normalizations and pooling."""

import math

from onnx import TensorProto

from engine.analysis.kernels.call import KernelCall
from engine.analysis.kernels.elementwise import make_elementwise_probe
from engine.analysis.kernels.probe import ROWS, Probe
from engine.analysis.kernels.registry import (
    ANY_TYPE,
    FLOAT32,
    FLOATS,
    INTEGERS,
    Kernel,
    allow_one_thread,
    register_kernel,
)
from engine.analysis.rows.values import flatten_dims

_MICROSOFT = "com.microsoft"
_IMAGES = ("float32", (ROWS, 3, 9, 7))
_VECTORS = ("float32", (ROWS, 3, 37))
_HARDMAX_PROBE = Probe("Hardmax", (("float32", (ROWS, 4, 37)),))
_WEIGHTS = ("float32", (37,))


def _get_reduced_axes(call: KernelCall) -> list[int]:
    """Sorted, and non-negative if the operand's rank is known. Empty means all or none."""
    step = call.step
    if call.has_operand(1) and not step.has_operand(1):
        step.refuse("reduces axes that are not known")
    axes = step.require_integers(step.get_size_list("axes", 1) or [])
    return sorted(step.normalize_axes(axes, len(step.get_shape())) if step.has_operand(0) else axes)


def _reduces_trailing_axes(call: KernelCall, axes: list[int]) -> bool:
    end = len(call.step.get_shape()) if call.step.has_operand(0) else 0
    return axes == list(range(end - len(axes), end))


def _check_fast_reduction(call: KernelCall) -> None:
    """For a middle axis, onnxruntime changes kernels once the leading axes hold two entries.

    For trailing axes, Eigen's order of operations depends on each vector's address.
    """
    axes, shape = _get_reduced_axes(call), call.step.get_shape()
    if not _reduces_trailing_axes(call, axes):
        call.reject("reduces a middle axis, for which its kernel is not batch-invariant")
    length = flatten_dims([shape[axis] for axis in axes])
    fills_packet = not isinstance(length, int) or length >= call.get_lane_count()
    if fills_packet and call.element_types[0] in FLOATS:
        call.require_packet_alignment(shape)


def _get_reduction_thread_limit(call: KernelCall) -> float:
    """The kernel for a middle axis changes at ``max(2, threads)`` leading entries."""
    axes = _get_reduced_axes(call)
    if _reduces_trailing_axes(call, axes):
        return math.inf
    return 2 if axes[0] > 0 else 1


def _list_reduction_probes(call: KernelCall) -> list[Probe]:
    if call.element_types[0] not in FLOATS:
        return []
    dtype = "float64" if call.element_types[0] == TensorProto.DOUBLE else "float32"
    operands = (dtype, (ROWS, call.get_lane_count(), 37)), ("axes", (-1,))
    return [Probe(call.step.node.op, operands)]


def _check_vector_alignment(call: KernelCall) -> None:
    call.require_packet_alignment(call.step.get_shape())


def _check_hardmax(call: KernelCall) -> None:
    step = call.step
    is_last_axis = step.get_attribute("axis", -1) in (-1, len(step.get_shape()) - 1)
    if step.node.opset >= 13 and not is_last_axis:
        call.reject("works along a middle axis, for which its kernel is not batch-invariant")
    _check_vector_alignment(call)


def _make_kernel(probe: Probe) -> Kernel:
    return Kernel(list_probes=lambda call: [probe])


# Scalar loops, one output element at a time.
register_kernel(
    """ArgMax ArgMin CumProd CumSum ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd
    ReduceSumSquare TopK""",
    (*FLOATS, *INTEGERS),
    Kernel(),
)
register_kernel(
    "ReduceMax ReduceMean ReduceMin ReduceSum",
    (*FLOATS, *INTEGERS),
    Kernel(_check_fast_reduction, _get_reduction_thread_limit, _list_reduction_probes),
)
register_kernel("ReduceMax ReduceMin", (*INTEGERS, TensorProto.BOOL), Kernel())

# One vector at a time, from its first element whatever its address.
register_kernel(
    "LogSoftmax Softmax",
    FLOAT32,
    Kernel(list_probes=lambda call: [make_elementwise_probe(call, call.step.node.op, 37)]),
)
register_kernel(
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
    FLOATS,
    _make_kernel(Probe("LayerNormalization", (_VECTORS, _WEIGHTS, _WEIGHTS))),
)
register_kernel(
    "EmbedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization",
    (*FLOAT32, TensorProto.INT32),
    _make_kernel(Probe("com.microsoft.SkipLayerNormalization", (_VECTORS, _VECTORS, _WEIGHTS))),
    domain=_MICROSOFT,
)
register_kernel(
    "LpNormalization", FLOAT32, _make_kernel(Probe("LpNormalization", (_VECTORS,), (("p", 2),)))
)
register_kernel(
    "BatchNormalization",
    FLOAT32,
    _make_kernel(Probe("BatchNormalization", (_IMAGES, *[("float32", (3,))] * 4))),
)

# Eigen reductions, on one thread.
register_kernel(
    "Hardmax", FLOAT32, Kernel(_check_hardmax, list_probes=lambda call: [_HARDMAX_PROBE])
)
_INSTANCE_PROBE = Probe(
    "InstanceNormalization", (("float32", (ROWS, 4, 37)), *[("float32", (4,))] * 2)
)
register_kernel(
    "InstanceNormalization",
    FLOAT32,
    Kernel(_check_vector_alignment, list_probes=lambda call: [_INSTANCE_PROBE]),
)

# One channel of one image at a time.
_POOLING = Kernel(
    list_probes=lambda call: [
        Probe("AveragePool", (_IMAGES,), (("kernel_shape", (3, 3)),)),
        Probe("GlobalAveragePool", (_IMAGES,)),
    ]
)
register_kernel(
    "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool", FLOAT32, _POOLING
)
register_kernel("MaxPool", INTEGERS, Kernel())
register_kernel("NhwcMaxPool", INTEGERS, Kernel(), domain=_MICROSOFT)
register_kernel("Resize Upsample", (*FLOAT32, *INTEGERS), Kernel())
register_kernel("Det STFT", FLOATS, Kernel())

# Each row adds its trees in order. Threads take a share of the trees each.
register_kernel(
    "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor",
    ANY_TYPE,
    Kernel(get_thread_limit=allow_one_thread),
    domain="ai.onnx.ml",
)
