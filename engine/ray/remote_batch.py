"""Executes one batch on the replicas, and retries the jobs of any that die. One thread runs it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from engine.errors import EngineError, ExecutionError
from engine.execution.backend import OutputSelection
from engine.ray.pool import MAX_ISOLATED_ATTEMPTS, ReplicaPool
from engine.ray.protocol import (
    JobGroup,
    RunReply,
    RunRequest,
    pack_input_column,
    unpack_output_column,
)
from engine.ray.remote_tensor import RemoteTensor
from engine.ray.replica_client import PendingCall, ReplicaClient, ReplicaDiedError
from engine.scheduling.batch import Batch
from engine.tensors.inputs import MAX_INLINE_BYTES, CapturedInputs
from engine.tensors.spec import Array

_request_ids = itertools.count()


@dataclass(frozen=True)
class RemoteGraph:
    """A graph or subgraph that the replicas have loaded."""

    name: str
    key: str
    variables: Collection[str]
    is_seeded: bool
    """If true, its jobs run in order on replica 0, since each replica draws the same sequence."""
    pool: ReplicaPool
    share_array: Callable[[Array], Any]
    """Puts an immutable array in the object store, once."""
    load_on_replica: Callable[[ReplicaClient], None]


class RemoteBatch:
    def __init__(
        self,
        graph: RemoteGraph,
        batch: Batch,
        selection: OutputSelection,
        on_reply: Callable[[RunReply, int], None],
    ) -> None:
        """``on_reply`` gets each reply, and the total signature size of its jobs."""
        self._graph = graph
        self._pool = graph.pool
        self._batch = batch
        self._selection = selection
        self._on_reply = on_reply
        self._outcomes: list[Any] = [None] * len(batch.jobs)

    def execute_jobs(self) -> list[Any]:
        pool, stored_names = self._pool, [*self._selection.state_outputs]
        job_seconds = min(self._batch.plan.expected_seconds, 1.0) / len(self._outcomes)
        with contextlib.ExitStack() as stack:
            with pool.condition:
                assignments = self._assign_jobs()
                for client, indices in assignments.items():
                    stack.enter_context(pool.track_load(client, job_seconds * len(indices)))
            waits = {c: self._send_jobs(c, i, stored_names) for c, i in assignments.items()}
            dead_clients = []
            for client, wait_for_reply in waits.items():
                if not wait_for_reply():
                    stack.enter_context(pool.quarantine_replica(client))
                    dead_clients.append(client)
            for client in dead_clients:
                self._retry_jobs(client, assignments[client])
        return self._outcomes

    def _is_cancelled(self) -> bool:
        return self._batch.cancel_token.terminate

    def _list_remote_tensors(self, index: int) -> list[RemoteTensor]:
        return [value for value in self._batch.inputs[index] if type(value) is RemoteTensor]

    def _assign_jobs(self) -> dict[ReplicaClient, list[int]]:
        """A job goes to the replica that stores the state that it updates."""
        pool, updated = self._pool, self._selection.updated_variables
        indices = [index for index, job in enumerate(self._batch.jobs) if not job.done()]
        if self._graph.is_seeded or not updated:
            clients = pool.wait_for_available(self._is_cancelled, is_pinned=self._graph.is_seeded)
            return {clients[0]: indices} if indices else {}
        assignments: dict[ReplicaClient, list[int]] = {}
        unassigned = []
        for index in indices:
            state = [each for each in self._list_remote_tensors(index) if each.variable in updated]
            if not state:
                unassigned.append(index)
            elif state[0].client.is_up:
                assignments.setdefault(state[0].client, []).append(index)
            else:
                self._fail_with_loss(index, state[0])
        if unassigned:  # state stays where it is first written, so balance the tensor stores
            weight = bool(self._selection.state_outputs)
            clients = pool.wait_for_available(self._is_cancelled)
            tensor_counts = {client: client.tensor_count * weight for client in clients}
            for index in unassigned:
                client = min(tensor_counts, key=tensor_counts.__getitem__)
                tensor_counts[client] += weight
                assignments.setdefault(client, []).append(index)
        return assignments

    def _send_jobs(
        self, client: ReplicaClient, indices: Sequence[int], stored_names: Collection[str]
    ) -> Callable[[], bool]:
        """Start one actor call. The result waits for it, and is false if the replica died."""
        batch, inputs = self._batch, {}
        for index in indices:
            try:
                inputs[index] = self._encode_inputs(client, index)
            except EngineError as error:  # a variable that another replica stored is lost
                self._outcomes[index] = error
        groups, sent_indices = [], []
        for group in self._group_by_signature(inputs):
            columns = [*map(pack_input_column, zip(*(inputs[i] for i in group), strict=True))]
            groups.append(JobGroup(batch.signatures[group[0]].layout, len(group), columns))
            sent_indices += group
        request = RunRequest(
            next(_request_ids),
            self._graph.key,
            self._selection.names,
            stored_names,
            batch.get_priority(),
            groups,
            client.pop_released_keys(),
        )
        call = client.send_call("run_jobs", request)
        return functools.partial(self._wait_for_reply, client, request, sent_indices, call)

    def _group_by_signature(self, indices: Iterable[int]) -> list[list[int]]:
        signatures = self._batch.signatures
        if self._graph.is_seeded:  # the order of the runs determines each job's random numbers
            return [list(group) for _, group in itertools.groupby(indices, signatures.__getitem__)]
        groups: dict[object, list[int]] = {}
        for index in indices:
            groups.setdefault(signatures[index], []).append(index)
        return list(groups.values())

    def _encode_inputs(self, client: ReplicaClient, index: int) -> CapturedInputs:
        graph, inputs = self._graph, self._batch.inputs[index]
        if not graph.variables:
            return inputs
        values = []
        for spec, value in zip(self._batch.signatures[index].specs, inputs, strict=True):
            if type(value) is RemoteTensor:
                value = value.key if value.client is client else value.fetch_cached()
            if type(value) is ndarray and spec.name in graph.variables:
                if value.nbytes > MAX_INLINE_BYTES:
                    value = graph.share_array(value)
                elif not value.dtype.hasobject:
                    value = value.tobytes()
            values.append(value)
        return tuple(values)

    def _wait_for_reply(
        self, client: ReplicaClient, request: RunRequest, indices: Sequence[int], call: PendingCall
    ) -> bool:
        def forward_cancellation() -> None:
            if self._is_cancelled():  # on every poll, since it may overtake the request
                client.send_call("cancel_request", request.id)

        try:
            while (reply := client.receive_reply(call, forward_cancellation)) is None:
                self._graph.load_on_replica(client)  # the graph was added while it was down
                call = client.send_call("run_jobs", request)
        except ReplicaDiedError:
            return False
        self._decode_reply(client, reply, indices)
        return True

    def _decode_reply(self, client: ReplicaClient, reply: RunReply, indices: Sequence[int]) -> None:
        graph, batch, names = self._graph, self._batch, self._selection.names
        variables = self._selection.state_outputs
        columns = [
            unpack_output_column(
                column, functools.partial(RemoteTensor, client, variables.get(name, name))
            )
            for name, column in zip(names, reply.columns, strict=True)
        ]
        results = zip(*columns, strict=True)
        for request_index, index in enumerate(indices):
            if (error := reply.errors.get(request_index)) is None:
                self._outcomes[index] = dict(zip(names, next(results), strict=True))
            elif isinstance(error, int):
                tensors = self._list_remote_tensors(index)
                self._fail_with_loss(index, next(each for each in tensors if each.key == error))
            else:
                message = str(error).replace(repr(graph.key), repr(graph.name))
                self._outcomes[index] = type(error)(message)
        client.job_count += len(indices)
        batch.batch_sizes = [*batch.batch_sizes, *reply.batch_sizes]
        self._on_reply(reply, sum(batch.signatures[index].size for index in indices))

    def _fail_with_loss(self, index: int, tensor: RemoteTensor) -> None:
        _, _, request = self._batch.get_event_source(index)
        is_on_stream = request is not None and request.handle is not None
        self._outcomes[index] = tensor.create_loss_error(is_on_stream=is_on_stream)

    def _retry_jobs(self, dead_client: ReplicaClient, indices: Sequence[int]) -> None:
        """One at a time, so that only the job that killed the replica fails."""
        client = dead_client
        try:
            for index in indices:
                if lost := [t for t in self._list_remote_tensors(index) if t.client is dead_client]:
                    self._fail_with_loss(index, lost[0])
                elif self._outcomes[index] is None:
                    client = self._retry_in_isolation(client, index)
        except EngineError as error:  # no replica restarted
            for index in indices:
                self._outcomes[index] = self._outcomes[index] or type(error)(*error.args)

    def _retry_in_isolation(self, client: ReplicaClient, index: int) -> ReplicaClient:
        for _ in range(MAX_ISOLATED_ATTEMPTS):
            with self._pool.isolate_replica(client, self._is_cancelled) as isolated:
                client = isolated
                # Its state returns to the client, since the next retry may kill the replica.
                if self._batch.jobs[index].done() or self._send_jobs(client, [index], ())():
                    return client
        crash_count = MAX_ISOLATED_ATTEMPTS + 1
        self._outcomes[index] = ExecutionError(
            f"graph {self._graph.name!r}: the job killed its replica {crash_count} times"
        )
        return client
