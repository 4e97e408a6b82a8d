"""The engine's own threads, and the simplest kind: one that runs tasks in order."""

import logging
import queue
import sysconfig
from collections.abc import Callable

from engine.interrupts import create_lock
from engine.primitives import NativeThread, SimpleQueue, ThreadLocal

HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")
MAX_SLEEP_SECONDS = 86_400.0 if HAS_GIL else 0.5
"""Without the GIL, an object that other threads dropped is freed only when its creator runs."""

type Task = Callable[[], object]


class _CurrentThread(ThreadLocal):  # type: ignore[misc]
    engine_thread: EngineThread | None = None


current = _CurrentThread()
"""Under gevent, ``threading.current_thread`` returns a placeholder for each greenlet."""


class EngineThread(NativeThread):
    """A daemon thread, since any other kind would hang the process before ``atexit`` runs."""

    def __init__(self, role: str, target: Task, *, may_block: bool = False) -> None:
        super().__init__(target, f"engine-{role}")
        self.role = role
        self.may_block = may_block
        """Whether it may wait for a job, which holds if no job needs this thread to settle."""

    def run(self) -> None:
        current.engine_thread = self
        super().run()


def run_task(task: Task) -> None:
    """A task should not raise. If one does, those queued behind it must still run."""
    try:
        task()
    except Exception:
        logging.getLogger("engine").exception("internal error")


class SerialExecutor:
    """Runs tasks one at a time, on a thread that starts with the first. Any thread may call it.

    Its owner bounds the queue.
    """

    def __init__(self, role: str, *, may_block: bool = False) -> None:
        self._role = role
        self._may_block = may_block
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._lock = create_lock()
        self._is_stopping = False
        self._is_running = False
        self._is_executing = False
        self.thread: EngineThread | None = None

    def start(self) -> None:
        """Raises ``RuntimeError`` if the process can start no more threads."""
        with self._lock:
            if not self._is_running:
                # Set first: after an interrupt in `start`, the thread checks that it is current.
                self.thread = EngineThread(self._role, self._run_tasks, may_block=self._may_block)
                self.thread.start()
                self._is_running = True

    def submit(self, task: Task) -> None:
        """Queue ``task``. Even after ``stop`` it is run, by a thread that then ends."""
        with self._lock:
            self.start()
            self._tasks.put(task)

    def get_backlog(self) -> int:
        return self._tasks.qsize()

    def is_busy(self) -> bool:
        return self._is_running and (self._is_executing or not self._tasks.empty())

    def stop(self) -> None:
        """Let the thread end once it has run the queued tasks."""
        with self._lock:
            self._is_stopping = True
            self._tasks.put(None)

    def _run_tasks(self) -> None:
        with self._lock:
            if self.thread is not current.engine_thread:
                return
            self._is_running = True
        while True:
            if self._is_stopping:
                with self._lock:
                    if self._tasks.empty():
                        self._is_running = False
                        return
            try:
                task = self._tasks.get(timeout=MAX_SLEEP_SECONDS)
            except queue.Empty:
                continue
            if task:
                self._is_executing = True
                run_task(task)
                self._is_executing = False
            del task  # or it would keep its job's data alive during the wait
