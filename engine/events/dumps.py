"""Dumps a job's tensors, node by node, and finds where NaN first appears.

The job itself runs normally, batched and optimized. The dump thread then replays it from the same
inputs, on a session that exposes every node. So a slow disk retains only the job's inputs, which
count against the queue limits. The outputs of random nodes are copied from the job.
"""

import contextvars
import logging
import weakref
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx

from engine.delivery.callbacks import PendingCallback
from engine.delivery.dispatchers import Dispatcher
from engine.errors import InvalidArgumentError
from engine.events.dump_files import DumpDirectory, parse_steps
from engine.model import Model
from engine.model.traversal import list_input_names
from engine.options import Options, StrPath, check_names
from engine.runtime.failures import format_error
from engine.runtime.ort_session import OrtSession
from engine.scheduling.job import Job
from engine.scheduling.scheduler import Scheduler
from engine.tensors.spec import TensorSpec

type Mode = Literal["input", "output", "all", "nan"]
_ROLES = {"input": ("input",), "output": ("output",), "all": ("input", "output"), "nan": ()}
_CONSTANT_OP_TYPES = ("Constant", "ConstantOfShape")
DEFAULT_MAX_BYTES = 10 * 2**30


@dataclass(frozen=True, eq=False)
class ReplaySpec:
    """The model, outputs and options with which to replay a run."""

    model: Model | None
    outputs: Sequence[str]
    options: Options


@dataclass(frozen=True)
class NonFinite:
    """The first node of a job that turned finite inputs into NaN or infinity."""

    graph: str
    step: int
    node: str
    op_type: str
    tensor: str


class Dump:
    """A dump in progress. Workers create its callbacks, and the dump thread runs them."""

    def __init__(
        self,
        scheduler: Scheduler,
        dispatcher: Dispatcher,
        directory: StrPath,
        graphs: Sequence[str] | None,
        nodes: Sequence[str] | None,
        steps: str | None,
        mode: Mode,
        max_bytes: int | None,
    ) -> None:
        if not isinstance(mode, str) or mode not in _ROLES:
            raise InvalidArgumentError(f"mode must be one of {', '.join(_ROLES)}, got {mode!r}")
        self._scheduler = scheduler
        self._dispatcher = dispatcher
        self._graphs = None if graphs is None else check_names("graphs", graphs)
        self._nodes = None if nodes is None else check_names("nodes", nodes)
        self._steps: Container[int] | None = None if steps is None else parse_steps(steps)
        self._mode = mode
        self._files = DumpDirectory(directory, max_bytes)
        weakref.finalize(self, self._files.close).atexit = False
        self._replays: weakref.WeakKeyDictionary[ReplaySpec, _Replay] = weakref.WeakKeyDictionary()
        self.findings: deque[NonFinite] = deque(maxlen=1000)
        """In ``nan`` mode, the latest findings: at most one for each job."""
        self.error: str | None = None
        """The error that stopped the dump, if any."""

    def includes_job(self, job: Job[Any]) -> bool:
        return (
            self.error is None
            and job.step is not None
            and (self._graphs is None or job.graph in self._graphs)
            and (self._steps is None or job.step in self._steps)
        )

    def create_callback(
        self,
        job: Job[Any],
        context: contextvars.Context,
        replay_spec: ReplaySpec,
        feed: Mapping[str, Any],
        random_values: Mapping[str, Any],
    ) -> PendingCallback:
        args = job.graph, job.step, replay_spec, feed, random_values
        return PendingCallback(
            self._scheduler.callbacks, self._dispatcher, job, context, self._write_job, args
        )

    def _write_job(
        self,
        graph: str,
        step: int,
        replay_spec: ReplaySpec,
        feed: dict[str, Any],
        random_values: dict[str, Any],
    ) -> None:
        log = self._scheduler.log
        if self.error is not None:
            return
        if replay_spec.model is None or replay_spec.model.is_ort_format:
            return log.write(logging.WARNING, "an .ort model cannot be dumped", graph=graph)
        try:
            if replay_spec not in self._replays:
                self._replays[replay_spec] = _Replay(
                    replay_spec.model, replay_spec, self._nodes, self._mode, random_values
                )
                if not self._replays[replay_spec].nodes:
                    log.write(logging.WARNING, "no node matches the dump's nodes", graph=graph)
            replay = self._replays[replay_spec]
            values = replay.run({**feed, **random_values})
            for label, node in replay.nodes:
                roles: Sequence[str] = _ROLES[self._mode]
                non_finite_name = (
                    _find_non_finite_output(node, values) if self._mode == "nan" else None
                )
                if non_finite_name is not None:
                    roles = _ROLES["all"]
                    self.findings.append(
                        NonFinite(graph, step, label, node.op_type, non_finite_name)
                    )
                    log_fields = {
                        "graph": graph,
                        "step": step,
                        "node": label,
                        "op_type": node.op_type,
                    }
                    log.write(
                        logging.ERROR, "first NaN or infinity", **log_fields, tensor=non_finite_name
                    )
                for role, name in _iterate_tensors(node, roles):
                    self._files.write(
                        graph=graph,
                        step=step,
                        node=label,
                        op_type=node.op_type,
                        role=role,
                        name=name,
                        value=values[name],
                    )
                if non_finite_name is not None:
                    break
        except Exception as error:  # the size limit, a full disk, or a graph that cannot be exposed
            self.error = format_error(error)
            log.write(logging.ERROR, "dump stopped", graph=graph, reason=self.error)


