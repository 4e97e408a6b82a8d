"""The jobs that one thread executes together, and what it takes to execute them."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any, Protocol

from engine.batching.policy import BatchPlan, QueueState
from engine.delivery.callbacks import PendingCallback
from engine.scheduling.job import Job
from engine.scheduling.metrics import GraphMetrics
from engine.tensors.inputs import CapturedInputs, InputSignature


class BatchRunner(Protocol):
    """Runs the jobs whose signatures refer to it."""

    def plan_batch(
        self, signature: InputSignature, inputs: CapturedInputs, state: QueueState
    ) -> BatchPlan:
        """For the queue that this job heads. Called under the lock, and may be discarded."""

    def execute_batch(self, batch: Batch) -> list[Any]:
        """Outcomes for the first of the batch's jobs. The rest return to their queue."""


class CancelToken(Protocol):
    terminate: bool
    """Set from another thread once every job of the batch has settled."""


@dataclass(slots=True)
class JobResult:
    """A result, with what else must happen if and only if the job keeps it."""

    value: Any
    updates: Any = None
    """For the job's lock request to commit."""
    callbacks: Sequence[PendingCallback] = ()
    nbytes: int = 0
    """What the callbacks hold, to count against the limit until they have run."""


type EventSource = tuple[Job[Any], Context | None, Any]
"""A job, its context and its lock request. The last two are ``None`` once it has settled."""
type CreateEvents = Callable[[list[bool]], Sequence[tuple[PendingCallback, int]]]
"""From whether each job succeeded, to the callbacks to post with the bytes that each holds."""


class Batch:
    __slots__ = (
        "batch_sizes",
        "cancel_token",
        "charged_seconds",
        "create_events",
        "inputs",
        "jobs",
        "live_count",
        "metrics",
        "plan",
        "queue_key",
        "run_in_parallel",
        "signatures",
        "slot_count",
        "start_time",
    )

    charged_seconds: float
    slot_count: int
    queue_key: Hashable
    cancel_token: CancelToken
    run_in_parallel: Callable[[Callable[[], object], int], None]
    """Runs a function on the calling thread and on up to that many idle workers."""

    def __init__(self, metrics: GraphMetrics, plan: BatchPlan, start_time: float) -> None:
        self.metrics = metrics
        self.plan = plan
        self.start_time = start_time
        self.jobs: list[Job[Any]] = []
        # The jobs' own references are dropped the moment that they are cancelled.
        self.signatures: list[InputSignature] = []
        self.inputs: list[CapturedInputs] = []
        self.live_count = 0
        self.batch_sizes: Sequence[int] = ()
        """Set by the runner: the job count of each run that gave several jobs their results."""
        self.create_events: CreateEvents | None = None
        """Set by the runner, and called under the lock as the jobs settle."""

    def get_event_source(self, index: int) -> EventSource:
        job = self.jobs[index]
        return job, job._context, job._request

    def get_priority(self) -> int:
        return int(self.jobs[0]._priority)

    def remove_job(self, job: Job[Any]) -> None:
        """``job`` was settled from outside. With the last one, the run is terminated."""
        job._location = None
        self.metrics.running_count -= 1
        self.live_count -= 1
        if not self.live_count:
            self.cancel_token.terminate = True
