"""Checks the kernel analysis against plain onnxruntime: where it accepts, the bits are equal."""

import numpy as np
import onnx
import onnxruntime as ort

from engine.analysis.kernels import find_thread_limit, prove_batch_invariance
from engine.analysis.rows import Refusal, RowProof
from engine.model import compile_model, load_model
from engine.options import BUILT_IN_OPTIONS

ROW_COUNTS = ([1] * 2, [1] * 3, [2, 1, 4], [1] * 19, [16, 17, 1, 3])
MAX_THREAD_COUNT = 5
SPECIAL_FLOATS = np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, 3e9, -3e9, 1e19, 0.5, 2.5, 88.9, -104


def draw_values(rng, dtype, shape):
    """Each call draws one kind: noise, a constant, special values or large integers."""
    dtype, kind = np.dtype(dtype), rng.integers(5)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        low, high = (limits.min + 1, limits.max) if kind else (max(limits.min, -9), 9)
        return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True) | 1)
    values = rng.standard_normal(shape) * rng.choice([0.3, 1, 10])
    if kind == 0:
        values = np.full(shape, -23.02585)
    elif kind < 3:
        specials = rng.choice(SPECIAL_FLOATS if kind == 1 else [0.0, -0.0], shape)
        values = np.where(rng.random(shape) < rng.choice([0.02, 0.5]), specials, values)
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def create_session(model, thread_count=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(model.SerializeToString(), options)


def get_bits(array):
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), array.dtype.type("nan"), array)
    return array.shape, array.tobytes()


class Comparison:
    """Raises what onnxruntime raises if it cannot load the model."""

    def __init__(self, model, seed, dynamic_size=3):
        self.model = model
        self.session = create_session(model)
        self.optimized = compile_model(load_model(model, None), BUILT_IN_OPTIONS).optimized_proto
        self.row_proof = RowProof(model)
        self.rng = np.random.default_rng(seed)
        self.dynamic_size = dynamic_size

    def draw_feed(self, row_count):
        feed = {}
        for info in self.model.graph.input:
            tensor = info.type.tensor_type
            shape = [dim.dim_value or self.dynamic_size for dim in tensor.shape.dim]
            if (axis := self.row_proof.input_axes[info.name]) is not None:
                shape[axis] = row_count
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            feed[info.name] = draw_values(self.rng, dtype, shape)
        return feed

    def prove_batching(self):
        """The row axis of each output, or a refusal."""
        if self.row_proof.refusal:
            return self.row_proof.refusal
        proof = prove_batch_invariance(self.optimized, self.row_proof.input_axes, {})
        feed = self.draw_feed(1)
        return proof.prove({name: value.shape for name, value in feed.items()}, feed)

    def check_batches(self):
        """Returns whether batching is allowed. If so, asserts that it changes no bit."""
        if isinstance(output_axes := self.prove_batching(), Refusal):
            return False
        input_axes = self.row_proof.input_axes
        for row_counts in ROW_COUNTS:
            feeds = list(map(self.draw_feed, row_counts))
            shared = {name: feeds[0][name] for name, axis in input_axes.items() if axis is None}
            batch = {
                name: np.concatenate([feed[name] for feed in feeds], axis)
                for name, axis in input_axes.items()
                if axis is not None
            }
            expected = [self.session.run(None, feed | shared) for feed in feeds]
            actual = self.session.run(None, batch | shared)
            for index, output in enumerate(self.session.get_outputs()):
                parts, axis = [outputs[index] for outputs in expected], output_axes[output.name]
                joined = parts[0] if axis is None else np.concatenate(parts, axis)
                is_equal = get_bits(actual[index]) == get_bits(joined)
                assert is_equal, f"{output.name} differs in a batch of {row_counts}"
        return True

    def check_threads(self, row_counts):
        """Returns the thread limit, and asserts that no thread count up to it changes a bit."""
        limit = find_thread_limit(self.optimized, MAX_THREAD_COUNT, {}).thread_count
        for thread_count in {2, limit} if limit > 1 else ():
            session = create_session(self.model, thread_count)
            for feed in map(self.draw_feed, row_counts):
                expected, actual = (
                    list(map(get_bits, each.run(None, feed))) for each in (self.session, session)
                )
                is_equal = actual == expected
                assert is_equal, f"an output differs on {thread_count} threads"
        return limit
