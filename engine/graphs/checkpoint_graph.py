"""The generated graph whose jobs pass the variables to the checkpoint callbacks."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from engine.errors import InvalidArgumentError
from engine.events.registry import EventBatch
from engine.execution.backend import BatchingInfo
from engine.graphs.info import GraphInfo
from engine.graphs.plan import Result, StreamHandle
from engine.graphs.services import Services
from engine.options import check_priority
from engine.scheduling.batch import JobResult
from engine.scheduling.job import Job, JobSource
from engine.scheduling.metrics import GraphMetrics
from engine.state.access import VariableAccess
from engine.tensors.spec import Specs, get_byte_size


class CheckpointGraph:
    """It is its own execution plan. Any thread may create jobs."""

    has_predictable_results = True

    def __init__(
        self, services: Services, name: str, names: Sequence[str] | None, metrics: GraphMetrics
    ) -> None:
        self._services = services
        self.name = name
        self.metrics = metrics
        self._variable_names = names

    @property
    def main_plan(self) -> CheckpointGraph:
        return self

    def describe(self) -> GraphInfo:
        batching = BatchingInfo("none", "a checkpoint graph has no rows", {})
        return GraphInfo(self.name, Specs(), Specs(), batching)

    def create_job(
        self,
        inputs: Mapping[str, Any],
        stream: StreamHandle | None = None,
        priority: int = 0,
        copy: bool = True,
    ) -> Job[Result]:
        if not isinstance(inputs, Mapping) or inputs:
            raise InvalidArgumentError(f"graph {self.name!r} is a checkpoint graph: give it {{}}")
        services = self._services

        def create_events(access: VariableAccess) -> JobResult:
            values = access.get_required_values()
            columns = {name: [value] for name, value in values.items()}
            sources = [(access.job, access.context, stream)]
            events = services.events.create_events("checkpoint", sources, columns, is_owned=False)
            callbacks = list(itertools.starmap(EventBatch, events))
            nbytes = len(callbacks) * sum(map(get_byte_size, values.values()))
            return JobResult({}, callbacks=callbacks, nbytes=nbytes)

        stream_state = None if stream is None else stream._state
        access = VariableAccess(services.store, stream_state, self._variable_names, create_events)
        source = JobSource("run_graph", self.metrics, self.name)
        return access.create_job(source, priority=check_priority(priority))

    def get_run_plan(self, *_: object) -> NoReturn:
        raise InvalidArgumentError(f"graph {self.name!r} is a checkpoint graph, and has no tensors")

    get_fetch_plan = get_op_plan = get_device_plan = get_run_plan
