"""structlog on top of the host's standard logging, under the logger ``engine``."""

import contextlib
import contextvars
import functools
import logging
import time
from collections import Counter
from collections.abc import MutableMapping
from typing import Any

import structlog

from engine.interrupts import create_lock
from engine.primitives import create_wake_lock
from engine.threads import SerialExecutor

_MAX_LINES_PER_WINDOW = 10
"""Of one event, for one graph."""
_WINDOW_SECONDS = 10.0
_MAX_BACKLOG = 1000
"""Lines that may wait for a slow handler. Later ones are dropped."""
_FLUSH_TIMEOUT_SECONDS = 2
_RECORD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


def _render_record(_: object, __: str, fields: MutableMapping[str, Any]) -> dict[str, Any]:
    """Fields go both into the message, escaped, and onto the record for structured handlers."""
    event, exc_info = fields.pop("event"), fields.pop("exc_info", None)
    return {
        "msg": " ".join([event, *(f"{key}={value!r}" for key, value in fields.items())]),
        "exc_info": exc_info,
        "extra": {key: value for key, value in fields.items() if key not in _RECORD_FIELDS},
    }


class Log:
    """One session's log. Any thread may write to it."""

    def __init__(self, session_number: int) -> None:
        self._stdlib_logger = logging.getLogger("engine")
        processors: list[Any] = [
            structlog.stdlib.filter_by_level,
            structlog.contextvars.merge_contextvars,
            _render_record,
        ]
        self.logger = structlog.stdlib.BoundLogger(
            self._stdlib_logger, processors, {"session": session_number}
        )
        self.executor = SerialExecutor("log", may_block=True)
        self._lock = create_lock()
        self._window_end = 0.0
        self._written_counts: Counter[tuple[str, object]] = Counter()
        self._suppressed_counts: Counter[tuple[str, object]] = Counter()

    def write(self, level: int, event: str, **fields: Any) -> None:
        """Log from this thread, which a slow handler may block."""
        if self._admit_line(level, event, fields):
            self._emit_line(level, event, fields)

    def post(
        self, level: int, event: str, context: contextvars.Context | None = None, **fields: Any
    ) -> None:
        """Log in a job's ``context`` without waiting for the handlers. Never raises."""
        if self._admit_line(level, event, fields) and self.executor.get_backlog() < _MAX_BACKLOG:
            context = context.copy() if context is not None else contextvars.Context()
            emit = functools.partial(context.run, self._emit_line, level, event, fields)
            with contextlib.suppress(RuntimeError):  # the log thread cannot start
                self.executor.submit(emit)

    def flush(self) -> None:
        """Wait for the posted lines, but not for ever on a handler that is stuck."""
        thread = self.executor.thread
        if thread and thread.is_alive() and self.executor.get_backlog() < _MAX_BACKLOG:
            wake_lock = create_wake_lock()
            self.executor.submit(wake_lock.release)
            wake_lock.acquire(timeout=_FLUSH_TIMEOUT_SECONDS)

    def _emit_line(self, level: int, event: str, fields: dict[str, Any]) -> None:
        with contextlib.suppress(Exception):  # a handler raised, so there is nowhere to report it
            self.logger.log(level, event, **fields)

    def _admit_line(self, level: int, event: str, fields: dict[str, Any]) -> bool:
        if not self._stdlib_logger.isEnabledFor(level):
            return False
        # With no handler, `logging` would print warnings to stderr. Only errors belong there.
        if level < logging.ERROR and not self._stdlib_logger.hasHandlers():
            return False
        if level < logging.WARNING:
            return True
        with self._lock:
            if (now := time.monotonic()) > self._window_end:
                self._window_end = now + _WINDOW_SECONDS
                self._written_counts.clear()
            key = event, fields.get("graph")
            if self._written_counts[key] == _MAX_LINES_PER_WINDOW:
                self._suppressed_counts[key] += 1
                return False
            self._written_counts[key] += 1
            if key in self._suppressed_counts:
                fields["suppressed"] = self._suppressed_counts.pop(key)
            if self._written_counts[key] == _MAX_LINES_PER_WINDOW:
                fields["muted_for_seconds"] = round(self._window_end - now, 1)
            return True
