"""Which graphs are in memory: loading on demand, ``idle_timeout`` and ``max_model_bytes``.

Any thread may call; the scheduler's lock guards the state. The timer thread decides, and a pool
loads and unloads. An unloaded graph may run 0 batches, so its jobs wait in the ready queue.
"""

import contextlib
import functools
import logging
import math
import threading
import weakref
from collections.abc import Iterator
from time import perf_counter

from engine.errors import ExecutionError
from engine.execution.backend import Executor
from engine.graphs.loader_pool import LoaderPool
from engine.graphs.status import GraphState, GraphStatus
from engine.scheduling.metrics import GraphMetrics
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.timers import Timer
from engine.threads import Task

_POLL_SECONDS = 0.005
"""While the budget is exceeded. Batches do not report their end, which would slow them."""
_MIN_IDLE_POLL_SECONDS = 0.05
_TIME_SLICE_FACTOR = 4
"""Reloading busy graphs takes at most one core divided by this."""
_MIN_TIME_SLICE_SECONDS = 0.1
_MAX_JOB_GAP_SECONDS = 0.02
"""A caller that awaits each result leaves its graph without a job for less than this."""


class Residency:
    """The load state of one version of a graph. It retains neither the graph nor its executors."""

    def __init__(
        self, manager: ResidencyManager, name: str, metrics: GraphMetrics, idle_timeout: float
    ) -> None:
        self._manager = manager
        self.name = name
        self.metrics = metrics
        self.idle_timeout = idle_timeout
        self.state: GraphState = "unloaded"
        self.error: str | None = None
        self.executors: weakref.WeakSet[Executor] = weakref.WeakSet()
        """The full graph's and its subgraphs'. Empty until a lazy graph is compiled."""
        self.source_bytes = 0
        """The estimate of ``nbytes`` until then."""
        self.is_evictable = False
        self.max_running_batches: float = 1
        self.pin_count = 0
        self.compile_tasks: list[Task] = []
        self.ready_time = perf_counter()
        self.load_seconds = 0.0

    @property
    def nbytes(self) -> int:
        return sum(executor.nbytes for executor in self.executors) or self.source_bytes

    @property
    def last_use_time(self) -> float:
        return max(self.ready_time, self.metrics.last_completion_time)

    @property
    def has_jobs(self) -> bool:
        metrics = self.metrics
        return metrics.submitted_count > metrics.settled_count or metrics.running_batch_count > 0

    def get_status(self) -> GraphStatus:
        """Takes no lock."""
        state = self.state
        error = self.error if state == "failed" else None
        return GraphStatus(state, error, self.nbytes if state == "ready" else 0)

    def add_executor(self, executor: Executor, *, is_full_graph: bool) -> None:
        self.executors.add(executor)
        if is_full_graph:
            self.is_evictable = executor.is_evictable
            self.max_running_batches = executor.max_running_batches
        self._manager.schedule_update()

    def submit(self, task: Task) -> None:
        """Run ``task``, which compiles a lazy graph, once the budget allows."""
        self._manager.request_load(self, task)

    def pin(self) -> contextlib.AbstractContextManager[None]:
        """Load a compiled graph without waiting for the budget, and exempt it from eviction."""
        return self._manager.pin_graph(self)


