"""How an asyncio task, a trio task, a thread or a greenlet sleeps until a job settles."""

import contextvars
import threading
from collections.abc import Callable
from typing import Any, Protocol

from engine.delivery.dispatchers import AsyncioDispatcher, Dispatcher
from engine.primitives import create_wake_lock


class Cancellable(Protocol):
    def cancel(self) -> bool: ...


class AsyncioWaiter:
    """What an awaiting task yields to its loop: the least that asyncio takes for a future.

    A real future would resume the task through ``call_soon``, one loop handle per job. This one
    resumes it straight from the dispatcher's drain.
    """

    __slots__ = (
        "_asyncio_future_blocking",
        "_context",
        "_job",
        "_resume_task",
        "dispatcher",
        "get_loop",
    )

    def __init__(self, job: Cancellable, dispatcher: AsyncioDispatcher) -> None:
        self._job = job
        self.dispatcher = dispatcher
        self.get_loop: Any = dispatcher.get_loop
        self._asyncio_future_blocking = True
        self._resume_task: Callable[[Any], None] | None = None

    def add_done_callback(self, fn: Callable[[Any], None], *, context: contextvars.Context) -> None:
        self._resume_task = fn
        self._context = context

    result = bool  # the task calls this and ignores the value; a builtin costs no Python frame

    def done(self) -> bool:
        """anyio calls it, to tell whether the task is blocked."""
        return self._resume_task is None

    def cancel(self, msg: object = None) -> bool:
        """Called by ``Task.cancel``. Returning False leaves it to the task to raise."""
        self._job.cancel()
        self.get_loop().call_soon(self.deliver)
        return False

    def deliver(self) -> None:
        resume_task = self._resume_task
        if resume_task is not None:
            self._resume_task = None
            self._context.run(resume_task, self)

    def abandon(self) -> None:
        """The task ended with its loop."""


class TrioWaiter:
    __slots__ = ("_job", "_lowlevel", "_task", "dispatcher")

    def __init__(self, job: Cancellable, dispatcher: Dispatcher, lowlevel: Any) -> None:
        self._job = job
        self.dispatcher = dispatcher
        self._lowlevel = lowlevel
        self._task = lowlevel.current_task()

    def abort(self, raise_cancel: object) -> Any:
        self._task = None
        self._job.cancel()
        return self._lowlevel.Abort.SUCCEEDED

    def deliver(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            self._lowlevel.reschedule(task)

    def abandon(self) -> None:
        """The task ended with its run."""


class ThreadWaiter:
    """Its own dispatcher: waking it is the whole delivery."""

    __slots__ = ("_lock", "queue")

    def __init__(self) -> None:
        self.queue: list[object] = []
        self._lock = create_wake_lock()

    @property
    def dispatcher(self) -> Any:
        return self

    def wait(self, timeout: float | None) -> bool:
        seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        return self._lock.acquire(timeout=seconds)  # type: ignore[no-any-return]

    def wake(self) -> None:
        self.queue.clear()
        try:  # noqa: SIM105 (hot path)
            self._lock.release()
        except RuntimeError:  # recovery from an interrupt may wake it twice
            pass

    def deliver(self) -> None:
        """Nothing is left to do."""

    abandon = deliver
