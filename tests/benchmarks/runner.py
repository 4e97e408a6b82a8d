"""The interface through which the drivers call the engine and every baseline."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from types import ModuleType

from tests.benchmarks.workloads import Workload


class CallStyle(Enum):
    """How a driver calls the function that `Runner.open_call` provides."""

    ASYNCIO = auto()  # result = await call(feed)
    TRIO = auto()  # result = await call(feed)
    CALLBACK = auto()  # call(feed, callback); later callback(future), with future.result()
    BLOCKING = auto()  # result = call(feed)
    MAP = auto()  # results = call(feeds), an iterator in input order


class Runner:
    """One implementation that runs a workload's jobs."""

    is_exact = False
    """Whether its results must equal those of single-threaded onnxruntime bit for bit."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def get_search_space(self, caller_count: int) -> list[list[dict]]:
        """Return the candidate settings of each independently tuned parameter."""
        return []

    def open_call(
        self, style: CallStyle, caller_count: int, **settings
    ) -> AbstractContextManager[Callable]:
        """Acquire the resources of one measurement. For an async `style`, the loop is running."""
        raise NotImplementedError

    @contextmanager
    def open_stream(self, call: Callable) -> Iterator[Callable]:
        """Wrap the awaitable `call` so that each step receives the previous step's state."""
        recurrent_state = self.workload.recurrent_state
        input_name, state = recurrent_state.input_name, recurrent_state.initial

        async def run_step(feed):
            nonlocal state
            outputs = await call({**feed, input_name: state})
            state = outputs[-1]
            return outputs

        yield run_step


class EngineRunner(Runner):
    """A session of the engine `package`, with default settings."""

    def __init__(self, workload: Workload, package: ModuleType, session, is_exact: bool) -> None:
        super().__init__(workload)
        self.is_exact = is_exact
        self._session = session
        session.add_graph("model", workload.model, **_create_graph_options(workload, package))
        self.is_batching_enabled = session.describe("model").batching.enabled

    def open_call(self, style, caller_count):
        session = self._session
        method = {CallStyle.BLOCKING: session.run_graph, CallStyle.MAP: session.map}.get(
            style, session.run_graph_async
        )
        return nullcontext(partial(method, "model", **self.workload.job_options))

    @contextmanager
    def open_stream(self, call):
        with self._session.open_stream() as stream:
            yield partial(stream.run_graph_async, "model")


def _create_graph_options(workload: Workload, package: ModuleType) -> dict:
    options = {
        "batching": package.Batching(pad=workload.pad) if workload.pad else workload.batching
    }
    if state := workload.recurrent_state:
        variable = package.Variable(update=state.output_name, initial=state.initial)
        options["variables"] = {state.input_name: variable}
    # A checkout that predates the `tolerance` option allows rounding differences by default.
    if workload.tolerance and "tolerance" in package.Options.__optional_keys__:
        options["tolerance"] = workload.tolerance
    return options
