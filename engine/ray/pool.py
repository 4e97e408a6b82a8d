"""A session's replicas: starts, selects and stops them. Any thread may call."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import ray
from ray.exceptions import RayError

from engine.api.session import MAX_WORKERS
from engine.errors import DeviceError, ExecutionError
from engine.ray.replica import Replica
from engine.ray.replica_client import POLL_SECONDS, ClientContext, ReplicaClient, ReplicaDiedError

MAX_ISOLATED_ATTEMPTS = 2
"""How often a job or a model must kill a replica that it has to itself before it fails."""

_RESTART_TIMEOUT_SECONDS = 10.0
"""How long a retry waits for the replica that died, where a crash can destroy no more state."""
_STOP_TIMEOUT_SECONDS = 10.0
_CONTROL_THREAD_COUNT = 8
"""A replica's threads for calls other than runs, so that cancelling or saving never waits."""

type IsCancelled = Callable[[], bool]


@dataclass(frozen=True)
class PoolConfig:
    replica_count: int
    num_cpus: float
    num_gpus: float
    workers: int | None
    start_timeout: float
    """Seconds to wait for a replica: at the start, and when all are down."""
    session_arguments: Mapping[str, Any]
    """Further arguments of each replica's session."""

    @property
    def core_count(self) -> int:
        return max(1, math.floor(self.num_cpus))

    @property
    def worker_count(self) -> int:
        return self.workers or min(self.core_count, MAX_WORKERS)

    @property
    def max_running_calls(self) -> int:
        """One for every worker of a replica, and one more per replica in transit."""
        return min(self.replica_count * (self.worker_count + 1), MAX_WORKERS)


class ReplicaPool:
    def __init__(self, config: PoolConfig, context: ClientContext) -> None:
        self._config = config
        self.context = context
        self.condition = context.condition
        self.clients: list[ReplicaClient] = []

    def start_replicas(self) -> None:
        config, total = self._config, ray.cluster_resources()
        failure = (
            f"Ray did not start {config.replica_count} replicas of {config.num_cpus:g} CPUs and "
            f"{config.num_gpus:g} GPUs each; it has {total.get('CPU', 0):g} CPUs and "
            f"{total.get('GPU', 0):g} GPUs in all"
        )
        required = {"CPU": config.num_cpus, "GPU": config.num_gpus}
        if self.context.cluster.is_owned and any(  # the program's own cluster may autoscale
            amount * config.replica_count > total.get(name, 0) for name, amount in required.items()
        ):
            raise DeviceError(failure)
        try:
            actor_class: Any = ray.remote(Replica).options(
                num_cpus=config.num_cpus,
                num_gpus=config.num_gpus,
                max_restarts=-1,
                max_concurrency=config.max_running_calls + _CONTROL_THREAD_COUNT,
                scheduling_strategy="SPREAD",
                enable_task_events=False,
            )
            for index in range(config.replica_count):
                actor = actor_class.remote(
                    config.core_count, config.worker_count, **config.session_arguments
                )
                self.clients.append(ReplicaClient(index, actor, self.context))
            locations = ray.get(
                [client.actor.get_location.remote() for client in self.clients],
                timeout=None if config.start_timeout > 1e9 else config.start_timeout,
            )
        except (RayError, ValueError) as error:
            raise DeviceError(f"{failure} ({error})") from None
        for client, location in zip(self.clients, locations, strict=True):
            client.pid, client.node_id = location
            client.monitor_liveness()

    def wait_for_available(
        self, is_cancelled: IsCancelled = bool, *, is_pinned: bool = False
    ) -> list[ReplicaClient]:
        """Those that take new jobs, least loaded first. ``is_pinned`` allows only replica 0."""
        candidates = self.clients[:1] if is_pinned else self.clients
        with self.condition:
            clients = self._wait_for_clients(
                lambda: [c for c in candidates if c.is_up and not c.quarantine_count], is_cancelled
            )
            return sorted(clients, key=lambda client: (client.estimate_load(), client.tensor_count))

    @contextlib.contextmanager
    def track_load(self, client: ReplicaClient, expected_seconds: float) -> Iterator[None]:
        """Enter it under the condition, together with the selection of ``client``."""
        client.running_calls[call := object()] = perf_counter(), expected_seconds
        try:
            yield
        finally:
            with self.condition:
                del client.running_calls[call]

    @contextlib.contextmanager
    def quarantine_replica(self, client: ReplicaClient) -> Iterator[None]:
        with self.condition:
            client.quarantine_count += 1
        try:
            yield
        finally:
            with self.condition:
                client.quarantine_count -= 1
                self.condition.notify_all()

    @contextlib.contextmanager
    def isolate_replica(
        self, preferred: ReplicaClient, is_cancelled: IsCancelled = bool
    ) -> Iterator[ReplicaClient]:
        """For one retry: ``preferred`` once it has restarted, or after a timeout any replica."""
        last_up_time = perf_counter()

        def list_candidates() -> list[ReplicaClient]:
            nonlocal last_up_time
            if preferred.is_up:
                last_up_time = perf_counter()
            is_overdue = perf_counter() > last_up_time + _RESTART_TIMEOUT_SECONDS
            clients = self.clients if is_overdue else [preferred]
            return [client for client in clients if client.is_up and not client.is_isolated]

        with self.condition:
            candidates = self._wait_for_clients(list_candidates, is_cancelled)
            selected = min(candidates, key=lambda client: client.tensor_count)
            selected.is_isolated = True
        with self.quarantine_replica(selected):
            try:
                yield selected
            finally:
                selected.is_isolated = False

    def stop_replicas(self, *, is_graceful: bool) -> None:
        """Once the scheduler has halted. If ``is_graceful``, they first close their sessions."""
        with self.condition:
            self.condition.notify_all()
        for client in self.clients:
            if client.recovery_thread is not None:
                client.recovery_thread.wait_for_exit(_STOP_TIMEOUT_SECONDS)
        if not self.context.cluster.is_connected():
            return
        if is_graceful and (calls := [c.actor.close.remote() for c in self.clients if c.is_up]):
            ray.wait(calls, num_returns=len(calls), timeout=_STOP_TIMEOUT_SECONDS)
        for client in self.clients:
            with contextlib.suppress(RayError):
                ray.kill(client.actor)
        deadline = perf_counter() + _STOP_TIMEOUT_SECONDS
        for client in self.clients:  # the kill is complete only when a call fails
            with contextlib.suppress(RayError):
                while (timeout := deadline - perf_counter()) > 0:
                    ray.get(client.actor.get_location.remote(), timeout=timeout)

    def _wait_for_clients(
        self, list_clients: Callable[[], list[ReplicaClient]], is_cancelled: IsCancelled
    ) -> list[ReplicaClient]:
        last_up_time = perf_counter()
        while not (clients := list_clients()):
            self.context.check_open()
            if any(client.is_up for client in self.clients):
                last_up_time = perf_counter()
            if is_cancelled() or perf_counter() > last_up_time + self._config.start_timeout:
                raise ExecutionError("no replica is up, and Ray has not restarted one")
            self.condition.wait(POLL_SECONDS)
        return clients


def broadcast_call(clients: Sequence[ReplicaClient], method: str, *arguments: Any) -> list[Any]:
    """The replies of the replicas that are up and stay up. Raises the first that is an error."""
    replies = []
    for client, call in [(c, c.send_call(method, *arguments)) for c in clients if c.is_up]:
        with contextlib.suppress(ReplicaDiedError):
            replies.append(client.receive_reply(call))
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies
