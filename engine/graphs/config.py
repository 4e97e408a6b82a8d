"""The arguments of ``add_graph``, checked and captured in the caller. Immutable."""

import contextlib
import copy
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import InvalidArgumentError
from engine.options import Batching, Options, StrPath, Variable, check_names, check_seconds
from engine.runtime.limits import get_available_memory

_MIN_CHECKED_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True)
class GraphConfig:
    name: str
    options: Options
    batching: Batching | None
    variables: Mapping[str, Variable]
    ops: Mapping[str, Mapping[str, str]]
    prints: Sequence[str]
    summaries: Sequence[str]
    gears: Sequence[Any]
    data_directory: Path | None
    is_lazy: bool
    idle_timeout: float
    """``inf`` if there is none."""


def create_graph_config(
    name: str,
    options: Options,
    batching: bool | Batching,
    variables: Mapping[str, Variable] | None,
    ops: Mapping[str, Mapping[str, str]] | None,
    prints: Sequence[str],
    summaries: Sequence[str],
    gears: Sequence[Any] | None,
    data_dir: StrPath | None,
    lazy: bool,
    idle_timeout: float | None,
) -> GraphConfig:
    if not isinstance(batching, bool | Batching):
        raise InvalidArgumentError(f"batching must be True, False or a Batching, got {batching!r}")
    variables, ops = {} if variables is None else variables, {} if ops is None else ops
    if not _is_mapping_of(variables, Variable):
        raise InvalidArgumentError("variables must map input names to engine.Variable")
    if not _is_mapping_of(ops, Mapping) or not all(
        op and _is_mapping_of(op, str) for op in ops.values()
    ):
        raise InvalidArgumentError("ops must map each op's name to {variable: tensor}")
    if "" in ops:
        raise InvalidArgumentError("an op needs a name: the empty one does nothing")
    if gears is not None and (not isinstance(gears, list | tuple | range) or not gears):
        raise InvalidArgumentError(f"gears must be a list that is not empty, got {gears!r}")
    if not isinstance(data_dir, str | os.PathLike | None):
        raise InvalidArgumentError(f"data_dir must be a directory, got {data_dir!r}")
    if not isinstance(lazy, bool):
        raise InvalidArgumentError(f"lazy must be True or False, got {lazy!r}")
    return GraphConfig(
        name,
        options,
        Batching() if batching is True else copy.deepcopy(batching) or None,
        {key: replace(v, initial=_copy_initial(key, v.initial)) for key, v in variables.items()},
        {op: dict(assignments) for op, assignments in ops.items()},
        check_names("prints", prints),
        check_names("summaries", summaries),
        tuple(copy.deepcopy(gears or ())),
        None if data_dir is None else Path(data_dir).absolute(),
        lazy,
        math.inf if idle_timeout is None else check_seconds("idle_timeout", idle_timeout),
    )


def _copy_initial(key: str, initial: Any) -> Any:
    """The copy of a broadcast array is dense, so it may be far larger than the caller's."""
    nbytes = initial.nbytes if isinstance(initial, np.ndarray) else 0
    with contextlib.suppress(MemoryError):
        if nbytes < _MIN_CHECKED_BYTES or nbytes < get_available_memory():
            return copy.deepcopy(initial)
    size = f", which has {nbytes:,} bytes" if nbytes else ""
    raise InvalidArgumentError(f"no memory to copy the initial value of variable {key!r}{size}")


def _is_mapping_of(value: object, kind: type) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and isinstance(item, kind) for key, item in value.items()
    )
