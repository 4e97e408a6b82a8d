"""A graph that is compiled when it is first used. Any thread may call.

Until then it has the model's signature and structure, and its jobs wait on a build dependency.
"""

import functools
from time import perf_counter

from engine.errors import EngineError, ExecutionError, InvalidModelError
from engine.execution.backend import BatchingInfo
from engine.graphs.config import GraphConfig
from engine.graphs.graph import Graph
from engine.graphs.plan import ExecutionPlan
from engine.graphs.router import OutputRouter
from engine.graphs.services import Services
from engine.model import Model, ModelSummary, Source, load_model
from engine.scheduling.dependencies import OrderedResource
from engine.scheduling.metrics import GraphMetrics
from engine.scheduling.tasks import BackgroundTask
from engine.tensors.spec import Array


def can_defer_load(config: GraphConfig, summary: ModelSummary) -> bool:
    """False if checking ``config`` takes a weight, an inferred type or the batch axes."""
    return (
        summary.structure is not None
        and config.variables.keys().isdisjoint(summary.structure.initializer_names)
        and {v.update for v in config.variables.values()} <= {None, *summary.outputs.names}
        and not any(hasattr(gear, "__index__") for gear in config.gears)
    )


class LazyGraph(Graph):
    def __init__(
        self,
        services: Services,
        config: GraphConfig,
        source: Source,
        metrics: GraphMetrics,
        summary: ModelSummary,
    ) -> None:
        self._summary = summary
        self._main_plan: ExecutionPlan | None = None
        super().__init__(services, config, source, metrics)

    @property
    def main_plan(self) -> ExecutionPlan:
        """Starts the first load, or retries one that failed."""
        return self._main_plan or self._plans.get_plan(
            "main", lambda: self._create_plan("run_graph", self._routing)
        )

    @main_plan.setter
    def main_plan(self, plan: ExecutionPlan) -> None:
        self._main_plan = plan

    def get_batching_info(self) -> BatchingInfo:
        if self.pending_source is None:
            return super().get_batching_info()
        return BatchingInfo("none", "the graph is lazy, and is analysed when it first loads", {})

    def _read_model(self, source: Source) -> tuple[Model, dict[str, Array]]:
        summary = self._summary
        assert summary.structure is not None
        self.pending_source, self._signature = source, summary
        self.residency.source_bytes = summary.nbytes
        return summary.structure, {}

    def _bind_executor(self, router: OutputRouter, is_shared: bool) -> OrderedResource | None:
        if self.pending_source is None:
            return super()._bind_executor(router, is_shared)
        scheduler, dependency = self._services.scheduler, OrderedResource()
        action = functools.partial(self._compile_plan, router, is_shared, dependency)
        task = BackgroundTask(scheduler, self.residency, action, writes=[dependency])
        # Cancellable, so that a close does not wait for every load that has been requested.
        scheduler.submit_internal_job(task.create_job("build"), is_cancellable=True)
        return dependency

    def _compile_plan(
        self,
        router: OutputRouter,
        is_shared: bool,
        dependency: OrderedResource,
        task: BackgroundTask,
    ) -> None:
        source = self.pending_source
        if source is not None and (error := self._try_compile_graph(source)):
            dependency.value = error
            return
        router.replay_spec = self._create_replay_spec(router.names)
        if is_shared:
            router.executor = self.executor
        else:
            self._compile_subgraph(router, dependency, task)

    def _try_compile_graph(self, source: Source) -> EngineError | None:
        services, start_time = self._services, perf_counter()
        try:
            self._compile_graph(source)
        except Exception as error:
            error_type = type(error) if isinstance(error, EngineError) else ExecutionError
            return error_type(services.residency.record_failure(self.residency, error))
        services.residency.record_load(self.residency, perf_counter() - start_time)
        return None

    def _compile_graph(self, source: Source) -> None:
        model, summary = None, self._summary
        if not summary.has_changed_files():
            model = load_model(source, self.config.data_directory, self._services.cache)
        if model is None or model.data.fingerprints != summary.fingerprints:
            raise InvalidModelError(
                "its files changed between add_graph and the first load; "
                "call build_graph, or add it again with replace=True"
            )
        self._compile_full_graph(model, self._routing)
        self.pending_source = None
        self.main_plan = self._create_plan("run_graph", self._routing)
