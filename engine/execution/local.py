"""The backend that runs models in this process."""

import functools
from dataclasses import dataclass

from engine.execution.backend import CompileRequest
from engine.execution.executor import BatchExecutor, ExecutorResources
from engine.model import compile_model
from engine.options import Options
from engine.runtime.limits import check_address_space
from engine.runtime.ort_session import check_options
from engine.scheduling.scheduler import Scheduler
from engine.threads import SerialExecutor, Task

_MIN_THREAD_BYTES = 16 * 1024 * 1024
_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class LocalBackend:
    core_count: int
    worker_count: int
    scheduler: Scheduler
    builder: SerialExecutor

    def check_options(self, options: Options) -> None:
        check_options(options)

    def create_executor(self, request: CompileRequest) -> BatchExecutor:
        log = functools.partial(self.scheduler.log.post, graph=request.graph)
        resources = ExecutorResources(self.core_count, self.worker_count, self._call_later, log)
        compiled = compile_model(request.model, request.options, request.cache)
        return BatchExecutor(request, compiled, resources)

    def close(self) -> None:
        """Each executor is freed with the last job that uses it."""

    def _call_later(self, seconds: float, task: Task) -> None:
        self.scheduler.timers.call_later(seconds, functools.partial(self._submit_task, task))

    def _submit_task(self, task: Task) -> None:
        """A thread that starts with too little address space can abort the process."""
        try:
            if self.builder.thread is None:
                check_address_space(_MIN_THREAD_BYTES, 0)
            self.builder.submit(task)
        except MemoryError, RuntimeError:
            self._call_later(_RETRY_SECONDS, task)
