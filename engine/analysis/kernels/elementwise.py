"""Allowlist entries for kernels that move data, or compute each element from its own operands."""

import math

from onnx import TensorProto

from engine.analysis.kernels.call import KernelCall, get_min_size
from engine.analysis.kernels.probe import ROWS, Probe
from engine.analysis.kernels.registry import (
    ANY_TYPE,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INTEGERS,
    Kernel,
    allow_one_thread,
    refuse_batch,
    register_kernel,
)
from engine.analysis.rows.values import find_row_axis

_MICROSOFT = "com.microsoft"


def make_elementwise_probe(call: KernelCall, op: str, width: int = 7) -> Probe:
    dtype = "float64" if call.element_types[0] == TensorProto.DOUBLE else "float32"
    operand_count = 2 if op in ("Max", "Min", "PRelu") else 1
    return Probe(op, ((dtype, (ROWS, width)),) * operand_count, is_elementwise=True)


def _list_odd_width_probes(call: KernelCall) -> list[Probe]:
    return [make_elementwise_probe(call, call.step.node.op)]


def _list_aligned_probes(call: KernelCall) -> list[Probe]:
    return [make_elementwise_probe(call, call.step.node.op, 3 * call.get_lane_count())]


def _check_packet_alignment(call: KernelCall) -> None:
    step = call.step
    call.require_packet_alignment(step.broadcast_shapes(*map(step.get_shape, step.list_operands())))


def _has_nonzero_bound(call: KernelCall) -> bool:
    """Whether ``Max`` or ``Min`` of two operands cannot compare +0 with -0."""
    bounds = [call.step.get_value(index).elements for index in call.constant_operands]
    return len(call.element_types) == 2 and any(b is not None and b.all() for b in bounds)


def _check_extremum(call: KernelCall) -> None:
    """Eigen's packet and scalar code return different zeros for a tie between +0 and -0."""
    if not _has_nonzero_bound(call):
        _check_packet_alignment(call)


def _check_power(call: KernelCall) -> None:
    """A scalar exponent of 2 or 3 is a product, unless the base is a scalar too."""
    step = call.step
    is_scalar_exponent = all(dim == 1 for dim in step.get_shape(1))
    if not is_scalar_exponent or find_row_axis(step.get_shape(1)) is not None:
        refuse_batch(call)
    if get_min_size(*step.get_shape(0)) < 2:
        call.reject("has a kernel that is not batch-invariant for one element", *step.get_shape(0))


def _is_undefined_cast(call: KernelCall) -> bool:
    """C++ leaves NaN and out-of-range values undefined, and the vectorized loop differs."""
    return call.step.get_attribute("to") in (TensorProto.UINT32, TensorProto.UINT64)


def _check_float_cast(call: KernelCall) -> None:
    if _is_undefined_cast(call):
        refuse_batch(call)


def _list_cast_probes(call: KernelCall) -> list[Probe]:
    if (target_type := call.step.get_attribute("to")) not in (*INTEGERS, TensorProto.FLOAT16):
        return []
    operands = make_elementwise_probe(call, "Cast").operands
    return [Probe("Cast", operands, (("to", target_type),), is_elementwise=True)]


# No arithmetic, or none that rounds.
register_kernel(
    """And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Compress Concat ConstantOfShape
    ConcatFromSequence
    DepthToSpace Dropout Equal Expand EyeLike Flatten Gather GatherElements GatherND Greater
    GreaterOrEqual Identity If IsInf IsNaN Less LessOrEqual Loop NonMaxSuppression NonZero Not
    OneHot Or Pad Range RegexFullMatch Reshape ReverseSequence Scan Scatter ScatterElements
    SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    Shape Size Slice SpaceToDepth Split SplitToSequence Squeeze StringConcat StringNormalizer
    TfIdfVectorizer Tile Transpose Trilu Unique Unsqueeze Where Xor""",
    ANY_TYPE,
    Kernel(),
)
register_kernel("MurmurHash3 Trilu", ANY_TYPE, Kernel(), domain=_MICROSOFT)
register_kernel("GatherBlockQuantized", INTEGERS, Kernel(), domain=_MICROSOFT)
register_kernel(
    """ArrayFeatureExtractor Binarizer CategoryMapper FeatureVectorizer Imputer LabelEncoder
    Normalizer OneHotEncoder Scaler ZipMap""",
    ANY_TYPE,
    Kernel(),
    domain="ai.onnx.ml",
)
# Threads race on repeated indices.
register_kernel("ScatterND", ANY_TYPE, Kernel(get_thread_limit=allow_one_thread))
# One thread draws. The row proof refuses to batch them.
register_kernel(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    ANY_TYPE,
    Kernel(check_batch=refuse_batch),
)

# Integer arithmetic, and IEEE 754 operations, which are correctly rounded in any instruction set.
register_kernel("Abs Add Clip Div Max Min Mod Mul Neg Relu Shrink Sign Sub", INTEGERS, Kernel())
register_kernel(
    "Abs Add Ceil Div Floor Mean Mod Mul Neg Round Shrink Sign Sub Sum", FLOATS, Kernel()
)
register_kernel("Pow", (*FLOATS, *INTEGERS), Kernel(_check_power))
register_kernel(
    "Cast",
    FLOATS,
    Kernel(
        _check_float_cast,
        lambda call: 1 if _is_undefined_cast(call) else math.inf,
        _list_cast_probes,
    ),
)
register_kernel("Clip", FLOATS, Kernel())

# MLAS and scalar libm loops, and Eigen expressions whose packet and scalar forms agree.
_POSITION_INVARIANT = Kernel(list_probes=_list_odd_width_probes)
register_kernel("Reciprocal Relu Sqrt", FLOATS, _POSITION_INVARIANT)
register_kernel(
    """Acosh Asinh Atanh Cosh Erf Exp Gelu HardSigmoid HardSwish LeakyRelu PRelu Sigmoid Sinh
    Softsign Tanh ThresholdedRelu""",
    FLOAT32,
    _POSITION_INVARIANT,
)
register_kernel("FastGelu Gelu QuickGelu", FLOAT32, _POSITION_INVARIANT, domain=_MICROSOFT)
register_kernel(
    "BiasGelu",
    FLOAT32,
    Kernel(list_probes=lambda call: [make_elementwise_probe(call, "com.microsoft.Gelu")]),
    domain=_MICROSOFT,
)

# Eigen's polynomial for whole packets, and libm for the remainder. Threads split at any element.
_SINGLE_THREADED_PACKETS = Kernel(_check_packet_alignment, list_probes=_list_aligned_probes)
_MULTI_THREADED_PACKETS = Kernel(_check_packet_alignment, allow_one_thread, _list_aligned_probes)
register_kernel("Acos Asin Atan Tan", FLOAT32, _SINGLE_THREADED_PACKETS)
register_kernel("Cos Sin", FLOATS, _SINGLE_THREADED_PACKETS)
register_kernel("Celu Elu Log Selu Softplus", FLOAT32, _MULTI_THREADED_PACKETS)
register_kernel("Exp Log Sigmoid Tanh", FLOAT64, _MULTI_THREADED_PACKETS)
register_kernel("Max Min", FLOATS, Kernel(_check_extremum, list_probes=_list_aligned_probes))
