"""An asynchronous job-queue execution engine for ONNX graphs. Start with :class:`Session`."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from engine.errors import (
    CheckpointError,
    DeadlineExceededError,
    DeadlockError,
    DeviceError,
    EngineError,
    ExecutionError,
    InvalidArgumentError,
    InvalidModelError,
    JobCancelledError,
    NotFoundError,
    QueueFullError,
    SessionClosedError,
    VariableLimitError,
)
from engine.options import Batching, CheckpointOp, Options, Variable, set_default_options

# onnxruntime reads this once, when it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from engine.api.checkpointing import Restored
    from engine.api.decoders import infer_cache_variables
    from engine.api.inference_session import InferenceSession, patch_onnxruntime
    from engine.api.periodic import PeriodicCheckpoints
    from engine.api.session import Session, Stats
    from engine.api.stream import Stream
    from engine.api.support import Support, check_model_support, devices
    from engine.events.dumps import Dump, NonFinite
    from engine.events.registry import Registration, Tensors
    from engine.events.tensorboard import TensorBoardWriter
    from engine.execution.backend import BatchingInfo
    from engine.graphs.info import GraphInfo
    from engine.graphs.status import GraphStatus, Health
    from engine.runtime.devices import register_device
    from engine.scheduling.job import Job
    from engine.state.checkpoint_file import Checkpoint, import_tensors, read_checkpoint
    from engine.tensors.spec import TensorSpec

__all__ = [
    "Batching",
    "BatchingInfo",
    "Checkpoint",
    "CheckpointError",
    "CheckpointOp",
    "DeadlineExceededError",
    "DeadlockError",
    "DeviceError",
    "Dump",
    "EngineError",
    "ExecutionError",
    "GraphInfo",
    "GraphStatus",
    "Health",
    "InferenceSession",
    "InvalidArgumentError",
    "InvalidModelError",
    "Job",
    "JobCancelledError",
    "NonFinite",
    "NotFoundError",
    "Options",
    "PeriodicCheckpoints",
    "QueueFullError",
    "Registration",
    "Restored",
    "Session",
    "SessionClosedError",
    "Stats",
    "Stream",
    "Support",
    "TensorBoardWriter",
    "TensorSpec",
    "Tensors",
    "Variable",
    "VariableLimitError",
    "check_model_support",
    "devices",
    "import_tensors",
    "infer_cache_variables",
    "patch_onnxruntime",
    "read_checkpoint",
    "register_device",
    "set_default_options",
]

# These need numpy, onnx or onnxruntime, so they are imported on first use, by the thread that
# uses them. ``Session`` brings in all that the engine's own threads will need.
_LAZY_NAMES = {
    "api.checkpointing": ("Restored",),
    "api.decoders": ("infer_cache_variables",),
    "api.inference_session": ("InferenceSession", "patch_onnxruntime"),
    "api.periodic": ("PeriodicCheckpoints",),
    "api.session": ("Session", "Stats"),
    "api.stream": ("Stream",),
    "api.support": ("Support", "check_model_support", "devices"),
    "execution.backend": ("BatchingInfo",),
    "events.dumps": ("Dump", "NonFinite"),
    "events.registry": ("Registration", "Tensors"),
    "events.tensorboard": ("TensorBoardWriter",),
    "graphs.info": ("GraphInfo",),
    "graphs.status": ("GraphStatus", "Health"),
    "scheduling.job": ("Job",),
    "runtime.devices": ("register_device",),
    "state.checkpoint_file": ("Checkpoint", "import_tensors", "read_checkpoint"),
    "tensors.spec": ("TensorSpec",),
}


def __getattr__(name: str) -> Any:
    if name in ("opentelemetry", "prometheus", "ray"):
        return importlib.import_module(f"engine.{name}")
    for module, names in _LAZY_NAMES.items():
        if name in names:
            globals()[name] = value = getattr(importlib.import_module(f"engine.{module}"), name)
            return value
    raise AttributeError(f"module 'engine' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
