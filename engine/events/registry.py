"""Summary and checkpoint callbacks. Any thread may register; workers create the events."""

import asyncio
import contextvars
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from engine.delivery.callbacks import PendingCallback, is_coroutine, use_context_values
from engine.delivery.dispatchers import Dispatcher, get_loop_dispatcher
from engine.errors import InvalidArgumentError
from engine.interrupts import create_lock
from engine.scheduling.job import Job
from engine.scheduling.scheduler import Scheduler
from engine.tensors.spec import copy_value

EVENT_KEYS = ("summary", "checkpoint")


class Tensors(dict[str, Any]):
    """What a registered callback gets: one job's tensors by name. They are the callback's own."""

    __slots__ = ("_context", "job", "stream")

    job: Job[Any]
    _context: contextvars.Context
    stream: Any
    """The ``Stream`` that the job ran on, or ``None``."""

    @property
    def step(self) -> int:
        """The job's number on its graph, from 0."""
        assert self.job.step is not None
        return self.job.step

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain dict of the tensors."""
        return dict, (dict(self),)


type EventCallback = Callable[[str, Tensors], object]
type EventSource = tuple[Job[Any], Any, Any]
"""A job, with its context and its stream, which the job releases when it settles."""
_PendingCoroutine = tuple[Coroutine[Any, Any, Any], Tensors, contextvars.Context]
_EMPTY_CONTEXT = contextvars.Context()


class Registration:
    """A registered callback. As a context manager, it unregisters on leaving."""

    def __init__(
        self, registry: EventRegistry, key: str, fn: EventCallback, dispatcher: Dispatcher
    ) -> None:
        self._registry = registry
        self._key = key
        self._callback = fn
        self._dispatcher = dispatcher
        self._queue: OrderedDict[EventBatch, None] = OrderedDict()
        """The batches of an async callback. The scheduler's lock guards it."""

    def unregister(self) -> None:
        """Stop new events. Those of jobs that have already run are still delivered."""
        self._registry._update_registrations(
            self._key, lambda registrations: [each for each in registrations if each is not self]
        )

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.unregister()


