"""Chooses how a model's runs treat tensors that are not plain arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.execution.backend import CompileRequest
from engine.execution.cache_append import create_cache_appender
from engine.execution.device_runs import DeviceRunner
from engine.execution.run_context import RunAdapter
from engine.model import CompiledModel
from engine.runtime.device_memory import can_bind
from engine.runtime.ort_session import OrtSession
from engine.tensors.spec import Specs, fetch_handles


def create_run_adapter(
    request: CompileRequest, compiled: CompiledModel, session: OrtSession
) -> RunAdapter | None:
    """``None`` if every feed can go straight to onnxruntime."""
    specs = Specs((*session.inputs, *session.outputs))
    if (memory := session.memory) is not None:
        is_bindable = all(map(can_bind, (*specs, *session.overridable)))
        return DeviceRunner(memory, request.variables).run if is_bindable else run_on_host
    if appender := create_cache_appender(compiled, specs, request.variables):
        return appender.run
    return run_on_host if request.variables else None


def run_on_host(
    session: OrtSession,
    prefixes: Sequence[str],
    state_outputs: Mapping[str, str],
    names: Sequence[str],
    feed: dict[str, Any],
    run_options: Any,
) -> list[Any]:
    """For a feed that may hold handles which this session cannot bind."""
    return session.run(names, fetch_handles(feed), run_options)
