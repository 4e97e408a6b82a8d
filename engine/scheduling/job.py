"""The handle on one piece of work. Any thread may use it; its scheduler changes its state."""

from collections.abc import Callable, Coroutine, Generator, Hashable
from contextvars import Context, copy_context
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Protocol, Self

from sniffio import thread_local as async_library

from engine.delivery.dispatchers import (
    Delivery,
    get_running_asyncio_dispatcher,
    get_running_trio,
    get_trio_dispatcher,
    thread_state,
)
from engine.delivery.waiters import AsyncioWaiter, ThreadWaiter, TrioWaiter
from engine.errors import JobCancelledError
from engine.interrupts import recover_from_exception, recover_in_public_calls, recovers_inline
from engine.options import check_timeout
from engine.primitives import get_hub
from engine.scheduling.metrics import GraphMetrics
from engine.threads import HAS_GIL

NEW = 0
"""Not yet fully admitted."""
PENDING = 1
COMMITTED = 2
"""Past the point where it could be cancelled, as a save is once it starts to write."""
SETTLED = 3

_EMPTY_CONTEXT = Context()
"""Shared, since each object that a queued job keeps makes the cycle collector slower."""


@dataclass(frozen=True, slots=True)
class JobSource:
    """The call and the graph that a job comes from. Shared by many jobs, and holds no model."""

    kind: str
    metrics: GraphMetrics
    graph: str | None = None


class JobOwner(Protocol):
    """What a job needs of its scheduler."""

    def cancel_jobs(self, jobs: list[Job[Any]]) -> None: ...

    def add_callback(self, job: Job[Any], function: Callable[[Any], object]) -> None: ...

    def add_listener(self, job: Job[Any], listener: Delivery) -> bool: ...

    def remove_listener(self, job: Job[Any], listener: Delivery) -> None: ...

    def check_may_block(self) -> None: ...


