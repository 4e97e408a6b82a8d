"""Keeps the results of slow analyses with a model's cache entry. Any thread may call.

The entry's key covers the model, its build options, onnxruntime and the CPU. A result's key adds
the code that computed it, and the caller's parameters.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx

from engine.analysis.rows import OutputAxes, Refusal, RowProof
from engine.model import CompiledModel
from engine.model.cache import compute_key
from engine.tensors.spec import Shape

_ANALYSIS_PACKAGES = "analysis", "execution", "model", "runtime"


class AnalysisCache:
    def __init__(self, compiled: CompiledModel, *parameters: Any) -> None:
        self._compiled = compiled
        self._parameters = parameters

    def with_parameters(self, *parameters: Any) -> AnalysisCache:
        return AnalysisCache(self._compiled, *self._parameters, *parameters)

    def get_result[T](self, name: str, compute: Callable[[], T]) -> T:
        """``compute`` returns a JSON value."""
        if self._compiled.cache_entry is None:
            return compute()
        key = compute_key(name, self._parameters, _hash_analysis_code(), onnx.__version__)
        if (record := self._compiled.read_metadata(key)) is None:
            record = [compute()]
            if MemoryError.__name__ not in str(record):  # that refusal need not recur
                self._compiled.write_metadata(key, record)
        result: T = record[0]
        return result

    def get_proof(self, prove: Callable[[], RowProof | Refusal]) -> CachedProof | Refusal:
        prove = functools.cache(prove)

        def summarize_proof() -> Any:
            if isinstance(proof := prove(), Refusal):
                return proof.reason
            decisive = sorted(proof.decisive)
            return [proof.input_axes, decisive, proof.general, proof.nonempty_output_axes]

        summary = self.get_result("row proof", summarize_proof)
        return Refusal(summary) if isinstance(summary, str) else CachedProof(prove, *summary)


class CachedProof:
    """A ``RowProof``'s results. The proof is repeated only for shapes that they do not cover."""

    def __init__(
        self,
        get_proof: Callable[[], RowProof | Refusal],
        input_axes: Mapping[str, int | None],
        decisive: list[str],
        general: OutputAxes | None,
        nonempty_output_axes: OutputAxes | None,
    ) -> None:
        self._get_proof = get_proof
        self.input_axes = input_axes
        self.decisive = frozenset(decisive)
        self.general = general
        self._nonempty_output_axes = nonempty_output_axes

    def prove(self, shapes: Mapping[str, Shape], values: Mapping[str, Any]) -> OutputAxes | Refusal:
        if self._nonempty_output_axes is not None and all(map(all, shapes.values())):
            return self._nonempty_output_axes
        proof = self._get_proof()
        return proof if isinstance(proof, Refusal) else proof.prove(shapes, values)


@functools.cache
def _hash_analysis_code() -> str:
    digest, root = hashlib.sha256(), Path(__file__).parents[1]
    for package in _ANALYSIS_PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
