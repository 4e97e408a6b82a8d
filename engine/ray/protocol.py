"""The messages between the client and a replica. Pure data and pure functions.

Jobs are encoded in columns, since pickling a thousand small arrays costs more than running them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from engine.execution.backend import BatchingInfo
from engine.options import Batching, Options
from engine.tensors.spec import Shape, Specs, copy_value


@dataclass(frozen=True)
class ModelPayload:
    """A graph for a replica to add. It is put in the object store once."""

    model_bytes: bytes
    weights: Any
    """An object reference to the model's external data, or ``None``."""
    options: Options
    batching: Batching | None
    is_full_graph: bool
    idle_timeout: float


@dataclass(frozen=True)
class ModelDescription:
    """What a replica reports about a graph that it has added."""

    inputs: Specs
    overridable: Specs
    outputs: Specs
    metadata: Mapping[str, Any]
    batching: BatchingInfo


class StoredTensor(NamedTuple):
    """Stands for an array in a replica's tensor store."""

    key: int
    shape: Shape
    dtype: np.dtype[Any]
    nbytes: int


class JobGroup(NamedTuple):
    """Jobs with one input signature."""

    layout: tuple[tuple[str, Shape, np.dtype[Any]], ...]
    job_count: int
    columns: Sequence[Any]
    """For each input, the jobs' joined bytes or a list. In a list, an ``int`` is a store key."""


@dataclass(frozen=True)
class RunRequest:
    id: int
    graph_key: str
    output_names: Sequence[str]
    stored_names: Collection[str]
    """The outputs that go to the tensor store and are not sent."""
    priority: int
    groups: Sequence[JobGroup]
    released_keys: Sequence[int | str]
    """Tensors and graphs that the replica may free."""


@dataclass(frozen=True)
class RunReply:
    columns: Sequence[Any]
    """For each output name, the values of the jobs that succeeded."""
    errors: Mapping[int, Exception | int]
    """By the job's index in the request. An ``int`` is a key that the tensor store lacks."""
    seconds: float
    batching: BatchingInfo
    batch_sizes: Sequence[int]
    """The job count of each of the graph's batched runs since the replica's last reply."""


def intern_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Unpickling creates a new dtype, and the fast path of input capture compares by identity."""
    return np.dtype(dtype.type)


def intern_spec_dtypes(specs: Specs) -> Specs:
    return Specs(replace(spec, dtype=intern_dtype(spec.dtype)) for spec in specs)


def pack_input_column(values: Sequence[Any]) -> Any:
    return b"".join(values) if set(map(type, values)) == {bytes} else list(values)


def pack_output_column(values: list[Any]) -> Any:
    first = values[0] if values else None
    if type(first) is np.ndarray and all(
        type(value) is np.ndarray and value.shape == first.shape for value in values
    ):
        return np.array(values, first.dtype) if first.ndim or not first.dtype.hasobject else values
    return values


def unpack_output_column(column: Any, create_handle: Callable[[StoredTensor], Any]) -> list[Any]:
    """Private copies, as the arrays that Ray delivers are read-only and shared."""
    if type(column) is np.ndarray:
        column = column if column.dtype.hasobject else column.view(intern_dtype(column.dtype))
        return [column[index, ...].copy() for index in range(len(column))]
    return [create_handle(v) if type(v) is StoredTensor else copy_value(v) for v in column]