@recover_in_public_calls
class Job[T](Coroutine[Any, Any, T]):
    """Work that a session has accepted. It settles exactly once.

    Await it from asyncio or trio, or block on :meth:`result` from any thread. Cancelling a task
    that awaits it cancels the job. It is a coroutine so that ``create_task`` takes it, but it runs
    whether or not anyone awaits it.
    """

    __slots__ = (
        "__weakref__",
        "_batch_key",
        "_context",
        "_hold_count",
        "_inputs",
        "_listeners",
        "_location",
        "_nbytes",
        "_outcome",
        "_owner",
        "_priority",
        "_request",
        "_signature",
        "_source",
        "_state",
        "_submit_time",
        "_timer",
        "_times",
        "_waiter",
        "id",
        "step",
    )

    id: int
    """The job's number in its session."""

    def __init__(
        self,
        owner: JobOwner,
        source: JobSource,
        nbytes: int = 0,
        priority: int = 0,
        request: Any = None,
        signature: Any = None,
        inputs: Any = None,
        batch_key: Hashable = None,
    ) -> None:
        """A job with a ``request`` gets its signature, inputs and key when that is granted."""
        self._owner = owner
        self._source = source
        self._nbytes = nbytes
        self._priority: float = priority
        self._request = request
        self._signature = signature
        self._inputs = inputs
        self._batch_key = batch_key
        self._state = NEW
        self._outcome: Any = None
        self._context: Any = copy_context() or _EMPTY_CONTEXT  # run only in copies of it
        self._submit_time = perf_counter()
        self._listeners: list[Delivery] | None = None
        self._waiter: AsyncioWaiter | None = None
        self._hold_count = 0  # callbacks and events that have not been delivered
        self._timer: Any = None
        self._location: Any = None  # its batch queue or its running batch
        self._times: tuple[float | None, float]
        self.step: int | None = None
        """A ``run_graph`` job's number on its graph, from 0."""

    @property
    def graph(self) -> str | None:
        return self._source.graph

    @property
    def kind(self) -> str:
        """The call that made it, such as ``run_graph``, ``run_op`` or ``save_state``."""
        return self._source.kind

    @property
    def timing(self) -> tuple[float, float | None, float] | None:
        """When it was submitted, started (if ever) and settled, by ``time.perf_counter``."""
        return (self._submit_time, *self._times) if self._state == SETTLED else None

    @recovers_inline  # it takes no lock
    def done(self) -> bool:
        return self._state == SETTLED

    def cancelled(self) -> bool:
        return self._state == SETTLED and isinstance(self._outcome, JobCancelledError)

    def cancel(self) -> bool:
        """Stop the job. If this returns true, it commits nothing; otherwise its result stands."""
        self._owner.cancel_jobs([self])
        return self.cancelled()

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Call ``fn(job)`` once it settles: on the caller's event loop, or an engine thread."""
        self._owner.add_callback(self, fn)

    @recovers_inline
    def result(self, timeout: float | None = None) -> T:
        """Block until the job settles. ``TimeoutError`` leaves it running."""
        try:
            if self._state != SETTLED:
                self._wait_or_raise(timeout)
            if isinstance(self._outcome, BaseException):
                raise self._outcome.with_traceback(None)
            return self._outcome  # type: ignore[no-any-return]
        except BaseException as error:
            recover_from_exception(error)
            raise
        finally:
            del self  # the job holds the error, and the error holds this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Like :meth:`result`, but returns the error, a ``JobCancelledError`` too, or ``None``."""
        if self._state != SETTLED:
            self._wait_or_raise(timeout)
        return self._outcome if isinstance(self._outcome, BaseException) else None

    def __await__(self) -> Generator[Any, None, T]:
        try:
            if async_library.name == "trio":
                yield from self._wait_in_trio(get_running_trio())
            elif self._state != SETTLED and (waiter := self._create_asyncio_waiter()) is not None:
                yield waiter
            if type(self._outcome) is dict:
                return self._outcome  # type: ignore[return-value]
            return self.result()
        except (Exception, KeyboardInterrupt, SystemExit) as error:  # not a task's cancellation
            recover_from_exception(error)
            raise
        finally:
            del self
            waiter = None  # as in result()

    def send(self, value: Any) -> Any:
        """Keeps no state, so that any number of tasks can wrap one job."""
        if self._state != SETTLED and (waiter := self._create_asyncio_waiter()):
            return waiter
        raise StopIteration(self.result())

    def throw(self, typ: Any, val: Any = None, tb: Any = None) -> Any:
        """The task that wraps the job was cancelled."""
        self.cancel()
        raise typ if val is None else val

    def close(self) -> None:
        """Part of the coroutine protocol. The job goes on."""

    def __repr__(self) -> str:
        state = "pending"
        if self.done():
            state = "cancelled" if self.cancelled() else "failed" if self.exception() else "done"
        return f"<{format_job(self)}: {state}>"

    def _create_asyncio_waiter(self) -> AsyncioWaiter | None:
        dispatcher = thread_state.draining_dispatcher or get_running_asyncio_dispatcher()
        if dispatcher is None:
            raise RuntimeError("a job can be awaited only under asyncio or trio; use result()")
        waiter = AsyncioWaiter(self, dispatcher)
        if self._waiter is not None or not HAS_GIL:
            return waiter if self._owner.add_listener(self, waiter) else None
        # The usual, only waiter needs no lock. Settling sets the state and then reads the waiter,
        # and this does the reverse, so one sees the other. If both do, the delivery is a no-op.
        self._waiter = waiter
        if self._state != SETTLED:
            return waiter
        self._waiter = None
        return None

    def _wait_in_trio(self, trio: Any) -> Generator[Any]:
        waiter = TrioWaiter(self, get_trio_dispatcher(trio), trio.lowlevel)
        if self._owner.add_listener(self, waiter):
            yield from trio.lowlevel.wait_task_rescheduled(waiter.abort).__await__()
        else:
            yield from trio.lowlevel.checkpoint().__await__()

    def _wait_or_raise(self, timeout: float | None) -> None:
        self._owner.check_may_block()
        seconds = None if timeout is None else check_timeout(timeout)
        try:
            is_settled = self._wait(seconds)
        except BaseException as error:
            # `gevent.Timeout` and `kill` cancel the job, as the cancellation of a task does.
            if get_hub() is not None and not isinstance(error, KeyboardInterrupt):
                self._owner.cancel_jobs([self])
            raise
        if not is_settled:
            raise TimeoutError(f"{format_job(self)} is not done after {timeout} s")

    def _wait(self, timeout: float | None) -> bool:
        waiter = ThreadWaiter()
        if self._owner.add_listener(self, waiter) and not waiter.wait(timeout):
            self._owner.remove_listener(self, waiter)
        return self._state == SETTLED


def format_job(job: Job[Any]) -> str:
    graph = "" if job.graph is None else f" of graph {job.graph!r}"
    return f"job {getattr(job, 'id', '?')} ({job.kind}{graph})"


def wait_for_job(job: Job[Any], timeout: float | None) -> bool:
    """Whether the job settles in time. For engine threads, so it makes no deadlock check."""
    return job._wait(timeout)


def get_input_bytes(job: Job[Any]) -> int:
    """Of a job that has not been submitted."""
    return job._nbytes


def get_input_signature(job: Job[Any]) -> Any:
    """Of a job that has not been submitted. ``None`` if it uses variables or a stream."""
    return job._signature


def is_submitted(job: Job[Any]) -> bool:
    return job._state != NEW
