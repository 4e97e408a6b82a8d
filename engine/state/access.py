"""Reading and writing variables as jobs, each at its position in the order. Any thread may call."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from engine.errors import InvalidArgumentError, NotFoundError, VariableLimitError
from engine.options import format_suggestions
from engine.runtime.limits import get_available_memory
from engine.scheduling.batch import JobResult
from engine.scheduling.dependencies import OrderedResource
from engine.scheduling.job import Job
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.tasks import BackgroundTask, TaskExecutor
from engine.state.variables import StreamState, Values, Variables
from engine.tensors.convert import ConversionError, to_tensor
from engine.tensors.spec import Array, TensorSpec, get_byte_size
from engine.threads import SerialExecutor

_MIN_CHECKED_BROADCAST_BYTES = 2**24
"""A smaller copy costs little more than reading the memory limits."""


class FileResource(OrderedResource):
    """Orders the saves and restores of one path, whichever variables they cover."""

    __slots__ = ("__weakref__",)


@dataclass(frozen=True)
class StateStore:
    """A session's variables, with the scheduler and executors that access them."""

    scheduler: Scheduler
    variables: Variables
    executor: SerialExecutor
    disk_executor: SerialExecutor
    files: WeakValueDictionary[Path, FileResource] = field(default_factory=WeakValueDictionary)


class VariableAccess(BackgroundTask):
    """A task on some variables, or all (``names`` is ``None``), of the session or a stream."""

    __slots__ = ("_initials", "_is_write", "_updated_names", "names", "stream", "variables")

    reads: list[OrderedResource]
    writes: list[OrderedResource]

    def __init__(
        self,
        store: StateStore,
        stream: StreamState | None,
        names: Collection[str] | None,
        action: Callable[[Any], Any],
        *,
        is_write: bool = False,
        executor: TaskExecutor | None = None,
    ) -> None:
        super().__init__(store.scheduler, executor or store.executor, action, reads=[], writes=[])
        self.variables, self.stream, self.names = store.variables, stream, names
        self._is_write = is_write

    def add_resources(
        self, resources: Sequence[OrderedResource], *, is_write: bool = False
    ) -> None:
        """Before submission. Writing takes precedence over reading."""
        if is_write:
            self.writes = list(dict.fromkeys([*self.writes, *resources]))
        written = set(self.writes)
        self.reads = [r for r in dict.fromkeys([*self.reads, *resources]) if r not in written]

    def check_admission(self) -> None:
        variables, stream, names, is_write = self.variables, self.stream, self.names, self._is_write
        self._initials, self._updated_names = variables.initials, variables.updated
        resources: list[OrderedResource]
        if stream is not None:
            stream.check_open()
            stream.last_use_time = perf_counter()
            resources = [stream]
            # What a stream neither updates nor has set, it reads from the session.
            if names is not None and not is_write:
                resources += map(variables.get_resource, filter(variables.may_exist, names))
        elif names is None:
            resources = [variables.all_variables, *variables.resources.values()]
        else:
            resources = list(map(variables.get_resource, names))
        self.add_resources(resources, is_write=is_write)

    def on_queued(self, job: Job[Any]) -> None:
        if self.stream is None and self.names is None:
            self.variables.covering_jobs[job] = self, self._is_write

    def on_settled(self, job: Job[Any]) -> None:
        self.variables.covering_jobs.pop(job, None)

    def get_values(self) -> dict[str, Array]:
        """The requested variables that have a value. The arrays are the store's: do not write."""
        with self.scheduler.transaction:
            resources, requested = self.variables.resources, {*self.reads, *self.writes}
            values = {} if self.stream is None else self.get_stream_values(self.stream)
            for name in resources if self.names is None else self.names:
                resource = resources.get(name)
                if name not in values and resource is not None and resource in requested:
                    value = self.get_value(resource)
                    if (value := self._initials.get(name) if value is None else value) is not None:
                        values[name] = value
        return values if self.names is None else {n: values[n] for n in self.names if n in values}

    def get_required_values(self) -> dict[str, Array]:
        """What a checkpoint covers: the named variables, or all that its owner holds itself."""
        if self.stream is not None and self.names is None:
            return self.get_stream_values(self.stream)
        values = self.get_values()
        for name in self.names or ():
            if name not in values:
                raise create_missing_value_error(name, self.variables, self.stream)
        return values

    def get_stream_values(self, stream: StreamState) -> dict[str, Array]:
        """What the stream holds itself, without what it would read from the session."""
        return {**self.get_initial_stream_values(), **self.get_value(stream)}

    def get_initial_stream_values(self) -> dict[str, Array]:
        initials = self._initials
        return {name: initials[name] for name in sorted(self._updated_names) if name in initials}


