"""The variables of a decoder's key-value cache, from the names that exporters give its tensors."""

import re
from pathlib import Path

import numpy as np

from engine.analysis.attention_cache import find_head_widths
from engine.errors import InvalidModelError
from engine.model import ModelSource, capture_source, load_model, read_model_summary
from engine.options import StrPath, Variable
from engine.tensors.spec import Shape, TensorSpec

_PAST_PREFIX = re.compile(r"past(_key_values?(?=[._]))?")
_PRESENT_PREFIXES = "present", "present_key_values", "present_key_value"
_CROSS_ATTENTION = re.compile(r"encoder|cross")
_BATCH_AXIS = re.compile(r"batch", re.IGNORECASE)
_LENGTH_AXIS = re.compile(r"past|seq|len|time|token", re.IGNORECASE)


def infer_cache_variables(
    model: ModelSource, *, data_dir: StrPath | None = None
) -> dict[str, Variable]:
    """The ``variables`` for ``add_graph`` that keep a decoder's cache in each stream.

    Each ``past_key_values.*`` input is updated by its ``present.*`` output, and starts empty, with
    a batch size of 1. Cross-attention caches, which no step updates, stay ordinary inputs.
    """
    source, directory = capture_source(model), None if data_dir is None else Path(data_dir)
    summary = read_model_summary(source, directory)
    pairs = [
        (spec, present_name)
        for spec in summary.inputs
        if (match := _PAST_PREFIX.match(spec.name)) and not _CROSS_ATTENTION.search(spec.name)
        for prefix in _PRESENT_PREFIXES
        if (present_name := prefix + spec.name[match.end() :]) in summary.outputs.names
    ]
    if not pairs:
        raise InvalidModelError(
            "the model has no past_key_values.* input with a present.* output; its inputs are "
            + ", ".join(map(repr, summary.inputs.names[:8]))
        )
    head_widths: dict[str, int] = {}
    if any(len(spec.free_axes) > 2 for spec, _ in pairs):
        proto = load_model(source, directory).proto
        head_widths = find_head_widths(proto) if proto else {}
    return {
        spec.name: Variable(name, np.zeros(_get_empty_shape(spec, head_widths), spec.dtype))
        for spec, name in pairs
    }


def _get_empty_shape(spec: TensorSpec, head_widths: dict[str, int]) -> Shape:
    dims = list(spec.shape or ())
    if spec.name in head_widths:
        dims[-1] = head_widths[spec.name]
    dynamic_axes = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int)]
    length_axes = [axis for axis in dynamic_axes if _LENGTH_AXIS.search(str(dims[axis]))]
    # Without telling names, the batch axis precedes the length.
    length_axes = length_axes or [
        axis for axis in dynamic_axes[-1:] if not _BATCH_AXIS.search(str(dims[axis]))
    ]
    if len(length_axes) != 1 or len(dynamic_axes) > 2:
        raise InvalidModelError(
            f"cannot infer an empty cache for input {spec.name!r}, which is {spec}; "
            "bind it with engine.Variable(update=..., initial=...)"
        )
    return tuple(
        dim if isinstance(dim, int) else int(axis != length_axes[0])
        for axis, dim in enumerate(dims)
    )
