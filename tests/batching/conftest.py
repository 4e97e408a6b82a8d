from dataclasses import replace

import pytest

from engine.batching.policy import MAX_BATCH_BYTES, BatchPolicy, QueueState
from engine.execution import batching_setup, executor
from engine.execution.batchability import BatchabilityTable


class GreedyPolicy(BatchPolicy):
    """Batches every queued job that may be batched, whatever the measured costs."""

    def plan_batch(self, job, state):
        if not job.row_count:
            return super().plan_batch(job, state)
        plan = super().plan_batch(replace(job, may_slice=False), QueueState(state.now))
        limits = {"max_job_count": state.queued_count, "max_size": MAX_BATCH_BYTES}
        return replace(plan, mode="batched", solo_reason="fallback", **limits)


@pytest.fixture
def greedy_policy(monkeypatch):
    monkeypatch.setattr(executor, "BatchPolicy", GreedyPolicy)


@pytest.fixture
def inline_proofs(monkeypatch):
    """A shape's proof runs in the thread that requests it, so its first jobs are batched."""

    def create_table(model, inputs, outputs, settings, _, prove_exact):
        return BatchabilityTable(model, inputs, outputs, settings, lambda task: task(), prove_exact)

    monkeypatch.setattr(batching_setup, "BatchabilityTable", create_table)
