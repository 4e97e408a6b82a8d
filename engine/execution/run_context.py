"""One thread's runs on one onnxruntime session, and what a failed run leads to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy import ndarray

from engine.errors import ExecutionError
from engine.execution.backend import OutputSelection
from engine.interrupts import is_from_signal_handler
from engine.runtime.failures import format_error, is_out_of_memory
from engine.runtime.ort_session import OrtSession, Run
from engine.runtime.session_pool import SessionPool
from engine.tensors.inputs import CapturedInputs, InputSignature
from engine.tensors.spec import TensorHandle, copy_value

_MIN_STATE_VIEW_BYTES = 32 * 1024
"""An output is a view that retains its block of the arena. Only large state is not copied."""
_LARGE_OUTPUT_BYTES = 4 * 1024 * 1024

type Result = dict[str, Any]
type Outcome = Result | Exception
type RunAdapter = Callable[
    [OrtSession, Sequence[str], Mapping[str, str], Sequence[str], dict[str, Any], Any], list[Any]
]
"""Runs a session on a feed that may hold tensor handles, and may return state outputs as such.

Its arguments are the session, the prefix of each job's tensor names, the state outputs, and those
of a ``Run``.
"""


class RunContext:
    __slots__ = (
        "_pool",
        "_run",
        "_run_options",
        "_selection",
        "batch_sizes",
        "clock",
        "has_memory_failure",
        "is_representative",
        "names",
        "run_adapter",
        "thread_count",
        "verification_seconds",
    )

    clock: Callable[[], float]
    """The one by which its runs are measured."""
    thread_count: int
    run_adapter: RunAdapter | None
    is_representative: bool
    """Whether a batch ran as planned, so that its time may be recorded."""

    def __init__(
        self, pool: SessionPool, run: Run, selection: OutputSelection, run_options: Any
    ) -> None:
        self._pool = pool
        self._run = run
        self._selection = selection
        self._run_options = run_options
        self.names: Sequence[str] = selection.names
        self.batch_sizes: tuple[int, ...] = ()
        """The job count of each batched run that gave results."""
        self.verification_seconds = 0.0
        self.has_memory_failure = False

    def is_failure_external(self) -> bool:
        """Whether runs may have failed for want of memory, or because all jobs were cancelled."""
        return self.has_memory_failure or self.is_terminated()

    def is_terminated(self) -> bool:
        return bool(self._run_options.terminate)

    def run_feed(self, feed: dict[str, Any]) -> list[Any]:
        """The outputs, as views of the arena. Raises ``ExecutionError``."""
        try:
            try:
                return self._run(self.names, feed, self._run_options)
            except Exception as error:  # onnxruntime's errors share no narrower base
                if is_from_signal_handler(error) or self.is_terminated() or is_out_of_memory(error):
                    raise
                # What a rewritten graph cannot run, the original runs, or fails on.
                if (fallback := self._pool.get_fallback_session()) is None:
                    raise
            return fallback.run(self.names, feed, self._run_options)
        except Exception as error:
            raise self.convert_error(error) from None

    def run_variant(
        self, session: OrtSession, prefixes: Sequence[str], names: list[str], feed: dict[str, Any]
    ) -> list[Any]:
        """``run_feed`` on a session that has a clone of the graph for each of ``prefixes``."""
        try:
            if self.run_adapter is None:
                return session.run(names, feed, self._run_options)
            state_outputs = self._selection.state_outputs
            return self.run_adapter(
                session, prefixes, state_outputs, names, feed, self._run_options
            )
        except Exception as error:
            raise self.convert_error(error) from None

    def run_job(self, signature: InputSignature, inputs: CapturedInputs) -> Outcome:
        try:
            return self.copy_outputs(self.run_feed(signature.create_feed(inputs)))
        except ExecutionError as error:
            error.__context__ = None
            return error.with_traceback(None)
        except MemoryError as error:
            return self.convert_error(error)

    def copy_outputs(self, values: Sequence[Any]) -> Result:
        """One job's outputs by name, safe to keep."""
        result, names = {}, self.names
        for index, value in enumerate(values):  # for one or two outputs, quicker than zip
            name = names[index]
            if type(value) is not ndarray:
                is_maps = type(value) is list and value and type(value[0]) is dict  # not views
                result[name] = (
                    value if is_maps or isinstance(value, TensorHandle) else copy_value(value)
                )
            elif value.nbytes < _MIN_STATE_VIEW_BYTES:
                result[name] = value.copy()
            else:
                is_state = name in self._selection.state_outputs
                if value.nbytes >= _LARGE_OUTPUT_BYTES:
                    self._pool.schedule_trim_after(value)
                result[name] = value if is_state or not self._pool.has_arena else value.copy()
        return result

    def convert_error(self, error: Exception) -> ExecutionError:
        if is_from_signal_handler(error):
            raise error
        if is_out_of_memory(error):
            self.has_memory_failure = True
            self._pool.trim_memory()  # until then, the arena would request as much again
        return ExecutionError(f"graph {self._selection.graph!r}: {format_error(error)}")
