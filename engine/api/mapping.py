"""``map`` and ``amap``: results in order, from a source that is read a bounded distance ahead."""

import asyncio
import contextlib
import contextvars
import functools
import operator
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import anyio
import anyio.lowlevel

from engine.api.backpressure import submit_awaiting, submit_blocking
from engine.delivery.dispatchers import get_running_trio
from engine.errors import EngineError, JobCancelledError, QueueFullError, SessionClosedError
from engine.interrupts import is_from_signal_handler, recover_from_exception
from engine.scheduling.job import Job, get_input_bytes, get_input_signature, is_submitted
from engine.scheduling.scheduler import Callback, Scheduler
from engine.scheduling.workers import WorkerPool
from engine.tensors.inputs import InputSignature, cache_put
from engine.tensors.spec import get_byte_size

_MAX_WINDOW_JOBS = 1024
_MAX_WINDOW_BYTES = 32 * 1024 * 1024
"""Of inputs and of expected results."""
_MAX_CHUNK_JOBS = 256
_MAX_CHUNK_SECONDS = 0.001
"""To read a chunk, and for the caller to execute one. A slower source's items go one by one."""

_MAX_MEASURED_SHAPES = 16

type Inputs = Mapping[str, Any]


@dataclass(frozen=True)
class MapCall:
    """What the arguments of a ``map`` call amount to."""

    scheduler: Scheduler
    workers: WorkerPool
    create_job: Callable[[Inputs], Job[Any]]
    callback: Callback | None
    timeout: float | None
    return_exceptions: bool
    has_predictable_results: bool
    """Whether the shapes of a job's inputs determine the size of its result."""

    def submit_job(self, job: Job[Any], remaining_timeout: float | None = None) -> Job[Any]:
        """A job's timeout counts from its creation, so it includes any wait for capacity."""
        self.scheduler.submit_job(job, self.callback, self.timeout, will_retry=True)
        return job


class _ResultSizes:
    """Upper bounds on result sizes, for a graph whose input shapes determine them.

    A result is taken to be no larger than one measured for inputs as long on every axis. Input
    bytes alone give no bound: the outer product of two vectors is smallest if one is short.
    """

    def __init__(self) -> None:
        self._measurements: deque[tuple[list[int], int]] = deque(maxlen=_MAX_MEASURED_SHAPES)
        self._bounds: dict[InputSignature, int] = {}

    def find_bound(self, signature: InputSignature) -> int | None:
        if (bound := self._bounds.get(signature)) is None:
            lengths = _list_axis_lengths(signature)
            bounds = (
                nbytes
                for other, nbytes in self._measurements
                if len(lengths) == len(other) and all(map(operator.le, lengths, other, strict=True))
            )
            if (bound := min(bounds, default=None)) is not None:
                cache_put(self._bounds, signature, bound)
        return bound

    def record_size(self, signature: InputSignature, nbytes: int) -> None:
        if not signature.has_unsized_values:
            self._measurements.append((_list_axis_lengths(signature), nbytes))
            cache_put(self._bounds, signature, nbytes)


def _list_axis_lengths(signature: InputSignature) -> list[int]:
    return [length for shape in signature.shapes for length in shape or ()]


