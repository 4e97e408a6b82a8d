"""The client's side of one replica: calls it, and detects its death and its restart.

Any thread may use it. The context's condition guards the counts.
"""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from ray.exceptions import RayError, RayTaskError

from engine.errors import EngineError, ExecutionError, SessionClosedError
from engine.ray.cluster import Cluster
from engine.scheduling.scheduler import Scheduler
from engine.threads import EngineThread

POLL_SECONDS = 0.05
_RELEASE_DELAY_SECONDS = 0.1


class ReplicaDiedError(Exception):
    """The replica did not reply. Its graphs and stored tensors are lost."""


class PendingCall(NamedTuple):
    future: Future[Any]
    death_count: int
    """The replica's, when the call was sent."""


@dataclass(eq=False)
class ClientContext:
    """What the replica clients of one session share."""

    cluster: Cluster
    scheduler: Scheduler
    reload_graphs: Callable[[ReplicaClient], None]
    """Called for a restarted replica, before it takes jobs."""
    condition: threading.Condition = field(default_factory=threading.Condition)
    """Notified when a replica may have become available."""

    def is_open(self) -> bool:
        return not self.scheduler.is_halted and self.cluster.is_connected()

    def check_open(self) -> None:
        """Call before each call into Ray, and while waiting for one."""
        if self.scheduler.is_halted:
            raise SessionClosedError("the session closed before its replica replied")
        if not self.cluster.is_connected():
            raise ExecutionError("Ray was shut down while the session was open; open a new one")


class ReplicaClient:
    def __init__(self, index: int, actor: Any, context: ClientContext) -> None:
        self.index = index
        self.actor = actor
        self.is_up = True
        self.pid, self.node_id = 0, ""
        self.restart_count = 0
        self.job_count = 0
        self.running_calls: dict[object, tuple[float, float]] = {}
        """The start time and the expected seconds of each call in flight."""
        self.tensor_count = 0
        """The approximate size of its tensor store."""
        self.quarantine_count = 0
        """Calls that were in flight when it died. It gets no new jobs until they are retried."""
        self.is_isolated = False
        """Whether one retried job has exclusive use of it."""
        self.recovery_thread: EngineThread | None = None
        self._context = context
        self._death_count = 0
        self._liveness_future: Future[Any] | None = None
        self._released_keys: deque[int | str] = deque()
        self._is_release_scheduled = False

    def estimate_load(self) -> float:
        """Seconds of work in flight. An overdue call is expected to take as long again."""
        now = perf_counter()
        return sum(max(seconds, now - start) for start, seconds in self.running_calls.values())

    def send_call(self, method: str, *arguments: Any) -> PendingCall:
        self._context.check_open()
        death_count = self._death_count
        # A future, as a thread that is in `ray.get` during `ray.shutdown` can end the process.
        return PendingCall(getattr(self.actor, method).remote(*arguments).future(), death_count)

    def receive_reply(self, call: PendingCall, on_poll: Callable[[], object] = bool) -> Any:
        """Wait for the reply, and call ``on_poll`` every ``POLL_SECONDS``."""
        while True:
            try:
                return call.future.result(POLL_SECONDS)
            except RayTaskError as error:  # an engine fault; the replica is alive
                raise ExecutionError(f"replica {self.index} failed: {error.cause!r}") from None
            except RayError:
                self._context.check_open()
                self._record_death(call.death_count)
                raise ReplicaDiedError from None
            except TimeoutError:
                self._context.check_open()
                on_poll()

    def call_method(self, method: str, *arguments: Any) -> Any:
        return self.receive_reply(self.send_call(method, *arguments))

    def monitor_liveness(self) -> None:
        """Send a call that ends only with the process, to detect the death of an idle replica."""
        if self._liveness_future is None or self._liveness_future.done():
            self._liveness_future = self.send_call("block_until_exit", self.pid).future
            self._liveness_future.add_done_callback(lambda _: self._record_death(self._death_count))

    def release_key(self, key: int | str) -> None:
        """Have the replica free a tensor or a graph soon. A finalizer may call this."""
        self._released_keys.append(key)
        if not self._is_release_scheduled:
            self._is_release_scheduled = True
            timers = self._context.scheduler.timers
            timers.call_later(_RELEASE_DELAY_SECONDS, self._send_released_keys)

    def pop_released_keys(self) -> list[int | str]:
        keys = []
        with contextlib.suppress(IndexError):
            while True:
                keys.append(self._released_keys.popleft())
        return keys

    def _send_released_keys(self) -> None:
        """Those that no run request has included."""
        self._is_release_scheduled = False
        if keys := self.pop_released_keys():
            with contextlib.suppress(EngineError, RayError):
                self.send_call("release_keys", keys)

    def _record_death(self, death_count: int) -> None:
        context = self._context
        with context.condition:
            if not (self.is_up and death_count == self._death_count and context.is_open()):
                return  # already recorded, or the session is closing
            self.is_up = False
            self._death_count += 1
            self.recovery_thread = EngineThread(f"replica-{self.index}", self._wait_for_restart)
            self.recovery_thread.start()
        context.scheduler.log.post(logging.ERROR, "replica died", replica=self.index, pid=self.pid)

    def _wait_for_restart(self) -> None:
        """Ray restarts the actor, on another node if necessary."""
        context = self._context
        while context.is_open():
            with contextlib.suppress(ReplicaDiedError, EngineError):
                location = self.call_method("get_location")
                self.restart_count += location != (self.pid, self.node_id)
                self.pid, self.node_id = location
                context.reload_graphs(self)
                with context.condition:
                    self.is_up = True
                    context.condition.notify_all()
                    return self.monitor_liveness()
            with context.condition:
                context.condition.wait(4 * POLL_SECONDS)
