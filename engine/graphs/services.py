"""What a session's graphs share."""

from dataclasses import dataclass

from engine.events.dumps import Dump
from engine.events.printer import Printer
from engine.events.registry import EventRegistry
from engine.execution.backend import Backend
from engine.graphs.residency import ResidencyManager
from engine.model import ModelCache
from engine.scheduling.scheduler import Scheduler
from engine.state.access import StateStore
from engine.threads import SerialExecutor


@dataclass(eq=False)
class Services:
    scheduler: Scheduler
    store: StateStore
    events: EventRegistry
    printer: Printer
    builder: SerialExecutor
    """Compiles subgraphs, adds sessions, proves shapes, and trims arenas."""
    backend: Backend
    residency: ResidencyManager
    cache: ModelCache | None
    dump: Dump | None = None
