"""A bounded pool of threads that load models. Any thread may call."""

import functools
from collections.abc import Collection, Hashable
from dataclasses import dataclass

from engine.interrupts import create_lock
from engine.runtime.limits import check_address_space
from engine.threads import SerialExecutor, Task, run_task

MAX_CONCURRENT_LOADS = 4


class LoaderPool:
    """Tasks that share a key run in submission order. All others run concurrently."""

    def __init__(self) -> None:
        self.executors = [SerialExecutor("loader") for _ in range(MAX_CONCURRENT_LOADS)]
        self._lock = create_lock()
        self._tasks: list[tuple[Collection[Hashable], Task]] = []
        self._running_keys: set[Hashable] = set()
        self._busy_executors: set[SerialExecutor] = set()

    def submit(self, keys: Collection[Hashable], task: Task) -> None:
        """Raises ``RuntimeError`` if the pool has no thread and can start none."""
        with self._lock:
            busy = self._busy_executors
            if executor := next((each for each in self.executors if each not in busy), None):
                try:
                    if busy and executor.thread is None:  # a further thread is optional
                        check_address_space(0, 1)
                    executor.submit(functools.partial(self._run_tasks, executor))
                    busy.add(executor)
                except MemoryError, RuntimeError:
                    if not busy:
                        raise
            self._tasks.append((keys, task))

    def _run_tasks(self, executor: SerialExecutor) -> None:
        keys: Collection[Hashable] = ()
        while True:
            with self._lock:
                self._running_keys.difference_update(keys)
                if (index := self._find_unblocked_task()) is None:
                    return self._busy_executors.discard(executor)
                keys, task = self._tasks.pop(index)
                self._running_keys.update(keys)
            run_task(task)
            del task  # it may hold a model, which must not be freed under the lock

    def _find_unblocked_task(self) -> int | None:
        blocked_keys = set(self._running_keys)
        for index, (keys, _) in enumerate(self._tasks):
            if blocked_keys.isdisjoint(keys):
                return index
            blocked_keys.update(keys)
        return None


@dataclass(frozen=True)
class KeyedExecutor:
    """Submits to ``pool`` under fixed keys."""

    pool: LoaderPool
    keys: Collection[Hashable]

    def submit(self, task: Task) -> None:
        self.pool.submit(self.keys, task)