class ResidencyManager:
    def __init__(self, scheduler: Scheduler, max_bytes: int | None) -> None:
        self._scheduler = scheduler
        self._max_bytes = max_bytes
        self.pool = LoaderPool()
        """Not the one for ``add_graph``, so that a reload never waits behind those calls."""
        self._registered: set[Residency] = set()
        self._resident: set[Residency] = set()
        """Loaded, or loading on a thread."""
        self._waiting: dict[Residency, None] = {}
        """For the budget, in order of arrival."""
        self._draining: set[Residency] = set()
        """Paused, to be evicted when their running batches end."""
        self._timer: Timer | None = None

    def register_graph(self, graph: Residency, *, is_lazy: bool) -> None:
        """``graph`` takes control of its metrics from any earlier version. Needs a transaction."""
        self._registered.add(graph)
        request_load = functools.partial(self._on_job_paused, graph)
        graph.metrics.on_paused = functools.partial(self._scheduler.timers.call_soon, request_load)
        self._set_batch_limit(graph, graph.max_running_batches)
        if graph.executors:
            graph.load_seconds = perf_counter() - graph.ready_time
            graph.state, graph.ready_time = "ready", perf_counter()
            self._resident.add(graph)
            if is_lazy and graph.is_evictable:
                self._evict_graph(graph)
            elif not self._waiting:
                self._free_memory(None)
        if self._max_bytes is not None or graph.idle_timeout < math.inf:
            self._scheduler.timers.call_soon(self._update_graphs)

    def unregister_graph(self, graph: Residency) -> None:
        """If a job still reaches it unloaded, the worker loads it. Needs a transaction."""
        self._set_batch_limit(graph, graph.max_running_batches)
        graph.metrics.on_paused = None
        for graphs in self._registered, self._resident, self._draining:
            graphs.discard(graph)
        if not graph.compile_tasks:
            self._waiting.pop(graph, None)

    def request_load(self, graph: Residency, compile_task: Task) -> None:
        with self._scheduler.transaction:
            graph.compile_tasks.append(compile_task)
            self._waiting[graph] = None
            if graph.state != "ready":
                graph.state = "loading"
            self._scheduler.timers.call_soon(self._update_graphs)

    def record_load(self, graph: Residency, seconds: float) -> None:
        with self._scheduler.transaction:
            graph.state, graph.ready_time, graph.load_seconds = "ready", perf_counter(), seconds
            if graph in self._registered:
                self._resident.add(graph)
            self._set_batch_limit(graph, graph.max_running_batches)
        self._scheduler.timers.call_soon(self._update_graphs)
        self._scheduler.log.post(logging.INFO, "graph loaded", graph=graph.name)

    def record_failure(self, graph: Residency, error: Exception) -> str:
        """Returns the message for the graph's jobs."""
        message = f"cannot load graph {graph.name!r}: {error}"
        with self._scheduler.transaction:
            graph.error, graph.state = message, "failed"
            self._resident.discard(graph)
        self._scheduler.log.post(
            logging.WARNING, "graph not loaded", graph=graph.name, error=type(error).__name__
        )
        return message

    def schedule_update(self) -> None:
        if self._max_bytes is not None:
            self._scheduler.timers.call_soon(self._update_graphs)

    @contextlib.contextmanager
    def pin_graph(self, graph: Residency) -> Iterator[None]:
        loaded = threading.Event()
        try:
            with self._scheduler.transaction:
                graph.pin_count += 1
                if graph.state == "ready":
                    loaded.set()
                else:
                    self._start_load(graph)
                    self.pool.submit((graph,), loaded.set)
            loaded.wait()
            if graph.state == "failed":
                raise ExecutionError(graph.error)
            yield
        finally:
            with self._scheduler.transaction:
                graph.pin_count -= 1
            self.schedule_update()

    def clear(self) -> None:
        """After the timer thread has ended. Compile tasks hold graphs."""
        with self._scheduler.transaction:
            waiting, self._waiting = self._waiting, {}
        for graph in waiting:
            graph.compile_tasks.clear()

    def _on_job_paused(self, graph: Residency) -> None:
        with self._scheduler.transaction:
            if graph in self._registered and graph not in self._resident:
                graph.state, self._waiting[graph] = "loading", None
                self._update_graphs()

    def _update_graphs(self) -> None:
        """Evict what has timed out or exceeds the budget, and start the loads that fit."""
        timers = self._scheduler.timers
        with self._scheduler.transaction:
            due_time = self._evict_idle_graphs()
            if not self._start_waiting_loads():
                due_time = min(due_time, perf_counter() + _POLL_SECONDS)
            if self._timer is not None:
                timers.cancel(self._timer)
            is_due = due_time < math.inf
            self._timer = timers.call_at(due_time, self._update_graphs) if is_due else None

    def _evict_idle_graphs(self) -> float:
        """Returns the time at which the next ``idle_timeout`` may expire."""
        now, due_time = perf_counter(), math.inf
        for graph in [each for each in self._resident if each.is_evictable]:
            if graph.has_jobs or graph.pin_count or graph.state != "ready":
                due_time = min(due_time, now + max(graph.idle_timeout, _MIN_IDLE_POLL_SECONDS))
            elif (expiry_time := graph.last_use_time + graph.idle_timeout) > now:
                due_time = min(due_time, expiry_time)
            else:
                self._evict_graph(graph)
        return due_time

    def _start_waiting_loads(self) -> bool:
        """In order of arrival, so that none starves. False if an eviction is still due."""
        for graph in list(self._waiting):
            if not graph.compile_tasks and not graph.has_jobs:  # cancelled, or expired
                del self._waiting[graph]
                graph.state = "unloaded"
                self._set_batch_limit(graph, 0)  # so that the next job is reported
            elif graph in self._resident or self._free_memory(graph):
                self._start_load(graph)
            else:
                return False
        return self._free_memory(None)

    def _free_memory(self, incoming: Residency | None) -> bool:
        """Whether ``incoming`` now fits beside the resident graphs, or never will."""
        if self._max_bytes is None:
            return True
        sizes = {graph: graph.nbytes for graph in self._resident}
        excess_bytes = sum(sizes.values()) + (incoming.nbytes if incoming else 0) - self._max_bytes
        candidates = [graph for graph in sizes if graph.is_evictable or graph.state == "loading"]
        candidates.sort(key=lambda graph: (graph.has_jobs, graph.last_use_time))
        if incoming is None:
            del candidates[-1:]  # one graph may exceed the budget
        remaining_count, running = len(candidates), []
        for graph in candidates:
            if excess_bytes <= 0:
                break
            if graph.state != "ready" or graph.pin_count:
                continue
            if not self._has_finished_time_slice(graph, len(sizes)):
                if not graph.has_jobs:  # it will be idle soon, and the rest were used later
                    break
            elif graph.metrics.running_batch_count:
                running.append(graph)
            else:
                self._evict_graph(graph)
                excess_bytes -= sizes[graph]
                remaining_count -= 1
        has_capacity = excess_bytes <= 0 or not remaining_count
        draining = set()
        for graph in sorted(running, key=lambda graph: graph.ready_time):
            if excess_bytes > 0:
                draining.add(graph)
                excess_bytes -= sizes[graph]
        for graph in draining ^ self._draining:
            self._set_batch_limit(graph, 0 if graph in draining else graph.max_running_batches)
        self._draining = draining
        return has_capacity

    @staticmethod
    def _has_finished_time_slice(graph: Residency, resident_count: int) -> bool:
        """It ends when the graph is idle, or has been resident long enough to amortize its load."""
        now, load_seconds = perf_counter(), graph.load_seconds
        gap_seconds = now - graph.metrics.last_completion_time
        if not graph.has_jobs and gap_seconds > min(load_seconds, _MAX_JOB_GAP_SECONDS):
            return True
        slice_seconds = _TIME_SLICE_FACTOR * resident_count * load_seconds
        return now - graph.ready_time > max(slice_seconds, _MIN_TIME_SLICE_SECONDS)

    def _evict_graph(self, graph: Residency) -> None:
        with contextlib.suppress(RuntimeError):  # with no thread, its sessions stay in memory
            self.pool.submit((graph,), functools.partial(self._unload_executors, graph))
        self._resident.discard(graph)
        self._draining.discard(graph)
        graph.state = "unloaded"
        self._set_batch_limit(graph, 0)

    def _unload_executors(self, graph: Residency) -> None:
        for executor in graph.executors:
            executor.unload()
        self._scheduler.log.post(logging.INFO, "graph unloaded", graph=graph.name)

    def _start_load(self, graph: Residency) -> None:
        tasks, graph.compile_tasks, graph.state = graph.compile_tasks, [], "loading"
        self._waiting.pop(graph, None)
        self._draining.discard(graph)
        if graph in self._registered:
            self._resident.add(graph)
        try:
            self.pool.submit((graph,), functools.partial(self._load_executors, graph, tasks))
        except RuntimeError as error:  # the process can start no thread
            self._fail_jobs(graph, error)
            graph.compile_tasks = tasks  # their jobs are pending until they have run
            if tasks:
                self._waiting[graph] = None
                self._scheduler.timers.call_later(1, self._update_graphs)

    def _load_executors(self, graph: Residency, compile_tasks: list[Task]) -> None:
        start_time, executors = perf_counter(), list(graph.executors)
        try:
            for executor in executors:
                executor.load()
        except Exception as error:
            self._unload_executors(graph)
            self._fail_jobs(graph, error)
        else:
            with self._scheduler.transaction:
                if executors and graph.state == "loading" and graph not in self._waiting:
                    self.record_load(graph, perf_counter() - start_time)
        for task in compile_tasks:
            task()

    def _fail_jobs(self, graph: Residency, error: Exception) -> None:
        """The next job tries again."""
        scheduler = self._scheduler
        with scheduler.transaction:
            reason = f"did not run: {self.record_failure(graph, error)}"
            if graph in self._registered:
                scheduler.fail_jobs(scheduler.list_jobs(graph.metrics), ExecutionError, reason)
                self._set_batch_limit(graph, 0 if graph.executors else 1)

    def _set_batch_limit(self, graph: Residency, count: float) -> None:
        if graph in self._registered:
            self._scheduler.set_max_running_batches(graph.metrics, count)
