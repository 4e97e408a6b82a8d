"""For each operator of the allowlist that computes, a generator of one-node models.

A generator takes a `Case`, and adds a node with random sizes and attributes to it.
"""

import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ROWS = "batch"
CASES = {}


class Case:
    def __init__(self, op, dtype, seed):
        self.domain, _, self.op_type = op.rpartition(".")
        self.dtype = dtype
        self.choose = random.Random(seed).choice
        self.rng = np.random.default_rng(seed)
        self.inputs, self.initializers, self.nodes = [], [], []
        self.output_names = ["y"]

    def choose_size(self):
        return self.choose([1, 2, 3, 4, 5, 7, 8, 12, 19, 33])

    def choose_width(self):
        """Around the block sizes of the matrix product."""
        return self.choose([1, 2, 5, 17, 64, 65, 128, 131, 257, 300, 515])

    def add_input(self, *dims, dtype=None):
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        name = f"x{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, element_type, dims))
        return name

    def add_constant(self, value, dtype=None):
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_weights(self, *shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind == "f":
            return self.add_constant(self.rng.standard_normal(shape) / 4, dtype)
        return self.add_constant(self.rng.integers(0, 256, shape).astype(dtype))

    def add_quantization(self, dtype=None):
        scale = self.add_constant(self.choose([0.013, 0.11, 1.7]), np.float32)
        return scale, self.add_constant(self.choose([0, 3, 117]), dtype or self.dtype)

    def add_node(self, *inputs, **attributes):
        self.nodes.append(
            helper.make_node(
                self.op_type, inputs, self.output_names, domain=self.domain, **attributes
            )
        )

    def make_model(self):
        outputs = [onnx.ValueInfoProto(name=name) for name in self.output_names]
        graph = helper.make_graph(self.nodes, "case", self.inputs, outputs, self.initializers)
        opset = {"CumProd": 26, "GlobalLpPool": 21, "Upsample": 9}.get(self.op_type, 23)
        opsets = {"": opset, "com.microsoft": 1}
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        imports.append(helper.make_opsetid("ai.onnx.ml", 3))
        return helper.make_model(graph, ir_version=10, opset_imports=imports)


def register_case(ops, domain=""):
    def register(generator):
        CASES.update({f"{domain}.{op}" if domain else op: generator for op in ops.split()})
        return generator

    return register


def register_contrib_case(ops):
    return register_case(ops, "com.microsoft")


@register_case("""Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor
    HardSigmoid HardSwish LeakyRelu Log Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Tan Tanh ThresholdedRelu""")
@register_contrib_case("FastGelu Gelu QuickGelu")
def add_unary(case):
    case.add_node(case.add_input(ROWS, case.choose([1, 1, 3]), case.choose_size()))


@register_case("Gelu")
def add_gelu(case):
    approximate = case.choose(["none", "tanh"])
    case.add_node(case.add_input(ROWS, case.choose_size()), approximate=approximate)


@register_contrib_case("BiasGelu")
def add_biased(case):
    case.add_node(case.add_input(ROWS, width := case.choose_size()), case.add_weights(width))


@register_case("Clip")
def add_clip(case):
    bounds = [case.add_constant(bound, case.dtype) for bound in (0, 6)]
    case.add_node(case.add_input(ROWS, case.choose_size()), *bounds)


@register_case("Cast")
def add_cast(case):
    names = "FLOAT FLOAT16 DOUBLE BOOL INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64"
    to = TensorProto.DataType.Value(case.choose(names.split()))
    case.add_node(case.add_input(ROWS, case.choose_size()), to=to)


@register_case("Add Div Max Mean Min Mod Mul PRelu Pow Sub Sum")
def add_binary(case):
    x = case.add_input(ROWS, width := case.choose_size())
    other = case.choose(
        [
            lambda: case.add_input(ROWS, case.choose([1, width])),
            lambda: case.add_constant(case.rng.integers(1, 4, width), case.dtype),
            lambda: case.add_constant(case.choose([2, 3]), case.dtype),
            lambda: case.add_constant(np.dtype(case.dtype).kind != "f", case.dtype),
        ]
    )()
    case.add_node(x, other, **{"fmod": 1} if case.op_type == "Mod" else {})


@register_case("Where")
def add_where(case):
    width = case.choose_size()
    operands = [case.add_input(ROWS, case.choose([1, width])) for _ in range(2)]
    case.add_node(case.add_input(ROWS, case.choose([1, width]), dtype=bool), *operands)


def add_tensor(case):
    return case.add_input(ROWS, *(case.choose_size() for _ in range(3)))


@register_case("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare""")
def add_reduction(case):
    axes = case.choose([[-1], [3], [2, 3], [1, 2, 3], [1], [2], [1, 3]])
    case.add_node(add_tensor(case), case.add_constant(axes), keepdims=case.choose([0, 1]))


@register_case("ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax")
def add_axis_operator(case):
    case.add_node(add_tensor(case), axis=case.choose([1, 2, -1, -1]))


@register_case("CumProd CumSum")
def add_cumulative(case):
    case.add_node(add_tensor(case), case.add_constant(case.choose([1, 3])))


@register_case("TopK")
def add_top_k(case):
    case.output_names = ["y", "indices"]
    x, k = case.add_input(ROWS, 19, 33), case.add_constant([case.choose([1, 2, 7, 19])])
    case.add_node(x, k, axis=case.choose([1, 2]))


@register_case("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def add_layer_normalization(case):
    case.add_node(case.add_input(ROWS, 3, width := case.choose_size()), case.add_weights(width))


@register_contrib_case("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def add_skip_layer_normalization(case):
    width = case.choose_size()
    inputs = [case.add_input(ROWS, 3, width) for _ in range(2)]
    case.add_node(*inputs, case.add_weights(width), epsilon=1e-5)


@register_contrib_case("EmbedLayerNormalization")
def add_embedding(case):
    width, case.output_names = case.choose_size(), ["y", "mask_index"]
    flags = case.add_input(ROWS, 5, dtype=bool)
    case.nodes.append(helper.make_node("Cast", [flags], ["ids"], to=TensorProto.INT32))
    tables = [case.add_weights(*shape, dtype=np.float32) for shape in [(5, width)] * 2]
    scales = [case.add_weights(width, dtype=np.float32) for _ in range(2)]
    case.add_node("ids", "", *tables, "", *scales)


@register_case("BatchNormalization InstanceNormalization")
def add_channel_normalization(case):
    x = case.add_input(ROWS, channels := case.choose([1, 3, 4]), case.choose_size())
    count = 4 if case.op_type == "BatchNormalization" else 2
    parameters = [case.add_constant(case.rng.random(channels), case.dtype) for _ in range(count)]
    case.add_node(x, *parameters)


def add_image(case, channels=None):
    channels = channels or case.choose([1, 3, 16])
    return case.add_input(ROWS, channels, 2 + case.choose_size(), 2 + case.choose_size())


def choose_window(case):
    strides, pads = [case.choose([1, 2])] * 2, [case.choose([0, 1])] * 4
    return {"kernel_shape": [case.choose([2, 3])] * 2, "strides": strides, "pads": pads}


@register_case("AveragePool LpPool MaxPool")
def add_pool(case):
    case.add_node(add_image(case), **choose_window(case))


@register_contrib_case("NhwcMaxPool")
def add_channels_last_pool(case):
    case.add_node(add_image(case, 5), **choose_window(case))


@register_case("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def add_global_pool(case):
    case.add_node(add_image(case))


@register_case("Resize Upsample")
def add_resize(case):
    scales = case.add_constant([1, 1, 2, case.choose([1.7, 2])], np.float32)
    operands = [scales] if case.op_type == "Upsample" else ["", scales]
    case.add_node(add_image(case), *operands, mode=case.choose(["nearest", "linear"]))


@register_case("Det")
def add_determinant(case):
    case.add_node(case.add_input(ROWS, size := case.choose_size(), size))


@register_case("STFT")
def add_fourier_transform(case):
    step, length = case.add_constant(5), case.add_constant(case.choose([7, 16]))
    case.add_node(case.add_input(ROWS, 37, 1), step, "", length)


@register_case("MatMul")
@register_contrib_case("FusedMatMul")
def add_product(case):
    m, k, n = case.choose([1, 1, 2, 9, 70]), case.choose_width(), case.choose_width()
    heads = case.choose([1, 2, 3])
    left, right = case.choose(
        [
            lambda: (case.add_input(ROWS, k), case.add_weights(k, n)),
            lambda: (case.add_input(ROWS, m, k), case.add_weights(k, n)),
            lambda: (case.add_input(ROWS, m, k), case.add_weights(k)),
            lambda: (case.add_input(ROWS, m, k), case.add_input(k, n)),
            lambda: (case.add_input(ROWS, heads, m, k), case.add_weights(heads, k, n)),
            lambda: (case.add_input(ROWS, heads, m, k), case.add_input(ROWS, heads, k, n)),
            lambda: (case.add_input(ROWS, heads, m, k), case.add_input(ROWS, 1, k, n)),
            lambda: (case.add_weights(m, k), case.add_input(ROWS, k, n)),
            lambda: (case.add_weights(m, k), case.add_input(k, ROWS)),
        ]
    )()
    case.add_node(left, right, **{"alpha": case.choose([1.0, 0.3])} if case.domain else {})


@register_case("Gemm")
@register_contrib_case("FusedGemm")
def add_gemm(case):
    k, n, is_transposed = case.choose_width(), case.choose_width(), case.choose([0, 1])
    add_right = case.choose([case.add_weights, case.add_weights, case.add_input])
    x, right = case.add_input(ROWS, k), add_right(*((n, k) if is_transposed else (k, n)))
    attributes = {"transB": is_transposed, "alpha": case.choose([1.0, 0.3])}
    if case.domain:
        attributes["activation"] = case.choose(["Relu", "Sigmoid", "Softplus", "Tanh"])
    case.add_node(x, right, case.add_weights(n), **attributes)


@register_case("Conv ConvTranspose")
@register_contrib_case("FusedConv")
def add_convolution(case):
    """With two spatial axes and suitable channels, the optimizer selects the blocked layout."""
    group, rank, kernel = case.choose([1, 1, 1, 2, 16]), case.choose([1, 2]), case.choose([1, 3])
    channels, filters = (case.choose([1, 3, 16, 70] if group < 16 else [1]) for _ in range(2))
    sizes = [2 + case.choose_size() for _ in range(2)] if rank == 2 else [2 + case.choose_width()]
    x = case.add_input(ROWS, channels * group, *sizes)
    is_transposed = case.op_type == "ConvTranspose"
    shape = (channels * group, filters) if is_transposed else (filters * group, channels)
    attributes = {"strides": [case.choose([1, 2])] * rank, "group": group}
    attributes["pads"] = [case.choose([0, kernel // 2])] * 2 * rank
    if case.domain:
        attributes["activation"] = case.choose(["Relu", "Sigmoid"])
    weights = case.add_weights(*shape, *[kernel] * rank)
    case.add_node(x, weights, case.add_weights(filters * group), **attributes)


@register_case("GRU LSTM")
def add_recurrent_layer(case):
    hidden, width = case.choose([1, 7, 37, 130]), case.choose_width()
    gates = hidden * (4 if case.op_type == "LSTM" else 3)
    attributes = {"linear_before_reset": case.choose([0, 1])} if case.op_type == "GRU" else {}
    x = case.add_input(case.choose([1, 3]), ROWS, width)
    weights = case.add_weights(1, gates, width), case.add_weights(1, gates, hidden)
    case.add_node(x, *weights, case.add_weights(1, 2 * gates), hidden_size=hidden, **attributes)


@register_case("Attention")
@register_contrib_case("MultiHeadAttention")
def add_attention(case):
    heads, size = case.choose([1, 2, 3]), case.choose([5, 8, 32])
    query_count, key_count = case.choose([1, 7, 40]), case.choose([1, 7, 150])
    inputs = [case.add_input(ROWS, n, heads * size) for n in (query_count, key_count, key_count)]
    names = ["num_heads"] if case.domain else ["q_num_heads", "kv_num_heads"]
    case.add_node(*inputs, **dict.fromkeys(names, heads))


@register_contrib_case("Attention")
def add_packed_attention(case):
    heads = case.choose([1, 2, 3])
    width = heads * case.choose([5, 32])
    x = case.add_input(ROWS, case.choose([1, 7, 150]), width)
    case.add_node(
        x, case.add_weights(width, 3 * width), case.add_weights(3 * width), num_heads=heads
    )


@register_contrib_case("GroupQueryAttention")
def add_group_query_attention(case):
    """A prompt or a decode step, in which each row is padded by 0 or 1 positions."""
    groups, size = case.choose([1, 3]), case.choose([16, 64])
    heads = groups * case.choose([1, 3])
    query_count, past_count = case.choose([(1, 1), (1, 40), (1, 1300), (2, 0), (7, 0), (150, 0)])
    if case.choose([True, False]):
        operands = [case.add_input(ROWS, query_count, (heads + 2 * groups) * size), "", ""]
    else:
        operands = [case.add_input(ROWS, query_count, n * size) for n in (heads, groups, groups)]
    for _ in range(2):
        operands.append(case.add_input(ROWS, groups, past_count, size) if past_count else "")
    total = query_count + past_count
    positions = [case.add_constant(total - offset, np.int32) for offset in (2, 1)]
    is_padded = case.add_input(ROWS, dtype=bool)
    case.nodes.append(helper.make_node("Where", [is_padded, *positions], ["last_position"]))
    operands += ["last_position", case.add_constant(total, np.int32)]
    if do_rotary := case.choose([0, 1]):
        operands += [case.add_weights(total, size // 2) for _ in range(2)]
    case.output_names = ["y", "present_key", "present_value"]
    attributes = {"softcap": case.choose([0.0, 0.0, 30.0]), "do_rotary": do_rotary}
    attributes["local_window_size"] = case.choose([-1, -1, 5])
    case.add_node(*operands, num_heads=heads, kv_num_heads=groups, **attributes)


@register_contrib_case("GatherBlockQuantized")
def add_quantized_gather(case):
    bits, block_count = case.choose([4, 8]), case.choose([1, 3, 18])
    flags = case.add_input(ROWS, case.choose_size(), dtype=bool)
    case.nodes.append(helper.make_node("Cast", [flags], ["ids"], to=TensorProto.INT64))
    table = case.add_weights(2, block_count * 32 * bits // 8)
    scales = case.add_weights(2, block_count, dtype=np.float32)
    case.add_node(table, "ids", scales, bits=bits, block_size=32)


@register_case("RotaryEmbedding")
@register_contrib_case("RotaryEmbedding")
def add_rotary_embedding(case):
    half = case.choose_size()
    x, flags = case.add_input(ROWS, 2, 3, 2 * half), case.add_input(ROWS, 3, dtype=bool)
    case.nodes.append(helper.make_node("Cast", [flags], ["positions"], to=TensorProto.INT64))
    caches = [case.add_weights(4, half) for _ in range(2)]
    case.add_node(x, *(["positions", *caches] if case.domain else [*caches, "positions"]))


@register_case("MatMulInteger QLinearMatMul")
@register_contrib_case("MatMulIntegerToFloat QGemm")
def add_integer_product(case):
    k, n = case.choose_width(), case.choose_width()
    weight_dtype = case.choose([case.dtype, np.int8])
    x, weights = case.add_input(ROWS, k), case.add_weights(k, n, dtype=weight_dtype)
    left, right, result = map(case.add_quantization, (None, weight_dtype, None))
    operands = {
        "MatMulInteger": (x, weights, left[1], right[1]),
        "MatMulIntegerToFloat": (x, weights, left[0], right[0], left[1], right[1]),
        "QGemm": (x, *left, weights, *right),
        "QLinearMatMul": (x, *left, weights, *right, *result),
    }
    case.add_node(*operands[case.op_type])


@register_case("ConvInteger QLinearConv")
@register_contrib_case("QLinearConv")
def add_integer_convolution(case):
    channels, weight_dtype = case.choose([3, 16]), case.choose([case.dtype, np.int8])
    x, weights = add_image(case, channels), case.add_weights(17, channels, 3, 3, dtype=weight_dtype)
    left, right, result = map(case.add_quantization, (None, weight_dtype, None))
    is_plain = case.op_type == "ConvInteger"
    case.add_node(*((x, weights) if is_plain else (x, *left, weights, *right, *result)))


@register_case("DequantizeLinear QuantizeLinear")
@register_contrib_case("DequantizeLinear QuantizeLinear")
def add_quantization(case):
    dtype = case.choose([np.int8, np.uint8]) if case.op_type == "QuantizeLinear" else None
    case.add_node(case.add_input(ROWS, case.choose_size()), *case.add_quantization(dtype))


@register_contrib_case("QLinearAdd QLinearMul")
def add_quantized_binary(case):
    width = case.choose_size()
    left, right = case.add_input(ROWS, width), case.add_input(ROWS, case.choose([1, width]))
    scales = [case.add_quantization() for _ in range(3)]
    case.add_node(left, *scales[0], right, *scales[1], *scales[2])


@register_contrib_case("""QLinearAveragePool QLinearGlobalAveragePool QLinearLeakyRelu
    QLinearSigmoid QLinearSoftmax""")
def add_quantized_unary(case):
    attributes = {"QLinearAveragePool": choose_window(case), "QLinearSoftmax": {"opset": 13}}
    scales = *case.add_quantization(), *case.add_quantization()
    case.add_node(add_image(case), *scales, **attributes.get(case.op_type, {}))


@register_contrib_case("QLinearConcat")
def add_quantized_concat(case):
    parts = [
        (case.add_input(ROWS, case.choose_size(), dtype=np.uint8), *case.add_quantization(np.uint8))
        for _ in range(2)
    ]
    case.add_node(*case.add_quantization(np.uint8), *parts[0], *parts[1], axis=1)


@register_contrib_case("MatMulNBits")
def add_n_bit_product(case):
    bits, block_size, n = case.choose([4, 8]), case.choose([16, 32, 128]), case.choose_width()
    block_count = case.choose([1, 3, 18])
    x = case.add_input(ROWS, k := block_count * block_size)
    weights = case.add_weights(n, block_count, block_size * bits // 8, dtype=np.uint8)
    sizes = {"K": k, "N": n, "bits": bits, "block_size": block_size}
    scales = case.add_weights(n * block_count)
    case.add_node(x, weights, scales, accuracy_level=case.choose([0, 1, 4]), **sizes)
