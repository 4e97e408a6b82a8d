"""A stream: one connection's own variables, and its jobs in order. Any thread may call it."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Self

from engine.api import checkpointing
from engine.api.blocking import make_blocking
from engine.api.checkpointing import Restored, Source
from engine.api.scope import Scope
from engine.core import Core
from engine.delivery.dispatchers import Dispatcher, get_loop_dispatcher
from engine.errors import InvalidArgumentError
from engine.interrupts import recover_in_public_calls
from engine.options import CheckpointOp, StrPath, check_seconds
from engine.scheduling.batch import JobResult
from engine.scheduling.job import Job
from engine.scheduling.tasks import BackgroundTask
from engine.state.access import StateStore, VariableAccess
from engine.state.variables import StreamState
from engine.tensors.spec import Array

type OnEvict = Callable[[Stream, dict[str, Array]], object]

_BUSY_POLL_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class EvictionPolicy:
    """Validated ``idle_timeout`` and ``on_evict``, with the dispatcher that calls the latter."""

    idle_timeout: float
    on_evict: OnEvict | None
    dispatcher: Dispatcher


def create_eviction_policy(
    core: Core, idle_timeout: float | None, on_evict: OnEvict | None
) -> EvictionPolicy | None:
    """Call on the user's thread, whose event loop is to run ``on_evict``."""
    if on_evict is not None and (idle_timeout is None or not callable(on_evict)):
        raise InvalidArgumentError("on_evict must be a function, and needs an idle_timeout")
    if idle_timeout is None:
        return None
    core.scheduler.check_open()
    if on_evict is not None:
        core.store.executor.start()  # Python starts no thread during shutdown
    dispatcher = get_loop_dispatcher() or core.scheduler.callbacks.thread_dispatcher
    return EvictionPolicy(check_seconds("idle_timeout", idle_timeout), on_evict, dispatcher)


def apply_eviction_policy(policy: EvictionPolicy | None, restored: Restored) -> None:
    """Start the idle timeout of each restored stream. Needs the lock."""
    for stream in restored.streams.values():
        if not stream.closed:
            stream._set_eviction_policy(policy)