class _Window:
    """The jobs that a map has created and not yet yielded, oldest first.

    An error of submission stands in for its job, so that it comes out in order. A job whose result
    size cannot be predicted is unmeasured until it settles, and only one per worker may be.
    """

    def __init__(self, call: MapCall) -> None:
        self._call = call
        self.entries: deque[Job[Any] | Exception] = deque()
        self._max_count = min(_MAX_WINDOW_JOBS, call.scheduler.max_jobs)
        self._worker_count = len(call.workers.threads)
        self._charges: dict[Job[Any], int] = {}
        self._nbytes = 0
        self._unmeasured_jobs: dict[Job[Any], InputSignature | None] = {}
        self._result_sizes = _ResultSizes()
        self.failure: Exception | None = None
        """What ends the map after its entries. ``StopIteration`` at the end of the source."""

    def add_item(self, item: Inputs) -> Job[Any] | None:
        """The job for the caller to submit, unless ``item`` was refused."""
        try:
            job = self._call.create_job(item)
        except EngineError as error:
            self.entries.append(error)
            self.replace_with_error(len(self.entries) - 1, error)
            return None
        self.entries.append(job)
        nbytes, signature = get_input_bytes(job), get_input_signature(job)
        if signature is None or (bound := self._result_sizes.find_bound(signature)) is None:
            self._unmeasured_jobs[job] = signature
        else:
            nbytes += bound
        self._charges[job] = nbytes
        self._nbytes += nbytes
        return job

    def replace_with_error(self, index: int, error: EngineError) -> None:
        """If ``error`` ends the map, the entries from ``index`` are dropped."""
        if is_from_signal_handler(error):
            raise error
        if self._call.return_exceptions and not isinstance(error, SessionClosedError):
            self._discharge_entry(self.entries[index])
            self.entries[index] = error
            return
        while len(self.entries) > index:
            self.entries.pop()
        self.failure = error

    def drop_unsubmitted_job(self) -> None:
        """After an exception between the creation of the last job and its submission."""
        if self.entries and isinstance(job := self.entries[-1], Job) and not is_submitted(job):
            self.entries.pop()

    def is_full(self) -> bool:
        if self._unmeasured_jobs:
            self._measure_results()
            if len(self._unmeasured_jobs) >= self._worker_count:
                return True
        count = len(self.entries)
        return count >= self._max_count or (
            self._nbytes >= _MAX_WINDOW_BYTES and count >= self._worker_count
        )

    def is_head_ready(self) -> bool:
        head = self.entries[0]
        return isinstance(head, Exception) or head.done()

    def pop_result(self) -> Any:
        """The oldest result. Blocks until there is one."""
        head = self.entries[0]
        try:
            if isinstance(head, Exception):
                raise head
            result = head.result()
        except EngineError as error:
            is_outcome = error is head or (
                isinstance(head, Job) and head.done() and error is head.exception()
            )
            if not self._call.return_exceptions or not is_outcome:
                raise
            result = error.with_traceback(None)
        if self._unmeasured_jobs:
            self._measure_results()
        self._nbytes -= self._charges.pop(self.entries.popleft(), 0)  # type: ignore[arg-type]
        return result

    def cancel_jobs(self) -> None:
        jobs = [entry for entry in self.entries if isinstance(entry, Job)]
        self.entries.clear()
        self.failure = None  # its traceback holds the frames that hold this window
        try:
            if jobs:
                self._call.scheduler.cancel_jobs(jobs)
        except BaseException as error:  # closing the iterator is a public call of its own
            recover_from_exception(error)
            raise

    def _discharge_entry(self, entry: Any) -> None:
        self._nbytes -= self._charges.pop(entry, 0)
        self._unmeasured_jobs.pop(entry, None)

    def _measure_results(self) -> None:
        for job in [job for job in self._unmeasured_jobs if job.done()]:
            signature = self._unmeasured_jobs.pop(job)
            if job.exception() is None:
                nbytes = get_byte_size(job.result())
                if self._call.has_predictable_results and signature is not None:
                    self._result_sizes.record_size(signature, nbytes)
                self._charges[job] += nbytes
                self._nbytes += nbytes


def map_blocking(call: MapCall, inputs: Iterable[Inputs]) -> Generator[Any]:
    window, source = _Window(call), iter(inputs)
    entries, chunk_size = window.entries, 1
    try:
        while window.failure is None:
            jobs, chunk_size = _read_chunk(call, window, source, chunk_size)
            _submit_jobs(call, window, jobs)
            del jobs  # or it would keep their results
            while entries and (window.is_head_ready() or window.failure or window.is_full()):
                yield window.pop_result()
        if not isinstance(window.failure, StopIteration):
            raise window.failure
    except BaseException as error:
        recover_from_exception(error)
        raise
    finally:
        window.cancel_jobs()


