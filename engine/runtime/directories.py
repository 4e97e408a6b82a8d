"""Directories that hold the files onnxruntime opens by name. Any thread may call.

A process holds a shared ``flock`` on each directory that it uses. The kernel releases it when the
process dies, so a directory that can be locked exclusively has no user and may be removed.
"""

import contextlib
import functools
import os
import secrets
import shutil
import sys
import tempfile
import weakref
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_TEMPORARY_PREFIX = "onnx-engine-model"
SUFFIX_PATTERN = "-" + "[0-9a-f]" * 16
"""The glob pattern of what ``create_directory`` appends to a prefix."""


class LockedDirectory:
    """Protects ``path`` from ``remove_unused_directory`` until this object is freed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if sys.platform != "win32":
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            weakref.finalize(self, os.close, descriptor).atexit = False
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        path.stat()  # raises if the directory was removed before the lock was acquired


def create_directory(parent: Path, prefix: str, mode: int = 0o777) -> LockedDirectory:
    """The name is never reused, so a path below it cannot come to name other data."""
    while True:
        path = parent / f"{prefix}-{secrets.token_hex(8)}"
        path.mkdir(mode)
        with contextlib.suppress(FileNotFoundError):  # another process removed it as unused
            return LockedDirectory(path)


def create_temporary_directory(parent: Path | None = None) -> LockedDirectory:
    """A private directory that is removed when the result is freed, or at exit."""
    parent = parent or Path(tempfile.gettempdir())
    _remove_orphaned_directories(parent)
    directory = create_directory(parent, _TEMPORARY_PREFIX, 0o700)
    weakref.finalize(directory, _remove_own_directory, directory.path, os.getpid())
    return directory


def remove_unused_directory(path: Path) -> bool:
    """Remove ``path`` unless a live process has locked it. Windows has no such lock."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
            return True
    return False


@functools.cache
def _remove_orphaned_directories(parent: Path) -> None:
    """Once per process, remove the temporary directories of killed processes."""
    for path in parent.glob(_TEMPORARY_PREFIX + SUFFIX_PATTERN):
        remove_unused_directory(path)


def _remove_own_directory(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child inherits the finalizer
        shutil.rmtree(path, ignore_errors=True)
