"""The ``Session`` that a process's ``InferenceSession`` objects share. Any thread may call."""

import contextlib
import itertools
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

from engine.api.session import Session
from engine.errors import SessionClosedError
from engine.interrupts import create_lock
from engine.model import Source
from engine.options import Options

_MAX_ASYNC_THREADS = 64

_graph_numbers = itertools.count()


class ProcessState:
    """A forked child gets a new one, since it inherits no threads and may inherit a held lock."""

    def __init__(self) -> None:
        self.load_lock = create_lock()
        """Held to reload a model, so that concurrent callers load it once."""
        self.executor = ThreadPoolExecutor(_MAX_ASYNC_THREADS, "engine-run-async")
        self._session_lock = create_lock()
        self._session: Session | None = None

    def get_session(self) -> Session:
        with self._session_lock:
            self._session = self._session or Session(device="cpu")
            return self._session


class SharedGraph:
    """A graph of the shared session, which is removed when this object is collected."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source = source
        self.options = options
        self.process_state = get_process_state()
        self.session = self.process_state.get_session()
        self.name = f"{getattr(source, 'stem', 'model')}-{next(_graph_numbers)}"
        weakref.finalize(self, _schedule_removal, self.session, self.name).atexit = False
        self.session.add_graph(self.name, source, **options)


def get_process_state() -> ProcessState:
    return _process_state


def _schedule_removal(session: Session, name: str) -> None:
    """A finalizer may interrupt a scheduler transaction, so the timer thread removes the graph."""

    def remove_graph() -> None:
        with contextlib.suppress(SessionClosedError, KeyError):  # KeyError: it failed to load
            session.remove_graph_async(name)

    if not session.closed:
        session._scheduler.timers.call_soon(remove_graph)


def _reset_process_state() -> None:
    global _process_state
    _process_state = ProcessState()


_process_state = ProcessState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_process_state)
