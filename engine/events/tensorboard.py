"""A summary callback that writes TensorBoard event files. Any thread may call it."""

import os
import secrets
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from engine.atomic import append_record
from engine.errors import InvalidArgumentError

_BUCKET_COUNT = 30
_MAX_STRINGS = 100


class TensorBoardWriter:
    """Writes each summary to a new event file in the local directory ``logdir``.

    ::

        with TensorBoardWriter("runs/fit") as writer:
            session.register_callback("summary", writer)

    The tag is ``graph/name`` and the step is the job's. A number becomes a scalar, more numbers a
    histogram of the finite ones, and strings become text. Complex numbers count by magnitude.
    Empty tensors, sequences and maps are skipped.

    TensorBoard can read a summary as soon as the call returns. No file stays open between calls,
    so summaries that a session delivers after the writer's ``with`` block are still written.
    """

    blocking = True
    """Tells the session to call this off the event loop."""

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        # tensorboardX's SummaryWriter is not used: its `flush` does not wait for its own queue,
        # its thread is stopped at exit before a session has drained, and NaN breaks its histograms.
        try:
            from tensorboardX.proto.event_pb2 import Event
            from tensorboardX.record_writer import masked_crc32c
        except ImportError as error:
            raise ImportError(
                "TensorBoardWriter needs tensorboardX: pip install 'onnx-engine[tensorboard]'"
            ) from error
        self._event_type = Event
        self._compute_checksum = masked_crc32c
        # TensorBoard reads a directory's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{secrets.token_hex(4)}"
        self._path = Path(logdir).absolute() / name
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._append_event(file_version="brain.Event:2")
        except OSError as error:
            raise InvalidArgumentError(
                f"cannot write TensorBoard events to {os.fspath(logdir)!r}: {error.strerror}"
            ) from error

    def __call__(self, graph_name: str, tensors: Mapping[str, Any]) -> None:
        values = [
            {"tag": _encode_utf8(f"{graph_name}/{name}").decode(), **summary}
            for name, tensor in tensors.items()
            if (summary := _summarize_tensor(tensor))
        ]
        if values:
            self._append_event(step=getattr(tensors, "step", 0), summary={"value": values})

    def flush(self) -> None:
        """Sync the event file to disk."""
        with self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        """The same as `flush`: there is nothing to release."""
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _append_event(self, **fields: Any) -> None:
        """Write one event as a TFRecord: its length, then its bytes, each with a checksum."""
        event = self._event_type(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        record = b"".join(part + struct.pack("<I", self._compute_checksum(part)) for part in parts)
        append_record(self._path, record)


def _summarize_tensor(tensor: Any) -> dict[str, Any] | None:
    """Return the fields of a ``Summary.Value``, or None if ``tensor`` is skipped."""
    if not isinstance(tensor, np.ndarray | np.generic) or tensor.size == 0:
        return None
    array: np.ndarray = np.asarray(tensor)
    if array.dtype.kind in "OSUT":
        return _summarize_strings(array.flat[:_MAX_STRINGS].tolist())
    with np.errstate(all="ignore"):
        numbers = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64).ravel()
        if numbers.size == 1:
            return {"simple_value": float(np.float32(numbers[0]))}
        finite = numbers[np.isfinite(numbers)]
        return _summarize_histogram(finite) if finite.size else None


def _summarize_strings(strings: list[Any]) -> dict[str, Any]:
    return {
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {
            "dtype": "DT_STRING",
            "tensor_shape": {"dim": [{"size": len(strings)}]},
            "string_val": [s if isinstance(s, bytes) else _encode_utf8(str(s)) for s in strings],
        },
    }


def _summarize_histogram(numbers: np.ndarray[Any, Any]) -> dict[str, Any]:
    low, high = numbers.min(), numbers.max()
    # Equal bins from numpy fail on a range that is too narrow to divide, or that overflows.
    fractions = np.linspace(0, 1, _BUCKET_COUNT + 1)
    edges = sorted(set(np.clip(low * (1 - fractions) + high * fractions, low, high).tolist()))
    counts = np.histogram(numbers, edges)[0] if low < high else np.array([numbers.size])
    return {
        "histo": {
            "min": low,
            "max": high,
            "num": numbers.size,
            "sum": numbers.sum(),
            "sum_squares": np.square(numbers).sum(),
            "bucket_limit": edges[-len(counts) :],  # Each bucket's upper edge.
            "bucket": counts.tolist(),
        }
    }


def _encode_utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
