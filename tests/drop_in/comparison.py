"""Compares the drop-in with plain onnxruntime."""

import numpy as np
import onnxruntime as ort


def make_settings(**attributes):
    """``SessionOptions`` with one intra-op thread, unless ``attributes`` says otherwise."""
    settings = ort.SessionOptions()
    for name, value in {"intra_op_num_threads": 1, "log_severity_level": 4, **attributes}.items():
        setattr(settings, name, value)
    return settings


def get_graph_stats(model):
    session, name = model.engine_graph
    return session.stats()["graphs"][name]


def assert_identical(actual, expected):
    """The same Python types, and in arrays the same bits."""
    assert type(actual) is type(expected)
    if isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_identical(actual_item, expected_item)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype == object:
            assert actual.tolist() == expected.tolist()
        else:
            assert actual.tobytes() == expected.tobytes()
    else:
        assert actual == expected
