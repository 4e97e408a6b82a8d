"""ONNX's operator tests: each one that plain onnxruntime passes, passes through the engine."""

import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases

from tests.support import make_reference_runner


def convert_value(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def is_match(actual, expected, case):
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(
            map(is_match, actual, expected, [case] * len(expected), strict=True)
        )
    if expected is None or actual is None:
        return actual is expected
    expected = np.asarray(expected)
    if actual.shape != expected.shape or (
        actual.dtype != expected.dtype and expected.dtype.kind != "U"
    ):
        return False
    if expected.dtype.kind in "OUbiu":
        return actual.tolist() == expected.tolist()
    complex_arrays = [array.astype(np.complex128) for array in (actual, expected)]
    return np.allclose(*complex_arrays, case.rtol, case.atol, equal_nan=True)


def passes_case(case, run):
    graph = case.model.graph
    for inputs, outputs in case.data_sets:
        result = run({i.name: convert_value(v) for i, v in zip(graph.input, inputs, strict=False)})
        pairs = zip(graph.output, outputs, strict=True)
        if not all(
            is_match(result[o.name], convert_value(expected), case) for o, expected in pairs
        ):
            return False
    return True


def test_operator_cases(one_worker):
    with warnings.catch_warnings(action="ignore"):
        cases = node_cases.collect_testcases(None)
    case_count, failures = 0, {}
    for case in cases:
        try:
            if not passes_case(case, make_reference_runner(case.model)):
                continue
        except Exception:  # onnxruntime lacks the operator or the type
            continue
        case_count += 1
        try:
            one_worker.add_graph("case", case.model, replace=True)
            if not passes_case(case, lambda inputs: one_worker.run_graph("case", inputs)):
                failures[case.name] = "wrong result"
        except Exception as error:
            failures[case.name] = repr(error)
    assert failures == {}
    assert case_count > 1000
