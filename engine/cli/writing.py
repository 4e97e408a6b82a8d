"""Writes outputs into a new timestamped directory, leaving no partial file. Main thread."""

import contextlib
import datetime
import errno
import functools
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

import engine
from engine.atomic import atomic_write

type Array = NDArray[Any]

_MAX_IN_PLACE_BYTES = 64 * 1024
_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


class OutputWriter:
    def __init__(
        self, parent_directory: str, outputs: Sequence[engine.TensorSpec], output_format: str
    ) -> None:
        self._outputs = outputs
        self._extension = output_format.lower()
        self._encode = _ENCODERS[self._extension]
        self.directory = _create_run_directory(parent_directory)
        self._prefix = os.path.join(self.directory, "")
        self.file_count = 0

    def write(self, label: str, result: Mapping[str, Any]) -> int:
        """Write one run's outputs, and return their size in memory."""
        nbytes = 0
        for index, spec in enumerate(self._outputs):
            for suffix, array in _convert_to_arrays(result[spec.name], spec):
                path = f"{self._prefix}{label}_output_{index}{suffix}.{self._extension}"
                if array.nbytes <= _MAX_IN_PLACE_BYTES:
                    _write_in_place(path, b"".join(self._encode(array)))
                else:
                    _write_atomically(path, self._encode(array))
                self.file_count += 1
                nbytes += array.nbytes
        return nbytes

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.directory)  # only if it is empty


def _create_run_directory(parent_directory: str) -> str:
    os.makedirs(parent_directory, exist_ok=True)
    while True:
        directory = os.path.join(
            parent_directory, datetime.datetime.now().strftime("%Y%m%d_%H%M%S_%f")
        )
        with contextlib.suppress(FileExistsError):
            os.mkdir(directory)
            return directory


def _write_in_place(path: str, data: bytes) -> None:
    """Write ``path`` directly, at a third of the cost of a temporary file and a rename."""
    try:
        descriptor = os.open(path, _CREATE_FLAGS, 0o666)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)
    except FileExistsError:
        raise
    except BaseException:  # a full disk, or Ctrl-C
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def _write_atomically(path: str, chunks: Iterable[Any]) -> None:
    if os.path.lexists(path):  # a name collision on a case-insensitive file system
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
    with atomic_write(path, durable=False) as file:
        file.writelines(chunks)


def _convert_to_arrays(value: Any, spec: engine.TensorSpec) -> list[tuple[str, Array]]:
    """Return an output's arrays, each with its file name suffix."""
    if isinstance(value, np.ndarray):
        return [("", value)]
    if value is None:
        return []
    if "map" in spec.containers:
        maps = value if isinstance(value, list) else [value]
        return [("", np.array([list(row.values()) for row in maps], spec.dtype))]
    return [(f"_{index}", item) for index, item in enumerate(value)]


def _widen_dtype(array: Array) -> Array:
    """Cast bfloat16 and narrower types, which numpy's formats lack, to a lossless wider type."""
    if array.dtype.isbuiltin != 2:
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def _encode_bin(array: Array) -> Iterable[bytes]:
    return _encode_txt(array) if array.dtype.hasobject else (array.tobytes(),)


def _encode_npy(array: Array) -> Iterable[bytes]:
    array = array.astype(str) if array.dtype.hasobject else _widen_dtype(array)
    return _build_npy_header(array.dtype, array.shape), array.tobytes()


@functools.lru_cache(256)
def _build_npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    file = io.BytesIO()
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file, fields)
    return file.getvalue()


def _encode_txt(array: Array) -> Iterator[bytes]:
    """Format floats as the equal double, so that they round-trip in any dtype."""
    if not array.size:
        return
    array = array.view(np.uint8) if array.dtype == bool else _widen_dtype(array)
    format_item: Callable[[Any], str] = _quote_string if array.dtype.hasobject else repr
    for row in array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1):
        yield " ".join(map(format_item, row.tolist())).encode() + b"\n"


def _quote_string(text: str) -> str:
    return text if re.fullmatch(r'[^\s"#]+', text) else '"' + text.replace('"', '""') + '"'


_ENCODERS = {"bin": _encode_bin, "npy": _encode_npy, "txt": _encode_txt}
