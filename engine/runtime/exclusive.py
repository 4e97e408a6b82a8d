"""Serializes calls into providers that are not known to be thread-safe. Any thread may call.

Such a provider may share state among all its sessions: WebGPU crashes on two concurrent runs.
"""

import os

from engine.interrupts import create_lock

_THREAD_SAFE_PROVIDERS = frozenset({
    "CPUExecutionProvider", "CUDAExecutionProvider",
    "OpenVINOExecutionProvider", "TensorrtExecutionProvider",
})  # fmt: skip


class ProviderLock:
    """A process-wide lock for every call into one provider."""

    def __init__(self) -> None:
        self._lock = create_lock()
        self._garbage: list[object] = []

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            self._garbage.clear()
        finally:
            self._lock.release()

    def free_object(self, holder: list[object]) -> None:
        """Drop the item of ``holder`` under the lock: now, or at its next release. Never blocks."""
        self._garbage.append(holder.pop())
        if self._lock.acquire(blocking=False):
            self.__exit__()


_locks: dict[str, ProviderLock] = {}


def get_provider_lock(provider: str) -> ProviderLock | None:
    if provider in _THREAD_SAFE_PROVIDERS:
        return None
    return _locks.setdefault(provider, ProviderLock())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)
