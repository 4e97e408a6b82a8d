"""Whether jobs of some shape may share a run, and along which axes. Any thread may call it."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from engine.analysis.rows import OutputAxes, Refusal
from engine.execution.analysis_cache import CachedProof
from engine.options import Batching
from engine.tensors.inputs import cache_put
from engine.tensors.spec import Shape, Specs, TensorSpec
from engine.threads import Task

ORT_FORMAT_REFUSAL = Refusal("the model is in the .ort format, which cannot be analysed")

_MAX_PENDING_PROOFS = 4
_GENERAL_CHECK_COUNT = 16
_SHAPE_CHECK_COUNT = 2
_ASSUMED_CHECK_COUNT = 32


@dataclass(slots=True)
class Batchability:
    output_axes: OutputAxes | None = None
    """``None`` while the proof is in progress, and if it failed."""
    unchecked_count: int = 0
    """Jobs still to be compared with their solo runs."""
    is_assumed: bool = False
    """Whether it rests on ``assume_independent``."""
    is_probed: bool = False
    """Whether constant inputs have been compared too."""
    has_checked_slices: bool = False


class BatchabilityTable:
    def __init__(
        self,
        get_proof: Callable[[], CachedProof | Refusal],
        inputs: Specs,
        outputs: Specs,
        settings: Batching | None,
        run_in_background: Callable[[Task], None],
        is_exact: bool,
    ) -> None:
        """With ``is_exact``, nothing is assumed."""
        self.refusal: str | None = None
        """Why nothing is batched."""
        self.shape_refusal: str | None = None
        """Why some shapes are not."""
        self.is_assumed = False
        self.input_axes: Mapping[str, int | None] = {}
        self.general: Batchability | None = None
        """For all shapes, if one result covers them."""
        self.decisive_inputs: frozenset[str] = frozenset()
        """The inputs whose values, besides the shapes, a result depends on."""
        self.by_shape: dict[Hashable, Batchability] = {}
        self._run_in_background = run_in_background
        self._pending_keys: set[Hashable] = set()
        self._assumed_axes: OutputAxes | None = None
        if settings is None:
            self.refusal = "batching is turned off"
            return
        may_assume = settings.assume_independent and not is_exact
        if may_assume:
            self._assumed_axes = {spec.name: _find_first_free_axis(spec) or 0 for spec in outputs}
        if not isinstance(proof := get_proof(), Refusal):
            self.input_axes, self.decisive_inputs = proof.input_axes, proof.decisive
            self._proof = proof
            if proof.general is not None:
                self.general = Batchability(proof.general, _GENERAL_CHECK_COUNT)
        elif may_assume:
            self._assume_independence(inputs)
        else:
            self.refusal = proof.reason

    def find_batchability(self, feed: Mapping[str, Any]) -> Batchability | None:
        """For jobs like ``feed``. Starts a proof if there is none; ``None`` if too many are due."""
        if self.general is not None:
            return self.general
        shapes = {name: value.shape for name, value in feed.items()}
        key = (
            *(remove_axis(shape, self.input_axes[name]) for name, shape in shapes.items()),
            *(feed[name].tobytes() for name in self.decisive_inputs),
        )
        batchability = self.by_shape.get(key)
        if batchability is None and len(self._pending_keys) < _MAX_PENDING_PROOFS:
            batchability = Batchability(unchecked_count=_SHAPE_CHECK_COUNT)
            values = {name: feed[name].copy() for name in self.decisive_inputs}
            self._pending_keys.add(key)
            self._run_in_background(
                functools.partial(self._prove_shapes, key, batchability, shapes, values)
            )
            cache_put(self.by_shape, key, batchability)
        return batchability

    def _prove_shapes(
        self,
        key: Hashable,
        batchability: Batchability,
        shapes: Mapping[str, Shape],
        values: dict[str, Any],
    ) -> None:
        result = self._proof.prove(shapes, values)
        if not isinstance(result, Refusal):
            batchability.output_axes = result
        elif self._assumed_axes is None:
            self.shape_refusal = result.reason
        else:
            self.is_assumed = batchability.is_assumed = True
            batchability.unchecked_count = _ASSUMED_CHECK_COUNT
            batchability.output_axes = self._assumed_axes  # last: workers batch from here on
        self._pending_keys.discard(key)

    def _assume_independence(self, inputs: Specs) -> None:
        self.input_axes = {spec.name: _find_first_free_axis(spec) for spec in inputs}
        if any(spec.containers for spec in inputs):
            self.refusal = "an input is not a tensor"
        elif all(axis is None for axis in self.input_axes.values()):
            self.refusal = "no input has a dynamic axis to batch along"
        self.is_assumed = True
        self.general = Batchability(self._assumed_axes, _ASSUMED_CHECK_COUNT, is_assumed=True)


def remove_axis(shape: Shape, axis: int | None) -> Shape:
    return shape if axis is None else shape[:axis] + shape[axis + 1 :]


def _find_first_free_axis(spec: TensorSpec) -> int | None:
    return 0 if spec.shape is None else next(iter(spec.free_axes), None)
