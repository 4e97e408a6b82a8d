"""One version of a named graph, and its execution plans. Slow to create; then any thread's."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from engine.errors import ExecutionError, NotFoundError, UnknownTensorError
from engine.events.dumps import ReplaySpec
from engine.execution.backend import BatchingInfo, CompileRequest, Executor
from engine.graphs.bindings import bind_variables, collect_updates, resolve_op
from engine.graphs.config import GraphConfig
from engine.graphs.gears import Gears
from engine.graphs.info import GraphInfo
from engine.graphs.plan import ExecutionPlan
from engine.graphs.plan_cache import PlanCache
from engine.graphs.residency import Residency
from engine.graphs.router import OutputRouter, Routing
from engine.graphs.services import Services
from engine.model import Model, ModelSummary, Source, load_model
from engine.options import Options, check_names, format_suggestions
from engine.runtime.device_memory import DeviceMemory, find_device_memory, find_output_memory
from engine.runtime.devices import select_device
from engine.scheduling.dependencies import OrderedResource
from engine.scheduling.job import JobSource
from engine.scheduling.metrics import GraphMetrics
from engine.scheduling.tasks import BackgroundTask
from engine.tensors.inputs import InputSignature, InputValidator
from engine.tensors.spec import Array, Shape, Specs


class Graph:
    executor: Executor
    """Set once ``pending_source`` is ``None``."""
    _signature: Executor | ModelSummary

    def __init__(
        self, services: Services, config: GraphConfig, source: Source, metrics: GraphMetrics
    ) -> None:
        self._services = services
        self.config = config
        self.name = config.name
        self.path = source if isinstance(source, Path) else None
        self.metrics = metrics
        self.variable_shapes: dict[str, Shape] = {}
        """The shapes that its variables had when it was last built."""

        self.pending_source: Source | None = None
        """The source of a lazy graph, until its first load."""
        self.residency = Residency(services.residency, self.name, metrics, config.idle_timeout)
        self._plans = PlanCache()
        self._options = config.options
        """With the selected device, once it is compiled."""
        self._memory: DeviceMemory | None = None

        variables = config.variables
        model, initializer_values = self._read_model(source)
        self.model = model
        updates = {v.name or key: v.update for key, v in variables.items() if v.update}
        routing = Routing((), updates, config.prints, config.summaries, model.random_tensor_names)
        if not model.is_ort_format:
            self._check_tensors(routing.names)
        if self.pending_source is None:
            self._compile_full_graph(model, routing)
        self._check_tensors(routing.names)
        signature = self._signature
        self._output_names = {*signature.outputs.names, *routing.names}

        self.bindings = bind_variables(
            variables, initializer_values, signature, model.initializer_names
        )
        self.ops = self._resolve_ops()
        self.updates = collect_updates(variables, self.ops)
        self._inputs = Specs(spec for spec in signature.inputs if spec.name not in variables)
        self._overridable = Specs(s for s in signature.overridable if s.name not in variables)
        declared = dict.fromkeys(model.output_names or signature.outputs.names)
        self._routing = replace(
            routing, returned=[n for n in declared if n not in updates.values()]
        )
        self.gears = Gears(config.gears, self._inputs, self.get_batching_info().axes)
        if self.pending_source is None:
            self.main_plan = self._create_plan("run_graph", self._routing)

    def describe(self) -> GraphInfo:
        return GraphInfo(
            self.name,
            self._inputs,
            Specs(self._signature.outputs[name] for name in self._routing.returned),
            self.get_batching_info(),
            self._overridable,
            {binding.name: binding.spec for binding in self.bindings},
            tuple(self.ops),
            self.gears.declared,
            device if isinstance(device := self._options["device"], str) else ", ".join(device),
            dict(self._signature.metadata),
            self.gears.list_shapes(),
        )

    def get_batching_info(self) -> BatchingInfo:
        return self.executor.get_batching_info()

    def get_run_plan(self, outputs: Sequence[str]) -> ExecutionPlan:
        """The whole graph, with other tensors as its result."""
        names = check_names("outputs", outputs)
        return self._plans.get_plan(
            ("run_graph", names),
            lambda: self._create_plan("run_graph", replace(self._routing, returned=names)),
        )

    def get_device_plan(self, outputs: Sequence[str] | None, device: str) -> ExecutionPlan:
        """The whole graph, with its results left on ``device``."""
        names = check_names("outputs", self._routing.returned if outputs is None else outputs)

        def create_plan() -> ExecutionPlan:
            memory = self._memory
            if self.pending_source is not None:
                memory = select_device(
                    self._options, lambda o: find_device_memory(o["device"], o["device_options"])
                )
            memory = find_output_memory(device, memory, f"graph {self.name!r}")
            routing = replace(self._routing, returned=names, result_memory=memory)
            return self._create_plan("run_graph", routing)

        return self._plans.get_plan(("run_graph", names, repr(device)), create_plan)

    def get_fetch_plan(self, tensors: Sequence[str]) -> ExecutionPlan:
        names = check_names("tensors", tensors)
        return self._plans.get_plan(
            ("get_outputs", names), lambda: self._create_plan("get_outputs", Routing(names))
        )

    def get_op_plan(self, op: str) -> ExecutionPlan:
        if not isinstance(op, str) or (op and op not in self.ops):
            suggestions = format_suggestions(op, self.ops)
            raise NotFoundError(f"graph {self.name!r}: no op {op!r}; {suggestions}")
        return self._plans.get_plan(
            ("run_op", op), lambda: self._create_plan("run_op", Routing((), self.ops.get(op, {})))
        )

    def _read_model(self, source: Source) -> tuple[Model, dict[str, Array]]:
        """The model, and the values of the initializers that variables replace."""
        model = load_model(source, self.config.data_directory, self._services.cache)
        return model.convert_initializers_to_inputs(self.config.variables)

    def _compile_full_graph(self, model: Model, routing: Routing) -> None:
        names = tuple(dict.fromkeys([*model.output_names, *routing.names]))
        is_unchanged = model.is_ort_format or names == model.output_names
        full = model if is_unchanged else model.extract_subgraph(names, keep_all_inputs=True)
        executor, self._options = select_device(
            self.config.options,
            lambda options: (self._create_executor(full, options, is_full_graph=True), options),
        )
        self.model, self._memory = model, executor.memory
        self.executor = self._signature = self._plans.full_executor = executor

    def _create_executor(self, model: Model, options: Options, *, is_full_graph: bool) -> Executor:
        config, services = self.config, self._services
        request = CompileRequest(
            self.name,
            model,
            options,
            config.batching,
            is_full_graph,
            (*config.variables,),
            services.cache,
            config.idle_timeout,
        )
        executor = services.backend.create_executor(request)
        self.residency.add_executor(executor, is_full_graph=is_full_graph)
        return executor

    def _check_tensors(self, names: Sequence[str]) -> None:
        known = self.executor.outputs.names if self.model.is_ort_format else self.model.tensor_names
        for name in names:
            if name not in known:
                problem = f"no tensor {name!r}; {format_suggestions(name, sorted(known))}"
                raise UnknownTensorError(f"graph {self.name!r}: {problem}")

    def _resolve_ops(self) -> dict[str, dict[str, str]]:
        with self._services.scheduler.transaction:
            existing = self._services.store.variables.list_names()
        ops = self.config.ops
        self._check_tensors([tensor for op in ops.values() for tensor in op.values()])
        return {name: resolve_op(name, op, self.bindings, existing) for name, op in ops.items()}

    def _create_plan(self, kind: str, routing: Routing) -> ExecutionPlan:
        self._check_tensors(names := routing.names)
        services, model, signature = self._services, self.model, self._signature
        router = OutputRouter(services, self.name, routing, self._create_replay_spec(names))
        # Fetching fewer outputs saves onnxruntime nothing, so only a run shares the full graph.
        is_shared = kind == "run_graph" and set(names) <= self._output_names
        required: Collection[str]
        if is_shared := model.is_ort_format or is_shared or not names:
            required = {*signature.inputs.names, *signature.overridable.names} if names else ()
        else:
            required = model.find_dependencies(names)
        dependency = self._bind_executor(router, is_shared)
        if self.pending_source is None:  # a lazy graph may have loaded since the router was created
            router.replay_spec = self._create_replay_spec(names)
        return ExecutionPlan(
            services,
            JobSource(kind, self.metrics, self.name),
            router,
            functools.partial(self._create_validator, required),
            [binding for binding in self.bindings if binding.spec.name in required],
            dependency,
            # The row proof derives every output's shape, also through a branch.
            has_predictable_results=model.has_shape_determined_cost
            or (
                is_shared and model.has_bounded_outputs and self.get_batching_info().mode == "full"
            ),
        )

    def _create_replay_spec(self, names: Sequence[str]) -> ReplaySpec:
        model = self.model
        return ReplaySpec(None if model.is_ort_format else model, names, self._options)

    def _bind_executor(self, router: OutputRouter, is_shared: bool) -> OrderedResource | None:
        """Set ``router.executor``, or return the build dependency that is held until it is set."""
        if is_shared:
            router.executor = self.executor
            return None
        services, dependency = self._services, OrderedResource()
        action = functools.partial(self._compile_subgraph, router, dependency)
        task = BackgroundTask(services.scheduler, services.builder, action, writes=[dependency])
        task.submit_internal("build")
        return dependency

    def _create_validator(
        self, required: Collection[str], classify_signature: Callable[[InputSignature], None]
    ) -> InputValidator:
        subject, gears = f"graph {self.name!r}", self.gears

        # It must not refer to the graph, or a reference cycle would keep that in memory.
        def on_new_signature(signature: InputSignature) -> None:
            gears.check_shapes(subject, {name: shape for name, shape, _ in signature.layout})
            classify_signature(signature)

        specs = (*self._inputs, *self._overridable)
        mandatory = [spec for spec in self._inputs if spec.containers[:1] != ("optional",)]
        return InputValidator(
            subject,
            [spec for spec in mandatory if spec.name in required],
            [spec for spec in specs if spec.name in required and spec not in mandatory],
            unused={spec.name for spec in specs if spec.name not in required},
            variables=self.config.variables,
            max_bytes=self._services.scheduler.max_bytes,
            on_new_signature=on_new_signature,
            import_tensor=self._memory.import_tensor if self._memory else None,
        )

    def _compile_subgraph(
        self, router: OutputRouter, dependency: OrderedResource, task: BackgroundTask
    ) -> None:
        try:
            subgraph = self.model.extract_subgraph(router.names)
            router.executor = self._create_executor(subgraph, self._options, is_full_graph=False)
        except Exception as error:
            message = f"graph {self.name!r}: cannot build {router.names}: {error}"
            dependency.value = ExecutionError(message)
