"""The documented tolerance."""

import ml_dtypes
import numpy as np
import pytest

from engine.tensors.compare import is_bit_equal, is_close
from tests.support import f32


def is_within_default_tolerance(actual, expected):
    return is_close(actual, expected, None)


def test_bit_equality_tells_zeros_apart_but_not_nans():
    assert is_bit_equal(f32(np.nan, 1), f32(-np.nan, 1))
    assert not is_bit_equal(f32(0.0), f32(-0.0))
    assert not is_bit_equal(f32(1), np.nextafter(f32(1), f32(2)))
    assert not is_bit_equal([{"a": 0.5}], [{"a": 0.500001}])


def test_a_small_tolerance_also_bounds_the_absolute_error():
    assert is_close(f32(1, 0.04), f32(1, 0), 0.05)
    assert not is_close(f32(1e-6), f32(0), 1e-7)


@pytest.mark.parametrize(
    ("dtype", "allowed"),
    [(np.float64, 1e-4), (np.float32, 1e-4), (np.float16, 2**-7), (ml_dtypes.bfloat16, 2**-4)],
)
def test_floats_may_differ_by_a_share_of_the_largest(dtype, allowed):
    expected = np.array([64, 0], dtype)
    assert is_within_default_tolerance(np.array([64, 64 * allowed * 0.9], dtype), expected)
    assert not is_within_default_tolerance(np.array([64, 64 * allowed * 1.1], dtype), expected)


@pytest.mark.parametrize("dtype", [np.int64, ml_dtypes.int4, ml_dtypes.float8_e5m2, str])
def test_other_types_must_be_equal(dtype):
    assert is_within_default_tolerance(
        np.array([7, 1]).astype(dtype), np.array([7, 1]).astype(dtype)
    )
    assert not is_within_default_tolerance(
        np.array([7, 1]).astype(dtype), np.array([7, 2]).astype(dtype)
    )


@pytest.mark.parametrize("masked_value", [np.nan, np.inf, -1e9, -3e38])
def test_a_masked_entry_excuses_nothing(masked_value):
    assert is_within_default_tolerance(f32(masked_value, 1.00001), f32(masked_value, 1))
    assert not is_within_default_tolerance(f32(masked_value, 1.1), f32(masked_value, 1))
    assert not is_within_default_tolerance(f32(0, 1), f32(masked_value, 1))
    assert not is_within_default_tolerance(f32(masked_value, 1), f32(0, 1))


def test_shapes_and_containers():
    assert not is_within_default_tolerance(f32(1), f32(1, 1))
    assert not is_within_default_tolerance(f32(1), None)
    assert is_within_default_tolerance([{"a": 0.5}], [{"a": 0.500001}])
    assert not is_within_default_tolerance([{"a": 0.5}], [{"a": 0.6}])
    assert not is_within_default_tolerance([{"a": 0.5}], [{"b": 0.5}])
