"""One model's onnxruntime sessions, and returning their memory. Any thread may call.

onnxruntime fixes a session's thread count when it is created. Under load one thread per run is
fastest, and a lone job needs them all, so a pool may add a multi-threaded session. Concurrent runs
on one session take turns with each buffer of its arena, whose cache lines then move between cores,
so a busy pool adds a session for each worker. All of them map the same weights.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from time import perf_counter

from engine.errors import EngineError
from engine.interrupts import create_lock
from engine.options import Options
from engine.runtime.heap import release_heap
from engine.runtime.ort_session import OrtSession

_MAX_THREADED_SESSIONS = 8
"""In the process, since each has a thread pool."""
_THREADED_IDLE_SECONDS = 10.0
_CONTENTION_SECONDS = 0.25
"""Of runs that shared a session, before another is created."""
_MIN_TRIM_DELAY_SECONDS = 0.5
_MAX_TRIM_DELAY_SECONDS = 8.0
_MIN_TRIM_RUN_SECONDS = 0.002
_OUTLIER_BYTES = 64 * 1024 * 1024

type CallLater = Callable[[float, Callable[[], object]], None]
"""Runs a function on a background thread, after some seconds. A finalizer may call it."""
type CreateSession = Callable[[int], OrtSession]
"""From a thread count."""

_threaded_pools: weakref.WeakSet[SessionPool] = weakref.WeakSet()


@dataclass(frozen=True)
class SessionSet:
    """Replaced whole, so that a run sees one consistent set."""

    base: OrtSession
    replicas: tuple[OrtSession, ...]
    """Further sessions like ``base``."""
    idle: list[OrtSession]
    """Those of both kinds that no long run is using. The last is the warmest."""
    threaded: OrtSession | None = None
    variants: Mapping[tuple[int, int], OrtSession] = field(default_factory=dict)
    """Those for selective batching, by job count and thread count."""


class SessionPool:
    def __init__(
        self,
        base_session: OrtSession,
        create_session: CreateSession,
        options: Options,
        max_replica_count: int,
        call_later: CallLater,
    ) -> None:
        self.sessions = SessionSet(base_session, (), [base_session])
        self.is_loaded = True
        """Background tasks check it under the lock, since reading ``sessions`` would load them."""
        self.base_thread_count = base_session.thread_count
        self._create_session = self._create_threaded = self._create_original = create_session
        self.max_replica_count = max_replica_count
        self._call_later = call_later
        self.has_arena = options["memory_reuse"]
        self._may_trim = self.has_arena and not options["profile"]
        self._lock = create_lock()
        self._fallback_session: OrtSession | None = None
        self._contention_seconds = 0.0
        self._threaded_use_time = 0.0
        self._peak_seconds = self._peak_bytes = 0.0
        self._trim_time: float | None = None
        self._last_trim_time = -math.inf
        self._trim_delay = _MIN_TRIM_DELAY_SECONDS

    @functools.cached_property
    def sessions(self) -> SessionSet:
        """Slow on first use after ``unload_sessions``."""
        session = self._create_session(self.base_thread_count)
        with self._lock:
            if not self.is_loaded:
                self.sessions, self.is_loaded = SessionSet(session, (), [session]), True
            return self.sessions

    def unload_sessions(self) -> None:
        _threaded_pools.discard(self)
        with self._lock:
            sessions = vars(self).pop("sessions", None), self._fallback_session
            self.is_loaded, self._fallback_session, self._contention_seconds = False, None, 0
        del sessions  # freeing them is slow, so not under the lock

    def get_threaded_session(self) -> OrtSession | None:
        with self._lock:
            return self.sessions.threaded if self.is_loaded else None

    def run_on_idle_session[T](self, thread_count: int, task: Callable[[OrtSession], T]) -> T:
        """Call ``task``, which is long, with the best session for ``thread_count``."""
        sessions, start_time = self.sessions, perf_counter()
        if sessions.threaded is not None and thread_count == sessions.threaded.thread_count:
            self._threaded_use_time = start_time
            return task(sessions.threaded)
        try:
            session = sessions.idle.pop()
        except IndexError:
            pass
        else:
            try:
                return task(session)
            finally:
                sessions.idle.append(session)
        result = task(sessions.base)
        self._contention_seconds += perf_counter() - start_time
        has_capacity = len(self.sessions.replicas) < self.max_replica_count
        if has_capacity and self._contention_seconds > _CONTENTION_SECONDS:
            self._contention_seconds = -math.inf
            self._call_later(0, bind_weakly(self._add_replica))
        return result

    def add_threaded_session(self, thread_count: int) -> bool:
        """Slow. False if the process has enough of them. Raises if it cannot be created."""
        if not self.is_loaded or not _reserve_threaded_session():
            return False
        self._threaded_use_time = perf_counter()
        session = self._create_threaded(thread_count)
        with self._lock:
            if self.is_loaded:
                self.sessions = replace(self.sessions, threaded=session)
                _threaded_pools.add(self)
        return True

    def remove_threaded_session(self) -> None:
        _threaded_pools.discard(self)
        with self._lock:
            if not self.is_loaded:
                return
            sessions = self.sessions
            count = sessions.base.thread_count
            variants = {key: each for key, each in sessions.variants.items() if key[1] == count}
            self.sessions = replace(sessions, threaded=None, variants=variants)

    def add_variant(self, job_count: int, session: OrtSession) -> None:
        with self._lock:
            if not self.is_loaded:
                return
            variants = {**self.sessions.variants, (job_count, session.thread_count): session}
            self.sessions = replace(self.sessions, variants=variants)

    def replace_model(self, create_session: CreateSession, *, includes_threaded: bool) -> None:
        """Slow. Continue with a rewritten model, and keep the original as a fallback."""
        session = create_session(self.base_thread_count)
        with self._lock:
            self._create_session = create_session  # first, so that a failed run finds the fallback
            if self.is_loaded:
                self.sessions = replace(self.sessions, base=session, replicas=(), idle=[session])
        if includes_threaded:
            self._create_threaded = create_session
            self.remove_threaded_session()

    def get_fallback_session(self) -> OrtSession | None:
        """The original model, if it has been rewritten. Slow the first time."""
        if self._create_session is self._create_original:
            return None
        if (session := self._fallback_session) is None:
            session = self._fallback_session = self._create_original(1)
        return session

    def record_run(self, seconds: float, nbytes: int) -> None:
        """After a long run. The arenas are trimmed once runs of that size have stopped."""
        if nbytes > max(_OUTLIER_BYTES, 4 * self._peak_bytes):
            self.trim_memory()
        self._peak_bytes = max(self._peak_bytes, nbytes)
        if seconds >= max(_MIN_TRIM_RUN_SECONDS, self._peak_seconds / 8):
            self._peak_seconds = max(self._peak_seconds, seconds)
            self.schedule_trim()

    def schedule_trim_after(self, view: object) -> None:
        """A large output retains its block of the arena until it is freed."""
        weakref.finalize(view, bind_weakly(self.schedule_trim)).atexit = False

    def schedule_trim(self) -> None:
        is_scheduled, now = self._trim_time is not None, perf_counter()
        if not is_scheduled:  # regrowing an arena is slow, so a trim that came too soon backs off
            was_premature = now - self._last_trim_time < _MAX_TRIM_DELAY_SECONDS
            longer_delay = min(4 * self._trim_delay, _MAX_TRIM_DELAY_SECONDS)
            self._trim_delay = longer_delay if was_premature else _MIN_TRIM_DELAY_SECONDS
        self._trim_time = now + self._trim_delay
        if not is_scheduled:
            self._call_later(self._trim_delay, bind_weakly(self._trim_if_idle))

    def trim_memory(self) -> None:
        with self._lock:
            if not self.is_loaded:
                return
            sessions = self.sessions
        optional = sessions.threaded, self._fallback_session
        for session in sessions.base, *sessions.replicas, *sessions.variants.values(), *optional:
            if session is not None and self._may_trim:
                session.trim_memory()

    def _add_replica(self) -> None:
        create_session = self._create_session
        try:
            session = create_session(1)
        except EngineError, MemoryError, OSError:
            self.max_replica_count = 0
            return
        with self._lock:
            if self.is_loaded and create_session is self._create_session:
                self.sessions = replace(self.sessions, replicas=(*self.sessions.replicas, session))
                self.sessions.idle.append(session)
            self._contention_seconds = 0

    def _trim_if_idle(self) -> None:
        if self._trim_time is not None and (remaining := self._trim_time - perf_counter()) > 0:
            return self._call_later(remaining, bind_weakly(self._trim_if_idle))
        self._trim_time, self._last_trim_time = None, perf_counter()
        self._peak_seconds = self._peak_bytes = 0
        self.trim_memory()
        release_heap()


def _reserve_threaded_session() -> bool:
    """At the limit, the least recently used one is released if it has been idle."""
    if len(_threaded_pools) < _MAX_THREADED_SESSIONS:
        return True
    with contextlib.suppress(RuntimeError):  # another thread changed the set
        oldest = min(_threaded_pools, key=lambda pool: pool._threaded_use_time)
        if perf_counter() - oldest._threaded_use_time > _THREADED_IDLE_SECONDS:
            oldest.remove_threaded_session()
            return True
    return False


def bind_weakly(method: Callable[..., object], *args: object) -> Callable[[], object]:
    """A timer must not keep a removed graph in memory."""
    reference = weakref.WeakMethod(method)
    return lambda: (bound := reference()) and bound(*args)
