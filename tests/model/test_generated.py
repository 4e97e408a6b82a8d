"""For random graphs, shapes and job counts, edited graphs give the bits of solo runs.

For a longer search, set `SELECTIVE_SEED_COUNT`.
"""

import os
from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto

from engine.analysis.kernels import prove_batch_invariance
from engine.analysis.rows import Refusal, RowProof
from engine.analysis.selective import plan_selective_batching
from engine.model.dynamic_batch import make_batch_axis_dynamic
from tests.analysis.differential import draw_values
from tests.analysis.rows.generator import TRANSFORMS, GraphGenerator, apply_concat
from tests.analysis.rows.reference import try_run
from tests.model.sessions import OptimizedModel, assert_bit_equal

SEED_COUNT = int(os.environ.get("SELECTIVE_SEED_COUNT", "600"))


def add_random_weights(generator, *shape):
    values = np.random.default_rng(len(generator.nodes)).standard_normal(shape)
    return generator.add_constant(values, np.float32)


def apply_dense_layer(generator, x, shape):
    width = generator.choose([1, 3, 4, 8, 19, shape[-1], shape[-1]])
    if len(shape) == 2 and generator.choose([True, False]):
        weights = add_random_weights(generator, width, shape[-1])
        bias = add_random_weights(generator, *generator.choose([[width], [1, width], []]))
        return generator.add_node("Gemm", x, weights, bias, transB=1, alpha=0.3)
    return generator.add_node("MatMul", x, add_random_weights(generator, shape[-1], width))


def apply_activation(generator, x, shape):
    op = generator.choose(["Elu", "Erf", "Log", "Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh"])
    return generator.add_node(op, x)


def apply_residual(generator, x, shape):
    tensors = [name for name, other in generator.shapes.items() if other[:-1] == shape[:-1]]
    constants = [add_random_weights(generator, *shape[-n:]) for n in (1, 2)]
    other = generator.choose([*tensors, *tensors, *constants, generator.add_constant(2, "float32")])
    op = generator.choose(["Add", "Add", "Div", "Max", "Mul", "Pow", "Where"])
    operands = generator.random.sample([x, other], 2)
    if op == "Where":
        return generator.add_node(op, generator.add_node("Less", *operands), *operands)
    return generator.add_node(op, *operands)


def apply_normalization(generator, x, shape):
    axis = generator.choose([-1, -1, len(shape) - 1, generator.choose_axis(shape)])
    match op := generator.choose(["LayerNormalization", "LpNormalization", "Softmax", "Reduce"]):
        case "LayerNormalization":
            weights = [add_random_weights(generator, *shape[axis:]) for _ in range(2)]
            return generator.add_node(op, x, *weights, axis=axis)
        case "Reduce":
            op = generator.choose(["ReduceL2", "ReduceMax", "ReduceMean"])
            return generator.add_node_with_axes(op, x, [axis], 18)
    return generator.add_node(op, x, axis=axis)


def apply_self_concat(generator, x, shape):
    """Replaces `apply_concat`, whose mismatched empty operands give uninitialized results."""
    axis = generator.choose_axis(shape)
    return generator.add_node("Concat", x, generator.add_node("Neg", x), axis=axis)


ROW_WISE_TRANSFORMS = [apply_activation, apply_normalization, apply_residual, apply_dense_layer]
ALL_TRANSFORMS = [apply_self_concat if each is apply_concat else each for each in TRANSFORMS]
ALL_TRANSFORMS += ROW_WISE_TRANSFORMS * 7 + [apply_dense_layer] * 10


def try_optimize(model, directory):
    try:
        return OptimizedModel(model, directory)
    except Exception:  # onnxruntime rejects some generated graphs
        return None


def draw_feed(generator, rng, input_dims):
    """Most jobs have valid shapes; others are empty or have unrelated lengths."""
    batch = generator.choose([generator.row_count, generator.row_count, 0, 1, 1, 2, 5])
    time = generator.choose([generator.dynamic_size] * 4 + [0, 1, 7])
    feed = {}
    for name, dims in input_dims.items():
        shape = [dim.dim_value or (batch if dim.dim_param == "batch" else time) for dim in dims]
        if generator.random.random() < 0.1:
            shape[generator.choose_axis(shape)] = generator.choose([0, 1, 2])
        feed[name] = draw_values(rng, np.float32, shape)
    return feed


