"""A session's variables and its streams' own values. The scheduler's lock guards them.

Stored arrays are contiguous and never written to, so jobs and checkpoints share them freely.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from engine.errors import (
    EngineError,
    InvalidArgumentError,
    SessionClosedError,
    VariableLimitError,
)
from engine.scheduling.dependencies import OrderedResource, request_resource
from engine.scheduling.job import Job
from engine.state.ownership import Ownership, Updates
from engine.tensors.spec import Array, TensorSpec, format_type, get_byte_size, has_same_values

type Values = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Binding:
    """One graph's declaration of a variable."""

    name: str
    spec: TensorSpec
    """The graph input that it feeds."""
    update: str | None
    initial: Array | None


class VariableResource(OrderedResource):
    """Its value is ``None`` until one is written."""

    __slots__ = ("__weakref__", "bindings", "name")

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.bindings: dict[str, Binding] = {}
        """By graph name."""


class StreamState(OrderedResource):
    """Its value is a dict of the stream's own variables, replaced by each commit."""

    __slots__ = ("close_reason", "last_use_time")

    is_gapless = True

    def __init__(self) -> None:
        super().__init__({})
        self.close_reason: str | None = None
        self.last_use_time = 0.0

    def check_open(self) -> None:
        if self.close_reason:
            raise SessionClosedError(self.close_reason)


@dataclass(slots=True)
class CommitCounter:
    """Incremented by each step that holds it, when that step commits."""

    count: int = 0


