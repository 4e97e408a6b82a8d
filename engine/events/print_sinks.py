"""Print destinations. After `open_sink` returns, only the print thread uses a sink."""

import io
import os
import select
import stat
import sys
from typing import Any, Protocol

from engine.errors import InvalidArgumentError

_ATOMIC_PIPE_BYTES = 4096  # Linux does not interleave a write this small with others.


class Sink(Protocol):
    def write(self, text: str, **fields: Any) -> None:
        """Write complete lines, given without the final newline, in one call."""

    def flush(self) -> None: ...


def open_sink(target: Any) -> Sink:
    """Adapt a text file, a structlog logger, or None for whatever `sys.stdout` is at the time."""
    if target is None:
        return _TextSink(None)
    # A structlog logger may resolve any attribute, including `write`.
    if hasattr(target, "bind") and hasattr(target, "info"):
        return _LoggerSink(target)
    if not callable(getattr(target, "write", None)):
        actual = type(target).__name__
    elif isinstance(target, io.RawIOBase | io.BufferedIOBase):
        actual = "a binary file"
    elif isinstance(target, io.IOBase) and target.closed:
        actual = "a closed file"
    elif type(target) is io.TextIOWrapper and not target.writable():
        actual = "a file that is not open for writing"
    else:
        return _TextSink(target)
    raise InvalidArgumentError(
        f"print_to must be an open text file or a structlog logger, got {actual}"
    )


class _LoggerSink:
    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def write(self, text: str, **fields: Any) -> None:
        self._logger.info(text, **fields)

    def flush(self) -> None:
        """A logger's handlers flush themselves."""


class _TextSink:
    """Writes to a text file, going straight to the descriptor if it is a pipe or a terminal.

    A thread that blocks in a buffered file holds the buffer's lock. Closing the file would then
    hang, and so would the interpreter when it flushes stdout at exit. `os.write` holds no lock.
    """

    def __init__(self, target: Any) -> None:
        self._target = target
        self._file: Any = None  # The file written since the last flush.
        self._use_descriptor = False
        self._buffer = b""

    def write(self, text: str, **fields: Any) -> None:
        file: Any = sys.stdout if self._target is None else self._target
        if file is None:  # The process has no stdout.
            return
        if file is not self._file:
            self.flush()
            self._file, self._use_descriptor = file, _can_block(file)
        text += "\n"
        if self._use_descriptor:
            data = text.encode(file.encoding, "backslashreplace")
            if len(self._buffer) + len(data) > _ATOMIC_PIPE_BYTES:
                self._write_buffer(file)
            self._buffer += data
            return
        try:
            file.write(text)
        except UnicodeEncodeError:
            file.write(text.encode("ascii", "backslashreplace").decode())

    def flush(self) -> None:
        file, self._file = self._file, None
        if self._buffer:
            self._write_buffer(file)
        elif hasattr(file, "flush"):
            file.flush()

    def _write_buffer(self, file: io.TextIOWrapper) -> None:
        remaining, self._buffer = memoryview(self._buffer), b""
        file.flush()  # Preserves order with the application's buffered output.
        while remaining:
            try:
                # `fileno` raises once the file is closed, as its descriptor may be reused.
                remaining = remaining[os.write(file.fileno(), remaining) :]
            except BlockingIOError:
                select.select([], [file], [])


def _can_block(file: Any) -> bool:
    """Whether ``file`` is a plain buffer over a descriptor on which a write may block."""
    return (
        type(file) is io.TextIOWrapper
        and type(getattr(file.buffer, "raw", file.buffer)) is io.FileIO
        and not stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        and not "".encode(file.encoding)  # Otherwise each write would start with a BOM.
    )
