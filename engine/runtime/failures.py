"""Reads onnxruntime's errors, which share no base class and carry their cause only as text."""

import re

_ALLOCATION_FAILURE = re.compile(
    r"Failed to allocate memory|Available memory of \d+ is smaller|std::bad_alloc|bad allocation"
    r"|failure 2: out of memory|_STATUS_ALLOC_FAILED"
)


def format_error(error: BaseException) -> str:
    """onnxruntime's message without its status code."""
    text = str(error).strip()
    if text.startswith("[ONNXRuntimeError]"):
        text = text.split(" : ", 3)[-1]
    return text.replace("Non-zero status code returned while", "while") or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    message = str(error).rpartition("Status Message:")[2]  # the node's name precedes it
    return isinstance(error, MemoryError) or _ALLOCATION_FAILURE.search(message) is not None