def create_missing_value_error(
    name: str, variables: Variables, stream: StreamState | None = None
) -> NotFoundError:
    if variables.find_spec(name) is not None:
        target = " on the stream" if stream is not None and name in variables.updated else ""
        return NotFoundError(
            f"variable {name!r} has no value: give it an initial one, or call set_variable{target}"
        )
    known_names = list(dict.fromkeys([*variables.list_names(), *(stream.value if stream else ())]))
    return NotFoundError(f"no variable {name!r}; {format_suggestions(name, known_names)}")


def get_variable(store: StateStore, stream: StreamState | None, name: str) -> Job[Array]:
    def copy_variable(access: VariableAccess) -> Array:
        return access.get_required_values()[name].copy()

    with store.scheduler.transaction:
        store.scheduler.check_open()
        if not store.variables.may_exist(_check_name(name)) and stream is None:
            raise create_missing_value_error(name, store.variables)
        return VariableAccess(store, stream, [name], copy_variable).submit("get_variable")


def get_all_variables(store: StateStore, stream: StreamState | None) -> Job[dict[str, TensorSpec]]:
    def describe_variables(access: VariableAccess) -> dict[str, TensorSpec]:
        return {name: TensorSpec(name, v.dtype, v.shape) for name, v in access.get_values().items()}

    with store.scheduler.transaction:
        access = VariableAccess(store, stream, None, describe_variables)
        access.add_resources(list(store.variables.resources.values()))  # a stream sees these too
        return access.submit("get_all_variables")


def set_variable(store: StateStore, stream: StreamState | None, name: str, value: Any) -> Job[None]:
    store.scheduler.check_open()
    values = capture_values(store, {_check_name(name): value})

    def commit() -> None:
        store.variables.write_values([(stream, values)], InvalidArgumentError)

    access = VariableAccess(store, stream, [name], lambda _: JobResult(None, commit), is_write=True)
    return access.submit("set_variable", nbytes=get_byte_size(values[name]))


def delete_variable(store: StateStore, stream: StreamState | None, name: str) -> Job[None]:
    variables = store.variables

    def delete_value(access: VariableAccess) -> JobResult:
        if not is_known and name not in access.get_values():
            raise create_missing_value_error(name, variables, stream)
        return JobResult(None, lambda: variables.delete_value(stream, name))

    with store.scheduler.transaction:
        store.scheduler.check_open()
        may_exist = variables.may_exist(_check_name(name))
        if stream is None and not may_exist:
            raise create_missing_value_error(name, variables)
        # A bound variable may have no value, and a stream none of its own: neither is an error.
        is_known = variables.find_spec(name) is not None if stream is None else may_exist
        access = VariableAccess(store, stream, [name], delete_value, is_write=True)
        return access.submit("delete_variable")


def capture_values(store: StateStore, values: Mapping[str, Any]) -> Values:
    """Private copies, converted as a graph's inputs would be."""
    captured = {}
    for name, value in values.items():
        with store.scheduler.transaction:
            spec = store.variables.find_spec(_check_name(name))
        if isinstance(value, np.ndarray) and 0 in value.strides:
            _check_broadcast_size(name, value, spec, store.variables.max_bytes)
        try:
            captured[name] = to_tensor(value, spec)
        except ConversionError as error:
            raise error.with_context(f"variable {name!r}", spec) from None
        except MemoryError as error:
            message = f"no memory for a copy of variable {name!r}: {error}"
            raise VariableLimitError(message) from None
    return captured


def _check_broadcast_size(
    name: str, value: Array, spec: TensorSpec | None, max_bytes: int | None
) -> None:
    """Refuse a view that is too large to expand. With overcommit, the copy could be fatal."""
    nbytes = value.size * (value.dtype if spec is None else spec.dtype).itemsize
    if nbytes < _MIN_CHECKED_BROADCAST_BYTES:
        return
    if max_bytes is not None and nbytes > max_bytes:
        limit = f"max_variable_bytes is {max_bytes:,}"
    elif nbytes > (available_bytes := get_available_memory()):
        limit = f"{available_bytes:,.0f} bytes of memory are available"
    else:
        return
    raise VariableLimitError(f"variable {name!r} would hold {nbytes:,} bytes, and {limit}")


def _check_name(name: str) -> str:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"a variable's name must be text, got {name!r}")
    return name