def check_variant(seed, directory):
    generator, rng = GraphGenerator(seed), np.random.default_rng(seed)
    model = generator.generate_model(ALL_TRANSFORMS, 10)
    input_dims = {info.name: info.type.tensor_type.shape.dim for info in generator.inputs}
    for info in model.graph.input:
        # Without names, onnxruntime assumes no equality that a job could violate.
        for dim in info.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
        if generator.random.random() < 0.15:
            info.type.tensor_type.ClearField("shape")
    produced_names = {name for node in model.graph.node for name in node.output}
    for name in sorted(produced_names & set(generator.shapes) - {model.graph.output[0].name}):
        if generator.random.random() < 0.2:
            model.graph.output.append(
                onnx.helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            )
    if (optimized := try_optimize(model, directory)) is None:
        return "invalid"
    if isinstance(plan := plan_selective_batching(optimized.proto, {}), Refusal):
        return "refused"
    job_count = generator.choose([1, 2, 2, 3, 5, 8])
    session = optimized.open_variant(plan, job_count)
    valid_feeds, invalid_feeds = [], []
    has_einsum = any(node.op_type == "Einsum" for node in model.graph.node)
    for _ in range(24):
        feed = draw_feed(generator, rng, input_dims)
        if has_einsum and not all(value.size for value in feed.values()):
            continue  # onnxruntime's Einsum can divide by zero, which ends the process
        (valid_feeds if try_run(optimized.reference, feed) else invalid_feeds).append(feed)
    if not valid_feeds:
        return "invalid"
    for _ in range(5):
        feeds = generator.random.choices(valid_feeds, k=job_count)
        optimized.assert_variant_is_exact(session, feeds)
    for feed in invalid_feeds:
        jobs = generator.random.sample([feed, *feeds[1:]], job_count)
        try:
            optimized.run_variant(session, jobs)
        except Exception:
            continue
        raise AssertionError(f"an invalid job got a result: {[v.shape for v in feed.values()]}")
    return "batched"


def check_dynamic_batch(seed, directory):
    generator, rng = GraphGenerator(seed), np.random.default_rng(seed)
    generator.row_count = 1
    for info in generator.inputs:
        dims = info.type.tensor_type.shape.dim
        for dim in dims:
            dynamic_size = 1 if dim.dim_param == "batch" else generator.dynamic_size
            dim.dim_value = dim.dim_value or dynamic_size
        generator.shapes[info.name] = shape = tuple(dim.dim_value for dim in dims)
        generator.feed[info.name] = np.ones(shape, np.float32)
    optimized = try_optimize(generator.generate_model(ALL_TRANSFORMS), directory)
    if optimized is None or try_run(optimized.reference, generator.feed) is None:
        return "invalid"
    if (dynamic := make_batch_axis_dynamic(optimized.proto)) is None:
        return "refused"
    feeds = [
        {name: draw_values(rng, np.float32, value.shape) for name, value in generator.feed.items()}
        for _ in range(3)
    ]
    input_axes = RowProof(dynamic).input_axes
    feeds = [feed | {n: feeds[0][n] for n in feed if input_axes[n] is None} for feed in feeds]
    session = optimized.open_session(dynamic)
    if None in (expected := [try_run(optimized.reference, feed) for feed in feeds]):
        return "invalid"
    assert_bit_equal(session.run(None, feeds[0]), expected[0])
    shapes = {name: value.shape for name, value in feeds[0].items()}
    output_axes = prove_batch_invariance(dynamic, input_axes, {}).prove(shapes, feeds[0])
    if isinstance(output_axes, Refusal):
        return "refused"
    batch = feeds[0] | {
        name: np.concatenate([feed[name] for feed in feeds], axis)
        for name, axis in input_axes.items()
        if axis is not None
    }
    (actual,), (axis,) = session.run(None, batch), output_axes.values()
    parts = [actual] * len(feeds) if axis is None else np.split(actual, len(feeds), axis)
    assert_bit_equal(parts, [outputs[0] for outputs in expected])
    return "batched"


def count_outcomes(check_seed, directory):
    outcomes = Counter()
    for seed in range(SEED_COUNT):
        try:
            outcomes[check_seed(seed, directory)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return outcomes


def test_variants_match_solo_runs(tmp_path):
    assert count_outcomes(check_variant, tmp_path)["batched"] > SEED_COUNT / 3


def test_dynamic_batches_match_solo_runs(tmp_path):
    assert count_outcomes(check_dynamic_batch, tmp_path)["batched"] > SEED_COUNT / 4
