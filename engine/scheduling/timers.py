"""A session's timers, and the work that finalizers defer. One thread serves both."""

import contextlib
import functools
import heapq
import itertools
import math
import queue
from time import perf_counter
from typing import Any

from engine.primitives import SimpleQueue
from engine.threads import MAX_SLEEP_SECONDS, EngineThread, Task, run_task

_MIN_CANCELLED_FOR_COMPACTION = 256

type Timer = list[Any]
"""``[due_time, serial, task]``. The task is ``None`` once the timer is cancelled."""


class TimerThread:
    """Any thread may call it. The tasks that it runs must be short."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._timers: list[Timer] = []
        self._cancelled_count = 0
        self._serials = itertools.count()
        self._wake_time = math.inf
        self._inbox: SimpleQueue[Task | None] = SimpleQueue()
        self._is_stopped = False
        self.thread = EngineThread("timers", self._run_tasks)

    def call_at(self, due_time: float, task: Task) -> Timer:
        """Run ``task`` when ``perf_counter`` reaches ``due_time``."""
        with self._lock:
            timer = [due_time, next(self._serials), task]
            if due_time < self._wake_time:  # the thread then waits for the lock, and sees the timer
                self._inbox.put(None)
                self._wake_time = due_time
            heapq.heappush(self._timers, timer)
            return timer

    def cancel(self, timer: Timer) -> None:
        with self._lock:
            if timer[2] is not None:
                timer[2] = None
                self._cancelled_count += 1
                threshold = max(_MIN_CANCELLED_FOR_COMPACTION, len(self._timers) // 2)
                if self._cancelled_count > threshold:
                    timers = [timer for timer in self._timers if timer[2] is not None]
                    heapq.heapify(timers)
                    self._timers, self._cancelled_count = timers, 0

    def call_soon(self, task: Task) -> None:
        """Takes no lock, so a finalizer may call it."""
        if not self._is_stopped:
            self._inbox.put(task)

    def call_later(self, seconds: float, task: Task) -> None:
        """A finalizer may call this too."""
        self.call_soon(functools.partial(self.call_at, perf_counter() + seconds, task))

    def stop(self) -> None:
        self._is_stopped = True
        self._inbox.put(None)

    def _run_tasks(self) -> None:
        while not self._is_stopped:
            self._run_next_task()
        with self._lock:
            for timer in self._timers:
                timer[2] = None  # its holder may outlive the session
            self._timers.clear()

    def _run_next_task(self) -> None:
        task = self._pop_due_task()
        if task is None:
            timeout = min(max(self._wake_time - perf_counter(), 0), MAX_SLEEP_SECONDS)
            with contextlib.suppress(queue.Empty):
                task = self._inbox.get(timeout=timeout)
        if task is not None:
            run_task(task)

    def _pop_due_task(self) -> Task | None:
        with self._lock:
            timers = self._timers
            while timers and timers[0][2] is None:
                heapq.heappop(timers)
                self._cancelled_count -= 1
            self._wake_time = timers[0][0] if timers else math.inf
            if self._wake_time > perf_counter():
                return None
            timer = heapq.heappop(timers)
            task: Task = timer[2]
            timer[2] = None
            return task
