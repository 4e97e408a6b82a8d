"""Gives the C heap's free pages back to the system. Any thread may call."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_heap() -> None:
    """glibc keeps freed blocks of up to 32 MB for reuse, and most weights are smaller than that."""
    if _trim is not None:
        _trim(ctypes.c_size_t(0))