class _Replay:
    def __init__(
        self,
        model: Model,
        replay_spec: ReplaySpec,
        selected_labels: Sequence[str] | None,
        mode: Mode,
        random_values: Mapping[str, Any],
    ) -> None:
        assert model.proto is not None
        computed_names = model.find_dependencies(replay_spec.outputs)
        labelled_nodes = [
            (node.name or f"{node.op_type}_{index}", node)
            for index, node in enumerate(model.proto.graph.node)
        ]
        self.nodes = [
            (label, node)
            for label, node in labelled_nodes
            if not computed_names.isdisjoint(node.output)
            and (selected_labels is None or label in selected_labels)
        ]
        roles = _ROLES[mode] or _ROLES["all"]
        names = {name: None for _, node in self.nodes for _, name in _iterate_tensors(node, roles)}
        self._names = [name for name in names if name not in random_values]
        self._ort_session = None
        if self._names:
            random_specs = [
                TensorSpec(name, value.dtype, None) for name, value in random_values.items()
            ]
            serialized_subgraph = model.extract_subgraph(
                self._names, extra_inputs=random_specs
            ).serialize()
            overrides: Options = {"optimization": "none", "memory_reuse": False, "profile": None}
            self._ort_session = OrtSession(
                serialized_subgraph, {**replay_spec.options, **overrides}, 1
            )

    def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        if (ort_session := self._ort_session) is None:
            return feed
        required_names = {*ort_session.inputs.names, *ort_session.overridable.names}
        required_feed = {name: value for name, value in feed.items() if name in required_names}
        return {
            **feed,
            **dict(
                zip(self._names, ort_session.run(self._names, required_feed, None), strict=True)
            ),
        }


def _iterate_tensors(node: onnx.NodeProto, roles: Sequence[str]) -> Iterator[tuple[str, str]]:
    for role in roles:
        for name in dict.fromkeys(list_input_names(node) if role == "input" else node.output):
            if name:
                yield role, name


def _find_non_finite_output(node: onnx.NodeProto, values: Mapping[str, Any]) -> str | None:
    inputs = [values[name] for name in list_input_names(node)]
    non_finite_name = next(
        (name for name in node.output if name and not _is_finite(values[name])), None
    )
    # A constant infinity, as in an attention mask, is intentional.
    return (
        non_finite_name
        if non_finite_name
        and node.op_type not in _CONSTANT_OP_TYPES
        and all(map(_is_finite, inputs))
        else None
    )


def _is_finite(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_finite, value))
    if not isinstance(value, np.ndarray) or value.dtype.kind in "biuO":
        return True
    return bool(np.isfinite(value).all())
