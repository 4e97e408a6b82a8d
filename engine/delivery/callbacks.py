"""User callbacks on their way to being called, and the threads for those that have no loop."""

import asyncio
import contextlib
import contextvars
import logging
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeGuard

from engine.delivery.dispatchers import (
    Dispatcher,
    ThreadDispatcher,
    get_asyncio_dispatcher,
    get_own_dispatcher,
)
from engine.errors import ExecutionError, InvalidArgumentError
from engine.interrupts import create_lock
from engine.log import Log
from engine.primitives import create_event_loop
from engine.threads import EngineThread

_FALLBACK_POLL_SECONDS = 0.005

_current_callback: contextvars.ContextVar[weakref.ref[PendingCallback]] = contextvars.ContextVar(
    "callback"
)
"""The ``async def`` callback that is running. Weak, since the callback holds its context."""


class PendingCallback:
    """``function(*args)``, called once. Its job counts against the queue limits until it ends."""

    __slots__ = (
        "__weakref__",
        "args",
        "context",
        "coroutine",
        "dispatcher",
        "function",
        "has_task",
        "held_dispatcher",
        "job",
        "manager",
        "trio",
    )

    other_jobs: Sequence[Any] = ()
    """Further jobs that it reports on, and holds in the queue."""
    is_serial = False
    """Whether later callbacks queue behind it, so that it may come to hold more jobs."""

    def __init__(
        self,
        manager: CallbackManager,
        dispatcher: Dispatcher,
        job: Any,
        context: contextvars.Context,
        function: Callable[..., object],
        args: tuple[Any, ...],
    ) -> None:
        self.manager = manager
        self.dispatcher = dispatcher
        self.trio = dispatcher.trio
        """The trio module, if the callback was written for it."""
        self.job = job
        self.context = context
        """Shared until the function is called."""
        self.function = function
        self.args: tuple[Any, ...] | None = args
        """``None`` once the function has been called."""
        self.held_dispatcher: Dispatcher | None = None
        """The dispatcher that it had when it began to hold its jobs, until it releases them."""
        self.coroutine: Coroutine[Any, Any, object] | None = None
        """What an ``async def`` callback returned, until a loop starts it."""
        self.has_task = False

    def deliver(self) -> None:
        dispatcher = self.dispatcher
        dispatcher.running_callbacks.add(self)
        context = self.context = self.context.copy()
        args, self.args = self.args, None
        try:
            if args is not None:
                value = context.run(self.function, *args)
                if value is not None and is_coroutine(value):
                    self.coroutine = value
        except BaseException as error:
            context.run(self.manager.report_error, self.job, error)
            if isinstance(error, dispatcher.fatal_errors):
                self.finish()
                raise
        if self.coroutine is not None:
            self._start_coroutine()
        elif not self.has_task:
            self.finish()

    def list_held_jobs(self) -> Sequence[Any]:
        """The jobs that stay in the queue until this callback ends. Needs a transaction."""
        return (self.job,)

    def deliver_remaining_events(self) -> None:
        """Its function is waiting for callbacks: make the calls that would have come after it."""

    async def await_coroutine(self) -> None:
        coroutine, self.coroutine = self.coroutine, None
        if coroutine is None:
            return  # another loop took it over
        self.has_task = True
        _current_callback.set(weakref.ref(self))
        try:
            await coroutine
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            self.manager.report_error(self.job, error)
            if isinstance(error, self.dispatcher.fatal_errors):
                raise
        finally:
            self.finish()
            self.manager.release_finished()

    def abandon(self) -> None:
        """Move to an engine thread whatever part of the callback has not begun."""
        manager = self.manager
        if self.coroutine is not None:
            self.dispatcher.running_callbacks.discard(self)
            if self.trio is None:
                manager.post_to_fallback_loop(self)
            else:
                manager.post(self, manager.thread_dispatcher)
        elif self.args is not None:
            manager.post(self, manager.thread_dispatcher)
        else:
            self.finish()
            manager.release_finished()

    def finish(self) -> None:
        manager, dispatcher = self.manager, self.dispatcher
        manager.finished_callbacks.append(self)
        dispatcher.running_callbacks.discard(self)
        if manager.has_waiters:
            manager.release_finished()
        else:
            dispatcher.finished_managers.add(manager)

    def _start_coroutine(self) -> None:
        if self.trio is not None and self.dispatcher is self.manager.thread_dispatcher:
            self.context.run(self.trio.run, self.await_coroutine)  # it outlived its trio run
        elif not self.dispatcher.spawn_task(self):
            self.abandon()


