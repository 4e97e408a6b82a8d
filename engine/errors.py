"""Every error the engine raises. Each also derives from the matching builtin, if there is one."""


class EngineError(Exception):
    """The base of all engine errors."""


class InvalidArgumentError(EngineError, ValueError):
    """An input, option or name that the caller gave is wrong."""


class InvalidModelError(EngineError, ValueError):
    """A model cannot be read, or onnxruntime refuses it."""


class NotFoundError(EngineError, KeyError):
    """No graph, tensor, variable or op has that name."""

    # KeyError would print the message in quotes.
    __str__ = Exception.__str__


class UnknownTensorError(NotFoundError, InvalidArgumentError):
    """An argument names a tensor or variable that the graph does not have."""


class ModelNotFoundError(NotFoundError, InvalidModelError, FileNotFoundError):
    """A model's file does not exist."""


class QueueFullError(EngineError):
    """The session holds as many jobs or bytes as it may. The job was not accepted."""

    nbytes: float = float("inf")
    """The room that the job needed."""


class DeadlineExceededError(EngineError, TimeoutError):
    """A job's ``timeout`` passed before it finished."""


class JobCancelledError(EngineError):
    """The job was cancelled, and committed nothing."""


class ExecutionError(EngineError, RuntimeError):
    """The job was accepted, but running it failed."""


class VariableLimitError(ExecutionError, MemoryError):
    """The job would have passed ``max_variable_bytes``, so it changed nothing."""


class SessionClosedError(EngineError, RuntimeError):
    """The session or stream is closed, or belongs to the parent of a forked process."""


class DeadlockError(EngineError, RuntimeError):
    """A blocking call would have waited for the thread that made it."""


class CheckpointError(EngineError):
    """A checkpoint cannot be written, read or applied."""


class NewerCheckpointError(CheckpointError):
    """The checkpoint was written in a format that this release does not know."""


class DeviceError(EngineError, RuntimeError):
    """A device is unknown, or does not work on this machine."""
