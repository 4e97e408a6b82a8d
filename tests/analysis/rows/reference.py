"""Checks a proof against plain onnxruntime: where it accepts, batched runs equal solo runs."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime as ort

from engine.analysis.rows import Refusal, RowProof

Feed = dict[str, np.ndarray]

ROW_COUNTS = ([1, 1], [1, 1, 1], [2, 1], [1, 3], [2, 2], [3, 2, 1], [4, 1, 7], [1] * 8, [17, 16])


def create_session(model: onnx.ModelProto | str, optimize: bool = True) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(
        model if isinstance(model, str) else model.SerializeToString(), options
    )


def try_create_session(
    model: onnx.ModelProto, optimize: bool = False
) -> ort.InferenceSession | None:
    try:
        return create_session(model, optimize)
    except Exception:  # onnxruntime's errors have no other common base.
        return None


def try_run(session: ort.InferenceSession, feed: Feed) -> list | None:
    try:
        return session.run(None, feed)
    except Exception:
        return None


def prove_feed(proof: RowProof, feed: Feed) -> Mapping[str, int | None] | Refusal:
    shapes = {name: array.shape for name, array in feed.items()}
    return proof.prove(shapes, {name: feed[name] for name in proof.decisive})


def make_random_feed(
    model: onnx.ModelProto, proof: RowProof, rng, row_count: int, dynamic_size: int = 3
) -> Feed:
    """Floats on a scale that differs from job to job; integers that index any axis of 2 or more."""
    feed = {}
    for info in model.graph.input:
        axis = proof.input_axes[info.name]
        dims = enumerate(info.type.tensor_type.shape.dim)
        shape = [row_count if i == axis else dim.dim_value or dynamic_size for i, dim in dims]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        if dtype.kind == "f":
            array = rng.integers(-8, 9, shape) * rng.choice([0.125, 1, 1024])
        else:
            array = rng.integers(0, 2, shape)
        feed[info.name] = np.asarray(array, dtype)
    return feed


def check_batched_runs(
    session: ort.InferenceSession,
    proof: RowProof,
    make_feed: Callable[[int], Feed],
    row_counts: Sequence[Sequence[int]] = ROW_COUNTS,
    tolerance: float = 1e-4,
) -> int:
    """Assert that batching changes no result, and return how many batched runs gave results."""
    compared_count = 0
    for run_index, counts in enumerate(row_counts):
        jobs = [make_feed(row_count) for row_count in counts]
        shared = {name: jobs[0][name] for name, axis in proof.input_axes.items() if axis is None}
        jobs = [job | shared for job in jobs]
        axes = prove_feed(proof, jobs[0])
        assert not isinstance(axes, Refusal), axes
        # Every third run has a job full of NaN, which shows even a leak with a weight of zero.
        nan_job_index = run_index % len(jobs) if run_index % 3 == 2 else None
        if nan_job_index is not None:
            jobs[nan_job_index] = {
                name: _fill_with_nan(a) for name, a in jobs[nan_job_index].items()
            } | shared
        joined = {
            name: np.concatenate([job[name] for job in jobs], axis)
            for name, axis in proof.input_axes.items()
            if axis is not None
        }
        solo_results, batched = (
            [try_run(session, job) for job in jobs],
            try_run(session, joined | shared),
        )
        assert (batched is None) == any(solo is None for solo in solo_results), f"fails at {counts}"
        if batched is None:
            continue
        compared_count += 1
        for index, output in enumerate(session.get_outputs()):
            parts = _split_rows(_convert_to_array(batched[index]), axes[output.name], counts)
            for job, (part, solo) in enumerate(zip(parts, solo_results, strict=True)):
                assert part.shape == _convert_to_array(solo[index]).shape, (output.name, counts)
                if job != nan_job_index:
                    _assert_close(part, _convert_to_array(solo[index]), tolerance)
    return compared_count


def _fill_with_nan(array: np.ndarray) -> np.ndarray:
    return np.full_like(array, np.nan) if array.dtype.kind == "f" else array


def _convert_to_array(result) -> np.ndarray:
    if isinstance(result, list):
        return np.array([list(scores.values()) for scores in result])
    return result


def _split_rows(batched: np.ndarray, axis: int | None, counts: Sequence[int]) -> list[np.ndarray]:
    if axis is None:
        return [batched] * len(counts)
    per_row, remainder = divmod(batched.shape[axis], sum(counts))
    assert per_row >= 1
    assert remainder == 0
    return np.split(batched, np.cumsum(counts)[:-1] * per_row, axis)


def _assert_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    if expected.dtype.kind == "f":
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
        tolerance = max(tolerance, 4 * float(np.finfo(expected.dtype).eps))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(actual, expected)