class CallbackManager:
    """Sees that one session's callbacks get called. Any thread may use it."""

    def __init__(self, log: Log, release_finished: Callable[[], None]) -> None:
        self.log = log
        self.finished_callbacks: deque[PendingCallback] = deque()
        """They still hold their jobs. Releasing many at once takes the scheduler's lock once."""
        self.release_finished = release_finished
        self.has_waiters = False
        """Whether a flush or a submission waits for releases, which must then be immediate."""
        self.thread_dispatcher = ThreadDispatcher("callbacks")
        self.held_counts: dict[Dispatcher, int] = {}
        """The callbacks that hold jobs, by dispatcher. The scheduler updates it."""
        self._lock = create_lock()
        self._fallback_loop: _FallbackLoop | None = None
        self._fallback_thread: EngineThread | None = None
        self._is_stopped = False

    def post(self, callback: PendingCallback, dispatcher: Dispatcher) -> None:
        callback.dispatcher = dispatcher
        dispatcher.queue.append(callback)
        dispatcher.wake()

    def report_error(self, job: Any, error: BaseException) -> None:
        """Log what a callback raised."""
        fields: dict[str, Any] = {"graph": job.graph, "job": job.id}
        fields["error"] = type(error).__name__
        if _may_quote_tensors(error):
            fields["where"] = "".join(traceback.format_tb(error.__traceback__))
        else:
            fields["exc_info"] = error
        self.log.write(logging.ERROR, "callback raised", **fields)

    def post_to_fallback_loop(self, callback: PendingCallback) -> None:
        with self._lock:
            self._fallback_loop = self._fallback_loop or _FallbackLoop()
            self.post(callback, self._fallback_loop.dispatcher)
            if self._is_stopped:
                self.stop()

    def drain_inline(self) -> bool:
        """This thread is about to wait for callbacks, so it runs those that only it can.

        Returns whether it has a dispatcher, and so must repeat this while it waits.
        """
        dispatcher = get_own_dispatcher()
        if dispatcher is None:
            return False
        if not dispatcher.is_draining_inline:  # or callbacks that each flush would nest for ever
            try:
                dispatcher.is_draining_inline = True
                for callback in self._list_running_callbacks(dispatcher):
                    callback.deliver_remaining_events()
                self._take_queued_callbacks(dispatcher, PendingCallback.deliver)
            finally:
                dispatcher.is_draining_inline = False
        # These are the caller itself, or tasks that the caller is blocking.
        self.finished_callbacks.extend(self._list_running_callbacks(dispatcher))
        self.release_finished()
        return True

    def get_current_async_callback(self) -> PendingCallback | None:
        """This session's ``async def`` callback that the caller is part of, if any."""
        reference = _current_callback.get(None)
        callback = None if reference is None else reference()
        return (
            callback if callback and callback.held_dispatcher and callback.manager is self else None
        )

    def is_waiting_for_caller(self, *, is_blocking: bool) -> bool:
        """Whether some callbacks cannot finish until the caller has returned.

        A blocking caller runs its own dispatcher's callbacks, unless it is doing so already.
        """
        dispatcher, callback = get_own_dispatcher(), self.get_current_async_callback()
        if dispatcher is not None and dispatcher.is_draining_inline:
            return True
        return callback is not None and not (is_blocking and callback.dispatcher is dispatcher)

    def adopt_stranded_callbacks(self) -> None:
        """Take over the callbacks that wait for a loop that is not running."""
        for dispatcher in list(self.held_counts):
            if dispatcher.is_stopped():
                self._take_queued_callbacks(dispatcher, lambda callback: callback.abandon())
                for callback in self._list_running_callbacks(dispatcher):
                    if callback in dispatcher.running_callbacks:  # one may move others
                        callback.abandon()
        self.release_finished()

    def stop(self) -> list[EngineThread | None]:
        """Let the threads end once they are idle, and return them."""
        with self._lock:
            self._is_stopped = True
            self.thread_dispatcher.executor.stop()
            if self._fallback_loop is not None:
                self._fallback_loop.stop()
                self._fallback_thread = self._fallback_loop.thread
                self._fallback_loop = None
            return [self.thread_dispatcher.executor.thread, self._fallback_thread]

    def _list_running_callbacks(self, dispatcher: Dispatcher) -> list[PendingCallback]:
        return [each for each in list(dispatcher.running_callbacks) if each.manager is self]

    def _take_queued_callbacks(
        self, dispatcher: Dispatcher, action: Callable[[PendingCallback], None]
    ) -> None:
        """Apply ``action`` to this manager's callbacks, and leave the rest queued in order."""
        kept = []
        try:
            for _ in range(len(dispatcher.queue)):
                try:
                    kept.append(delivery := dispatcher.queue.popleft())
                except IndexError:
                    break
                if isinstance(delivery, PendingCallback) and delivery.manager is self:
                    action(delivery)
                    kept.pop()
        finally:
            if kept:
                dispatcher.queue.extendleft(reversed(kept))
                dispatcher.wake()


