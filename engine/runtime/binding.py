"""Runs through onnxruntime's I/O binding, which lets an output be written over its input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from engine.runtime.ort_session import OrtSession
from engine.tensors.spec import Array


def wrap_array(array: Array) -> Any:
    """An ``OrtValue`` that shares the memory of a contiguous ``array``."""
    return ort.OrtValue.ortvalue_from_numpy(array)


def run_with_binding(
    session: OrtSession,
    names: Sequence[str],
    feed: Mapping[str, Any],
    output_values: Mapping[str, Any],
    run_options: Any,
) -> list[Any]:
    """The outputs as arrays, and ``None`` for those written into ``output_values``.

    ``feed`` holds numeric arrays and ``OrtValue`` objects.
    """
    binding = session.native.io_binding()
    for name, value in feed.items():
        if isinstance(value, np.ndarray):
            binding.bind_cpu_input(name, value)
        else:
            binding.bind_ortvalue_input(name, value)
    returned_names = [name for name in names if name not in output_values]
    for name in returned_names:
        binding.bind_output(name)
    for name, value in output_values.items():
        binding.bind_ortvalue_output(name, value)
    session.native.run_with_iobinding(binding, run_options)
    values = binding.get_outputs_as_ortvaluevector()
    arrays = {name: values[index].numpy() for index, name in enumerate(returned_names)}
    return [arrays.get(name) for name in names]
