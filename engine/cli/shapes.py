"""The flags that set the sizes of dynamic axes. Pure functions."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import click

import engine
from engine.cli.terminal import CommandError

type Shape = tuple[int, ...]

_SHAPE_SEPARATORS = ",xX"


def parse_sizes(text: str, separators: str = ",") -> Shape:
    """Parse ``"1,600"``, split at any character of ``separators``."""
    sizes = re.split(f"[{separators}]", text)
    if not all(size.strip().isdecimal() for size in sizes):
        raise ValueError(f"expected comma-separated non-negative integers, got {text!r}")
    return tuple(map(int, sizes))


def _parse_height_width(text: str) -> Shape:
    if len(sizes := parse_sizes(text, _SHAPE_SEPARATORS)) != 2:
        raise ValueError(f"expected HEIGHT,WIDTH, got {text!r}")
    return sizes


def _parse_shapes(text: str) -> list[tuple[str, Shape]]:
    """Parse ``"a:1,600;b:1x3"``. A name may contain colons, and a scalar has no sizes."""
    shapes = []
    for entry in filter(str.strip, text.split(";")):
        name, _, sizes = (part.strip() for part in entry.rpartition(":"))
        if not name:
            raise ValueError(f"expected NAME:SIZE,SIZE,..., got {entry!r}")
        shapes.append((name, parse_sizes(sizes.strip("[]()"), _SHAPE_SEPARATORS) if sizes else ()))
    return shapes


def _parse_axis_sizes(text: str) -> list[tuple[str, int]]:
    """Parse ``"batch=2,sequence=64"``."""
    axis_sizes = []
    for entry in filter(str.strip, re.split("[,;]", text)):
        name, _, size = (part.strip() for part in entry.rpartition("="))
        if not name or not size.isdecimal():
            raise ValueError(f"expected NAME=SIZE with a non-negative integer SIZE, got {entry!r}")
        axis_sizes.append((name, int(size)))
    return axis_sizes


def _merge_entries(
    context: click.Context, parameter: click.Parameter, values: Sequence[list[tuple[str, Any]]]
) -> dict[str, Any] | None:
    """Merge the entries of every occurrence of a repeatable flag."""
    entries = {}
    for name, value in itertools.chain.from_iterable(values):
        if name in entries:
            raise click.BadParameter(f"{name!r} is given twice")
        entries[name] = value
    return entries or None


_make_repeatable_option = functools.partial(click.option, multiple=True, callback=_merge_entries)
_OPTIONS = [
    _make_repeatable_option(
        "--axis",
        type=_parse_axis_sizes,
        metavar="NAME=SIZE",
        help="The size of a named dynamic axis. Repeatable.",
    ),
    _make_repeatable_option(
        "--shape",
        "--dymShape",
        "--dymDims",
        "shape",
        type=_parse_shapes,
        metavar="SHAPES",
        help='Full shapes by input name: "a:1,600;b:1,3". Repeatable.',
    ),
    click.option(
        "--dymBatch", "dymBatch", type=click.IntRange(1), metavar="N", help="The batch size."
    ),
    click.option(
        "--dymHW", "dymHW", type=_parse_height_width, metavar="H,W", help="Height and width."
    ),
]


def add_shape_options(command: Any) -> Any:
    """Add the flags to ``command``, which passes their values to :func:`apply_shape_flags`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def apply_shape_flags(info: engine.GraphInfo, flags: Mapping[str, Any]) -> list[engine.TensorSpec]:
    """Return the model's input specs, with the sizes that ``flags`` set."""
    specs = _apply_exclusive_flag(info, {**flags, "axis": None})
    return _apply_axis_sizes(specs, flags["axis"] or {})


def _apply_exclusive_flag(
    info: engine.GraphInfo, flags: Mapping[str, Any]
) -> list[engine.TensorSpec]:
    set_flags = {flag: value for flag, value in flags.items() if value is not None}
    if len(set_flags) > 1:
        raise click.UsageError(
            f"give only one of {' and '.join(f'--{flag}' for flag in set_flags)}"
        )
    specs = list(info.inputs)
    if not set_flags:
        return specs
    ((flag, value),) = set_flags.items()
    if isinstance(value, dict):
        info.shapes(value)  # raises for unknown names and incompatible shapes
        return [dataclasses.replace(s, shape=value.get(s.name, s.shape)) for s in specs]
    constrained_specs = []
    for spec in specs:
        batch_axis = info.batching.axes.get(spec.name, 0)
        if flag == "dymBatch":
            sizes = {batch_axis: value} if batch_axis in spec.free_axes else {}
        else:
            other_axes = [axis for axis in spec.free_axes if axis != batch_axis]
            spatial_axes = spec.free_axes if len(spec.shape or ()) == 2 else other_axes[-2:]
            sizes = dict(zip(spatial_axes, value, strict=True)) if len(spatial_axes) == 2 else {}
        shape = spec.shape and tuple(sizes.get(axis, dim) for axis, dim in enumerate(spec.shape))
        constrained_specs.append(dataclasses.replace(spec, shape=shape))
    if constrained_specs == specs and not any(_has_static_sizes(spec, value) for spec in specs):
        declared_inputs = ", ".join(f"{spec.name!r} {spec}" for spec in specs)
        raise CommandError(f"--{flag} fits no input; the model has {declared_inputs or 'none'}")
    return constrained_specs


def _apply_axis_sizes(
    specs: Sequence[engine.TensorSpec], axis_sizes: Mapping[Any, int]
) -> list[engine.TensorSpec]:
    axis_names = {dim for spec in specs for dim in spec.shape or () if isinstance(dim, str)}
    if unknown_names := axis_sizes.keys() - axis_names:
        raise CommandError(
            f"--axis: {min(unknown_names)!r} is not a dynamic axis, or another flag sets it;"
            f" expected one of: {', '.join(map(repr, sorted(axis_names))) or 'none'}"
        )
    return [
        dataclasses.replace(s, shape=s.shape and tuple(axis_sizes.get(d, d) for d in s.shape))
        for s in specs
    ]


def _has_static_sizes(spec: engine.TensorSpec, value: int | Shape) -> bool:
    shape = spec.shape or ()
    return shape[:1] == (value,) or value in (shape[-2:], shape[-3:-1])
