"""What the graphs package needs of a loaded model, whether it runs here or on a cluster."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from engine.batching.policy import BatchPlan, QueueState
from engine.model import Model, ModelCache
from engine.options import Batching, Options
from engine.runtime.device_memory import DeviceMemory
from engine.scheduling.batch import Batch
from engine.tensors.inputs import CapturedInputs, InputSignature
from engine.tensors.spec import Specs


@dataclass(frozen=True)
class BatchingInfo:
    """Whether a graph's jobs are batched."""

    mode: Literal["full", "selective", "none"]
    """``selective`` batches some nodes, for jobs of any shapes, and runs the rest per job."""
    reason: str
    """Why, or why not. A refusal names the node or input that prevents batching."""
    axes: Mapping[str, int | None]
    """Each input's row axis. Only jobs that agree on the inputs without one are batched."""
    padding: bool = False
    batched_fraction: float = 0
    """The estimated share of a job's arithmetic that is batched."""
    unbatched_nodes: tuple[str, ...] = ()
    """In selective mode, the nodes that run per job, the most expensive first."""

    @property
    def enabled(self) -> bool:
        return self.mode != "none"


@dataclass(frozen=True)
class CompileRequest:
    graph: str
    model: Model
    options: Options
    batching: Batching | None
    is_full_graph: bool
    """A subgraph may lack padded inputs, or have no node for the device."""
    variables: Collection[str]
    """The inputs that variables feed. Those arrays are never written to."""

    @property
    def keeps_seeds(self) -> bool:
        """Whether the one session draws from the nodes' seeds, or from ``onnxruntime.set_seed``.

        Any further session would repeat those draws, so it gets seeds of its own.
        """
        has_one_session = self.model.has_seeded_nodes or bool(self.options["threads"])
        return self.is_full_graph and self.model.has_random_nodes and has_one_session

    cache: ModelCache | None = None
    idle_timeout: float = math.inf
    """For a backend whose own processes unload models."""


@dataclass(frozen=True)
class OutputSelection:
    """The outputs that one execution plan fetches."""

    graph: str
    names: Sequence[str]
    state_outputs: Mapping[str, str]
    """Those that only update a variable, and that no user sees: to that variable."""
    updated_variables: Collection[str]


class Executor(Protocol):
    """A loaded model. Any thread may use it."""

    inputs: Specs
    overridable: Specs
    outputs: Specs
    metadata: Mapping[str, Any]
    nbytes: int
    max_running_batches: float
    memory: DeviceMemory | None
    """That of its device, if this process can keep tensors there."""
    is_evictable: bool
    """Whether ``unload`` frees the model, and ``load`` restores exactly the same one."""

    def unload(self) -> None:
        """Free the native sessions, if it is evictable. A batch that still arrives loads them."""

    def load(self) -> None:
        """Undo ``unload``. Slow."""

    def get_batching_info(self) -> BatchingInfo: ...

    def classify_signature(self, signature: InputSignature) -> Hashable:
        """Fill in a new signature, and return what jobs must share to wait in one batch queue."""

    def plan_batch(
        self, signature: InputSignature, inputs: CapturedInputs, state: QueueState
    ) -> BatchPlan:
        """For the queue that this job heads. Called under the scheduler's lock."""

    def execute_batch(self, batch: Batch, selection: OutputSelection) -> list[Any]:
        """For the first of the jobs: the outputs by name, an error, or ``None`` if it settled."""

    def warm_up(self, feed: dict[str, Any]) -> None:
        """Run ``feed`` wherever a job may run. Raises if that fails."""


class Backend(Protocol):
    def check_options(self, options: Options) -> None:
        """Refuse options that cannot work."""

    def create_executor(self, request: CompileRequest) -> Executor:
        """Slow: call it on a background thread."""

    def close(self) -> None: ...
