"""Memory-mapped files of tensor data, and the tensors that refer to them. Any thread may call."""

import contextlib
import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Self

import onnx

from engine.model.protobuf import CHUNK_BYTES
from engine.runtime.directories import LockedDirectory, create_temporary_directory
from engine.runtime.ort_session import MAX_BLOCKING_BYTES, WEIGHTS_FILE

type Span = tuple[int, int]
"""An offset and a length."""

ALIGNMENT = 64
_MAP_OPTIONS: dict[str, Any] = {} if sys.platform == "win32" else {"trackfd": False}


class DataFile(mmap.mmap):
    """A mapping that is never written once it is shared. It keeps its directory alive."""

    directory: LockedDirectory | None = None
    name = WEIGHTS_FILE

    @classmethod
    def map_file(cls, directory: LockedDirectory, name: str) -> Self:
        with open(directory.path / name, "rb") as file:
            mapping = cls(file.fileno(), 0, access=mmap.ACCESS_READ, **_MAP_OPTIONS)
        mapping.directory, mapping.name = directory, name
        return mapping

    def find_path(self) -> Path | None:
        """``None`` if the file is unnamed or has been deleted."""
        path = self.directory and self.directory.path / self.name
        return path if path and os.path.exists(path) else None

    def iterate_chunks(self, offset: int, length: int) -> Iterator[bytes]:
        for start in range(offset, offset + length, CHUNK_BYTES):
            yield self[start : min(start + CHUNK_BYTES, offset + length)]


class DataWriter:
    """Writes a ``DataFile``: in a temporary directory while that has space, otherwise in memory."""

    def __init__(self) -> None:
        self._directory: LockedDirectory | None = None
        self._file: IO[bytes] | None = None
        self._pending: list[tuple[int, bytes]] = []
        """The offset and data of the chunks that the file could not take."""
        self._size = 0

    def append_chunks(self, chunks: Iterable[bytes]) -> int:
        """Returns the offset of the first chunk."""
        offset = self._size + -self._size % ALIGNMENT
        self.write_chunks(offset, chunks)
        return offset

    def write_chunks(self, offset: int, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            if self._pending or not self._try_write(offset, chunk):
                self._pending.append((offset, chunk))
            offset += len(chunk)
            self._size = max(self._size, offset)

    def finish_file(self, *, is_named: bool) -> DataFile | None:
        """``None`` if nothing was written. Without ``is_named`` the file is unlinked."""
        if not self._size:
            return None
        if self._directory and not self._pending:
            result = DataFile.map_file(self._directory, WEIGHTS_FILE)
            if not is_named and sys.platform != "win32":  # Windows cannot unlink a mapped file
                result.directory = None
            return result
        result = DataFile(-1, self._size)
        if self._file:
            self._file.seek(0)
            while chunk := self._file.read(CHUNK_BYTES):
                result.write(chunk)
        while self._pending:
            offset, chunk = self._pending.pop()
            result[offset : offset + len(chunk)] = chunk
        return result

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._directory = None

    def _try_write(self, offset: int, chunk: bytes) -> bool:
        with contextlib.suppress(OSError):
            if self._file is None:
                self._directory = create_temporary_directory()
                self._file = (self._directory.path / WEIGHTS_FILE).open("w+b", buffering=0)
            self._file.seek(offset)
            return self._file.write(chunk) == len(chunk)
        return False


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def get_span(tensor: onnx.TensorProto) -> Span:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return int(entries["offset"]), int(entries["length"])


def set_span(tensor: onnx.TensorProto, offset: int, length: int) -> None:
    del tensor.external_data[:]
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("location", WEIGHTS_FILE), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))


def set_inline_data(tensor: onnx.TensorProto, data: bytes) -> None:
    del tensor.external_data[:]
    tensor.data_location = onnx.TensorProto.DEFAULT
    tensor.raw_data = data


def is_shape_operand(tensor: onnx.TensorProto, length: int) -> bool:
    """Whether shape inference may read it, as it does split lengths. It cannot if external."""
    is_index = tensor.data_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
    return is_index and len(tensor.dims) <= 1 and length <= MAX_BLOCKING_BYTES
