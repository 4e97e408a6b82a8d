"""Atomic file replacement and appends. Any thread may call this."""

import os
import secrets
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# Independent of the target's name, which may already have the maximum length.
_TEMPORARY_NAME = ".onnx-engine-{}.tmp"
_STALE_SECONDS = 24 * 3600


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that replaces ``path`` on exit, or is deleted if the block raises.

    With ``durable``, the file and its directory are synced. An existing file's permissions are
    kept, and a symlink is followed. A pipe or a device cannot be replaced, so it is written in
    place.
    """
    try:
        old_mode = os.stat(path).st_mode
    except FileNotFoundError:
        old_mode = None
    if old_mode is not None and not stat.S_ISREG(old_mode):
        with open(path, "wb") as file:
            yield file
        return

    target_path = Path(os.path.realpath(path))
    temporary_path = target_path.with_name(_TEMPORARY_NAME.format(secrets.token_hex(8)))
    mode = 0o666 if old_mode is None else stat.S_IMODE(old_mode)
    try:
        with _create_temporary_file(temporary_path, mode) as file:
            yield file
            file.flush()
            if old_mode is not None and sys.platform != "win32":
                os.fchmod(file.fileno(), mode)  # Creation applied the umask.
            if durable:
                os.fsync(file.fileno())
        os.replace(temporary_path, target_path)
    except BaseException as error:
        with suppress(OSError):
            temporary_path.unlink()
        if isinstance(error, OSError) and error.filename == str(temporary_path):
            error.filename = os.fspath(path)
        raise
    if durable and sys.platform != "win32":
        directory = os.open(target_path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def append_record(path: str | os.PathLike[str], record: bytes) -> None:
    """Append ``record`` to a file that may have other writers, or raise and append nothing."""
    with open(path, "ab", buffering=0) as file:
        # A single write in append mode does not interleave with those of other writers.
        written_bytes = file.write(record)
        while written_bytes < len(record):
            try:
                written_bytes += file.write(
                    record[written_bytes:]
                )  # Raises the reason for the short write.
            except OSError:
                if file.tell() == os.fstat(file.fileno()).st_size:  # No later append exists.
                    file.truncate(file.tell() - written_bytes)
                raise


@contextmanager
def _create_temporary_file(path: Path, mode: int) -> Iterator[BinaryIO]:
    """Yield a new file that is linked at ``path`` by the end of the block."""
    descriptor = _open_unnamed_file(path.parent, mode)
    if descriptor is None:
        _remove_stale_files(path.parent)
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
    else:
        with open(descriptor, "wb") as file:
            yield file
            # An absolute path ignores `src_dir_fd`, but passing one selects linkat(2), which
            # follows the symlink.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def _open_unnamed_file(directory: Path, mode: int) -> int | None:
    """Open an ``O_TMPFILE``, which the kernel frees on exit. Return None if unsupported."""
    if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


def _remove_stale_files(directory: Path) -> None:
    """Remove temporary files older than ``_STALE_SECONDS``, left by killed processes."""
    for path in directory.glob(_TEMPORARY_NAME.format("[0-9a-f]" * 16)):
        with suppress(OSError):
            if time.time() - path.lstat().st_mtime > _STALE_SECONDS:
                path.unlink()