class EventBatch(PendingCallback):
    """One callback's events from jobs that settled together, delivered as one.

    An async callback's batches run one after another, so that its events stay in order.
    """

    __slots__ = ("_coroutines", "_events", "_is_waiting", "_registration", "other_jobs")

    is_serial = True

    def __init__(self, registration: Registration, events: Sequence[Tensors]) -> None:
        manager, first_job = registration._registry._scheduler.callbacks, events[0].job
        super().__init__(
            manager,
            registration._dispatcher,
            first_job,
            _EMPTY_CONTEXT,
            EventBatch._call_function,
            (self,),
        )
        self.other_jobs = [tensors.job for tensors in events[1:]]
        self._registration = registration
        self._events = iter(events)
        self._coroutines: deque[_PendingCoroutine] = deque()
        """The coroutines that an async callback returned and that have not been awaited."""
        self._is_waiting = False
        """Whether it is suspended until the previous batch posts it again."""

    def list_held_jobs(self) -> list[Job[Any]]:
        return [
            job for batch in self._registration._queue for job in (batch.job, *batch.other_jobs)
        ]

    def deliver_remaining_events(self) -> None:
        fn, graph = self._registration._callback, str(self.job.graph)
        fatal_error = None
        for tensors in self._events:
            context = tensors._context.copy()
            try:
                value = context.run(fn, graph, tensors)
            except self.dispatcher.fatal_errors as error:
                # Such as KeyboardInterrupt. It is raised after the remaining events are delivered.
                fatal_error = error
            except BaseException as error:
                context.run(self.manager.report_error, tensors.job, error)
            else:
                if value is not None and is_coroutine(value):
                    self._coroutines.append((value, tensors, context))
        if fatal_error is not None:
            raise fatal_error

    def abandon(self) -> None:
        with self._registration._registry._scheduler.transaction:
            self._is_waiting = False
            super().abandon()

    def _call_function(self) -> object:
        self.deliver_remaining_events()
        return self._await_coroutines() if self._coroutines else None

    def _start_coroutine(self) -> None:
        queue = self._registration._queue
        with self._registration._registry._scheduler.transaction:
            queue[self] = None
            is_waiting = self._is_waiting = next(iter(queue)) is not self
        if not is_waiting:
            super()._start_coroutine()

    async def _await_coroutines(self) -> None:
        while self._coroutines:
            coroutine, tensors, context = self._coroutines.popleft()
            try:
                with use_context_values(context):
                    await coroutine
            except Exception as error:
                self.manager.report_error(tensors.job, error)
            except asyncio.CancelledError as error:
                if not self.trio and (task := asyncio.current_task()) and task.cancelling():
                    raise
                self.manager.report_error(tensors.job, error)
        self._start_successor(is_interrupted=False)

    def finish(self) -> None:
        if self._coroutines or self in self._registration._queue:
            self._start_successor(is_interrupted=True)
        super().finish()

    def _start_successor(self, *, is_interrupted: bool) -> None:
        """Start the next batch. No event is lost if the event loop ends or stops."""
        scheduler, queue = self._registration._registry._scheduler, self._registration._queue
        with scheduler.transaction:
            queue.pop(self, None)
            coroutines, self._coroutines = self._coroutines, deque()
            if coroutines:
                remaining_batch = EventBatch(
                    self._registration, [tensors for _, tensors, _ in coroutines]
                )
                remaining_batch._events, remaining_batch._coroutines = iter(()), coroutines
                remaining_batch._is_waiting = True
                remaining_batch.args = None  # the callback has been called for these events
                remaining_batch.coroutine = remaining_batch._await_coroutines()
                scheduler.hold_jobs(remaining_batch)
                queue[remaining_batch] = None
                queue.move_to_end(remaining_batch, last=False)
            for batch in list(queue if is_interrupted else itertools.islice(queue, 1)):
                if batch._is_waiting and is_interrupted:
                    batch.abandon()
                elif batch._is_waiting:
                    batch._is_waiting = False
                    batch.dispatcher.running_callbacks.discard(batch)
                    self.manager.post(batch, batch.dispatcher)


class EventRegistry:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._lock = create_lock()
        self.registrations: dict[str, list[Registration]] = {key: [] for key in EVENT_KEYS}
        """The lists are replaced, never mutated."""

    def register_callback(self, key: str, fn: EventCallback, blocking: bool) -> Registration:
        if key not in EVENT_KEYS:
            raise InvalidArgumentError(f"the key must be 'summary' or 'checkpoint', got {key!r}")
        if not callable(fn):
            raise InvalidArgumentError(f"a callback must be callable, got a {type(fn).__name__}")
        is_blocking = blocking or getattr(fn, "blocking", False) is True
        dispatcher = None if is_blocking else get_loop_dispatcher()
        registration = Registration(
            self, key, fn, dispatcher or self._scheduler.callbacks.thread_dispatcher
        )
        self._update_registrations(key, lambda registrations: [*registrations, registration])
        return registration

    def create_events(
        self,
        key: str,
        sources: Sequence[EventSource],
        columns: Mapping[str, Sequence[Any]],
        *,
        is_owned: bool,
    ) -> list[tuple[Registration, list[Tensors]]]:
        """Each callback's events. ``columns`` hold a value for each source.

        If ``is_owned``, one callback gets them uncopied.
        """
        result = []
        for registration in self.registrations[key]:
            events = []
            for job, context, stream in sources:
                events.append(tensors := Tensors())
                tensors.job, tensors._context, tensors.stream = job, context, stream
            for name, column in columns.items():
                for tensors, value in zip(events, column if is_owned else map(copy_value, column)):  # noqa: B905
                    tensors[name] = value
            result.append((registration, events))
            is_owned = False
        return result

    def clear(self) -> None:
        self.registrations = {key: [] for key in EVENT_KEYS}

    def _update_registrations(
        self, key: str, transform: Callable[[list[Registration]], list[Registration]]
    ) -> None:
        with self._lock:
            self.registrations[key] = transform(self.registrations[key])
