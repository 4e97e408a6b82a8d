"""A directory of immutable entries that processes share. Any thread may call.

An entry is a directory named by its key and a random suffix. Writing its manifest commits it. A
process that uses an entry holds a shared lock on it, which exempts it from eviction.
"""

import contextlib
import hashlib
import json
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from engine.atomic import atomic_write
from engine.errors import InvalidArgumentError
from engine.model.protobuf import CHUNK_BYTES
from engine.options import StrPath
from engine.runtime.directories import (
    SUFFIX_PATTERN,
    LockedDirectory,
    create_directory,
    remove_unused_directory,
)

DEFAULT_MAX_BYTES = 16 * 2**30
_FORMAT_VERSION = 1
_MANIFEST_FILE = "manifest"
_ENTRY_PATTERN = "[0-9a-f]" * 64 + SUFFIX_PATTERN
_LOCK_PREFIX_LENGTH = 3
"""Lock files are never deleted, so keys share a bounded number of them."""
_BACKDATE_SECONDS = 10


class ModelCache:
    def __init__(self, directory: StrPath, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.directory = Path(directory).absolute()
        self.max_bytes = max_bytes
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot use cache_directory: {error}") from None

    def find_entry(self, key: str) -> LockedDirectory | None:
        paths = self.directory.glob(key + SUFFIX_PATTERN)
        return next(filter(None, (self.open_entry(path.name) for path in paths)), None)

    def open_entry(self, name: str) -> LockedDirectory | None:
        """``None`` if the entry is missing, uncommitted or damaged."""
        try:
            entry = LockedDirectory(self.directory / name)
            if (manifest := read_record(entry.path / _MANIFEST_FILE)) is None:
                return None
            if not all(_verify_file(entry.path / file, *manifest[file]) for file in manifest):
                self.invalidate_entry(entry)
                return None
        except OSError:
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves its entries
            os.utime(entry.path)
        return entry

    def invalidate_entry(self, entry: LockedDirectory) -> None:
        """Its files remain until no process uses them."""
        with contextlib.suppress(OSError):
            (entry.path / _MANIFEST_FILE).unlink()

    def lock_key(self, key: str) -> filelock.BaseFileLock:
        """The inter-process lock to hold while creating the entry for ``key``."""
        return filelock.FileLock(self.directory / "locks" / key[:_LOCK_PREFIX_LENGTH])

    @contextlib.contextmanager
    def create_entry(self, key: str) -> Iterator[LockedDirectory]:
        """An empty directory. The files in it are committed unless the block raises."""
        entry = create_directory(self.directory, key)
        try:
            yield entry
            manifest = {path.name: _seal_file(path) for path in entry.path.iterdir()}
            write_record(entry.path / _MANIFEST_FILE, manifest)
        except BaseException:
            for path in entry.path.glob("*"):
                path.unlink()
            raise
        finally:
            self._evict_entries()

    def _evict_entries(self) -> None:
        """Remove invalid entries, then the least recently used ones in excess of ``max_bytes``."""
        entries = []
        for path in self.directory.glob(_ENTRY_PATTERN):
            with contextlib.suppress(OSError):  # another process is removing it
                is_valid = read_record(path / _MANIFEST_FILE) is not None
                with os.scandir(path) as files:
                    size = sum(file.stat().st_size for file in files)
                entries.append((is_valid, path.stat().st_mtime_ns, size, path))
        total_bytes = sum(size for _, _, size, _ in entries)
        for is_valid, _, size, path in sorted(entries):
            if (not is_valid or total_bytes > self.max_bytes) and remove_unused_directory(path):
                total_bytes -= size


def compute_key(*parts: Any) -> str:
    """``parts`` are JSON values."""
    return hashlib.sha256(json.dumps([_FORMAT_VERSION, parts], sort_keys=True).encode()).hexdigest()


def write_record(path: Path, value: Any) -> None:
    """Write a JSON value with a checksum, atomically."""
    text = json.dumps(value).encode()
    with atomic_write(path, durable=False) as file:
        file.write(b"%08x\n%s" % (zlib.crc32(text), text))


def read_record(path: Path) -> Any:
    """``None`` if the record is missing or damaged."""
    try:
        checksum, _, text = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(text) if checksum == b"%08x" % zlib.crc32(text) else None


def _seal_file(path: Path) -> tuple[int, int, int]:
    """Flush ``path`` to disk, and return its size, mtime and checksum."""
    backdated = int(time.time()) - _BACKDATE_SECONDS  # so that any later write changes the mtime
    os.utime(path, (backdated, backdated))
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    status = path.stat()
    return status.st_size, status.st_mtime_ns, _compute_checksum(path)


def _verify_file(path: Path, size: int, mtime_ns: int, checksum: int) -> bool:
    """A large file is read only if its mtime has changed."""
    if not path.exists() or (status := path.stat()).st_size != size:
        return False
    is_trusted = size > CHUNK_BYTES and status.st_mtime_ns == mtime_ns
    return is_trusted or _compute_checksum(path) == checksum


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
