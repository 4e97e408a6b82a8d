"""Saves and restores as jobs, with the ops around them. Any thread may call."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.errors import CheckpointError, SessionClosedError
from engine.scheduling.batch import JobResult
from engine.scheduling.dependencies import OrderedResource
from engine.scheduling.job import Job
from engine.scheduling.tasks import BackgroundTask
from engine.state import checkpoint_file
from engine.state.access import FileResource, StateStore, VariableAccess
from engine.state.checkpoint_file import Checkpoint
from engine.state.variables import StreamState
from engine.tensors.spec import fetch_to_host


@dataclass(frozen=True)
class PreparedOp:
    """An op with its inputs, ready to run inside a save or restore that holds its resources."""

    run: Callable[[BackgroundTask], None]
    reads: Sequence[OrderedResource]
    writes: Sequence[OrderedResource]


type Ops = tuple[PreparedOp | None, PreparedOp | None]
"""The ops that run before and after a save or restore."""


def take_snapshot(
    access: VariableAccess, streams: Mapping[str, StreamState], metadata: Any
) -> Checkpoint:
    """The values at the job's position in the order. The result shares the stored arrays."""
    variables, *stream_values = fetch_to_host(
        access.get_required_values(), *map(access.get_stream_values, streams.values())
    )
    return Checkpoint(variables, dict(zip(streams, stream_values, strict=True)), metadata)


def submit_save(
    store: StateStore,
    stream: StreamState | None,
    names: Sequence[str] | None,
    streams: Mapping[str, StreamState],
    path: Path | None,
    metadata: Any,
    ops: Ops,
) -> Job[Any]:
    def save_checkpoint(access: VariableAccess) -> bytes | None:
        if (path is not None or any(ops)) and not store.scheduler.make_uncancellable(access.job):
            return None
        with _run_ops_around(ops, access):
            checkpoint = take_snapshot(access, streams, metadata)
            if path is None:
                return checkpoint_file.encode_checkpoint(checkpoint)
            checkpoint_file.write_checkpoint(checkpoint, path)
            return None

    with store.scheduler.transaction:
        access = _create_access(store, stream, names, path, save_checkpoint, ops, is_write=any(ops))
        for name, stream_state in streams.items():
            if stream_state.close_reason:
                raise SessionClosedError(
                    f"cannot save stream {name!r}: {stream_state.close_reason}"
                )
        access.add_resources(list(streams.values()))
        return access.submit("save_state")


def submit_restore(
    store: StateStore,
    stream: StreamState | None,
    names: Sequence[str] | None,
    read_source: Callable[[], Checkpoint],
    ops: Ops,
    create_result: Callable[[Checkpoint, Mapping[str, StreamState]], Any],
    nbytes: int,
    path: Path | None,
    on_commit: Callable[[Any], object],
) -> Job[Any]:
    """``read_source`` returns the checkpoint. ``create_result`` gets it and the new streams.

    ``path`` is the source file, if any. ``on_commit`` gets the job's result, as part of the commit.
    """

    def restore_checkpoint(access: VariableAccess) -> Any:
        if any(ops) and not store.scheduler.make_uncancellable(access.job):
            return None
        with _run_ops_around(ops, access):
            checkpoint = read_source()
            _check_coverage(access, checkpoint)
            stream_states = {name: StreamState() for name in checkpoint.streams}
            restored = create_result(checkpoint, stream_states)

            def commit_checkpoint() -> None:
                apply_checkpoint(access, checkpoint, stream_states)
                on_commit(restored)

            if not any(ops):
                return JobResult(restored, commit_checkpoint)
            with store.scheduler.transaction:
                commit_checkpoint()
            return restored

    with store.scheduler.transaction:
        access = _create_access(store, stream, names, path, restore_checkpoint, ops, is_write=True)
        return access.submit("restore_state", nbytes=nbytes)


def apply_checkpoint(
    access: VariableAccess, checkpoint: Checkpoint, stream_states: Mapping[str, StreamState]
) -> None:
    """Write all of ``checkpoint`` or none, its streams to the new ``states``. Needs the lock."""
    values = checkpoint.variables
    if access.names is not None:
        values = {name: values[name] for name in access.names}
    stream_changes = [
        (stream_states[name], stream_values) for name, stream_values in checkpoint.streams.items()
    ]
    access.variables.write_values([(access.stream, values), *stream_changes], CheckpointError)
    access.variables.streams.update(stream_states.values())


def find_missing_variables(
    access: VariableAccess, checkpoint: Checkpoint
) -> Iterator[tuple[str | None, list[str]]]:
    """Yield the covered variables that ``checkpoint`` (``None``) and each of its streams lack."""
    covered_names = access.get_required_values() if access.names is None else access.names
    if missing_names := [name for name in covered_names if name not in checkpoint.variables]:
        yield None, missing_names
    stream_variables = access.get_initial_stream_values()
    for stream_name, values in checkpoint.streams.items():
        if missing_names := [name for name in stream_variables if name not in values]:
            yield stream_name, missing_names


def _create_access(
    store: StateStore,
    stream: StreamState | None,
    names: Sequence[str] | None,
    path: Path | None,
    action: Callable[[VariableAccess], Any],
    ops: Ops,
    *,
    is_write: bool,
) -> VariableAccess:
    access = VariableAccess(
        store, stream, names, action, is_write=is_write, executor=store.disk_executor
    )
    if path is not None:
        access.add_resources([store.files.setdefault(path, FileResource())], is_write=True)
    for op in filter(None, ops):
        access.add_resources(op.reads)
        access.add_resources(op.writes, is_write=True)
    return access


@contextlib.contextmanager
def _run_ops_around(ops: Ops, access: VariableAccess) -> Iterator[None]:
    before_op, after_op = ops
    if before_op is not None:
        before_op.run(access)
    try:
        yield
    except BaseException:
        if after_op is not None:
            with contextlib.suppress(Exception):  # it is logged; the first error is the cause
                after_op.run(access)
        raise
    if after_op is not None:
        after_op.run(access)


def _check_coverage(access: VariableAccess, checkpoint: Checkpoint) -> None:
    if access.stream is not None and checkpoint.streams:
        raise CheckpointError(
            "the checkpoint holds named streams: restore it on the session, "
            "or pass one of read_checkpoint(...).streams"
        )
    for stream_name, missing_names in find_missing_variables(access, checkpoint):
        if stream_name is None:
            subject, hint = "the checkpoint", "; to restore only some, pass variables=[...]"
        else:
            subject, hint = f"stream {stream_name!r} in the checkpoint", ""
        raise CheckpointError(
            f"{subject} misses the variable{'s' * (len(missing_names) > 1)} "
            f"{', '.join(map(repr, missing_names[:8]))}{hint}"
        )
