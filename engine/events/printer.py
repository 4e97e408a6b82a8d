"""The print thread and its bounded queue.

Any thread may call a `Printer`. Only the print thread formats, logs or touches the sink, and never
under the lock.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.events.formatting import format_line
from engine.events.print_sinks import open_sink
from engine.interrupts import create_lock
from engine.primitives import Condition
from engine.threads import EngineThread, current

MAX_BUNDLES = 16_384
MAX_BYTES = 64 << 20
STALL_SECONDS = 2.0

_BUNDLES_PER_FLUSH = 256
_SIZE_SAMPLE_COUNT = 8


@dataclass(slots=True)
class _Bundle:
    graph: str
    step: int
    tensors: Mapping[str, Any]
    nbytes: int


@dataclass(slots=True)
class _DropMarker:
    """Marks the position in the queue where bundles were dropped."""

    dropped: int = 1
    nbytes = 0


class _EndMarker:
    """The end-of-sequence marker."""

    nbytes = 0


class Printer:
    """Prints bundles of tensors in the order they were offered, on a dedicated thread.

    ``sink`` is a text file, a structlog logger, or None for whatever `sys.stdout` is at the time
    of writing. ``log`` is the structlog logger for failures.
    """

    def __init__(self, sink: Any, log: Any) -> None:
        self._sink = open_sink(sink)
        self._log = log
        self._failure_counts: Counter[tuple[str, str | None]] = Counter()
        self._thread: EngineThread | None = None

        self._lock = create_lock()
        self._item_available = Condition(self._lock)
        self._item_written = Condition(self._lock)
        self._queue: deque[_Bundle | _DropMarker | _EndMarker] = deque()
        # An item counts against the limits until it is written, not only until it is dequeued.
        self._enqueued_count = 0
        self._written_count = 0
        self._queued_bytes = 0
        self._closed = False
        self._aborted = False
        self._sink_call_count = 0  # Calls of the sink that have returned.
        self._stalled_call_count = -1  # `_sink_call_count` when a wait last timed out.

    def start(self) -> None:
        """Start the print thread, unless it has been started or the printer is closed."""
        with self._lock:
            if self._thread is None and not self._closed:
                thread = EngineThread("print", self._run_print_loop, may_block=True)
                thread.start()
                self._thread = thread

    def offer(self, graph: str, step: int, tensors: Mapping[str, Any]) -> None:
        """Enqueue one job's tensors, or drop them if the queue is full. Never blocks or raises.

        The tensors are not copied, so nothing may write to them afterwards.
        """
        with self._lock:
            if self._closed:
                return
            # The last bundle may exceed MAX_BYTES, so that a bundle of any size can print.
            if (
                self._enqueued_count - self._written_count < MAX_BUNDLES
                and self._queued_bytes < MAX_BYTES
            ):
                try:
                    nbytes = sum(map(_estimate_bytes, tensors.values()))
                except Exception:
                    nbytes = 0  # The print thread will fail on the same value, and it may log.
                self._enqueue_item(_Bundle(graph, step, tensors, nbytes))
            elif self._queue and isinstance(marker := self._queue[-1], _DropMarker):
                marker.dropped += 1
            else:
                self._enqueue_item(_DropMarker())

    def has_backlog(self) -> bool:
        return (
            self._thread is not None
            and self._thread.is_alive()
            and self._written_count < self._enqueued_count
        )

    def flush(self) -> None:
        """Wait until what was offered so far is written, or the sink has stalled."""
        if self._thread not in (None, current.engine_thread):
            self._wait_until_written(math.inf)

    def close(self, timeout: float | None = None) -> None:
        """Write what is queued and end the thread. The sink stays open.

        If the sink stalls or ``timeout`` passes, the rest is discarded.
        """
        with self._lock:
            if not self._closed:
                self._closed = True
                self._enqueue_item(_EndMarker())
        thread = self._thread
        if thread is None or thread is current.engine_thread:
            return
        drained = False
        try:
            drained = self._wait_until_written(
                math.inf if timeout is None else time.monotonic() + timeout
            )
        finally:
            if not drained:
                self._abort_printing()
        if drained:
            thread.wait_for_exit(None)

    def _enqueue_item(self, item: _Bundle | _DropMarker | _EndMarker) -> None:
        if not self._queue:
            self._item_available.notify_all()
        self._queue.append(item)
        self._enqueued_count += 1
        self._queued_bytes += item.nbytes

    def _wait_until_written(self, deadline: float) -> bool:
        """Wait for the items now in the queue. Return whether all were written."""
        with self._lock:
            target_count = self._enqueued_count
            while self._written_count < target_count and not self._aborted:
                sink_call_count = self._sink_call_count
                # Use a shorter timeout if the sink has made no progress since the last one.
                stall_timeout = STALL_SECONDS / (
                    8 if sink_call_count == self._stalled_call_count else 1
                )
                remaining = deadline - time.monotonic()
                if remaining <= 0:
                    return False
                notified = self._item_written.wait(min(stall_timeout, remaining))
                if (
                    not notified
                    and stall_timeout <= remaining
                    and sink_call_count == self._sink_call_count
                ):
                    self._stalled_call_count = sink_call_count
                    return False
            return not self._aborted

    def _abort_printing(self) -> None:
        # Nothing is logged here: the log may write to the same blocked pipe.
        with self._lock:
            self._aborted = True
            self._queue.clear()
            self._enqueue_item(_EndMarker())
            self._item_written.notify_all()

    # The print thread

    def _run_print_loop(self) -> None:
        while self._print_batch():
            pass

    def _print_batch(self) -> bool:
        """Print one batch, and return whether to continue. No tensor is referenced when idle."""
        with self._lock:
            while not self._queue:
                self._item_available.wait()
            count = min(len(self._queue), _BUNDLES_PER_FLUSH)
            batch = [self._queue.popleft() for _ in range(count)]
        for item in batch:
            if isinstance(item, _DropMarker):
                text = f"[dropped {item.dropped} print bundles: the sink is too slow]"
                self._call_sink(self._sink.write, text, dropped=item.dropped)
            elif (
                isinstance(item, _Bundle)
                and not self._aborted
                and (text := self._format_bundle(item))
            ):
                self._call_sink(self._sink.write, text, graph=item.graph, step=item.step)
        self._call_sink(self._sink.flush)
        with self._lock:
            self._written_count += count
            self._queued_bytes -= sum(item.nbytes for item in batch)
            self._item_written.notify_all()
        return not isinstance(batch[-1], _EndMarker)

    def _format_bundle(self, bundle: _Bundle) -> str:
        lines = []
        for name, value in bundle.tensors.items():
            try:
                lines.append(format_line(name, value))
            except Exception as error:
                self._log_failure("cannot format a tensor", error, graph=bundle.graph, tensor=name)
        return "\n".join(lines)

    def _call_sink(self, method: Callable[..., None], *args: str, **fields: Any) -> None:
        if self._aborted:  # After `close` returns, the sink must not be used.
            return
        try:
            method(*args, **fields)
        except BaseException as error:  # Even `sys.exit()` in a sink must not end this thread.
            self._log_failure("cannot write to the print sink", error)
        self._sink_call_count += 1

    def _log_failure(self, event: str, error: BaseException, **fields: str) -> None:
        """Log the 1st, 10th, 100th... failure of a kind.

        The error's message and traceback are left out, since either may show a tensor's values.
        """
        kind = event, fields.get("tensor")
        self._failure_counts[kind] += 1
        count = self._failure_counts[kind]
        if str(count).rstrip("0") == "1":
            if isinstance(error, OSError) and error.strerror:
                fields["reason"] = error.strerror
            with suppress(Exception):  # The logger may fail too.
                self._log.error(event, error=type(error).__name__, failures=count, **fields)


def _estimate_bytes(value: Any) -> int:
    """Estimate the size of ``value`` from a sample of its items, in bounded time."""
    if isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            return value.nbytes
        value = value.flat
    elif isinstance(value, str | bytes):
        return 50 + len(value)
    elif isinstance(value, dict):
        return 100 * len(value)
    elif not isinstance(value, list | tuple):
        return 0
    stride = len(value) // _SIZE_SAMPLE_COUNT + 1
    return stride * sum(map(_estimate_bytes, value[::stride]))
