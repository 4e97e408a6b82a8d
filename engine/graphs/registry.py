"""A session's graphs by name: adding, replacing, rebuilding and removing them.

Any thread may call. Names change in a transaction; models load on a pool of threads.
"""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine.errors import EngineError, InvalidArgumentError, InvalidModelError, NotFoundError
from engine.graphs.checkpoint_graph import CheckpointGraph
from engine.graphs.config import GraphConfig
from engine.graphs.graph import Graph
from engine.graphs.info import Shapes
from engine.graphs.lazy_graph import LazyGraph, can_defer_load
from engine.graphs.loader_pool import KeyedExecutor, LoaderPool
from engine.graphs.services import Services
from engine.graphs.status import GraphStatus
from engine.graphs.warm_up import get_variable_shapes, list_warm_up_shapes, warm_up_graph
from engine.model import Source, read_model_summary
from engine.options import format_suggestions
from engine.scheduling.batch import JobResult
from engine.scheduling.job import Job, JobSource
from engine.scheduling.metrics import GraphMetrics
from engine.scheduling.tasks import BackgroundTask
from engine.state.access import create_missing_value_error

_VARIABLES_KEY = object()
"""Orders the loads of graphs with variables or ops, since one may use those of the one before."""


class GraphRegistry:
    def __init__(self, services: Services, loader: LoaderPool) -> None:
        self._services = services
        self._scheduler = services.scheduler
        self._variables = services.store.variables
        self._loader = loader
        self.graphs: dict[str, Graph | CheckpointGraph] = {}
        self._load_jobs: dict[str, list[Job[Any]]] = {}

    def find_graph(self, name: str) -> Graph | CheckpointGraph:
        self._scheduler.check_open()
        if isinstance(name, str) and (graph := self.graphs.get(name)) is not None:
            return graph
        if isinstance(name, str) and self._list_pending_loads(name):
            raise NotFoundError(f"graph {name!r} is still loading; wait for add_graph_async")
        raise NotFoundError(f"no graph {name!r}; {format_suggestions(name, self.graphs)}")

    def list_statuses(self) -> dict[str, GraphStatus]:
        """Takes no lock."""
        statuses = dict.fromkeys(self.list_loading_names(), GraphStatus("loading"))
        for name, graph in self.graphs.copy().items():
            statuses[name] = (
                graph.residency.get_status() if isinstance(graph, Graph) else GraphStatus("ready")
            )
        return statuses

    def list_loading_names(self) -> list[str]:
        """The graphs that take no jobs yet, as their ``add_graph`` is pending. Takes no lock."""
        names = self._load_jobs.copy()
        return [n for n in names if self._list_pending_loads(n) and n not in self.graphs]

    def add_graph(self, config: GraphConfig, source: Source, replace: bool) -> Job[None]:
        with self._scheduler.transaction:
            self._check_name(config.name, replace)
            create_graph = functools.partial(self._create_graph, config, source, config.is_lazy)
            return self._submit_load("add_graph", config, create_graph, config.is_lazy)

    def add_checkpoint_graph(self, name: str, names: Sequence[str] | None, replace: bool) -> None:
        variables = self._variables
        with self._scheduler.transaction:
            self._check_name(name, replace)
            for variable in names or ():
                if not variables.may_exist(variable):
                    raise create_missing_value_error(variable, variables)
            self._declare_variables(name, None)
            metrics = self._get_metrics(name)
            self._unregister_graph(self.graphs.get(name))
            self.graphs[name] = CheckpointGraph(self._services, name, names, metrics)

    def build_graph(self, name: str, shapes: Shapes | None) -> Job[None]:
        graph, services = self._find_model_graph(name), self._services
        if not graph.model.has_changed_files():  # or the shapes are meant for the new model
            list_warm_up_shapes(services, graph, shapes)
        shapes = copy.deepcopy(dict(shapes)) if isinstance(shapes, Mapping) else shapes

        def rebuild_graph() -> Graph:
            current = self._find_model_graph(name)
            if (source := current.pending_source) is not None:
                current = self._create_graph(current.config, source)
            elif current.path is not None and current.model.has_changed_files():
                current = self._create_graph(current.config, current.path)
            is_installed = current is self.graphs.get(name)
            with current.residency.pin() if is_installed else contextlib.nullcontext():
                for each in list_warm_up_shapes(services, current, shapes):
                    warm_up_graph(services, current, each)
            return current

        with self._scheduler.transaction:
            return self._submit_load("build_graph", graph.config, rebuild_graph)

    def needs_rebuild(self, name: str) -> bool:
        graph = self.find_graph(name)
        if not isinstance(graph, Graph):
            return False
        shapes = get_variable_shapes(self._services, graph)
        is_resized = any(shapes.get(key, old) != old for key, old in graph.variable_shapes.items())
        return is_resized or graph.model.has_changed_files()

    def remove_graph(self, name: str) -> Job[None]:
        scheduler = self._scheduler
        with scheduler.transaction:
            metrics = self.find_graph(name).metrics
            loads = self._list_pending_loads(name)
            self._declare_variables(name, None)
            holder = [self.graphs.pop(name)]
            job: Job[None] = scheduler.create_signal_job("remove_graph", Job)

            def free_graph() -> None:
                holder.clear()  # freeing a large model is slow, so not in the caller
                scheduler.settle_jobs([(job, None)])

            def on_jobs_settled() -> None:
                self._unregister_graph(holder[0] if holder else None)
                self._services.store.executor.submit(free_graph)

            scheduler.call_after_jobs(metrics, on_jobs_settled)
            scheduler.fail_jobs(loads, NotFoundError, "was overtaken by remove_graph")
        return job

    def clear(self) -> None:
        with self._scheduler.transaction:
            graphs = list(self.graphs.values())
            self.graphs.clear()
            self._load_jobs.clear()
        del graphs  # freeing a large model is slow, so not under the lock
        self._services.residency.clear()

    def _unregister_graph(self, graph: Graph | CheckpointGraph | None) -> None:
        if isinstance(graph, Graph):
            self._services.residency.unregister_graph(graph.residency)

    def _declare_variables(self, name: str, graph: Graph | None) -> None:
        """Bind the variables of ``graph`` in place of those of ``self.graphs[name]``, if any."""
        bindings, updates = (graph.bindings, graph.updates) if graph else ((), {})
        variables = self._variables
        if draining := variables.declare_bindings(name, bindings, updates, name in self.graphs):
            finish_drain = functools.partial(variables.finish_drain, draining)
            self._scheduler.call_after_jobs(self.graphs[name].metrics, finish_drain)

    def _check_name(self, name: str, replace: bool) -> None:
        self._scheduler.check_open()
        if not isinstance(name, str) or not name:
            raise InvalidArgumentError(f"a graph's name must be text, got {name!r}")
        if not replace and (name in self.graphs or self._list_pending_loads(name)):
            raise InvalidArgumentError(
                f"graph {name!r} already exists; pass replace=True to reload it"
            )

    def _find_model_graph(self, name: str) -> Graph:
        graph = self.graphs.get(name) if self._scheduler.close_reason else self.find_graph(name)
        if not isinstance(graph, Graph):
            self._scheduler.check_open()
            raise InvalidArgumentError(f"graph {name!r} is a checkpoint graph: nothing is built")
        return graph

    def _list_pending_loads(self, name: str) -> list[Job[Any]]:
        return [job for job in self._load_jobs.get(name, ()) if not job.done()]

    def _get_metrics(self, name: str) -> GraphMetrics:
        return graph.metrics if (graph := self.graphs.get(name)) else GraphMetrics()

    def _create_graph(self, config: GraphConfig, source: Source, is_lazy: bool = False) -> Graph:
        subject = f"graph {config.name!r}: "
        arguments = self._services, config, source, self._get_metrics(config.name)
        try:
            summary = read_model_summary(source, config.data_directory) if is_lazy else None
            if summary is not None and can_defer_load(config, summary):
                graph: Graph = LazyGraph(*arguments, summary)
            else:
                graph = Graph(*arguments)
        except EngineError as error:
            raise type(error)(subject + str(error).removeprefix(subject)) from None
        except (ValueError, RecursionError) as error:  # such as a name that is not UTF-8
            raise InvalidModelError(f"{subject}the model is malformed: {error}") from None
        if config.prints:
            self._services.printer.start()
        return graph

    def _submit_load(
        self,
        kind: str,
        config: GraphConfig,
        create_graph: Callable[[], Graph],
        is_lazy: bool = False,
    ) -> Job[None]:
        """Create a graph in the background, and switch to it atomically. Needs a transaction."""
        scheduler, name = self._scheduler, config.name

        def load_graph(task: BackgroundTask) -> JobResult:
            graph, old_graph = create_graph(), self.graphs.get(name)

            def install_graph() -> None:
                if graph is not old_graph:  # retained here, so it is freed outside the lock
                    self._declare_variables(name, graph)
                    self._unregister_graph(self.graphs.get(name))
                    self._services.residency.register_graph(graph.residency, is_lazy=is_lazy)
                graph.variable_shapes = get_variable_shapes(self._services, graph)
                self.graphs[name] = graph
                batching = graph.get_batching_info()
                fields = {"graph": name, "batching": batching.enabled, "reason": batching.reason}
                scheduler.log.post(logging.INFO, "graph ready", task.context, **fields)

            return JobResult(None, install_graph)

        keys = (name, _VARIABLES_KEY) if config.variables or config.ops else (name,)
        task = BackgroundTask(scheduler, KeyedExecutor(self._loader, keys), load_graph)
        job = task.submit(JobSource(kind, scheduler.metrics, name))
        self._load_jobs = {
            key: jobs for key in self._load_jobs if (jobs := self._list_pending_loads(key))
        }
        self._load_jobs.setdefault(name, []).append(job)
        return job
