"""Differential runs of one-node models, which confirm the allowlist on this machine.

onnxruntime selects kernels by the CPU's features, so the source alone does not settle invariance.
A probe can only withdraw an entry. Results are cached for the process. Any thread may call.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.random import Generator, default_rng
from onnx import helper, numpy_helper

from engine.errors import InvalidModelError
from engine.options import BUILT_IN_OPTIONS
from engine.runtime.ort_session import OrtSession, SerializedModel
from engine.tensors.compare import is_bit_equal
from engine.tensors.spec import Array

ROWS = -1
"""Marks the row axis in an operand's shape. An operand without one is an initializer."""

_OPSETS = {"": 23, "ai.onnx.ml": 3, "com.microsoft": 1}
_ROW_COUNT = 33
_BATCH_SIZES = 2, 3, 5, 8, _ROW_COUNT
_SPECIAL_VALUES = np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, 3e9, -104.0
_LOG_MEL_SILENCE = -23.02585

type Config = tuple[tuple[str, str], ...]
type Operand = tuple[str, tuple[int, ...]] | None
"""A dtype's name and a shape; ``"axes"`` and their values; or ``None`` for an omitted input."""


@dataclass(frozen=True, slots=True)
class Probe:
    op: str
    operands: tuple[Operand, ...]
    attributes: tuple[tuple[str, Any], ...] = ()
    is_elementwise: bool = False
    """Threads then only move elements between packets, which batching does far more often."""


@functools.cache
def confirm_batch_invariance(probe: Probe, config: Config) -> bool:
    model, feed, row_axes = _make_model(probe)
    try:
        session = _create_session(model, config, 1)
    except InvalidModelError:
        return False

    def run_rows(start: int, stop: int) -> Array:
        rows = {name: feed[name].take(range(start, stop), axis) for name, axis in row_axes.items()}
        return np.asarray(session.run(["y"], rows, None)[0])

    expected = [run_rows(index, index + 1) for index in range(_ROW_COUNT)]
    for size in _BATCH_SIZES:
        batched = run_rows(_ROW_COUNT - size, _ROW_COUNT)
        row_axis = np.flatnonzero(np.array(batched.shape) != expected[0].shape)[0]
        if not is_bit_equal(batched, np.concatenate(expected[-size:], row_axis)):
            return False
    return True


@functools.cache
def confirm_thread_invariance(probe: Probe, config: Config, thread_count: int) -> bool:
    if probe.is_elementwise:
        return confirm_batch_invariance(probe, config)
    model, feed, row_axes = _make_model(probe)
    try:
        sessions = [_create_session(model, config, count) for count in (1, thread_count)]
    except InvalidModelError:
        return False
    for size in 1, 3, _ROW_COUNT:
        rows = {name: feed[name].take(range(-size, 0), axis) for name, axis in row_axes.items()}
        if not is_bit_equal(*(session.run(["y"], rows, None) for session in sessions)):
            return False
    return True


def _create_session(model: bytes, config: Config, thread_count: int) -> OrtSession:
    return OrtSession(
        SerializedModel(model), {**BUILT_IN_OPTIONS, "config": dict(config)}, thread_count
    )


def _make_model(probe: Probe) -> tuple[bytes, Mapping[str, Array], Mapping[str, int]]:
    """The serialized model, inputs of ``_ROW_COUNT`` rows, and the row axis of each input."""
    generator = default_rng(0)
    names = [f"x{index}" if operand else "" for index, operand in enumerate(probe.operands)]
    feed, row_axes, inputs, initializers = {}, {}, [], []
    for name, (dtype, shape) in zip(filter(None, names), filter(None, probe.operands), strict=True):
        if dtype == "axes" or ROWS not in shape:
            value = np.array(shape) if dtype == "axes" else _draw_values(generator, dtype, shape)
            initializers.append(numpy_helper.from_array(value, name))
            continue
        row_axes[name] = axis = shape.index(ROWS)
        rows = _draw_rows(generator, dtype, shape[:axis] + shape[axis + 1 :])
        feed[name] = np.moveaxis(rows, 0, axis)
        dims = ["rows" if size == ROWS else size for size in shape]
        element_type = helper.np_dtype_to_tensor_dtype(rows.dtype)
        inputs.append(helper.make_tensor_value_info(name, element_type, dims))
    domain, _, op_type = probe.op.rpartition(".")
    node = helper.make_node(op_type, names, ["y"], domain=domain, **dict(probe.attributes))
    graph = helper.make_graph(
        [node], "probe", inputs, [onnx.ValueInfoProto(name="y")], initializers
    )
    opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    return model.SerializeToString(), feed, row_axes


def _draw_values(generator: Generator, dtype: str, shape: tuple[int, ...]) -> Array:
    if np.dtype(dtype).kind == "f":
        return np.asarray(generator.standard_normal(shape), dtype)
    limits = np.iinfo(dtype)
    return np.asarray(generator.integers(limits.min, limits.max, shape, endpoint=True), dtype)


def _draw_rows(generator: Generator, dtype: str, row_shape: tuple[int, ...]) -> Array:
    """Random rows. Of floats, one is constant and a few hold special values."""
    rows = _draw_values(generator, dtype, (_ROW_COUNT, *row_shape))
    if rows.dtype.kind == "f":
        rows[0] = _LOG_MEL_SILENCE
        for index, value in enumerate(_SPECIAL_VALUES, 1):
            rows[index] = np.where(generator.random(row_shape) < 0.5, value, rows[index])
    return rows
