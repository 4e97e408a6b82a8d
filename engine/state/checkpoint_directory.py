"""A directory of numbered checkpoints, and the lock that gives it one writer.

One thread at a time may use an instance.
"""

import logging
import re
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

import filelock

from engine.errors import CheckpointError, NewerCheckpointError
from engine.log import Log
from engine.state import checkpoint_file
from engine.state.checkpoint_file import Checkpoint

_FILE = re.compile(r"checkpoint-([0-9]{12})\.safetensors")
_LOCK_FILE_NAME = ".onnx-engine.lock"


class CheckpointDirectory:
    def __init__(self, path: Path, keep: int, log: Log) -> None:
        self.path = path
        self._log = log
        self._whole: deque[Path] = deque(maxlen=keep)
        self._number = 0
        # A soft lock is a marker file, which would outlive a killed process.
        self._lock = filelock.FileLock(
            path / _LOCK_FILE_NAME, thread_local=False, fallback_to_soft=False
        )

    def acquire_lock(self, timeout: float, is_cancelled: Callable[[], bool]) -> bool:
        """Create and lock the directory. False if ``timeout`` passes or ``is_cancelled()``."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            # filelock refuses an infinite wait for a lock that this thread acquired earlier.
            self._lock.acquire(min(timeout, threading.TIMEOUT_MAX), cancel_check=is_cancelled)
        except filelock.Timeout:
            return False
        except OSError as error:
            raise CheckpointError(f"cannot keep checkpoints there: {error}") from None
        return True

    def release_lock(self) -> None:
        self._lock.release()

    def read_newest(self) -> Checkpoint | None:
        """Return the newest undamaged checkpoint, or ``None`` if there are no checkpoint files."""
        try:
            files = self._list_files()
        except OSError as error:
            raise CheckpointError(f"cannot keep checkpoints there: {error}") from None
        self._number = int(files[-1].stem[-12:]) + 1 if files else 0
        problems = []
        while files:
            try:
                checkpoint = checkpoint_file.read_checkpoint(files[-1])
            except NewerCheckpointError:
                raise  # an older one would silently undo that release's work
            except CheckpointError as error:
                self._log.post(logging.ERROR, "checkpoint skipped", reason=str(error))
                problems.append(str(error))
                files.pop()
            else:
                self._whole.extend(files)
                return checkpoint
        if problems:
            raise CheckpointError(f"none of {len(problems)} checkpoints is whole: {problems[0]}")
        return None

    def write_next(self, checkpoint: Checkpoint) -> None:
        """Write ``checkpoint`` under the next number, then prune all but the last ``keep``."""
        path = self.path / f"checkpoint-{self._number:012}.safetensors"
        checkpoint_file.write_checkpoint(checkpoint, path)
        self._number += 1
        self._whole.append(path)
        try:
            for old in self._list_files():
                if old < self._whole[0] and len(self._whole) == self._whole.maxlen:
                    old.unlink(missing_ok=True)
        except OSError as error:  # the new checkpoint is durable, so the write has not failed
            self._log.post(logging.ERROR, "checkpoint not pruned", reason=str(error))

    def _list_files(self) -> list[Path]:
        return sorted(path for path in self.path.iterdir() if _FILE.fullmatch(path.name))
