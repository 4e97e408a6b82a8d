"""Every rule against ONNX's own operator tests, with each axis in turn made the row axis."""

import warnings
from collections.abc import Iterator

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_cases

from engine.analysis.rows import RowProof
from engine.analysis.rows.graph import read_model
from engine.analysis.rows.interpreter import Context, interpret_graph
from engine.analysis.rows.values import UnprovenError
from tests.analysis.rows import reference

Case = tuple[onnx.ModelProto, reference.Feed]


@pytest.fixture(scope="module")
def cases() -> list[Case]:
    """The cases that onnxruntime runs, on plain tensors of modest size."""
    with warnings.catch_warnings(action="ignore"):
        all_cases = node_cases.collect_testcases(None)
    runnable_cases = []
    for case in all_cases:
        inputs, outputs = case.data_sets[0]
        if len(case.model.graph.node) > 20 or not all(map(_is_plain, [*inputs, *outputs])):
            continue
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        model.ir_version = 10
        for info in model.graph.output:
            info.type.tensor_type.ClearField("shape")
        feed = {i.name: np.asarray(a) for i, a in zip(model.graph.input, inputs, strict=True)}
        if not reference.try_create_session(model):
            # Most revisions that are too new for onnxruntime only add types.
            model.opset_import[0].version = min(model.opset_import[0].version, 21)
        if reference.try_create_session(model):
            runnable_cases.append((model, feed))
    return runnable_cases


def _is_plain(value) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic)
    return is_array and value.dtype.isbuiltin == 1 and value.size < 10_000


def _make_model_with_rows(case: Case, axes: dict[str, int]) -> onnx.ModelProto:
    """The model with these axes dynamic, and its other inputs turned into constants."""
    model = onnx.ModelProto()
    model.CopyFrom(case[0])
    del model.graph.input[:]
    for name, array in case[1].items():
        if name in axes:
            dims = ["batch" if i == axes[name] else n for i, n in enumerate(array.shape)]
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, dtype, dims))
        else:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def _iterate_row_axes(feed: reference.Feed) -> Iterator[dict[str, int]]:
    """Each axis of each input: alone, and with the axes that line up with it from either end."""
    seen = []
    for name, array in feed.items():
        for axis, size in enumerate(array.shape if array.size else ()):
            choices = [{name: axis}]
            for position in (axis, axis - array.ndim):
                fits = {n: a for n, a in feed.items() if a.size and -a.ndim <= position < a.ndim}
                choices.append(
                    {n: position % a.ndim for n, a in fits.items() if a.shape[position] == size}
                )
            for choice in choices:
                if choice not in seen:
                    seen.append(choice)
                    yield choice


def test_inferred_shapes_and_elements_match_onnxruntime(cases):
    checked = 0
    for case in cases:
        try:
            predicted = interpret_graph(
                read_model(_make_model_with_rows(case, {})), [], {}, Context(lambda step: None)
            )
        except UnprovenError:
            continue
        actual = reference.try_run(reference.try_create_session(case[0]), case[1]) or []
        for value, array in zip(predicted, actual, strict=False):
            checked += 1
            pairs = list(zip(value.shape, array.shape, strict=True))
            if value.elements is not None:
                pairs += zip(value.elements.flat, array.flat, strict=True)
            known = [(a, b) for a, b in pairs if isinstance(a, int | float)]
            np.testing.assert_array_equal(*np.reshape(known, (-1, 2)).T, case[0].graph.name)
    assert checked > 900


def test_accepted_operator_cases_match_solo_runs(cases):
    rng, batched, failures = np.random.default_rng(0), 0, []
    for case in cases:
        for axes in _iterate_row_axes(case[1]):
            model = _make_model_with_rows(case, axes)
            proof = RowProof(model)
            if proof.refusal or not (session := reference.try_create_session(model)):
                continue

            def make_feed(rows: int, axes=axes, feed=case[1]) -> reference.Feed:
                job = {}
                for name, axis in axes.items():
                    job[name] = feed[name].take(rng.integers(0, feed[name].shape[axis], rows), axis)
                    if job[name].dtype.kind == "f":
                        job[name] = job[name] * float(rng.choice([0.5, 1, 2]))
                return job

            try:
                batched += bool(
                    reference.check_batched_runs(
                        session, proof, make_feed, [[1, 1], [2, 5], [1, 3, 2]]
                    )
                )
            except AssertionError as failure:
                failures.append(f"{model.graph.name} {axes}: {failure}")
    assert not failures, "\n".join(failures)
    assert batched > 1000