def _read_chunk(
    call: MapCall, window: _Window, source: Iterator[Inputs], size: int
) -> tuple[list[Job[Any]], int]:
    """The jobs for up to ``size`` items, and the size for the next chunk."""
    jobs: list[Job[Any]] = []
    end_time = perf_counter() + _MAX_CHUNK_SECONDS
    # The source may block, or write a variable, before its next item. A job that has a deadline,
    # a callback or state must have been submitted by then.
    may_defer = call.timeout is None and call.callback is None
    for _ in range(size):
        try:
            item = next(source)
        except Exception as error:  # raised after the results that precede it
            window.failure = error
            return jobs, size
        if (job := window.add_item(item)) is not None:
            jobs.append(job)
            if not may_defer or get_input_signature(job) is None:
                return jobs, size
        if perf_counter() > end_time:
            return jobs, max(1, len(jobs) // 2)
        if window.failure is not None or window.is_full():
            return jobs, size
    return jobs, min(2 * size, _MAX_CHUNK_JOBS)


def _submit_jobs(call: MapCall, window: _Window, jobs: list[Job[Any]]) -> None:
    max_run_seconds = _MAX_CHUNK_SECONDS if call.timeout is None else 0
    count = call.workers.submit_chunk(jobs, call.callback, call.timeout, max_run_seconds)
    for job in jobs[count:]:
        if job not in window.entries:  # the refusal of an earlier job has ended the map
            return
        try:
            submit_blocking(call.scheduler, functools.partial(call.submit_job, job), call.timeout)
        except EngineError as error:
            window.replace_with_error(window.entries.index(job), error)


class _Feeder:
    """A task that submits for ``amap``, so that no result waits for a slow source's next item."""

    def __init__(self, call: MapCall, window: _Window) -> None:
        self._call = call
        self._window = window
        self.scope = anyio.CancelScope()
        self.is_done = False
        self.unsubmitted_job: Job[Any] | None = None
        self._change_event: anyio.Event | None = None

    async def feed_inputs(self, inputs: Iterable[Inputs] | AsyncIterable[Inputs]) -> None:
        try:
            with self.scope:
                if isinstance(inputs, AsyncIterable):
                    async for item in inputs:
                        if not await self._add_item(item):
                            break
                else:
                    for item in inputs:
                        if not await self._add_item(item):
                            break
        except Exception as error:
            recover_from_exception(error)
            self._window.failure = error
        except BaseException as error:  # the results so far must not pass for all of them
            recover_from_exception(error)
            self._window.failure = JobCancelledError("amap was cancelled while it read its inputs")
            raise
        finally:
            self._window.drop_unsubmitted_job()
            if self.scope.cancel_called:
                self._window.cancel_jobs()  # one that was submitted as the consumer left
            self.is_done = True
            self.notify_change()

    async def wait_for_change(self) -> None:
        self._change_event = self._change_event or anyio.Event()
        await self._change_event.wait()

    def notify_change(self) -> None:
        if self._change_event is not None:
            self._change_event.set()
            self._change_event = None

    async def _add_item(self, item: Inputs) -> bool:
        """Whether to read further items."""
        call, window = self._call, self._window
        if self.scope.cancel_called:
            await anyio.lowlevel.checkpoint()
        if (job := window.add_item(item)) is not None:
            self.unsubmitted_job = job
            try:
                try:
                    call.submit_job(job)
                except QueueFullError:
                    submit = functools.partial(call.submit_job, job)
                    await submit_awaiting(call.scheduler, submit, call.timeout)
            except EngineError as error:
                window.replace_with_error(len(window.entries) - 1, error)
            self.unsubmitted_job = None
        self.notify_change()
        while window.failure is None and window.is_full():
            await self.wait_for_change()
        return window.failure is None


_feeder_tasks: set[asyncio.Task[None]] = set()
"""asyncio holds its tasks only weakly."""


async def map_awaiting(
    call: MapCall, inputs: Iterable[Inputs] | AsyncIterable[Inputs]
) -> AsyncGenerator[Any]:
    window = _Window(call)
    entries, feeder = window.entries, _Feeder(call, window)
    # Not a task group: one that is open across a yield breaks when the generator is abandoned.
    if trio := get_running_trio():
        context = contextvars.copy_context()
        trio.lowlevel.spawn_system_task(feeder.feed_inputs, inputs, context=context)
    else:
        _feeder_tasks.add(task := asyncio.create_task(feeder.feed_inputs(inputs)))
        task.add_done_callback(_feeder_tasks.discard)
    try:
        while entries or not feeder.is_done:
            if not entries or entries[0] is feeder.unsubmitted_job:
                await feeder.wait_for_change()
                continue
            if isinstance(head := entries[0], Job) and not head.done():
                with contextlib.suppress(EngineError):  # pop_result raises it again, or returns it
                    await head
            result = window.pop_result()
            feeder.notify_change()
            yield result
        if window.failure is not None:
            raise window.failure
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        recover_from_exception(error)
        raise
    finally:
        feeder.scope.cancel()
        window.cancel_jobs()
