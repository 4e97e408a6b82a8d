"""Keeps a worker awake for a moment after a short job, when the next is likely to follow at once.

Waking a sleeping thread costs more than a small model does, and so does requesting the GIL while
the caller has it. So the worker polls a flag without the GIL, and once that is set, waits for as
long again as callers have lately taken to go to sleep. Races between threads are harmless.

Both waits must be one call, or the GIL would be needed in between. That call is ``any`` over rows
that each repeat one byte: numpy reads it again and again, and leaves a row once it is true.
"""

from collections.abc import Callable
from time import perf_counter
from timeit import repeat
from typing import Any

import numpy as np

_ROW_SECONDS = 1e-6
_POLL_ROWS = 100
_MAX_DELAY_ROWS = 50
_GIL_WAIT_SECONDS = 6e-6
"""A wait that overruns its delay by this much has slept for the GIL."""
_MAX_BACKOFF = 256
_SET_FLAGS, _CLEAR_FLAGS = b"\1" * _POLL_ROWS, bytes(_POLL_ROWS)

_reduce_any = np.logical_or.reduce


def _create_rows(flags: Any, row_count: int, row_length: int) -> Any:
    return np.ndarray((row_count, row_length), bool, flags, strides=(1, 0))


def _calibrate_row_length() -> int:
    rows = _create_rows(_CLEAR_FLAGS, 10, 10_000)
    return int(rows.size * _ROW_SECONDS / min(repeat(lambda: _reduce_any(rows, 1), number=1)))


_ROW_LENGTH = _calibrate_row_length()


class Spinner:
    def __init__(self) -> None:
        flags = self._flags = memoryview(bytearray(_POLL_ROWS + _MAX_DELAY_ROWS))
        row_counts = range(_POLL_ROWS, len(flags) + 1)
        self._rows_by_delay = [_create_rows(flags, n, _ROW_LENGTH + 1) for n in row_counts]
        self._delay_rows = 4.0
        self._notify_time = 0.0
        self._backoff = self._skip_count = 0

    def notify(self) -> None:
        """Call after making ``is_ready`` true."""
        self._flags[:_POLL_ROWS] = _SET_FLAGS
        self._notify_time = perf_counter()

    def wait(self, is_ready: Callable[[], object]) -> bool:
        """Whether ``is_ready()`` comes true soon. Each miss doubles the waits that are skipped."""
        if self._skip_count > 0:
            self._skip_count -= 1
            return False
        self._flags[:_POLL_ROWS] = _CLEAR_FLAGS
        if is_ready():
            return True
        delay_rows = min(self._delay_rows, _MAX_DELAY_ROWS)
        _reduce_any(self._rows_by_delay[int(delay_rows)], 1)
        elapsed = perf_counter() - self._notify_time
        if is_hit := bool(is_ready()):
            # It converges where one wait in thirty ends too early.
            is_early = elapsed > delay_rows * _ROW_SECONDS + _GIL_WAIT_SECONDS
            self._delay_rows = delay_rows * 1.1 + 1 if is_early else delay_rows * 0.99
        if is_hit and self._delay_rows <= _MAX_DELAY_ROWS:
            self._backoff //= 2
        else:
            if is_hit:  # start afresh: on a slowed core, a long delay overruns by itself
                self._delay_rows = 0
            self._skip_count = self._backoff
            self._backoff = min(2 * self._backoff + 1, _MAX_BACKOFF)
        return is_hit
