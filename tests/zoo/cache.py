"""The directory outside the repository in which each model is cached."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def get_cache_directory() -> Path:
    """Return `$ONNX_ENGINE_TEST_CACHE`, or `onnx-engine-tests` in the user's cache directory."""
    if override := os.environ.get("ONNX_ENGINE_TEST_CACHE"):
        return Path(override).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnx-engine-tests"


def get_cached_file(
    name: str, write_file: Callable[[Path], object], *, recipe: str | Path | None = None
) -> Path:
    """Return the cached file `name`, calling `write_file(path)` on a cache miss.

    `write_file` may write more files beside `path`. They appear atomically, because their
    directory is renamed. The cache key includes a hash of the source file `recipe`.
    """
    key = Path(name).stem
    if recipe is not None:
        key += "-" + hashlib.sha256(Path(recipe).read_bytes()).hexdigest()[:8]
    cache_directory = get_cache_directory()
    entry_directory = cache_directory / key
    if not entry_directory.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".staging-", dir=cache_directory) as parent:
            staging_directory = Path(parent, key)
            staging_directory.mkdir()
            write_file(staging_directory / name)
            try:
                staging_directory.rename(entry_directory)
            except OSError:
                if not entry_directory.exists():  # Otherwise another process finished first.
                    raise
    return entry_directory / name
