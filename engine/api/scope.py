"""The calls that a session and a stream share: running graphs, and using variables."""

import functools
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Sequence
from typing import Any, NoReturn

from engine.api.backpressure import submit_awaiting, submit_blocking
from engine.api.blocking import make_blocking
from engine.api.mapping import Inputs, MapCall, map_awaiting, map_blocking
from engine.core import Core
from engine.graphs.checkpoint_graph import CheckpointGraph
from engine.graphs.plan import ExecutionPlan, Result
from engine.interrupts import recover_from_exception, recover_in_public_calls, recovers_inline
from engine.options import check_timeout
from engine.scheduling.job import Job
from engine.scheduling.scheduler import Callback
from engine.state import access
from engine.state.variables import StreamState
from engine.tensors.spec import Array, TensorSpec


@recover_in_public_calls
class Scope:
    """Any thread may call any method."""

    __slots__ = ("__weakref__", "_core", "_graphs", "_scheduler", "_state")

    def __init__(self, core: Core, state: StreamState | None) -> None:
        self._core = core
        self._graphs = core.registry.graphs
        self._scheduler = core.scheduler
        self._state: Any = state

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"cannot pickle or copy a {type(self).__name__}: it owns threads; "
            "open a new Session in the child process"
        )

    @property
    def _stream(self) -> Any:
        return None if self._state is None else self

    @recovers_inline
    def run_graph_async(
        self,
        name: str,
        inputs: Inputs,
        callback: Callback | None = None,
        *,
        outputs: Sequence[str] | None = None,
        priority: int = 0,
        timeout: float | None = None,
        copy: bool = True,
        output_device: str | None = None,
    ) -> Job[Result]:
        """Queue one run of a graph, or raise at once.

        ``callback(job)`` is called once it settles, however it does. ``outputs`` picks the tensors
        to return. Higher ``priority`` runs first. ``timeout`` is in seconds from now. With
        ``copy=False`` the caller must leave the arrays alone until the job is done. With
        ``output_device``, the graph's own device, the results stay there as DLPack tensors.
        """
        try:
            job = self._create_job(name, inputs, outputs, priority, copy, output_device)
            self._scheduler.submit_job(
                job, callback, None if timeout is None else check_timeout(timeout)
            )
        except BaseException as error:
            recover_from_exception(error)
            raise
        return job

    @recovers_inline
    def run_graph(
        self,
        name: str,
        inputs: Inputs,
        callback: Callback | None = None,
        *,
        outputs: Sequence[str] | None = None,
        priority: int = 0,
        timeout: float | None = None,
        copy: bool = True,
        output_device: str | None = None,
    ) -> Result:
        """Block until :meth:`run_graph_async` is done, and return its result."""
        job = None
        try:
            if timeout is None:  # the call outlasts the run, so the inputs need no copy
                job = self._create_job(name, inputs, outputs, priority, False, output_device)
                self._core.workers.submit_and_run(job, callback)
            else:
                job = self._create_job(name, inputs, outputs, priority, copy, output_device)
                self._scheduler.submit_job(job, callback, check_timeout(timeout))
            return job.result()
        except BaseException as error:
            recover_from_exception(error)
            if job is not None:
                job.cancel()
            job = None  # it holds its error, which holds this frame
            raise

    def submit(
        self,
        name: str,
        inputs: Inputs,
        callback: Callback | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Job[Result]:
        """Like :meth:`run_graph_async`, but blocks until the queue has capacity.

        The wait counts toward ``timeout``.
        """
        submit = functools.partial(self._try_submit, name, inputs, callback, **options)
        return submit_blocking(self._scheduler, submit, timeout)

    async def asubmit(
        self,
        name: str,
        inputs: Inputs,
        callback: Callback | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Job[Result]:
        """:meth:`submit` for async code. Gives the job once it is accepted; await that too."""
        submit = functools.partial(self._try_submit, name, inputs, callback, **options)
        return await submit_awaiting(self._scheduler, submit, timeout)

    def map(
        self,
        name: str,
        inputs: Iterable[Inputs],
        *,
        return_exceptions: bool = False,
        **options: Any,
    ) -> Generator[Any]:
        """Yield each input's result, in order, reading only a bounded way ahead.

        A failure is raised at its position, or yielded with ``return_exceptions``. Closing or
        dropping the iterator cancels what is left. ``options`` are ``run_graph_async``'s.
        """
        return map_blocking(self._create_map_call(name, return_exceptions, **options), inputs)

    def amap(
        self,
        name: str,
        inputs: Iterable[Inputs] | AsyncIterable[Inputs],
        *,
        return_exceptions: bool = False,
        **options: Any,
    ) -> AsyncGenerator[Any]:
        """:meth:`map` for ``async for``. ``inputs`` may be an async iterable."""
        return map_awaiting(self._create_map_call(name, return_exceptions, **options), inputs)

    def run_op_async(self, name: str, op: str, inputs: Inputs | None = None) -> Job[Result]:
        """Run just the subgraph behind one of the graph's ``ops``. An empty name does nothing."""
        return self._submit_to_plan(self._core.registry.find_graph(name).get_op_plan(op), inputs)

    run_op = make_blocking(run_op_async)

    def get_outputs_async(
        self, name: str, tensors: Sequence[str], inputs: Inputs | None = None
    ) -> Job[Result]:
        """Compute any of the graph's tensors, from the inputs they need. Commits nothing."""
        plan = self._core.registry.find_graph(name).get_fetch_plan(tensors)
        return self._submit_to_plan(plan, inputs)

    get_outputs = make_blocking(get_outputs_async)

    def get_variable_async(self, name: str) -> Job[Array]:
        """A copy of the variable, after the jobs submitted so far."""
        return access.get_variable(self._core.store, self._state, name)

    get_variable = make_blocking(get_variable_async)

    def set_variable_async(self, name: str, value: Any) -> Job[None]:
        """Set or create the variable, after the jobs submitted so far."""
        return access.set_variable(self._core.store, self._state, name, value)

    set_variable = make_blocking(set_variable_async)

    def delete_variable_async(self, name: str) -> Job[None]:
        """Free this session's or stream's own value, after the jobs submitted so far.

        A variable that a graph binds falls back to its ``initial``.
        """
        return access.delete_variable(self._core.store, self._state, name)

    delete_variable = make_blocking(delete_variable_async)

    def get_all_variables_async(self) -> Job[dict[str, TensorSpec]]:
        """The name, dtype and shape of each variable that has a value."""
        return access.get_all_variables(self._core.store, self._state)

    get_all_variables = make_blocking(get_all_variables_async)

    def _find_plan(
        self, name: str, outputs: Sequence[str] | None, output_device: str | None
    ) -> ExecutionPlan | CheckpointGraph:
        graph = self._core.registry.find_graph(name)
        if output_device is not None:
            return graph.get_device_plan(outputs, output_device)
        return graph.main_plan if outputs is None else graph.get_run_plan(outputs)

    def _create_job(
        self,
        name: str,
        inputs: Inputs,
        outputs: Sequence[str] | None,
        priority: int,
        copy: bool,
        output_device: str | None,
    ) -> Job[Result]:
        is_plain = outputs is None and output_device is None and type(name) is str
        graph = self._graphs.get(name) if is_plain else None
        plan = self._find_plan(name, outputs, output_device) if graph is None else graph.main_plan
        stream: Any = None if self._state is None else self
        return plan.create_job(inputs, stream, priority, copy)

    def _submit_to_plan(self, plan: ExecutionPlan, inputs: Inputs | None) -> Job[Result]:
        job = plan.create_job({} if inputs is None else inputs, self._stream)
        self._scheduler.submit_job(job)
        return job

    def _try_submit(
        self,
        name: str,
        inputs: Inputs,
        callback: Callback | None,
        timeout: float | None,
        *,
        outputs: Sequence[str] | None = None,
        priority: int = 0,
        copy: bool = True,
        output_device: str | None = None,
    ) -> Job[Result]:
        job = self._create_job(name, inputs, outputs, priority, copy, output_device)
        self._scheduler.submit_job(job, callback, timeout, will_retry=True)
        return job

    def _create_map_call(
        self,
        name: str,
        return_exceptions: bool,
        *,
        callback: Callback | None = None,
        outputs: Sequence[str] | None = None,
        priority: int = 0,
        timeout: float | None = None,
        copy: bool = True,
        output_device: str | None = None,
    ) -> MapCall:
        return MapCall(
            self._scheduler,
            self._core.workers,
            lambda inputs: self._create_job(name, inputs, outputs, priority, copy, output_device),
            callback,
            None if timeout is None else check_timeout(timeout),
            return_exceptions,
            self._find_plan(name, outputs, output_device).has_predictable_results,
        )
