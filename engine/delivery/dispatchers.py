"""Dispatchers: the queues through which settled jobs reach an event loop or a callback thread.

Any thread may append to a dispatcher and wake it. Only its own thread drains it.
"""

import asyncio
import contextlib
import contextvars
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Coroutine
from itertools import repeat, starmap
from typing import Any, Protocol

from sniffio import thread_local as async_library

from engine.interrupts import recover_from_exception
from engine.threads import SerialExecutor

_MAX_DELIVERIES_PER_DRAIN = 512
"""So that a loop's other work is not starved."""


class Delivery(Protocol):
    @property
    def dispatcher(self) -> Dispatcher: ...

    def deliver(self) -> None:
        """Runs on the dispatcher's thread. After an exception it is called again."""

    def abandon(self) -> None:
        """The dispatcher's loop has ended, and will never call ``deliver``."""


class AsyncDelivery(Delivery, Protocol):
    context: contextvars.Context

    def await_coroutine(self) -> Coroutine[Any, Any, None]:
        """Await what ``deliver`` began."""


class Dispatcher:
    fatal_errors: tuple[type[BaseException], ...] = ()
    """What a callback may raise through this dispatcher's loop."""
    trio: Any = None
    """The trio module, if trio drains the dispatcher."""

    def __init__(self) -> None:
        self.queue: deque[Delivery] = deque()
        self.running_callbacks: set[Any] = set()
        self.finished_managers: set[Any] = set()
        """The callback managers with finished callbacks, which they release after a drain."""
        self.is_closed = False
        self.is_draining_inline = False
        """Whether its thread is running callbacks from inside a ``flush`` or a ``close``."""
        self.is_blocked = False
        """Whether its thread is blocked until a queue has capacity."""
        self.is_wake_pending = False

    def wake(self) -> None:
        """Call after appending to ``queue``."""
        if self.is_closed:
            self.close()
        # The drain clears the flag before it starts, so a delivery appended after that
        # is either seen by it or schedules the next drain.
        elif not self.is_wake_pending:
            self.is_wake_pending = True
            try:
                self._schedule_drain()
            except BaseException:
                self.is_wake_pending = False
                raise

    def drain(self) -> None:
        self.is_wake_pending = False
        queue, delivery = self.queue, None
        count = min(len(queue), _MAX_DELIVERIES_PER_DRAIN)
        try:
            # No signal handler can run between this iterator's pop and the assignment.
            for delivery in starmap(queue.popleft, repeat((), count)):
                delivery.deliver()
        except IndexError:  # a callback called `flush`, which took the rest
            pass
        except BaseException as error:
            if delivery is not None:
                queue.appendleft(delivery)
            recover_from_exception(error)
            raise
        finally:
            if queue:
                self.wake()
            while self.finished_managers:
                self.finished_managers.pop().release_finished()

    def close(self) -> None:
        self.is_closed = True
        for pop in self.queue.popleft, self.running_callbacks.pop:
            with contextlib.suppress(IndexError, KeyError):
                while True:
                    pop().abandon()

    def is_stopped(self) -> bool:
        """Whether nothing drains the dispatcher at present."""
        return self.is_closed

    def spawn_task(self, delivery: AsyncDelivery) -> bool:
        """Run ``delivery.await_coroutine()`` as a task. False if this dispatcher cannot."""
        return False

    def _schedule_drain(self) -> None:
        raise NotImplementedError


