"""What a user can set, checked by name: build options and the per-graph declarations."""

import difflib
import math
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypedDict, cast

from engine.errors import InvalidArgumentError

type StrPath = str | os.PathLike[str]


class BuildOptions(TypedDict, total=False):
    """Every option but ``device``, which ``Session`` also takes by position."""

    device_options: Mapping[str, Any]
    """Handed to the device's execution provider."""
    threads: int | None
    """Threads for one run. ``None`` lets the engine choose by load."""
    optimization: Literal["none", "basic", "extended", "all"]
    rewrite: bool
    """Let a busy graph be rewritten, where that measures faster and is within ``tolerance``."""
    tolerance: float | None
    """The relative error that batching, threads and rewrites may add. ``None`` is exact on the
    CPU, except with ``pad`` or ``assume_independent``. 0 is exact everywhere."""
    memory_reuse: bool
    """Keep working memory from one run to the next."""
    config: Mapping[str, str]
    """Raw onnxruntime session config entries."""
    custom_ops: Sequence[StrPath]
    """Shared libraries that hold custom operators."""
    profile: StrPath | None
    """A directory that gets onnxruntime's profile when the graph is freed."""


class Options(BuildOptions, total=False):
    """How a graph is built. Graph options go over session options, over process defaults."""

    device: str | Sequence[str]
    """A list selects, for each graph, the first device on which it builds."""


BUILT_IN_OPTIONS: Options = {
    "device": "cpu",
    "device_options": {},
    "threads": None,
    "optimization": "all",
    "rewrite": True,
    "tolerance": None,
    "memory_reuse": True,
    "config": {},
    "custom_ops": (),
    "profile": None,
}
_process_defaults: Options = {}


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def _is_tolerance(value: object) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return value is None or (is_number and 0 <= cast(float, value) <= 1)


def _is_device(value: object) -> bool:
    names = value if isinstance(value, list | tuple) else [value]
    return bool(names) and all(isinstance(name, str) for name in names)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "device": ("a device name such as 'cpu' or 'cuda:1', or a list of them", _is_device),
    "device_options": ("a mapping", lambda v: isinstance(v, Mapping)),
    "threads": ("None or 1 to 1024", lambda v: v is None or (_is_count(v) and v <= 1024)),
    "optimization": (
        "'none', 'basic', 'extended' or 'all'",
        lambda v: isinstance(v, str) and v in ("none", "basic", "extended", "all"),
    ),
    "rewrite": ("True or False", lambda v: isinstance(v, bool)),
    "tolerance": ("None or a relative error from 0 to 1", _is_tolerance),
    "memory_reuse": ("True or False", lambda v: isinstance(v, bool)),
    "config": (
        "a mapping from text to text",
        lambda v: isinstance(v, Mapping) and all(isinstance(s, str) for s in (*v, *v.values())),
    ),
    "custom_ops": (
        "a list of paths",
        lambda v: isinstance(v, list | tuple) and all(map(_is_path, v)),
    ),
    "profile": ("None or a directory", lambda v: v is None or _is_path(v)),
}


def format_suggestions(name: object, known: Iterable[str]) -> str:
    """The end of an error message about an unknown name: what the user may have meant."""
    names = list(known)
    if len(names) <= 8:
        return f"known: {', '.join(map(repr, names)) or 'none'}"
    matches = difflib.get_close_matches(str(name)[:200], names, n=3, cutoff=0)
    return f"closest: {', '.join(map(repr, matches))}"


def check_count(name: str, value: Any) -> int:
    if not _is_count(value) or value > sys.maxsize:
        raise InvalidArgumentError(f"{name} must be a positive integer, got {_format_value(value)}")
    return int(value)


def check_seconds(name: str, value: Any) -> float:
    if (seconds := _convert_to_float(value)) >= 0:
        return seconds
    raise InvalidArgumentError(
        f"{name} must be a number of seconds, 0 or more, got {_format_value(value)}"
    )


def check_timeout(value: Any) -> float:
    """A negative timeout, as from ``deadline - now``, acts as 0."""
    return 0.0 if _convert_to_float(value) < 0 else check_seconds("timeout", value)


