"""Everything behind a ``Session``: how it starts, and every way in which it ends.

Its threads refer to this object and never to the ``Session``, which can therefore be collected.
"""

import atexit
import itertools
import os
from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any

from engine.delivery.dispatchers import ThreadDispatcher
from engine.errors import CheckpointError, JobCancelledError
from engine.events.printer import Printer
from engine.events.registry import EventRegistry
from engine.execution.backend import Backend
from engine.graphs.loader_pool import LoaderPool
from engine.graphs.registry import GraphRegistry
from engine.graphs.residency import ResidencyManager
from engine.graphs.services import Services
from engine.graphs.status import Health
from engine.interrupts import recover_engine
from engine.log import Log
from engine.model import ModelCache
from engine.options import Options
from engine.runtime.ort_session import create_run_options
from engine.scheduling.job import Job, wait_for_job
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.waiting import submit_flush
from engine.scheduling.workers import WorkerPool
from engine.state.access import StateStore
from engine.state.variables import Variables
from engine.threads import EngineThread, SerialExecutor, Task, current

_GRACE_SECONDS = 0.5
"""After a close's timeout: how long the cancelled jobs' callbacks get."""
_JOIN_SECONDS = 0.25
"""After that: how long the threads get to end."""
_EXIT_SECONDS = 2.0

_session_numbers = itertools.count()
_open_cores: set[Core] = set()
"""Until their native threads have ended. One inside onnxruntime at exit aborts the process."""


class _CloseJob(Job[None]):
    """Whoever has awaited it finds no thread of the session left, not even the closer."""

    __slots__ = ("thread",)

    thread: EngineThread

    def __await__(self) -> Generator[Any]:
        yield from super().__await__()
        self.thread.wait_for_exit(_JOIN_SECONDS)  # settling this job was its last action


