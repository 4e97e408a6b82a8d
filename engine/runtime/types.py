"""Between onnxruntime's types and numpy's, including those that its binding cannot convert."""

import ctypes
import re
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

from engine.tensors.spec import Array, TensorSpec, is_ml_dtype


def _parse_dtype(name: str) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name.upper()))


def read_spec(arg: Any) -> TensorSpec:
    """Read a ``NodeArg``, whose type is spelled like ``seq(map(int64,tensor(float)))``."""
    *outer, element = re.findall(r"\w+", arg.type)
    containers = tuple(
        word for word in outer if word in ("seq", "map", "optional", "sparse_tensor")
    )
    keys = _parse_dtype(outer[outer.index("map") + 1]) if "map" in outer else None
    # A scalar and an unknown rank both show as []; only the model can tell them apart.
    return TensorSpec(arg.name, _parse_dtype(element), tuple(arg.shape) or None, containers, keys)


def is_exotic(spec: TensorSpec) -> bool:
    """Whether it is a tensor that onnxruntime's binding cannot convert."""
    return is_ml_dtype(spec.dtype) and spec.containers in ((), ("optional",))


def to_ort_value(array: Array) -> Any:
    """Wrap a contiguous array of any numeric type."""
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    # onnxruntime takes the shape from the array, but reads narrow types packed from its start.
    packed = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    carrier = np.zeros(array.shape, f"u{array.itemsize}")
    carrier.reshape(-1).view(np.uint8)[: packed.size] = packed
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(carrier, code)


def from_ort_value(value: Any, spec: TensorSpec) -> Any:
    if not value.has_value():
        return None
    if not is_exotic(spec):
        return value.numpy().copy()  # it may be an input's memory
    size = value.tensor_size_in_bytes()
    raw = ctypes.string_at(value.data_ptr(), size) if size else b""
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw)
    return numpy_helper.to_array(tensor).copy()