def check_priority(value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise InvalidArgumentError(f"priority must be an integer, got {value!r}")
    return int(value)


def _convert_to_float(value: Any) -> float:
    """NaN for anything but a real number within the range of a float."""
    try:
        return float(value) if isinstance(value, float | int | numbers.Real) else math.nan
    except OverflowError:
        return math.nan


def _format_value(value: object) -> str:
    is_huge = isinstance(value, int) and value.bit_length() > 128
    return "an integer of more than 128 bits" if is_huge else repr(value)


def check_names(name: str, value: Any) -> tuple[str, ...]:
    """A list of names, in order and without repeats."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else None
    if names is None or not all(isinstance(item, str) for item in names):
        raise InvalidArgumentError(f"{name} must be a list of names, got {value!r}")
    return tuple(dict.fromkeys(names))


def merge_options(base: Options, over: Mapping[str, Any]) -> Options:
    """Check ``over`` and lay it on ``base``. ``config`` merges key by key."""
    merged: dict[str, Any] = dict(base)
    if "device" in over and get_device_kind(over["device"]) != get_device_kind(base.get("device")):
        merged["device_options"] = {}  # they were meant for the other device
    for name, value in over.items():
        if name not in _RULES:
            raise InvalidArgumentError(
                f"unknown option {name!r}; {format_suggestions(name, _RULES)}"
            )
        expected, accepts = _RULES[name]
        if not accepts(value):
            raise InvalidArgumentError(f"option {name!r} must be {expected}, got {value!r}")
        merged[name] = _capture_option(name, value)
    merged["config"] = {**base.get("config", {}), **merged.get("config", {})}
    return cast(Options, merged)


def get_device_kind(device: object) -> str:
    """The name without its index. For a list, that of its first device."""
    if isinstance(device, list | tuple) and device:
        device = device[0]
    return str(device).lower().partition(":")[0]


def _capture_option(name: str, value: Any) -> Any:
    """A graph may be built again later, when the caller's dict or directory is another."""
    if name == "device" and not isinstance(value, str):
        return tuple(value)
    if name == "custom_ops":
        return tuple(map(os.path.abspath, value))
    if name == "profile" and value is not None:
        return os.path.abspath(value)
    if name == "threads" and value is not None:
        return int(value)
    if name == "tolerance" and value is not None:
        return float(value)
    return dict(value) if isinstance(value, Mapping) else value


def set_default_options(**options: Any) -> None:
    """Replace the process's default :class:`Options`, for sessions opened from now on."""
    global _process_defaults
    _process_defaults = merge_options({}, options)


def get_default_options() -> Options:
    """The options that a new session starts from."""
    return merge_options(BUILT_IN_OPTIONS, _process_defaults)


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How a graph's jobs are batched. ``batching=True`` is ``Batching()``."""

    max_batch_size: int | None = None
    """The most rows in a batch. A job with more runs alone."""
    assume_independent: bool = False
    """Batch without a proof, along each tensor's first free axis. Still checked on real jobs."""
    pad: Mapping[str, Any] | None = None
    """Input name to the value that pads it, so that jobs of different lengths share a batch."""

    def __post_init__(self) -> None:
        if self.max_batch_size is not None:
            check_count("max_batch_size", self.max_batch_size)
        if not isinstance(self.assume_independent, bool):
            raise InvalidArgumentError("assume_independent must be True or False")
        if self.pad is not None and not isinstance(self.pad, Mapping):
            raise InvalidArgumentError("pad must map input names to their padding values")


@dataclass(frozen=True, eq=False)
class Variable:
    """Binds a graph input, or an initializer, to a variable of the session."""

    update: str | None = None
    """The tensor that is written back after each run."""
    initial: Any = None
    """The value until one is written. An initializer's own value by default."""
    _: KW_ONLY
    name: str | None = None
    """The variable's name in the session, if it is not the input's."""

    def __post_init__(self) -> None:
        for field, value in ("update", self.update), ("name", self.name):
            if value is not None and not isinstance(value, str):
                raise InvalidArgumentError(f"Variable's {field} must be a name, got {value!r}")


@dataclass(frozen=True)
class CheckpointOp:
    """Ops of one graph to run around a save or a restore, with no other job in between."""

    graph: str
    _: KW_ONLY
    before_save: str = ""
    after_save: str = ""
    before_restore: str = ""
    after_restore: str = ""
    variables: Sequence[str] | None = None
    """What is saved or restored: ``None`` for every variable, empty to run only the ops."""