class Core:
    def __init__(
        self,
        options: Options,
        create_backend: Callable[[Scheduler, SerialExecutor], Backend],
        worker_count: int,
        max_jobs: int,
        max_bytes: int,
        max_variable_bytes: int | None,
        max_model_bytes: int | None,
        cache: ModelCache | None,
        print_to: Any,
    ) -> None:
        self.options = options
        self.number = next(_session_numbers)
        self.log = log = Log(self.number)
        self.scheduler = scheduler = Scheduler(log, worker_count, max_jobs, max_bytes)
        variables = Variables(max_variable_bytes)
        self.store = StateStore(
            scheduler, variables, SerialExecutor("state"), SerialExecutor("disk")
        )
        printer = Printer(print_to, log.logger)
        scheduler.keepalive.busy_checks.append(printer.has_backlog)
        builder = SerialExecutor("builder")
        backend = create_backend(scheduler, builder)
        events = EventRegistry(scheduler)
        residency = ResidencyManager(scheduler, max_model_bytes)
        self.services = Services(
            scheduler, self.store, events, printer, builder, backend, residency, cache
        )
        self._loader = LoaderPool()
        self.registry = GraphRegistry(self.services, self._loader)
        self.workers = WorkerPool(scheduler, create_run_options)
        self.dump_dispatcher = ThreadDispatcher("dumps")
        self.checkpoint_dispatcher = ThreadDispatcher("checkpoints")
        self._flush_executor = SerialExecutor("flush")
        self.resume_executor = SerialExecutor("resume")
        """Waits for checkpoint directory locks, so that the disk thread never does."""
        self.close_hooks: dict[object, Task] = {}
        """By owner. Each is called once, in a transaction, after the last user job is accepted."""
        self.final_checkpoints: list[Job[None]] = []
        """One job for each final checkpoint whose outcome has not been reported."""
        self._native_threads: list[EngineThread] = []
        self._is_backend_closed = False
        self._has_ended = False
        """Whether a further ``close`` has nothing to wait for."""
        _open_cores.add(self)
        try:
            backend.check_options(options)
            for thread in scheduler.timers.thread, *self.workers.threads:
                thread.start()
            # Python starts no thread during shutdown, when the last callbacks are due.
            scheduler.callbacks.thread_dispatcher.executor.start()
        except BaseException:
            self._stop_threads(None, is_in_callback=False)
            raise

    def get_health(self) -> Health:
        """Takes no lock."""
        scheduler = self.scheduler
        reasons = [scheduler.close_reason] if scheduler.close_reason else []
        threads = scheduler.timers.thread, *self.workers.threads
        ended_names = [thread.name for thread in threads if not thread.is_alive()]
        if scheduler.is_halted:
            return Health(False, False, tuple(reasons))
        reasons += [f"thread {name} has ended" for name in ended_names]
        reasons += [f"graph {name!r} is loading" for name in self.registry.list_loading_names()]
        reasons += filter(None, (status.error for status in self.registry.list_statuses().values()))
        return Health(not ended_names, not reasons, tuple(reasons))

    def submit_flush(self) -> Job[None]:
        scheduler = self.scheduler
        scheduler.check_open()
        self._flush_executor.start()  # a worker that ends the flush could not report a failure
        includes_delivery = not scheduler.callbacks.is_waiting_for_caller(is_blocking=False)
        return submit_flush(
            scheduler, includes_delivery=includes_delivery, on_pass=self._flush_sinks
        )

    def begin_close(self, drain: bool) -> None:
        """Accept no more jobs, and cancel the pending ones unless they are to ``drain``."""
        with self.scheduler.transaction:
            self.scheduler.stop_admission()
            if not drain:
                self._cancel_jobs()
            for owner, hook in reversed(list(self.close_hooks.items())):
                if self.close_hooks.pop(owner, None):
                    hook()

    def close(self, drain: bool, timeout: float | None) -> None:
        if not self._has_ended:
            self.scheduler.check_may_block()
            is_awaited = self.scheduler.callbacks.is_waiting_for_caller(is_blocking=True)
            is_in_callback = is_awaited or current.engine_thread is not None
            self._close(drain, timeout, not is_awaited, is_in_callback)

    def close_in_background(self, drain: bool, timeout: float | None) -> Job[None]:
        scheduler = self.scheduler
        job = scheduler.create_signal_job("close", _CloseJob)
        is_in_callback = scheduler.callbacks.get_current_async_callback() is not None

        def close() -> None:
            try:
                self._close(drain, timeout, not is_in_callback, is_in_callback)
            finally:
                scheduler.settle_jobs([(job, None)])

        job.thread = EngineThread("closer", close, may_block=True)
        if self._has_ended:
            scheduler.settle_jobs([(job, None)])
        else:
            self.begin_close(drain)
            job.thread.start()
        return job

    def pop_checkpoint_error(self) -> CheckpointError | None:
        """After a close: why a final checkpoint was not written. Only the first call gets it."""
        with self.scheduler.transaction:
            jobs, self.final_checkpoints = self.final_checkpoints, []
        reasons = [
            job.exception() if job.done() else "the write was unfinished when close timed out"
            for job in jobs
        ]
        message = "; ".join(str(reason) for reason in reasons if reason is not None)
        return CheckpointError(f"the final checkpoint failed: {message}") if message else None

    def close_after_collection(self) -> None:
        """The ``Session`` was collected. Its jobs still finish."""
        self.scheduler.timers.call_soon(lambda: self.close_in_background(True, None))

    def _close(
        self, drain: bool, timeout: float | None, includes_delivery: bool, is_in_callback: bool
    ) -> None:
        deadline = None if timeout is None else perf_counter() + timeout
        is_finished = False
        try:
            self.begin_close(drain)
            is_finished = self._wait_for_jobs(
                timeout, includes_delivery
            ) and self._wait_for_final_checkpoints(deadline)
        except BaseException:
            recover_engine()
            raise
        finally:
            if not is_finished:  # past the timeout, or on Ctrl-C
                self.begin_close(drain=False)
                self._wait_for_jobs(_GRACE_SECONDS, includes_delivery)
                deadline = perf_counter()
            self._stop_threads(
                None if deadline is None else deadline + _JOIN_SECONDS, is_in_callback
            )

    def _cancel_jobs(self) -> None:
        scheduler, reason = self.scheduler, "was cancelled, as its session closed"
        scheduler.fail_jobs(scheduler.list_jobs(), JobCancelledError, reason)

    def _wait_for_jobs(self, timeout: float | None, includes_delivery: bool) -> bool:
        job = submit_flush(
            self.scheduler, includes_delivery=includes_delivery, on_pass=lambda end: end()
        )
        try:
            return wait_for_job(job, timeout)
        finally:
            job.cancel()

    def _wait_for_final_checkpoints(self, deadline: float | None) -> bool:
        """A close from a callback does not wait for deliveries, and the write is one."""
        return all(
            wait_for_job(job, None if deadline is None else deadline - perf_counter())
            for job in self.final_checkpoints
        )

    def _flush_sinks(self, on_done: Task) -> None:
        for task in self.services.printer.flush, self.log.flush, on_done:
            self._flush_executor.submit(task)

    def _stop_threads(self, deadline: float | None, is_in_callback: bool) -> None:
        scheduler, services, store = self.scheduler, self.services, self.store

        def get_timeout() -> float | None:
            return None if deadline is None else max(deadline - perf_counter(), 0)

        self.workers.stop()
        self._cancel_jobs()
        scheduler.timers.stop()
        scheduler.timers.thread.wait_for_exit(None)
        scheduler.callbacks.adopt_stranded_callbacks()
        native = [*self._loader.executors, *services.residency.pool.executors]
        native += [services.builder, store.executor, store.disk_executor]
        native += [self.dump_dispatcher.executor, self.checkpoint_dispatcher.executor]
        native.append(self.resume_executor)
        for executor in *native, self._flush_executor, self.log.executor:
            executor.stop()
        services.printer.close(get_timeout())
        threads = [*self.workers.threads, *(executor.thread for executor in native)]
        others = [
            *scheduler.callbacks.stop(),
            self._flush_executor.thread,
            self.log.executor.thread,
        ]
        # A callback that closes the session must not wait for the threads of other callbacks,
        # which may be closing it too.
        for thread in filter(None, threads if is_in_callback else threads + others):
            thread.wait_for_exit(get_timeout())
        have_batches_ended = self.workers.wait_for_batches(deadline)
        self.registry.clear()
        with scheduler.transaction:
            was_closed, self._is_backend_closed = self._is_backend_closed, True
        if not was_closed:
            services.backend.close()
        services.events.clear()
        services.dump = None
        with scheduler.transaction:
            scheduler.observers.clear()
            if all(job.done() for job in scheduler.list_jobs()):
                store.variables.clear(scheduler.close_reason or "")
        self._native_threads = list(filter(None, threads))
        if have_batches_ended and not any(thread.is_alive() for thread in self._native_threads):
            _open_cores.discard(self)
        self._has_ended = self._has_ended or not is_in_callback


@atexit.register
def _close_all_sessions() -> None:
    recover_engine()
    cores = list(_open_cores)
    for core in cores:
        core.begin_close(drain=False)
    deadline = perf_counter() + _EXIT_SECONDS
    for core in cores:
        core.close(drain=False, timeout=max(deadline - perf_counter(), 0))
        for thread in core._native_threads:  # a save, or a node that cannot be interrupted
            thread.wait_for_exit(None)
        core.workers.wait_for_batches(None)


def _abandon_all_sessions() -> None:
    for core in _open_cores:
        core.workers.recovery.abandon_after_fork()
        core.final_checkpoints.clear()
        core._has_ended = True
    _open_cores.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all_sessions)
