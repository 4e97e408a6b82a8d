"""Decides, when a model is loaded, in which ways its jobs can be batched. Slow."""

import base64
import functools
from dataclasses import dataclass, replace

import onnx

from engine.analysis.rows import Refusal
from engine.analysis.selective import SelectivePlan, plan_selective_batching
from engine.execution.analysis_cache import AnalysisCache
from engine.execution.backend import CompileRequest
from engine.execution.batchability import BatchabilityTable
from engine.execution.exactness import Exactness
from engine.model import CompiledModel
from engine.model.dynamic_batch import make_batch_axis_dynamic
from engine.model.protobuf import parse_model, serialize_model
from engine.runtime.devices import CPU_PROVIDER
from engine.runtime.ort_session import OrtSession
from engine.runtime.session_pool import CallLater
from engine.tensors.spec import Specs

_MIN_SHARED_WEIGHT_BYTES = 1024 * 1024
_MIN_BATCHED_FRACTION = 0.5
"""Below either, a graph gains more from full batches of equal shapes than from mixed ones."""


@dataclass(frozen=True)
class BatchingSetup:
    compiled: CompiledModel
    session: OrtSession
    """Of ``compiled``. Its declarations differ from the model's if those prevented batching."""
    inputs: Specs
    exactness: Exactness
    table: BatchabilityTable
    selective_plan: SelectivePlan | None = None


def set_up_batching(
    request: CompileRequest,
    compiled: CompiledModel,
    session: OrtSession,
    max_thread_count: int,
    call_later: CallLater,
) -> BatchingSetup:
    analyze = functools.partial(_analyze_rows, request, max_thread_count, call_later)
    cache = AnalysisCache(compiled)
    setup = analyze(cache, compiled, session, request.model.proto)
    settings = request.batching
    is_seeded = request.model.has_seeded_nodes or request.keeps_seeds
    if settings is None or is_seeded or not compiled.is_mapped:
        return setup
    has_placeholder_names = any("?" in (spec.shape or ()) for spec in setup.inputs)
    if (setup.table.refusal or has_placeholder_names) and (
        proto := _get_dynamic_proto(compiled, cache)
    ):
        edited = compiled.with_optimized_proto(proto)
        edited_cache = cache.with_parameters("dynamic batch axis")
        candidate = analyze(
            edited_cache, edited, edited.create_session(session.thread_count), proto
        )
        if not candidate.table.refusal:
            setup, cache = candidate, edited_cache
    if settings.pad or setup.table.is_assumed:
        return setup
    return replace(setup, selective_plan=_plan_selective(request, setup, cache))


def _get_dynamic_proto(compiled: CompiledModel, cache: AnalysisCache) -> onnx.ModelProto | None:
    def edit_graph() -> str | None:
        assert compiled.optimized_proto is not None
        proto = make_batch_axis_dynamic(compiled.optimized_proto)
        return None if proto is None else base64.b64encode(serialize_model(proto)).decode()

    text = cache.get_result("dynamic batch axis", edit_graph)
    return None if text is None else parse_model(base64.b64decode(text))


def _analyze_rows(
    request: CompileRequest,
    max_thread_count: int,
    call_later: CallLater,
    cache: AnalysisCache,
    compiled: CompiledModel,
    session: OrtSession,
    proto: onnx.ModelProto | None,
) -> BatchingSetup:
    model, is_cpu = request.model, session.provider == CPU_PROVIDER
    inputs = model.mark_scalars(session.inputs)
    exactness = Exactness(request, compiled, cache, max_thread_count, is_cpu=is_cpu)
    table = BatchabilityTable(
        functools.partial(exactness.get_proof, proto),
        inputs,
        model.mark_scalars(session.outputs),
        request.batching,
        functools.partial(call_later, 0),
        exactness.batch_tolerance == 0,
    )
    if model.has_seeded_nodes and table.refusal is None:
        table.refusal = "the graph has a random node with a seed"
    return BatchingSetup(compiled, session, inputs, exactness, table)


def _plan_selective(
    request: CompileRequest, setup: BatchingSetup, cache: AnalysisCache
) -> SelectivePlan | None:
    options, table, compiled = request.options, setup.table, setup.compiled
    # A variant may repeat a job, which a custom operator or a profile would show.
    if options["custom_ops"] or options["profile"]:
        return None
    if options["threads"] and setup.exactness.thread_limit.reason:
        return None
    if table.refusal is None:
        axes = table.input_axes
        has_lengths = any({*spec.free_axes} - {axes.get(spec.name)} for spec in setup.inputs)
        if not has_lengths or compiled.nbytes < _MIN_SHARED_WEIGHT_BYTES:
            return None

    def compute_plan() -> str | None:
        assert compiled.optimized_proto is not None
        plan = plan_selective_batching(compiled.optimized_proto, options["config"])
        return None if isinstance(plan, Refusal) else plan.to_json()

    if (text := cache.get_result("selective plan", compute_plan)) is None:
        return None
    plan = SelectivePlan.from_json(text)
    is_worthwhile = (
        plan.batched_weight_bytes >= _MIN_SHARED_WEIGHT_BYTES
        and plan.batched_fraction >= _MIN_BATCHED_FRACTION
    )
    return plan if table.refusal or is_worthwhile else None
