"""What a graph's ``tolerance`` option allows of batching and threads. Any thread may call."""

import functools
from collections.abc import Mapping
from dataclasses import asdict

import onnx

from engine.analysis.kernels import ThreadLimit, find_thread_limit, prove_batch_invariance
from engine.analysis.rows import Refusal, RowProof
from engine.execution.analysis_cache import AnalysisCache, CachedProof
from engine.execution.backend import CompileRequest
from engine.execution.batchability import ORT_FORMAT_REFUSAL
from engine.model import CompiledModel
from engine.options import Batching
from engine.tensors.spec import Shape


class Exactness:
    def __init__(
        self,
        request: CompileRequest,
        compiled: CompiledModel,
        cache: AnalysisCache,
        core_count: int,
        *,
        is_cpu: bool,
    ) -> None:
        self._request = request
        self._compiled = compiled
        self._cache = cache
        self._is_cpu = is_cpu
        options, batching = request.options, request.batching or Batching()
        self._max_thread_count = options["threads"] or core_count
        self.tolerance = options["tolerance"] or 0
        """For the multi-threaded session and for rewrites."""
        uses_defaults = not is_cpu or bool(batching.pad) or batching.assume_independent
        self.batch_tolerance = options["tolerance"] if uses_defaults else self.tolerance
        """For batches and slices. ``None`` selects the default for each output type."""

    @functools.cached_property
    def thread_limit(self) -> ThreadLimit:
        """For inputs of any shapes. Slow on first use."""
        return self.get_thread_limit({})

    def get_thread_limit(self, input_shapes: Mapping[str, Shape]) -> ThreadLimit:
        """For the runs in which those inputs have those shapes. Slow."""
        if self.tolerance or self._max_thread_count == 1:
            return ThreadLimit(self._max_thread_count)
        cache = self._cache.with_parameters(self._max_thread_count, repr(input_shapes))
        find_limit = functools.partial(self._find_thread_limit, input_shapes)
        return ThreadLimit(**cache.get_result("thread limit", lambda: asdict(find_limit())))

    def get_proof(self, proto: onnx.ModelProto | None) -> CachedProof | Refusal:
        """That the rows of ``proto`` are independent, and exact if that is required. Slow."""
        is_exact, thread_count = self.batch_tolerance == 0, self._request.options["threads"]

        def prove_rows() -> RowProof | Refusal:
            if proto is None:
                return ORT_FORMAT_REFUSAL
            if (proof := RowProof(proto)).refusal or not is_exact:
                return proof.refusal or proof
            return self._prove_exact_batching(proof.input_axes)

        return self._cache.with_parameters(is_exact, thread_count).get_proof(prove_rows)

    def _find_thread_limit(self, input_shapes: Mapping[str, Shape]) -> ThreadLimit:
        if isinstance(model := self._get_optimized_model(), Refusal):
            return ThreadLimit(1, model.reason)
        config = self._request.options["config"]
        return find_thread_limit(model, self._max_thread_count, config, input_shapes)

    def _prove_exact_batching(self, input_axes: Mapping[str, int | None]) -> RowProof | Refusal:
        """For a graph whose rows are independent along ``input_axes``. Slow."""
        if not self._is_cpu:
            return Refusal("the device's kernels are not batch-invariant, and tolerance is 0")
        if isinstance(model := self._get_optimized_model(), Refusal):
            return model
        options = self._request.options
        if options["threads"] and self.thread_limit.reason:
            return Refusal(f"with threads={options['threads']}, {self.thread_limit.reason}")
        proof = prove_batch_invariance(model, input_axes, options["config"])
        return proof.refusal or proof

    def _get_optimized_model(self) -> onnx.ModelProto | Refusal:
        if self._request.model.is_ort_format:
            return ORT_FORMAT_REFUSAL
        model = self._compiled.optimized_proto
        return model or Refusal("the optimized graph could not be saved for analysis")