class ThreadDispatcher(Dispatcher):
    """Delivers on a thread of its own."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self.executor = SerialExecutor(role, may_block=True)

    def _schedule_drain(self) -> None:
        self.executor.submit(self._drain_on_thread)

    def _drain_on_thread(self) -> None:
        thread_state.thread_dispatcher = self
        self.drain()


class _PipeReader:
    """The loop holds the only reference, so its collection shows that the loop has closed."""

    def __init__(self, dispatcher: AsyncioDispatcher, descriptor: int) -> None:
        self._dispatcher = dispatcher
        self._descriptor = descriptor

    def __call__(self) -> None:
        try:
            os.read(self._descriptor, 256)
        except BlockingIOError:
            pass
        finally:
            thread_state.draining_dispatcher = self._dispatcher
            try:
                self._dispatcher.drain()
            finally:
                thread_state.draining_dispatcher = None


class AsyncioDispatcher(Dispatcher):
    fatal_errors: tuple[type[BaseException], ...] = (KeyboardInterrupt, SystemExit)

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.get_loop = weakref.ref(loop)
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds them only weakly
        self._write_descriptor: int | None = None
        if hasattr(os, "pipe2"):
            # A third of the system calls of call_soon_threadsafe. Unlike an eventfd, a pipe tells
            # Linux that the writer is about to sleep, so a busy machine wakes the loop on its core.
            descriptors = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            read_descriptor, self._write_descriptor = descriptors
            for descriptor in descriptors:  # closed when unreachable, so never during a write
                weakref.finalize(self, os.close, descriptor).atexit = False
            reader = _PipeReader(self, read_descriptor)
            weakref.finalize(reader, self.close).atexit = False
            contextvars.Context().run(loop.add_reader, read_descriptor, reader)

    def close(self) -> None:
        if (loop := self.get_loop()) is not None:
            _loop_dispatchers.pop(loop, None)
        super().close()

    def is_stopped(self) -> bool:
        loop = self.get_loop()
        return loop is None or not loop.is_running()

    def spawn_task(self, delivery: AsyncDelivery) -> bool:
        def on_task_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if delivery.dispatcher is self:  # a loop that shuts down cancels unstarted tasks
                delivery.abandon()

        loop = asyncio.get_running_loop()
        task = loop.create_task(delivery.await_coroutine(), context=delivery.context)
        self._tasks.add(task)
        task.add_done_callback(on_task_done)
        return True

    def _schedule_drain(self) -> None:
        loop = self.get_loop()
        if loop is None or loop.is_closed():
            self.close()
        elif self._write_descriptor is not None:
            try:  # noqa: SIM105 (hot path)
                os.write(self._write_descriptor, b"!")
            except BlockingIOError:  # the pipe is full, so the loop will wake anyway
                pass
        else:
            try:
                loop.call_soon_threadsafe(self.drain, context=contextvars.Context())
            except RuntimeError:  # closed since the check
                self.close()


class TrioDispatcher(Dispatcher):
    def __init__(self, trio: Any) -> None:
        super().__init__()
        self.trio = trio
        self.token = trio.lowlevel.current_trio_token()

    def spawn_task(self, delivery: AsyncDelivery) -> bool:
        try:
            self.trio.lowlevel.spawn_system_task(delivery.await_coroutine, context=delivery.context)
        except RuntimeError:  # the run is ending
            return False
        return True

    def _schedule_drain(self) -> None:
        try:
            self.token.run_sync_soon(self.drain)  # trio runs all that it accepts
        except self.trio.RunFinishedError:
            self.close()


class _ThreadState(threading.local):
    thread_dispatcher: Dispatcher | None = None
    trio_dispatcher: TrioDispatcher | None = None
    draining_dispatcher: AsyncioDispatcher | None = None
    """Set while a loop resumes tasks, which most often go on to await their next job."""


thread_state = _ThreadState()
_loop_dispatchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, AsyncioDispatcher] = (
    weakref.WeakKeyDictionary()
)
_get_running_loop = asyncio._get_running_loop  # exported by asyncio; returns None without a loop


def get_asyncio_dispatcher(loop: asyncio.AbstractEventLoop) -> AsyncioDispatcher:
    dispatcher = _loop_dispatchers.get(loop)
    if dispatcher is None:
        dispatcher = _loop_dispatchers[loop] = AsyncioDispatcher(loop)
    return dispatcher


def get_trio_dispatcher(trio: Any) -> Dispatcher:
    dispatcher = thread_state.trio_dispatcher
    if dispatcher is None or dispatcher.token is not trio.lowlevel.current_trio_token():
        dispatcher = thread_state.trio_dispatcher = TrioDispatcher(trio)
    return dispatcher


def get_running_trio() -> Any:
    """The trio module if the caller is inside its run, else ``None``. Never imports it."""
    return sys.modules["trio"] if async_library.name == "trio" else None


def get_running_asyncio_dispatcher() -> AsyncioDispatcher | None:
    loop = _get_running_loop()
    return None if loop is None else get_asyncio_dispatcher(loop)


def is_in_event_loop() -> bool:
    return _get_running_loop() is not None or async_library.name == "trio"


def get_loop_dispatcher() -> Dispatcher | None:
    """The dispatcher of the event loop that is running in this thread, if there is one."""
    if async_library.name == "trio":
        return get_trio_dispatcher(sys.modules["trio"])
    loop = _get_running_loop()
    return None if loop is None else get_asyncio_dispatcher(loop)


def get_own_dispatcher() -> Dispatcher | None:
    """The dispatcher that only this thread can drain, if there is one."""
    return get_loop_dispatcher() or thread_state.thread_dispatcher


def _discard_dispatchers() -> None:
    """The parent's callbacks must not fire in a forked child when its copy of a loop is freed."""
    for dispatcher in list(_loop_dispatchers.values()):
        dispatcher.queue.clear()
        dispatcher.running_callbacks.clear()
    _loop_dispatchers.clear()
    thread_state.thread_dispatcher = thread_state.draining_dispatcher = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_discard_dispatchers)