@contextlib.contextmanager
def use_context_values(context: contextvars.Context) -> Iterator[None]:
    """Give an ``async def`` callback's task the values of ``context`` during the block."""
    tokens = [var.set(value) for var, value in context.items() if var is not _current_callback]
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # collected, and so in no task
            for token in tokens:
                token.var.reset(token)


def is_coroutine(value: object) -> TypeGuard[Coroutine[Any, Any, Any]]:
    """Whether a callback that returned ``value`` is async. Returning a job does not count."""
    return isinstance(value, Coroutine) and not hasattr(value, "add_done_callback")


def _may_quote_tensors(error: BaseException) -> bool:
    """Whether a job's error, whose message may hold its values, would show in a traceback."""
    chain, seen_ids = [error], set()
    while chain:
        if isinstance(link := chain.pop(), ExecutionError | InvalidArgumentError):
            return True
        if id(link) not in seen_ids:
            seen_ids.add(id(link))
            chain += filter(None, (link.__cause__, link.__context__))
            chain += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
    return False


class _FallbackLoop:
    """An asyncio loop for ``async def`` callbacks that came from no loop, or outlived theirs."""

    def __init__(self) -> None:
        self._loop = create_event_loop()
        self._is_stopping = asyncio.Event()
        self.dispatcher = get_asyncio_dispatcher(self._loop)
        self.dispatcher.fatal_errors = ()
        self.dispatcher.is_stopped = lambda: False  # type: ignore[method-assign]
        self.thread = EngineThread("async-callbacks", self._run_loop, may_block=True)
        self.thread.start()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._is_stopping.set)

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            main_task = self._loop.create_task(self._wait_for_stop())
            while not main_task.done():
                with contextlib.suppress(KeyboardInterrupt, SystemExit):  # raised by a callback
                    runner.get_loop().run_until_complete(main_task)

    async def _wait_for_stop(self) -> None:
        await self._is_stopping.wait()
        while self.dispatcher.queue or self.dispatcher.running_callbacks:
            await asyncio.sleep(_FALLBACK_POLL_SECONDS)