class Variables:
    """The values and bindings of a session, and their total size against ``max_bytes``."""

    def __init__(self, max_bytes: int | None) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self.resources: WeakValueDictionary[str, VariableResource] = WeakValueDictionary()
        """Weak, so a name keeps one resource for as long as any plan or job refers to it."""
        self._retained: dict[str, VariableResource] = {}
        """The resources that have a value or a binding."""
        self._ownership = Ownership()
        self.streams: set[StreamState] = set()
        self.initials: Values = {}
        """Bound variables only. Copied on write, so a job keeps those of its submission."""
        self.updated: frozenset[str] = frozenset()
        """The variables that some graph writes back, of which each stream has its own."""
        self.all_variables = OrderedResource()
        """Orders the jobs that cover every variable, even if no variable exists."""
        self.covering_jobs: dict[Job[Any], tuple[Any, bool]] = {}
        """Those jobs, in order, each with its lock request and whether it writes."""
        self.version = 0
        """Incremented by every change that can affect a checkpoint's contents."""
        self.step_hooks: tuple[Callable[[StreamState | None], CommitCounter], ...] = ()
        """Called just after a job that updates variables is queued at its resources."""

    def get_resource(self, name: str) -> VariableResource:
        resource = self._retained.get(name) or self.resources.get(name)
        if resource is None:
            resource = self.resources[name] = VariableResource(name)
            # A restore that is still pending may create this variable.
            for job, (request, is_write) in self.covering_jobs.items():
                if is_write or request.blocked_count:
                    (request.writes if is_write else request.reads).append(resource)
                    request_resource(job, resource, is_write)
        return resource

    def list_names(self) -> list[str]:
        """The session's variables that have a value or a binding."""
        resources = list(self.resources.values())
        return [each.name for each in resources if each.value is not None or each.bindings]

    def may_exist(self, name: str) -> bool:
        """Whether a job submitted now could find ``name``, which a pending restore may create."""
        resource = self.resources.get(name)
        is_known = resource is not None and (
            resource.bindings or resource.holder or resource.value is not None
        )
        return bool(is_known) or any(is_write for _, is_write in self.covering_jobs.values())

    def find_spec(self, name: str) -> TensorSpec | None:
        """The spec of ``name`` in the first graph that binds it, if any."""
        return next((binding.spec for binding in self._get_bindings(name).values()), None)

    def declare_bindings(
        self, graph: str, bindings: Sequence[Binding], updates: Updates, is_replacing: bool
    ) -> list[str]:
        """Replace the ``bindings`` and ``updates`` of ``graph``, or raise and change nothing.

        Returns the variables that it no longer updates. Pass them to ``finish_drain`` once its
        pending jobs have settled.
        """
        resources = {binding.name: self.get_resource(binding.name) for binding in bindings}
        unbound_resources = [
            resource
            for name, resource in self._retained.items()
            if graph in resource.bindings and name not in resources
        ]
        initials = dict(self.initials)
        for binding in bindings:
            resource = resources[binding.name]
            self._check_declaration(
                graph, binding, resource, is_replacing and graph in resource.bindings
            )
            if binding.initial is not None:
                initials[binding.name] = binding.initial
        self._ownership.check_updates(graph, updates)
        for resource in unbound_resources:
            if len(resource.bindings) == 1:
                initials.pop(resource.name, None)
        self._add_bytes(
            sum(
                _get_optional_byte_size(initials.get(resource.name))
                - _get_optional_byte_size(self.initials.get(resource.name))
                for resource in (*resources.values(), *unbound_resources)
                if resource.value is None
            )
        )
        self._retained |= resources
        for binding in bindings:
            resources[binding.name].bindings[graph] = binding
        for resource in unbound_resources:
            del resource.bindings[graph]
            self._release_if_unused(resource.name)
        self.version += 1
        self.initials = initials
        self.updated = frozenset(
            name
            for name, resource in self._retained.items()
            if any(binding.update for binding in resource.bindings.values())
        )
        return self._ownership.set_updates(graph, updates)

    def finish_drain(self, names: Sequence[str]) -> None:
        """The last jobs of a graph that updated ``names`` have settled."""
        for name in names:
            self._ownership.finish_drain(name, (s for s in self.streams if name in s.value))
            self._release_if_unused(name)

    def write_values(
        self, changes: Sequence[tuple[StreamState | None, Values]], error_type: type[EngineError]
    ) -> None:
        """Write values of the session (``None``) or of streams: all, or raise and write none."""
        byte_delta = 0
        for stream, values in changes:
            for name, new in values.items():
                if stream is not None:
                    old = stream.value.get(name)
                elif (old := self.get_resource(name).value) is None:
                    old = self.initials.get(name)
                if old is None or new.shape != old.shape or new.dtype != old.dtype:
                    self._check_value(name, new, error_type)
                elif not new.dtype.hasobject:
                    continue
                byte_delta += get_byte_size(new) - _get_optional_byte_size(old)
        if byte_delta:
            self._add_bytes(byte_delta)
        self.version += 1
        for stream, values in changes:
            if stream is not None:
                stream.value = {**stream.value, **values}
            else:
                for name, new in values.items():
                    resource = self._retained[name] = self.get_resource(name)
                    resource.value = new

    def delete_value(self, stream: StreamState | None, name: str) -> None:
        """Drop the value, if any, that the session (``None``) or ``stream`` has for ``name``."""
        if stream is not None:
            values = dict(stream.value)
            self.nbytes -= _get_optional_byte_size(values.pop(name, None))
            stream.value = values
            self._ownership.discard_stream(name, stream)
        elif (resource := self.get_resource(name)).value is not None:
            self._add_bytes(
                _get_optional_byte_size(self.initials.get(name)) - get_byte_size(resource.value)
            )
            resource.value = None
        self.version += 1
        self._release_if_unused(name)

    def free_stream(self, stream: StreamState) -> None:
        self.nbytes -= sum(map(get_byte_size, stream.value.values()))
        self.version += 1
        self.streams.discard(stream)
        for name in stream.value:
            self._ownership.discard_stream(name, stream)
            self._release_if_unused(name)
        stream.value = {}

    def clear(self, reason: str) -> None:
        for stream in list(self.streams):
            stream.close_reason = stream.close_reason or reason
            self.free_stream(stream)
        for resource in self.resources.values():
            resource.value = None
            resource.bindings.clear()
        self._retained.clear()
        self.initials, self.step_hooks, self.nbytes = {}, (), 0

    def _get_bindings(self, name: str) -> Mapping[str, Binding]:
        return resource.bindings if (resource := self._retained.get(name)) else {}

    def _release_if_unused(self, name: str) -> None:
        resource = self._retained.get(name)
        if resource is None or resource.value is None:
            self._ownership.release_if_unused(name)
            if resource is not None and not resource.bindings:
                del self._retained[name]

    def _add_bytes(self, byte_delta: int) -> None:
        if (
            byte_delta > 0
            and self.max_bytes is not None
            and self.nbytes + byte_delta > self.max_bytes
        ):
            raise VariableLimitError(
                f"variables would hold {self.nbytes + byte_delta:,} bytes, "
                f"and max_variable_bytes is {self.max_bytes:,}"
            )
        self.nbytes += byte_delta

    def _check_value(self, name: str, value: Array, error_type: type[EngineError]) -> None:
        for graph, binding in self._get_bindings(name).items():
            if not binding.spec.accepts_value(value):
                raise error_type(
                    f"variable {name!r} must be {binding.spec} for graph {graph!r}, "
                    f"got {format_type(value.dtype, value.shape)}"
                )

    def _check_declaration(
        self, graph: str, new: Binding, resource: VariableResource, is_reload: bool
    ) -> None:
        def create_error(problem: str) -> InvalidArgumentError:
            return InvalidArgumentError(
                f"graph {graph!r}: variable {new.name!r} is declared as {new.spec}, but {problem}. "
                "For a separate variable, bind the input with Variable(name=...)"
            )

        initial = self.initials.get(new.name)
        other_bindings = {
            name: binding for name, binding in resource.bindings.items() if name != graph
        }
        for name, other in other_bindings.items():
            if other.spec.dtype != new.spec.dtype or not other.spec.allows(new.spec.shape):
                raise create_error(f"graph {name!r} declares it as {other.spec}")
            if new.initial is None:
                continue
            if not other.spec.accepts_value(new.initial):
                raise create_error(f"its initial value does not fit graph {name!r}")
            if initial is not None and not is_reload and not has_same_values(initial, new.initial):
                raise create_error(f"graph {name!r} gives it another initial value")
        live_values: list[Array | None] = [
            resource.value,
            *(s.value.get(new.name) for s in self.streams),
        ]
        has_pending_writer = resource.holder is not None or any(
            s.holder is not None for s in self.streams
        )
        if resource.bindings and (has_pending_writer or new.initial is None):
            live_values.append(initial)
        for value in live_values:
            if value is not None and not new.spec.accepts_value(value):
                raise create_error(f"it holds {format_type(value.dtype, value.shape)}")


def _get_optional_byte_size(value: Array | None) -> int:
    return 0 if value is None else get_byte_size(value)