@recover_in_public_calls
class Stream(Scope):
    """Made by :meth:`Session.open_stream`. Its jobs run in the order they were submitted.

    The variables that its jobs update are its own. It is freed when closed or dropped.
    """

    __slots__ = ("_idle_timer", "_session", "name")

    def __init__(self, session: Scope, state: StreamState, name: str | None = None) -> None:
        super().__init__(session._core, state)
        self.name = name
        """The name that a restored stream had in its checkpoint. ``None`` for any other."""
        self._session: Scope | None = session
        """Keeps the session from being collected while the stream is open."""
        self._idle_timer: _IdleTimer | None = None

    @property
    def closed(self) -> bool:
        return bool(self._state.close_reason or self._core.scheduler.close_reason)

    def close(self, drain: bool = True) -> None:
        """Accept no more jobs, and free the state once the pending ones are done. Never blocks."""
        core, state = self._core, self._state
        scheduler = core.scheduler
        if scheduler.is_reentered():  # a finalizer or signal handler has interrupted the engine
            return scheduler.timers.call_soon(functools.partial(self.close, drain))
        with scheduler.transaction:
            pending_steps = [] if drain else state.list_writers()
            _close_stream(core, state, self._idle_timer)
        if pending_steps:
            scheduler.cancel_jobs(pending_steps)
        self._session = None

    def expire_after(self, idle_timeout: float | None, on_evict: OnEvict | None = None) -> None:
        """Close the stream once it has been idle that many seconds; ``None`` for never.

        ``on_evict(stream, state)`` gets its variables, as ``restore_state`` takes them, at that
        point or when the session closes.
        """
        policy = create_eviction_policy(self._core, idle_timeout, on_evict)
        with self._core.scheduler.transaction:
            self._core.scheduler.check_open()
            self._state.check_open()
            self._set_eviction_policy(policy)

    def _set_eviction_policy(self, policy: EvictionPolicy | None) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel(self._core)
        self._state.last_use_time = perf_counter()
        self._idle_timer = None if policy is None else _IdleTimer(self, policy)

    def save_state_async(
        self,
        path: StrPath | None = None,
        *,
        metadata: Any = None,
        variables: Sequence[str] | None = None,
        op: CheckpointOp | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> Job[Any]:
        """Like :meth:`Session.save_state_async`, for the stream's own variables."""
        return checkpointing.submit_save(
            self._core, self, path, metadata, variables, {}, op, inputs
        )

    save_state = make_blocking(save_state_async)

    def restore_state_async(
        self,
        source: Source,
        *,
        variables: Sequence[str] | None = None,
        op: CheckpointOp | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> Job[Restored]:
        """Like :meth:`Session.restore_state_async`, for the stream's own variables."""
        return checkpointing.submit_restore(self._core, self, source, variables, op, inputs, None)

    restore_state = make_blocking(restore_state_async)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(drain=error_type is None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        self.close(drain=error_type is None)

    def __del__(self) -> None:
        if hasattr(self, "_idle_timer") and not self.closed:  # an interrupt can end `__init__`
            close = functools.partial(_close_stream, self._core, self._state, self._idle_timer)
            self._core.scheduler.run_from_finalizer(close)


class _IdleTimer:
    """Evicts an idle stream, on the timer thread. The scheduler's lock guards it."""

    __slots__ = ("_dispatcher", "_idle_timeout", "_on_evict", "_stream", "_timer")

    def __init__(self, stream: Stream, policy: EvictionPolicy) -> None:
        # With ``on_evict`` the reference is strong, so that a dropped stream's values reach it.
        self._stream: Stream | weakref.ref[Stream] | None = (
            stream if policy.on_evict is not None else weakref.ref(stream)
        )
        self._idle_timeout = policy.idle_timeout
        self._on_evict = policy.on_evict
        self._dispatcher = policy.dispatcher
        core = stream._core
        self._timer = core.scheduler.timers.call_at(perf_counter() + self._idle_timeout, self)
        if self._on_evict is not None:
            core.close_hooks[self] = functools.partial(self._submit_eviction, stream)

    def cancel(self, core: Core) -> None:
        core.scheduler.timers.cancel(self._timer)
        core.close_hooks.pop(self, None)
        self._stream = None  # the timer thread may have dequeued the timer already

    def __call__(self) -> None:
        stream = self._stream
        if isinstance(stream, weakref.ref):
            stream = stream()
        if stream is None:
            return
        core, state = stream._core, stream._state
        with core.scheduler.transaction:
            if stream.closed or self._stream is None:
                return
            now = perf_counter()
            deadline = state.last_use_time + self._idle_timeout
            if state.holder is not None:
                deadline = now + max(self._idle_timeout, _BUSY_POLL_SECONDS)
            if now < deadline:
                self._timer = core.scheduler.timers.call_at(deadline, self)
                return
            self._submit_eviction(stream)
            _close_stream(
                core, state, self, f"the stream was evicted after {self._idle_timeout} s idle"
            )
        stream._session = None

    def _submit_eviction(self, stream: Stream) -> None:
        """Pass the state to ``on_evict``, if any, after the pending steps. Needs the lock."""
        self._stream = None
        if self._on_evict is not None:
            action = functools.partial(self._create_eviction_callback, stream, self._on_evict)
            access = VariableAccess(stream._core.store, stream._state, None, action)
            access.submit_internal("evict_stream")

    def _create_eviction_callback(
        self, stream: Stream, on_evict: OnEvict, access: VariableAccess
    ) -> JobResult:
        values = {name: value.copy() for name, value in access.get_required_values().items()}
        callback = access.create_callback(self._dispatcher, on_evict, stream, values)
        return JobResult(None, callbacks=[callback])


class _FreeStreamTask(BackgroundTask):
    """Frees a closed stream in the same atomic step that settles the last of its jobs."""

    __slots__ = ("_free_stream",)

    def __init__(self, store: StateStore, state: StreamState) -> None:
        # A reader is unblocked after every earlier writer, and does not fail with them.
        super().__init__(store.scheduler, store.executor, lambda _: None, reads=[state])
        self._free_stream = functools.partial(store.variables.free_stream, state)

    def start(self, job: Job[Any]) -> None:
        self._free_stream()
        super().start(job)


def _close_stream(
    core: Core,
    state: StreamState,
    idle_timer: _IdleTimer | None,
    reason: str = "the stream is closed",
) -> None:
    scheduler = core.scheduler
    with scheduler.transaction:
        if idle_timer is not None:
            idle_timer.cancel(core)
        if state.close_reason or scheduler.close_reason:
            return
        state.close_reason = reason
        if state.holder is None:
            core.store.variables.free_stream(state)
        else:
            _FreeStreamTask(core.store, state).submit_internal("close_stream")
