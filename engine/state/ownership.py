"""Which graphs may update each variable. No threads; the scheduler's lock guards it.

A variable has a record while a graph updates it, and afterwards while the session or a stream
holds the value that the graph left. Any other graph must then name the variable explicitly.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from engine.errors import InvalidArgumentError
from engine.scheduling.dependencies import OrderedResource

type Updates = Mapping[str, bool]
"""The variables that a graph or its ops write, and whether it names each one explicitly."""


@dataclass(slots=True)
class _Record:
    owners: set[str]
    """The graphs, loaded or removed, that may update the variable without an explicit name."""
    updaters: set[str] = field(default_factory=set)
    """The loaded graphs that update it."""
    last_removed: str | None = None
    """The graph that most recently left ``updaters``."""
    draining_count: int = 0
    """How many former updaters still have pending jobs."""
    streams: set[OrderedResource] = field(default_factory=set)
    """The streams that hold a value left by a former updater."""

    def allows_implicit_update(self, graph: str) -> bool:
        return graph in self.owners or graph in self.updaters or graph == self.last_removed


class Ownership:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def check_updates(self, graph: str, updates: Updates) -> None:
        """Raise if ``graph`` would update another graph's variable without naming it."""
        for name, is_explicit in updates.items():
            record = self._records.get(name)
            if is_explicit or record is None or record.allows_implicit_update(graph):
                continue
            if record.updaters:
                conflict, alternative = f"graph {min(record.updaters)!r} already updates", ""
            else:
                conflict = f"holds the state of removed or replaced graph {record.last_removed!r}"
                alternative = (
                    f" To discard that state, call delete_variable({name!r}) on the session "
                    "or the streams that hold it."
                )
            raise InvalidArgumentError(
                f"graph {graph!r} updates variable {name!r}, which {conflict}. "
                f"To share the variable, write Variable(..., name={name!r}). "
                f"For a separate one, write Variable(..., name={f'{graph}_{name}'!r}).{alternative}"
            )

    def set_updates(self, graph: str, updates: Updates) -> list[str]:
        """Record ``updates``. Return the variables that ``graph`` no longer updates.

        Each of those needs a call to ``finish_drain``.
        """
        for name, is_explicit in updates.items():
            record = self._records.setdefault(name, _Record({graph}))
            record.updaters.add(graph)
            if not is_explicit:
                record.owners.add(graph)
        draining = []
        for name, record in self._records.items():
            if graph in record.updaters and name not in updates:
                record.updaters.remove(graph)
                record.last_removed = graph
                record.draining_count += 1
                draining.append(name)
        return draining

    def finish_drain(self, name: str, streams: Iterable[OrderedResource]) -> None:
        """A former updater's jobs have settled, and left a value of ``name`` in ``streams``."""
        record = self._records[name]
        record.draining_count -= 1
        record.streams.update(streams)

    def discard_stream(self, name: str, stream: OrderedResource) -> None:
        """``stream`` no longer holds a value of ``name``."""
        if record := self._records.get(name):
            record.streams.discard(stream)

    def release_if_unused(self, name: str) -> None:
        """Drop the record unless a graph or a stream needs it. The session must hold no value."""
        record = self._records.get(name)
        if record and not (record.updaters or record.draining_count or record.streams):
            del self._records[name]
