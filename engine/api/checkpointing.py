"""Checks the arguments of ``save_state`` and ``restore_state``, for a session or a stream."""

import functools
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from engine.core import Core
from engine.errors import CheckpointError, InvalidArgumentError
from engine.options import CheckpointOp, StrPath, check_names
from engine.scheduling.job import Job
from engine.state import checkpoints
from engine.state.access import capture_values
from engine.state.checkpoint_file import Checkpoint, read_checkpoint, serialize_metadata
from engine.state.checkpoints import Ops, PreparedOp
from engine.state.variables import StreamState
from engine.tensors.spec import STRING, format_type

type Source = StrPath | bytes | bytearray | memoryview | Mapping[str, Any]


@dataclass(frozen=True)
class Restored:
    """The contents of a restored checkpoint, other than the session's variables."""

    metadata: Any = None
    streams: Mapping[str, Any] = field(default_factory=dict)
    """A new, open ``Stream`` for each one that was saved, by name."""


def submit_save(
    core: Core,
    stream: Any,
    path: StrPath | None,
    metadata: Any,
    variables: Sequence[str] | None,
    streams: Mapping[str, StreamState],
    op: CheckpointOp | None,
    inputs: Mapping[str, Any] | None,
) -> Job[Any]:
    if path is not None and not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"path must be a path or None, got a {type(path).__name__}")
    names = _get_covered_names(core, variables, op)
    ops = _prepare_ops(core, stream, op, "save", _copy_inputs(inputs))
    output_path = None if path is None else Path(path).absolute()
    if op is not None and names == ():
        if streams:
            raise InvalidArgumentError("a CheckpointOp that covers no variables saves no streams")
        output_path = None  # only the ops run: an empty checkpoint must not replace a real one
    metadata = json.loads(serialize_metadata(metadata))
    stream_state = stream and stream._state
    return checkpoints.submit_save(
        core.store, stream_state, names, streams, output_path, metadata, ops
    )


def submit_restore(
    core: Core,
    stream: Any,
    source: Source,
    variables: Sequence[str] | None,
    op: CheckpointOp | None,
    inputs: Mapping[str, Any] | None,
    wrap_stream: Callable[[StreamState, str], Any] | None,
    on_commit: Callable[[Restored], object] = lambda _: None,
) -> Job[Restored]:
    names = _get_covered_names(core, variables, op)
    read_source: Callable[[], Checkpoint]
    nbytes, path = 0, None
    inputs = _copy_inputs(inputs)
    if isinstance(source, Mapping):
        try:
            source = dict(source)
        except Exception as error:  # a lazy mapping, such as numpy.load's, reads its file here
            raise CheckpointError(f"cannot read the tensors: {error}") from error
        op_input_names: Collection[str] = ()
        if op is not None:
            plan = core.registry.find_graph(op.graph).get_op_plan(op.before_restore)
            op_input_names = plan.validator.names
        inputs.update({name: source[name] for name in op_input_names if name in source})
        tensors = {
            name: value
            for name, value in source.items()
            if name not in op_input_names and (names is None or name in names)
        }
        read_source = _capture_tensors(core, tensors)
        nbytes = sum(value.nbytes for value in tensors.values() if isinstance(value, np.ndarray))
    elif isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        read_source = functools.partial(read_checkpoint, path)
    elif isinstance(source, bytes | bytearray | memoryview):
        read_source, nbytes = functools.partial(read_checkpoint, bytes(source)), len(source)
    else:
        raise InvalidArgumentError(
            f"a checkpoint must be bytes, a path or a mapping, got a {type(source).__name__}"
        )
    if op is not None and names == ():
        read_source = Checkpoint  # only the ops run
    ops = _prepare_ops(core, stream, op, "restore", inputs)
    create_result = functools.partial(create_restored, wrap_stream)
    stream_state = stream and stream._state
    return checkpoints.submit_restore(
        core.store, stream_state, names, read_source, ops, create_result, nbytes, path, on_commit
    )


def create_restored(
    wrap_stream: Callable[[StreamState, str], Any] | None,
    checkpoint: Checkpoint,
    stream_states: Mapping[str, StreamState],
) -> Restored:
    streams = (
        {name: wrap_stream(stream_state, name) for name, stream_state in stream_states.items()}
        if wrap_stream
        else {}
    )
    return Restored(checkpoint.metadata, streams)


def _get_covered_names(
    core: Core, variables: Sequence[str] | None, op: CheckpointOp | None
) -> tuple[str, ...] | None:
    core.scheduler.check_open()
    if op is not None and not isinstance(op, CheckpointOp):
        raise InvalidArgumentError(f"op must be a CheckpointOp, got a {type(op).__name__}")
    if op is not None and op.variables is not None:
        if variables is not None:
            raise InvalidArgumentError(
                "variables are given both to the call and to its CheckpointOp"
            )
        variables = op.variables
    return None if variables is None else check_names("variables", variables)


def _copy_inputs(inputs: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(inputs, Mapping | None):
        raise InvalidArgumentError(f"inputs must map names to arrays, got {type(inputs).__name__}")
    return dict(inputs or {})


def _prepare_ops(
    core: Core, stream: Any, op: CheckpointOp | None, operation: str, inputs: Mapping[str, Any]
) -> Ops:
    if op is None:
        if inputs:
            raise InvalidArgumentError(
                "inputs are for the ops of a CheckpointOp, and there is none"
            )
        return None, None
    graph = core.registry.find_graph(op.graph)

    def prepare_op(name: str) -> PreparedOp | None:
        if not name:
            return None
        plan = graph.get_op_plan(name)
        run = plan.prepare_nested_run(inputs, stream)
        return (
            PreparedOp(run, plan.stream_reads, ())
            if stream
            else PreparedOp(run, plan.reads, plan.writes)
        )

    return prepare_op(getattr(op, f"before_{operation}")), prepare_op(
        getattr(op, f"after_{operation}")
    )


def _capture_tensors(core: Core, tensors: Mapping[str, Any]) -> Callable[[], Checkpoint]:
    """Copy ``tensors`` now. An invalid one fails the job, as an invalid file does."""
    try:
        values = capture_values(core.store, tensors)
        for name, value in values.items():
            original = tensors[name]
            has_numeric_dtype = (
                isinstance(original, np.ndarray | np.generic) and value.dtype != STRING
            )
            if has_numeric_dtype and original.dtype.newbyteorder("=") != value.dtype:
                expected = format_type(value.dtype, None)
                actual = format_type(original.dtype, original.shape)
                raise InvalidArgumentError(f"variable {name!r} must be {expected}, got {actual}")
    except InvalidArgumentError as error:
        message = str(error)

        def raise_checkpoint_error() -> Checkpoint:
            raise CheckpointError(message)

        return raise_checkpoint_error
    return functools.partial(Checkpoint, values)
