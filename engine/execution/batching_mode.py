"""Full and selective batching behind one interface: which queue a job joins, and how a batch runs.

Any thread may call. With selective batching, jobs of all shapes share one queue.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from engine.batching.policy import MAX_BATCH_BYTES, JobProfile, QueueState
from engine.execution.backend import BatchingInfo
from engine.execution.batcher import MIN_SLICED_ROWS, Batcher, RowInfo
from engine.execution.run_context import Outcome, RunContext
from engine.execution.selective import SelectiveBatcher
from engine.tensors.inputs import CapturedInputs, InputSignature

_EAGER_PROOF_COUNT = 4
"""The first shapes are proven before any jobs wait for that."""
_SELECTIVE_QUEUE = "selective"


class BatchingMode:
    def __init__(self, full: Batcher, selective: SelectiveBatcher | None, max_rows: float) -> None:
        self.full = full
        self._selective = selective
        self._max_rows = max_rows

    def get_info(self, is_batching_faster: bool) -> BatchingInfo:
        info, selective = self.full.get_info(), self._selective
        if selective is not None and selective.refusal is None:
            plan = selective.plan
            reason = f"jobs of any shapes share {plan.batched_fraction:.0%} of their work"
            reason += "" if info.enabled else f"; the rest runs per job, as {info.reason}"
            info = BatchingInfo(
                "selective", reason, info.axes, False, plan.batched_fraction, plan.unbatched_nodes
            )
        elif selective is not None:
            info = replace(info, reason=f"{selective.refusal}; {info.reason}")
        if info.enabled and not is_batching_faster:
            return replace(info, reason=f"{info.reason}; batching measures no faster at present")
        return info

    def compile_variants(self) -> None:
        """Slow. Without this call they are compiled as batches need them."""
        if self._selective is not None:
            self._selective.compile_variants()

    def classify_signature(self, signature: InputSignature) -> Hashable:
        key = self.full.classify_signature(signature)
        info: RowInfo = signature.execution_info
        if self._selective is None or not (token_count := self._selective.count_tokens(signature)):
            return key
        # Tokens predict the cost better than bytes, of which a decoder's cache has most.
        signature.size, signature.shared_indices = token_count, ()
        info.solo_profile = JobProfile(token_count)
        row_count = info.row_count if self.full.table.refusal is None else 1
        if not 0 < row_count < self._max_rows:
            info.batch_profile = info.solo_profile
            return None
        info.batch_profile = replace(info.batch_profile, size=token_count, row_count=row_count)
        info.is_selective = True
        return _SELECTIVE_QUEUE

    def get_profile(
        self, signature: InputSignature, inputs: CapturedInputs, state: QueueState
    ) -> JobProfile:
        info: RowInfo = signature.execution_info
        if info.is_selective:
            return info.batch_profile
        if row_count := info.row_count:
            full = self.full
            if state.queued_count > 1 or state.expected_count > 1 or row_count >= MIN_SLICED_ROWS:
                if full.find_batchability(signature, inputs):
                    return info.batch_profile
            elif not full.table.general and len(full.table.by_shape) < _EAGER_PROOF_COUNT:
                full.find_batchability(signature, inputs)
        return info.solo_profile

    def count_fitting_jobs(self, signatures: Sequence[InputSignature]) -> int:
        """How many of the first jobs are within ``max_batch_size``. At least one."""
        free_rows = self._max_rows
        for count, signature in enumerate(signatures if free_rows < math.inf else ()):
            if (free_rows := free_rows - signature.execution_info.batch_profile.row_count) < 0:
                return max(count, 1)
        return len(signatures)

    def run_batch(
        self,
        context: RunContext,
        signatures: Sequence[InputSignature],
        inputs: Sequence[CapturedInputs],
    ) -> list[Outcome]:
        first, count, selective = signatures[0], len(signatures), self._selective
        info: RowInfo = first.execution_info
        if selective is not None and info.is_selective:
            # Collating would copy every stream's cache in and out again.
            suits_full_batch = (
                not selective.variables
                and signatures.count(first) == count
                and count * first.nbytes <= MAX_BATCH_BYTES
                and info.row_count
                and not info.shared_indices
                and self.full.find_batchability(first, inputs[0])
            )
            if not suits_full_batch:
                return selective.run_batch(context, list(zip(signatures, inputs, strict=True)))
        outcomes = self.full.run_batch(context, signatures, inputs)
        context.is_representative = context.batch_sizes == (count,)
        return outcomes
