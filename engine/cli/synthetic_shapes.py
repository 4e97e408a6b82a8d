"""Chooses the sizes of dynamic axes for generated inputs. Pure functions."""

import re
from collections.abc import Sequence

import engine
from engine.cli.shapes import Shape

_SEQUENCE_LENGTH = 128
_IMAGE_SIZE = 224
_CHANNEL_COUNT = 3

# The first pattern found in an axis's lower-case name applies.
_SIZES_BY_NAME = {
    r"batch|^[nb]$": 1,
    r"^past[^+]*$": 0,  # An empty KV cache is consistent with any mask and sequence length.
    r"height|width|^[hw]$": _IMAGE_SIZE,
    r"channel|^c$": _CHANNEL_COUNT,
    r"samples": 16_000,  # One second of speech.
    r"head_(dim|size)|cache_dim": 64,
    r"seq|len|token|time|frame": _SEQUENCE_LENGTH,
}


def choose_minimal_shapes(
    info: engine.GraphInfo, specs: Sequence[engine.TensorSpec]
) -> dict[str, Shape]:
    """Return a shape for each of ``specs``, with 1 for each dynamic axis that no flag set."""
    sizes = _get_named_sizes(info, specs)
    return {
        spec.name: tuple(d if isinstance(d, int) else sizes.get(d, 1) for d in spec.shape or ())
        for spec in specs
    }


def choose_typical_shapes(
    info: engine.GraphInfo, specs: Sequence[engine.TensorSpec]
) -> dict[str, Shape]:
    """Return the shapes of one typical request. Axes of the same name get the same size."""
    sizes = _get_named_sizes(info, specs)
    shapes = {}
    for spec in specs:
        shape = []
        for axis, dim in enumerate(spec.shape or ()):
            if not isinstance(dim, int):
                size = _choose_axis_size(spec, axis, info.batching.axes.get(spec.name) or 0)
                dim = sizes.setdefault(dim, size) if dim else size
            shape.append(dim)
        shapes[spec.name] = tuple(shape)
    return shapes


def _choose_axis_size(spec: engine.TensorSpec, axis: int, batch_axis: int) -> int:
    shape = spec.shape or ()
    for pattern, size in _SIZES_BY_NAME.items():
        if re.search(pattern, str(shape[axis] or "").lower()):
            return size
    if axis == batch_axis:
        return 1
    if len(shape) == 4:
        is_channels_last = shape[3] in (1, 3, 4)
        return _CHANNEL_COUNT if axis == 1 and not is_channels_last else _IMAGE_SIZE
    return _SEQUENCE_LENGTH


def _get_named_sizes(
    info: engine.GraphInfo, specs: Sequence[engine.TensorSpec]
) -> dict[str | None, int]:
    """Return the size that ``specs`` set for each named dynamic axis of the model."""
    return {
        dim: size
        for spec in specs
        for dim, size in zip(info.inputs[spec.name].shape or (), spec.shape or (), strict=False)
        if isinstance(dim, str) and isinstance(size, int)
    }
